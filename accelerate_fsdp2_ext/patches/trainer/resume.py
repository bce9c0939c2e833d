"""A Trainer's resume: opening the checkpoint, and entering the loop where the saved run stood."""

import copy
import json
import math
import os
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import has_length

from ...errors import some
from ...fs import layout, locations
from ...fs.paths import PathLike, local_path
from ...fs.store import read_file
from ...ranks import world
from ...state.held_generators import HeldGenerators
from ...state.hyperparameters import Changes
from ...training.changes import differences, warn_of_changes
from ...training.run import Run, Series
from .. import trl
from ..accelerate import loaders, parts, registered
from ..accelerate.steps import note_resume
from ..detect import is_foreign
from ..native import layout_of
from .arguments import INTERVALS, arguments_that_matter, restored_arguments, without_secrets

# The methods to which Trainer hands the folder.
_READERS = ("_load_from_checkpoint", "_load_optimizer_and_scheduler", "_load_scaler", "_load_rng_state")


@dataclass
class LoopEntry:
    """Where a resumed run enters the epoch loop."""

    epoch: int
    batches: int = 0
    # The epoch's batches are used up, but its evaluation and callbacks have not run.
    only_epoch_end: bool = False
    # Whether the epoch had begun before the save.
    is_within_epoch: bool = True
    # The samples of the epoch that have been used.
    samples: int = 0
    # The batches of the epoch, if a change of the batch size has made that another number than the loader's length.
    length: int | None = None


class TrainerResume:
    """The methods stand in the order in which Trainer comes to them."""

    def __init__(self, trainer: Any, path: PathLike) -> None:
        """A collective, which verifies the checkpoint and changes nothing."""
        everyone, self._trainer = world(), trainer
        self.load = parts.open_run(
            Run.of(trainer.accelerator).checkpointer,
            path,
            trainer.accelerator,
            models=1,
            optimizers=1,
            schedulers=["scheduler.pt"],
            stock_rng_file=layout.trainer_rng_file(everyone.rank, everyone.size),
            runs_foreign_code=is_foreign(*(getattr(trainer, name) for name in _READERS)),
        )
        self.checkpoint = self.load.checkpoint
        with everyone.operation("read the trainer's state"):
            self.step: int = self.checkpoint.trainer_state()["global_step"]
        self.changes = self._changed_arguments()
        # What `Training.record` saved. A checkpoint of stock's or of `save_state` has none.
        self.progress = self.load.progress if "step" in (self.load.progress or {}) else None
        self.entry: LoopEntry | None = None
        # Steps taken beyond what the position in the data accounts for, after a change of the global batch size.
        self.step_offset = 0
        # Evaluation loaders with persistent workers outlive an evaluation, and so does their random state.
        self.eval_positions: dict[str, Any] = {}
        # Whether `auto_resume` has found this checkpoint, and whether its run had taken its last step.
        self.is_restart = self.is_over = False
        self._is_rng_restored = self._are_totals_restored = False
        # Stock forgets this path if no folder is there any more.
        self._recorded_best: str | None = None

    def _changed_arguments(self) -> Changes:
        if (manifest := self.checkpoint.manifest) is None:
            return {}
        args, sharding = self._trainer.args, layout_of(self._trainer.accelerator)
        saved = without_secrets(manifest.arguments, type(args))
        saved |= {name: manifest.arguments[name] for name in sharding if name in saved}
        return differences(saved, arguments_that_matter(args) | sharding)

    def read_state(self, file: str) -> dict[str, Any]:
        """The fields of `TrainerState`."""
        saved, changes = json.loads(read_file(Path(file))), self.changes  # as bytes, json copes with a byte-order mark
        # The Trainer's present state has been worked out from the script's arguments.
        saved |= {name: getattr(self._trainer.state, name) for name in INTERVALS if name in changes}
        criteria = [changes[name] for name in ("metric_for_best_model", "greater_is_better") if name in changes]
        if any(None not in pair and len({str(each).removeprefix("eval_") for each in pair}) > 1 for pair in criteria):
            saved |= dict.fromkeys(("best_metric", "best_global_step", "best_model_checkpoint"))
        self._recorded_best = saved.get("best_model_checkpoint")
        return saved

    def find_entry(self, loader: Any, steps_per_epoch: int) -> None:
        """Stock derives the position from the step, which holds only while every epoch has the same steps."""
        progress, cursor, args = self.progress, loaders.cursor_of(loader), self._trainer.args
        if progress is None or cursor is None or args.ignore_data_skip:
            return
        if not loaders.accepts(loader, progress["train"], self._course_on_other_data(steps_per_epoch)):
            return
        saved, accumulation = progress["train"]["pass"], args.gradient_accumulation_steps
        global_batch = cursor.split.samples_per_step * accumulation
        has_changed = global_batch != saved["samples_per_step"] * progress["accumulation"]
        steps_left = 0
        if not progress["is_data_used_up"]:
            seen = saved.get("shift", 0) + saved["consumed"] * saved["samples_per_step"]
            samples = cursor.nearest_place(seen, global_batch)
            steps = samples // global_batch if has_length(loader) else saved["consumed"] // progress["accumulation"]
            self.entry = LoopEntry(progress["epoch"], steps * accumulation, samples=samples)
            steps_left = steps_per_epoch - steps
            if has_length(loader) and samples % global_batch:
                left = cursor.batches_after(samples, loader)
                self.entry.length, steps_left = self.entry.batches + left, math.ceil(left / accumulation)
        elif progress["has_epoch_ended"]:
            self.entry = LoopEntry(progress["epoch"] + 1, is_within_epoch=False)
        else:
            self.entry = LoopEntry(progress["epoch"], only_epoch_end=True)
        self.step_offset = progress["step_offset"]
        if has_changed and has_length(loader):
            self.step_offset = progress["step"] + steps_left - (progress["epoch"] + 1) * steps_per_epoch
        self.eval_positions = dict(progress["eval"])

    def _course_on_other_data(self, steps_per_epoch: int) -> str:
        args, (epochs, steps) = self._trainer.args, divmod(self.step, steps_per_epoch)
        counted = f"Trainer counts the {self.step} steps so far as if they had been on the new data"
        if args.max_steps <= 0 and self.step >= math.ceil(args.num_train_epochs * steps_per_epoch):
            return f"{counted}, so none is left to take. To train on, raise num_train_epochs or set max_steps."
        if not steps:
            return f"{counted}, so it goes on with the first batch of epoch {epochs + 1}."
        return (
            f"{counted}, so it skips the first {steps * args.gradient_accumulation_steps} batches of epoch "
            f"{epochs + 1}. To begin that epoch at its first batch, pass ignore_data_skip=True."
        )

    def find_best_again(self, series: Series) -> None:
        """The recorded path is that of the run's folder before it was moved or copied."""
        state, output_dir, home = self._trainer.state, self._trainer.args.output_dir, self.checkpoint.folder.parent
        if not (recorded := self._recorded_best):
            return
        name = Path(recorded).name  # the best score may be of a later step that was not saved
        candidates = (os.path.join(output_dir, name), str(home / name), recorded)
        if series.mirror is not None and home in (series.mirror.url, series.parent) and series.is_in_the_bucket(name):
            state.best_model_checkpoint = candidates[0]
            return
        is_in_output = home == local_path(output_dir)
        found = (each for each in candidates[not is_in_output :] if each)
        state.best_model_checkpoint = next(
            (each for each in found if locations.is_folder(locations.location(each))), None
        )

    def place_in_loop(self, max_steps: int, steps_per_epoch: int, epochs: int) -> tuple[int, int] | None:
        """The first epoch and the batches to skip in it, or None to leave that to stock."""
        # `auto_find_batch_size` enters the loop more than once.
        self._is_rng_restored = self._are_totals_restored = False
        progress = self.progress
        has_stopped = self.is_restart and progress is not None and progress.get("has_stopped_early", False)
        self.is_over = has_stopped or self._trainer.state.global_step >= max_steps
        if self.is_over:
            if progress is None or progress["has_epoch_ended"]:
                self.entry = None
                return epochs, 0
            self.entry = LoopEntry(progress["epoch"], only_epoch_end=True)
        if self.entry is None:
            return None
        whole_epoch = steps_per_epoch * self._trainer.args.gradient_accumulation_steps
        return self.entry.epoch, whole_epoch if self.entry.only_epoch_end else self.entry.batches

    def restore_callbacks(self) -> None:
        """Stock restores them only on request, and then builds them anew from the checkpoint's arguments."""
        trainer, by_class = self._trainer, defaultdict(list)
        for callback in trainer.callback_handler.callbacks:
            if isinstance(callback, ExportableState):
                by_class[type(callback).__name__].append(callback)
        for name, callbacks in by_class.items():
            # A save expects the name to be there.
            states = trainer.state.stateful_callbacks.setdefault(
                name, [] if len(callbacks) > 1 else callbacks[0].state()
            )
            if trainer.args.restore_callback_states_from_checkpoint:
                continue
            # For several callbacks of one class, each save appends to a list.
            latest = states[-len(callbacks) :] if isinstance(states, list) else [states]
            for callback, state in zip(callbacks, latest, strict=False):
                for attribute, value in state.get("attributes", {}).items():
                    if attribute not in state.get("args", {}):
                        setattr(callback, attribute, copy.deepcopy(value))

    def finish(self) -> None:
        """After the callbacks' `on_train_begin`, where they register their objects and start their counters."""
        self.restore_callbacks()
        self._load_objects()
        note_resume(self._trainer.accelerator, self.load)
        trl.apply_changes(self._trainer, self.changes)
        warn_of_changes(self.checkpoint, self.changes, [self._trainer.model], restored_arguments())
        self.load.finish(is_read_later=True)

    def _load_objects(self) -> None:
        """Stock's Trainer neither saves nor loads them, so a checkpoint may well have none."""
        load, everyone, accelerator = self.load, world(), self._trainer.accelerator
        users = registered.owners_of(accelerator)
        owners, manifest = users | trl.owners_of(self._trainer), self.checkpoint.manifest
        saved: list[str] = []
        if manifest is not None and manifest.objects is not None:
            with everyone.operation("load the registered objects"):
                saved = list(load.open_part(layout.OBJECTS).tree)
                if count := sum(map(str.isdigit, saved)):
                    registered.check_count(load, count, accelerator)
                registered.plan(load, owners, accelerator)
                states = load.read_objects()
                for name in list(states):
                    everyone.check_in()
                    owners[name].load_state_dict(states.pop(name))
        names = {name: type(owner).__name__ if name in users else name for name, owner in owners.items()}
        if lacking := [shown for name, shown in names.items() if name not in saved]:
            everyone.warn(f"{self.checkpoint.folder} holds no state for {some(lacking)}, which start afresh.")

    def restore_rng(self) -> None:
        if self.load.restore_rng is not None and not self._is_rng_restored:
            self.load.restore_rng()
            self._is_rng_restored = True

    def restore_totals(self) -> tuple[Any, Any] | None:
        """The first time, returns the last step's grad norm and learning rate."""
        trainer, progress = self._trainer, self.progress
        if progress is None or self._are_totals_restored:
            return None
        trainer._tr_loss.copy_(progress["loss"])
        vars(trainer).update({name: value for name, value in progress["totals"].items() if hasattr(trainer, name)})
        self._are_totals_restored = True
        return progress["last_step"]

    def enter_epoch(self, loader: Any) -> int | None:
        """Returns the number of the epoch's batches, if that is not the loader's length."""
        entry, self.entry = self.entry, None
        if entry is None or self.progress is None:
            return None
        if loaders.accepts(loader, self.progress["train"]):
            cursor = loaders.restore(loader, self.progress["train"])
            cursor.checks_first_batch = not Run.of(self._trainer.accelerator).record.will_compare
            if not entry.is_within_epoch:
                cursor.interrupted = None
            elif not entry.only_epoch_end:
                cursor.rebase(entry.batches, entry.samples)
        HeldGenerators(dataset=self._trainer.eval_dataset).restore(self.progress.get("eval_rng", {}))
        self.restore_rng()
        self._trainer.control.should_training_stop = self.is_over
        return entry.length

    def restore_eval_loader(self, loader: Any, key: Any) -> None:
        state = self.eval_positions.pop(key, None)
        if state is not None and loaders.accepts(loader, state, "Its workers' random state starts afresh."):
            loaders.restore(loader, state).interrupted = None
