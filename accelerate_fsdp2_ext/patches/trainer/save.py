"""Trainer's checkpoints."""

import inspect
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

from transformers import TrainerCallback

from ... import settings
from ...checkpoint.checkpointer import Target
from ...checkpoint.save import Save
from ...fs import layout
from ...fs.paths import PathLike, local_path
from ...ranks import world
from ...state import adapter, rng
from ...state.model import unwrap
from ...swaps import swapped
from ...training.checking import Plan
from ...training.run import Run, Series
from .. import native, trl
from ..accelerate import parts, registered
from ..accelerate.steps import mark_mid_accumulation
from ..cpu_ranks import asks_for_fsdp2
from ..detect import NATIVE, is_checked, is_foreign
from ..table import LOGS_CHECKPOINTS
from . import final_model
from .arguments import pickled_without_secrets, recorded_arguments
from .training import SKIPPED, training_of

# The methods to which Trainer hands the folder.
_WRITERS = ("save_model", "_save", "_save_optimizer_and_scheduler", "_save_scaler", "_save_rng_state")
# The values by which an integration says that it logs no checkpoints.
_NO = (None, False, "false", "end")


def create_accelerator(original: Any, self: Any) -> None:
    if is_checked():  # the script may have changed its arguments since it made them
        Plan.current().redirect(self.args)
    is_ours = asks_for_fsdp2(self.args)
    if is_ours:
        local_path(self.args.output_dir)  # refuses a URL before Trainer makes a folder of that name
    native.meet_on_the_host(self)
    # Stock refuses this option with sharded weights or `load_best_model_at_end`, since it would write none to load.
    with swapped(self.args, save_only_model=False) if is_ours else nullcontext():
        original(self)
    vars(self.accelerator.state).pop(NATIVE, None)  # an earlier Trainer's


def save_model(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
    if vars(self).get(SKIPPED):
        return
    with pickled_without_secrets(self.args):
        final_model.save_model(original, self, *args, **kwargs)


@native.as_fsdp2
def save_checkpoint(original: Any, self: Any, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
    if vars(self).get(SKIPPED):
        return
    run, step, options = Run.of(self.accelerator), self.state.global_step, self.args
    run_dir, in_background = self._get_output_dir(trial=trial), settings.current().async_save
    series = run.series(local_path(run_dir), layout.TRAINER_PREFIX)
    series.connect("" if trial is None else series.parent.name)
    series.prepare(f"{series.prefix}{step}")
    training = training_of(self)
    is_planned = training is None or not training.is_saving_unplanned
    target = Target(
        os.path.join(run_dir, f"{series.prefix}{step}"),
        f"save step {step}",
        mesh=native.mesh_of(self.accelerator),
        per_node=options.save_on_each_node,
        in_background=in_background,
        runs_foreign_code=is_foreign(original) or _shows_the_folder(self, in_background=in_background),
        series=series.prefix,
    )

    is_read_at_once = False

    def fill(save: Save) -> None:
        nonlocal is_read_at_once
        if in_background and save.runs_foreign_code:
            is_read_at_once = world().consult(_logs_checkpoints(self), lambda found: any(found.values()))
        mark_mid_accumulation(save, self.accelerator)
        with _pointed_at(save, self), _recording_the_best(save, self, run_dir, series, is_planned=is_planned):
            original(self, model, trial, *args, **kwargs)
        _add_own_state(save, self)
        save.fields |= {"step": step, "arguments": recorded_arguments(options) | native.layout_of(self.accelerator)}
        series.add(save, options.save_total_limit, self.state.best_model_checkpoint, is_planned=is_planned)

    run.checkpointer.save(target, fill)
    if training is not None:
        training.saved_step = step
    is_pushed = options.push_to_hub and options.hub_strategy != "end"
    if is_pushed or is_read_at_once:
        run.checkpointer.wait()
    if is_pushed:
        _push(self, target.folder)


def _logs_checkpoints(trainer: Any) -> bool:
    """Whether an integration may read the checkpoint in its `on_save`. Only a user's own can call `wait_for_saves`."""
    for callback in trainer.callback_handler.callbacks:
        shipped = (kind for kind in type(callback).__mro__ if kind.__module__.startswith(("transformers.", "trl.")))
        hooks = (inspect.unwrap(vars(kind)["on_save"]) for kind in shipped if "on_save" in vars(kind))
        switches = [getattr(callback, name) for name in LOGS_CHECKPOINTS if hasattr(callback, name)]
        is_off = bool(switches) and all(each in _NO for each in switches)
        if not is_off and any(hook.__code__.co_names for hook in hooks):  # a hook that uses no name does nothing
            return True
    return False


def _push(trainer: Any, checkpoint: PathLike) -> None:
    """Stock copies the model from the checkpoint to `output_dir`, and uploads that. Shards are no model to copy."""
    if not final_model.checkpoints_hold_the_model(trainer):
        last = getattr(trainer, "push_in_progress", None)
        if not world().broadcast(trainer.args.hub_always_push or last is None or last.is_done()):
            return  # as stock does, which by the time of its own look might send the last push's weights again
        with rng.preserved():  # the checkpoint's random state has been taken
            trainer.save_model(trainer.args.output_dir, _internal_call=True)
    with pickled_without_secrets(trainer.args):
        trainer._push_from_checkpoint(checkpoint)


def _shows_the_folder(trainer: Any, *, in_background: bool) -> bool:
    """Whether other code than upstream's works in the checkpoint's folder before the commit."""
    upstream = sys.modules["transformers.trainer"]
    functions = [*(getattr(trainer, name) for name in _WRITERS), upstream.save_fsdp_model, upstream.save_fsdp_optimizer]
    functions.append(getattr(final_model.processor_of(trainer), "save_pretrained", None))
    if parts.is_full(trainer.accelerator.state.fsdp_plugin):
        functions.append(getattr(unwrap(trainer.model), "save_pretrained", None))
    # In the background, the commit may come after these have run.
    hooks = (getattr(each.on_save, "__func__", None) for each in trainer.callback_handler.callbacks)
    is_read_early = is_foreign(trainer._save_checkpoint) or any(each is not TrainerCallback.on_save for each in hooks)
    return is_foreign(*functions) or (in_background and is_read_early)


@contextmanager
def _pointed_at(save: Save, trainer: Any) -> Iterator[None]:
    """Within the block, stock saves into our folder with one writer to a file, and neither rotates nor uploads."""

    postponed: list[Any] = []

    def store_flos(call: Any = trainer.store_flos) -> None:
        postponed.append(call)

    def save_model(*given: Any, call: Any = trainer.save_model, **named: Any) -> None:
        """Stock uses the training group just before and just after this. Both then follow one check-in."""
        call(*given, **named)
        world().check_in()
        while postponed:
            postponed.pop()()

    with ExitStack() as stack:
        stack.enter_context(swapped(trainer, save_model=save_model, _push_from_checkpoint=lambda folder: None))
        if save.runs_foreign_code:
            world().check_in()
        else:
            stack.enter_context(swapped(trainer, store_flos=store_flos))
        stack.enter_context(swapped(sys.modules["transformers.trainer"], rotate_checkpoints=lambda *_, **__: None))
        if save.folder != save.target:
            stack.enter_context(swapped(trainer, _get_output_dir=lambda trial: str(save.folder.parent)))
        if not save.disks.leads:
            stack.enter_context(swapped(trainer.args, save_on_each_node=False))
        yield


def _add_own_state(save: Save, trainer: Any) -> None:
    """What stock leaves out."""
    everyone, plugin = world(), trainer.accelerator.state.fsdp_plugin
    if trainer.args.save_only_model:
        if not final_model.checkpoints_hold_the_model(trainer) or adapter.is_peft(trainer.model):
            upstream = sys.modules["transformers.trainer"]
            upstream.save_fsdp_model(plugin, trainer.accelerator, trainer.model, save.folder, adapter_only=True)
        return
    save.own_files.append(layout.trainer_rng_file(everyone.rank, everyone.size))
    asked = Run.of(trainer.accelerator).hyperparameters
    save.details["hyperparameters"] = asked.record([trainer.optimizer], [trainer.lr_scheduler])
    for name, owner in registered.owners_of(trainer.accelerator).items():
        registered.collect(save, name, owner)
    trl_states = {name: owner.state_dict() for name, owner in trl.owners_of(trainer).items()}
    registered.add_collected(save, trainer.accelerator, trl_states)
    if (training := training_of(trainer)) is not None:
        save.add_record("progress", training.record())
    save.add_record("rng", rng.capture())


@contextmanager
def _recording_the_best(save: Save, trainer: Any, run_dir: str, series: Series, *, is_planned: bool) -> Iterator[None]:
    """Stock takes any folder of the best step: in our workspace, of another run, or one that a stop has caused."""
    state = trainer.state
    before = state.best_model_checkpoint
    try:
        yield
    finally:
        recorded, state.best_model_checkpoint = state.best_model_checkpoint, before
    best = state.best_global_step if trainer.args.save_strategy != "no" else None
    if best and ((is_planned and best == state.global_step) or series.has_planned(best)):
        state.best_model_checkpoint = os.path.join(run_dir, f"{series.prefix}{best}")
    if save.disks.leads and state.best_model_checkpoint != recorded:
        state.save_to_json(str(save.folder / layout.TRAINER_STATE))
