"""`Accelerator.save_state` and `load_state`."""

import functools
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from ... import settings
from ...checkpoint.checkpointer import Target
from ...checkpoint.folder import why_incomplete
from ...checkpoint.process import calling_upstream, process
from ...checkpoint.resume import Resume
from ...checkpoint.save import Save
from ...errors import CheckpointError
from ...fs.layout import ACCELERATOR_PREFIX, PartName
from ...fs.locations import location
from ...fs.paths import PathLike, Url, local_path
from ...ranks import world
from ...signatures import get_signature
from ...state import rng
from ...state.hyperparameters import unwrapped
from ...swaps import swapped
from ...training.changes import differences, warn_of_changes
from ...training.run import Run, Series
from .. import native
from ..detect import is_foreign
from . import loaders, parts, registered
from .resumed_loaders import ResumedLoaders
from .steps import drop_unapplied_gradients, mark_mid_accumulation, note_resume, restart_count, steps_of

# The functions to which upstream hands the folder.
_WRITERS = ("save_fsdp_model", "save_fsdp_optimizer", "save_accelerator_state", "save_custom_state")


class _OneForEachOptimizer(list[Any]):
    """Upstream indexes the models with the optimizer's number. Our functions find the right model themselves."""

    def __getitem__(self, index: Any) -> Any:
        return super().__getitem__(min(index, len(self) - 1) if isinstance(index, int) else index)


def series_of(accelerator: Any) -> Series | None:
    """Only automatic naming makes a series of checkpoints. A collective."""
    config = accelerator.project_configuration
    if config.project_dir is not None and Url.parse(config.project_dir) is None:
        process.scratch = local_path(config.project_dir)
    if not config.automatic_checkpoint_naming:
        return None
    if config.project_dir is None:
        raise CheckpointError("automatic_checkpoint_naming needs a project_dir.")
    series = Run.of(accelerator).series(local_path(config.project_dir) / "checkpoints", ACCELERATOR_PREFIX)
    series.connect()
    return series


def _uploader_of(accelerator: Any, folder: Path) -> Callable[[], None] | None:
    """A folder that the script names goes to the bucket under its path from the project's folder, or from the root."""
    project = accelerator.project_dir
    root = local_path(project if project is not None and Url.parse(project) is None else ".")
    if (mirror := Run.of(accelerator).mirror_of_named_folders(root)) is None:
        return None
    plain = Path(os.path.normpath(folder))
    key = world().broadcast(plain.relative_to(root if root in plain.parents else plain.anchor).as_posix())
    Url.parse(f"{mirror.url}/{key}")  # which refuses what cannot name objects
    mirror.note_save(key)
    return mirror.uploader_of(folder, key)


@native.as_fsdp2
def save_state(original: Any, self: Any, output_dir: PathLike | None = None, *args: Any, **kwargs: Any) -> Path | str:
    run, config, series = Run.of(self), self.project_configuration, series_of(self)
    if series is not None:
        output_dir = series.parent / f"{series.prefix}{self.save_iteration}"
        series.prepare(output_dir.name)
    elif output_dir is None:
        raise CheckpointError("save_state needs an output_dir, unless automatic_checkpoint_naming is on.")
    url, typed = Url.parse(output_dir), os.path.expanduser(output_dir)
    upload = _uploader_of(self, local_path(output_dir)) if series is None and url is None else None

    def fill(save: Save) -> None:
        mark_mid_accumulation(save, self)
        if save.runs_foreign_code:
            world().check_in()
        with (
            swapped(config, automatic_checkpoint_naming=False, iteration=config.iteration),
            swapped(self, _models=_OneForEachOptimizer(self._models)),
        ):
            original(self, typed if save.folder == save.target and url is None else str(save.folder), *args, **kwargs)
        registered.add_collected(save, self)
        save.fields |= {"step": steps_of(self).taken, "arguments": _arguments(self)}
        save.details["hyperparameters"] = run.hyperparameters.record(self._optimizers, _schedulers(self))
        save.add_record("progress", {"loaders": loaders.positions(self._dataloaders)})
        save.add_record("rng", rng.capture())
        if series is not None:
            series.add(save, config.total_limit)
        if upload is not None:
            save.when_done.append(upload)

    run.checkpointer.save(_target(self, original, output_dir, series), fill)
    config.iteration += 1
    return Path(typed) if url is None else str(url)


def _target(accelerator: Any, save_state: Any, folder: PathLike, series: Series | None) -> Target:
    writers = [getattr(sys.modules["accelerate.accelerator"], name) for name in _WRITERS]
    # With only loaders and random state to save, no rank depends on another's files, so any folder of its own will do.
    held = accelerator._models, accelerator._optimizers, accelerator._schedulers, accelerator._custom_objects
    return Target(
        folder,
        mesh=native.mesh_of(accelerator),
        per_node=accelerator.project_configuration.save_on_each_node or not any(held),
        in_background=settings.current().async_save,
        runs_foreign_code=bool(accelerator._save_model_state_pre_hook) or is_foreign(save_state, *writers),
        series=None if series is None else series.prefix,
        check=None if series is None else series.refuse_if_taken,
    )


def save_small_files(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Stock has every rank write the one scaler.pt and dl_state_dict.bin. A rank's own position is in its record."""
    call = get_signature(original).bind(*args, **kwargs)
    if (save := Save.filling(call.arguments["output_dir"])) is not None:
        save.own_files.append(f"random_states_{call.arguments['process_index']}.pkl")
        if not save.disks.leads:
            call.arguments.update(schedulers=[], dataloaders=[], scaler=None)
    return original(*call.args, **call.kwargs)


def _arguments(accelerator: Any) -> dict[str, Any]:
    names = ("mixed_precision", "gradient_accumulation_steps", "split_batches", "use_seedable_sampler")
    return {name: getattr(accelerator, name) for name in names} | native.layout_of(accelerator)


@native.as_fsdp2
def load_state(original: Any, self: Any, input_dir: PathLike | None = None, *args: Any, **kwargs: Any) -> None:
    run, config = Run.of(self), self.project_configuration
    run.checkpointer.wait()
    if settings.current().skip_steps:
        world().warn(
            "The setting skip_steps works only under Trainer. A loop of your own must drop the batches itself."
        )
    if (
        input_dir is not None
        and is_foreign(original)
        and world().consult(None, lambda _: why_incomplete(location(input_dir)))
    ):
        world().warn(
            f"{input_dir} is no complete checkpoint, so it is left to the wrapper that another library has put around "
            "load_state, and the position in the data is not restored. Import accelerate_fsdp2_ext before that library."
        )
        original(self, input_dir, *args, **kwargs)
        return
    series = series_of(self) if input_dir is None or config.project_dir is not None else None
    with world().operation("load a checkpoint"):
        strict = kwargs.get("strict", settings.current().strict)
        resume = _plan_newest(self, series, strict) if input_dir is None else _plan(self, input_dir, strict)
        if resume is None:
            return
        checkpoint, positions = resume.checkpoint, (resume.progress or {}).get("loaders", [])
        world().check_in()
        drop_unapplied_gradients(self)
        self.step, saved = 0, checkpoint.details.get("hyperparameters", {})
        with (
            run.hyperparameters.resuming(
                self._optimizers, _schedulers(self), saved, resume.regrouped, resume.step
            ) as changes,
            _holding_what_stock_loads(self, resume, has_positions=any(positions)),
        ):
            original(self, str(checkpoint.view.local), *args, **kwargs)
        _align_accumulation(self, resume)
        self._dataloaders = ResumedLoaders(
            self._dataloaders, positions, resume.entropy, functools.partial(_has_stepped, self, resume.step)
        )
        restart_count(self, resume.step)
        note_resume(self, resume)
        if series is not None:
            config.iteration = series.first_free_number(config.iteration)
            series.go_on_from(checkpoint, start=checkpoint.start)
            series.catch_up(config.total_limit)
        if checkpoint.manifest is not None:
            changes = differences(checkpoint.manifest.arguments, _arguments(self)) | changes
        warn_of_changes(checkpoint, changes, self._models[:1])
        run.record.start(resume, changes)
        for cursor in filter(None, map(loaders.cursor_of, self._dataloaders)):
            cursor.checks_first_batch = not run.record.will_compare
        if resume.restore_rng is not None:
            resume.restore_rng()
        loaders.keep_shuffling_alike(self._dataloaders, resume.entropy)
        self._dataloaders.finish_load()
        resume.finish()


@contextmanager
def _holding_what_stock_loads(accelerator: Any, resume: Resume, *, has_positions: bool) -> Iterator[None]:
    """Stock loads whatever the accelerator holds, so what must be left out is taken from it for the while."""
    options, objects = settings.current(), accelerator._custom_objects
    with ExitStack() as stack:
        stack.enter_context(calling_upstream(resume))
        stack.enter_context(swapped(accelerator, _models=_OneForEachOptimizer(accelerator._models)))
        if not options.load_optimizer:
            stack.enter_context(swapped(accelerator, _optimizers=[], scaler=None))
        if not options.load_scheduler:
            stack.enter_context(swapped(accelerator, _schedulers=[]))
        # Stock counts the files that are named like those of registered objects, whoever put them there.
        if (strays := len(_custom_files(resume.checkpoint.view.entries())) - len(objects)) > 0:
            stack.enter_context(swapped(accelerator, _custom_objects=objects + [None] * strays))
        if has_positions:
            stack.enter_context(swapped(accelerator, _dataloaders=[]))
        if resume.restore_rng is not None:
            stack.enter_context(rng.preserved())
        yield


def _has_stepped(accelerator: Any, since: int) -> bool:
    return steps_of(accelerator).taken != since


def _custom_files(names: Iterable[str]) -> list[str]:
    return [name for name in names if re.fullmatch(r"custom_checkpoint_\d+\.pkl", name)]


def note_hyperparameters(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(self, *args, **kwargs)
    Run.of(self).hyperparameters.note(self._optimizers, _schedulers(self), has_trained=steps_of(self).taken > 0)
    return result


def _schedulers(accelerator: Any) -> list[Any]:
    """Scripts often register a scheduler instead of preparing it."""
    found = map(unwrapped, (*accelerator._schedulers, *accelerator._custom_objects))
    unique = {id(each): each for each in found if isinstance(each, LRScheduler)}
    return [*unique.values(), *filter(None, [accelerator.scaler])]


def _schedulers_by_file(accelerator: Any) -> dict[str, Any]:
    return {f"scheduler{f'_{index}' if index else ''}.bin": each for index, each in enumerate(accelerator._schedulers)}


def _align_accumulation(accelerator: Any, resume: Resume) -> None:
    """Stock reads the count of micro-batches from each rank's own file, which a new rank lacks."""
    manifest, length = resume.checkpoint.manifest, accelerator.gradient_accumulation_steps
    count = world().broadcast(accelerator.step)
    is_same_length = manifest is not None and manifest.arguments.get("gradient_accumulation_steps") == length
    accelerator.step = count if is_same_length or count % length == 0 else 0
    accelerator.sync_gradients = accelerator.step % length == 0


def _plan_newest(accelerator: Any, series: Series | None, strict: bool) -> Resume | None:
    if series is None:
        raise CheckpointError("load_state needs an input_dir, unless automatic_checkpoint_naming is on.")
    resume = series.open_newest(lambda path: _plan(accelerator, path, strict))
    if resume is None and not settings.current().auto_resume:
        raise CheckpointError(f"{series.parent} holds no checkpoint.")
    return resume


def _plan(accelerator: Any, path: PathLike, strict: bool) -> Resume:
    everyone, models = world(), accelerator._models
    resume = parts.open_run(
        Run.of(accelerator).checkpointer,
        path,
        accelerator,
        models=len(models),
        optimizers=len(accelerator._optimizers),
        schedulers=_schedulers_by_file(accelerator),
        stock_rng_file=f"random_states_{everyone.rank}.pkl",
        runs_foreign_code=bool(accelerator._load_model_state_pre_hook),
    )
    resume.strict, checkpoint = strict, resume.checkpoint
    with everyone.within("load a checkpoint"):
        names = (
            checkpoint.manifest.files if checkpoint.manifest and checkpoint.is_whole_run else checkpoint.view.entries()
        )
        registered.check_count(resume, len(_custom_files(names)), accelerator)
        for index, model in enumerate(models):
            parts.plan_model(resume, PartName("model", index), model, adapter_only=False)
        for index, optimizer in enumerate(accelerator._optimizers if settings.current().load_optimizer else ()):
            parts.plan_optimizer(resume, PartName("optimizer", index), optimizer, models)
        registered.plan(resume, registered.owners_of(accelerator), accelerator)
        registered.check_stocks(resume, accelerator)
    return resume
