"""Trainer's loading of model, optimizer, scheduler and random state."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from accelerate.utils import patch_environment

from ... import settings
from ...checkpoint.folder import Checkpoint
from ...checkpoint.process import calling_upstream
from ...checkpoint.resume import Resume
from ...errors import some
from ...fs import layout, locations
from ...fs.layout import PartName
from ...fs.paths import PathLike, Url
from ...ranks import world
from ...signatures import get_signature
from ...state.model import all_modules
from ...state.model_target import Strictness, loading_into_shards
from ...storage import stock
from ...swaps import swapped
from ..accelerate import parts
from ..native import as_fsdp2
from .arguments import earlier_group
from .final_model import before_loading_the_best
from .training import note_hyperparameters, resume_of, training_of

_MODEL, _OPTIMIZER = PartName("model"), PartName("optimizer")


def loading_the_model_with_its_optimizer(trainer: Any) -> AbstractContextManager[None]:
    """Stock loads a native model before there is an optimizer. Both must be known to fit before either changes."""
    load_model, load_the_rest = trainer._load_from_checkpoint, trainer._load_optimizer_and_scheduler

    def load_both(checkpoint: PathLike) -> None:
        load_model(checkpoint, trainer.model)
        load_the_rest(checkpoint)

    return swapped(trainer, _load_from_checkpoint=lambda *_, **__: None, _load_optimizer_and_scheduler=load_both)


def _upstream() -> Any:
    """The module through whose names Trainer calls the load functions, which another library may have wrapped."""
    return sys.modules["transformers.trainer"]


@as_fsdp2
def load_model(original: Any, self: Any, resume_from_checkpoint: PathLike, model: Any = None) -> None:
    """Stock first parses config.json with the base config class, which rejects some models' configs."""
    model, resume = self.model if model is None else model, _resume_from(self, resume_from_checkpoint)
    arguments = (self.accelerator.state.fsdp_plugin, self.accelerator, model, resume_from_checkpoint)
    if resume is None:
        _upstream().load_fsdp_model(*arguments, adapter_only=True)
        return
    with world().operation("load a checkpoint"):
        parts.plan_model(resume, _MODEL, model, adapter_only=True)
        _plan_optimizer(self, resume, model)
        with calling_upstream(resume):
            _upstream().load_fsdp_model(*arguments, adapter_only=True)


def _resume_from(trainer: Any, folder: PathLike) -> Resume | None:
    """A subclass may load other folders than the one that its run resumes, such as the best checkpoint."""
    resume = resume_of(trainer)
    return resume.load if resume and resume.checkpoint.view.local == locations.location(folder) else None


def _plan_optimizer(trainer: Any, resume: Resume | None, model: Any) -> None:
    if resume is not None and settings.current().load_optimizer:
        parts.plan_optimizer(resume, _OPTIMIZER, trainer.optimizer, [model])


@as_fsdp2
def load_optimizer_and_scheduler(original: Any, self: Any, checkpoint: PathLike | None) -> None:
    resume, options = resume_of(self), settings.current()
    if resume is None or checkpoint is None:
        original(self, checkpoint)
        return
    with world().operation("load the optimizer and scheduler"), calling_upstream(resume.load), ExitStack() as stack:
        asked, manifest = note_hyperparameters(self), resume.checkpoint.manifest
        saved = resume.checkpoint.details.get("hyperparameters", {})
        if manifest is not None and not saved:
            groups = asked.record([self.optimizer], [])["groups"]
            saved = {"groups": [[earlier_group(each, manifest.arguments, self.args) for each in its] for its in groups]}
        found = stack.enter_context(
            asked.resuming([self.optimizer], [self.lr_scheduler], saved, resume.load.regrouped, resume.step)
        )
        resume.changes |= {name: pair for name, pair in found.items() if pair not in resume.changes.values()}
        if options.load_optimizer and options.load_scheduler:
            original(self, checkpoint)
        elif options.load_optimizer:
            plugin = self.accelerator.state.fsdp_plugin
            _upstream().load_fsdp_optimizer(plugin, self.accelerator, self.optimizer, self.model, checkpoint)
        elif options.load_scheduler:
            self.lr_scheduler.load_state_dict(stock.load_file(resume.checkpoint.view, "scheduler.pt"))


def load_scaler(original: Any, self: Any, checkpoint: PathLike | None) -> None:
    if settings.current().load_optimizer and self.accelerator.scaler is not None:
        original(self, checkpoint)


def load_rng_state(original: Any, self: Any, checkpoint: PathLike | None) -> None:
    resume = resume_of(self)
    if resume is None or resume.load.restore_rng is None:
        original(self, checkpoint)
    else:
        resume.restore_rng()


@as_fsdp2
def load_best_model(original: Any, self: Any) -> None:
    """After a move to another disk, that checkpoint may be only in the bucket."""
    before_loading_the_best(self)
    training, best = training_of(self), locations.location(self.state.best_model_checkpoint)
    mirror = training and training.series.mirror
    if mirror is None or all(world().all_gather(locations.is_folder(best)).values()):
        original(self)
        return
    with swapped(self.state, best_model_checkpoint=str(mirror.url / best.name)):
        original(self)


# Overrides of `_load_from_checkpoint` that take only the path. Under FSDP stock passes the model too, so they were
# written for runs that are not sharded.


@contextmanager
def adapting_own_loaders(trainer: Any) -> Iterator[None]:
    with ExitStack() as stack:
        for kind in type(trainer).__mro__:
            method = vars(kind).get("_load_from_checkpoint")
            if inspect.isfunction(method) and not _takes_the_model(method):
                stack.enter_context(swapped(kind, _load_from_checkpoint=_adapted(method)))
        yield


def _takes_the_model(method: Callable[..., Any]) -> bool:
    try:
        get_signature(method).bind("self", "path", "model")
    except TypeError:
        return False
    return True


def _adapted(method: Callable[..., Any]) -> Callable[..., Any]:
    """To learn by running it whether it calls the inherited one would be to take any error of its own for a no."""
    calls_inherited = "_load_from_checkpoint" in inspect.unwrap(method).__code__.co_names

    @functools.wraps(method)
    def load(self: Any, folder: PathLike, model: Any = None) -> Any:
        return method(self, folder) if calls_inherited else _load_in_its_own_way(method, self, folder)

    return load


@as_fsdp2
def _load_in_its_own_way(method: Callable[..., Any], self: Any, folder: PathLike) -> None:
    """It reads what the subclass's `_save` wrote, where that ran. A part that we saved has the last word."""
    everyone, model, resume = world(), self.model, _resume_from(self, folder)
    with everyone.operation("load a checkpoint"):
        checkpoint = resume.checkpoint if resume else Checkpoint(folder)
        has_part, names = _MODEL in checkpoint.part_names(), checkpoint.view.entries()
        # Of a bucket's checkpoint, only one copy of the weights is downloaded.
        if has_part and (str(_MODEL) in names or isinstance(checkpoint.folder, Url)):
            if unread := [name for name in names if not (layout.is_trainers(name) or layout.is_own_folder(name))]:
                everyone.warn(
                    f"{method.__qualname__} cannot read sharded weights, so they are loaded without it. If it would "
                    f"restore anything from {some(unread)}, make it call the inherited method for the weights."
                )
        else:
            if not has_part:
                _plan_optimizer(self, resume, model)
            everyone.check_in()
            _run_on_shards(method, self, folder)
    if has_part:
        load_model(None, self, folder, model)


def _run_on_shards(method: Callable[..., Any], trainer: Any, folder: PathLike) -> None:
    model = trainer.model
    with (
        patch_environment(FSDP_CPU_RAM_EFFICIENT_LOADING="false"),  # or `from_pretrained` reads on one rank only
        loading_into_shards(all_modules(model)) as match,
        swapped(trainer, model=model),
    ):
        method(trainer, folder)
        if trainer.model is not model:
            model.load_state_dict(trainer.model.state_dict())
    match.enforce(Strictness(f"{folder} does not fit the model", settings.how_to_turn_off("strict"), None))
