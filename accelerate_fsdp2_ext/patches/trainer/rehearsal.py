"""Finding at the start of training, and not at a later save, what cannot be saved and what will not fit the disk."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ... import settings
from ...checkpoint.checkpointer import rehearse_commit, rehearse_part
from ...errors import CheckpointError, LostRankCheckpointError
from ...fs.layout import TRAINER_PREFIX, PartName
from ...ranks import world
from ...state.optimizer import optimizer_state
from ...storage.files import Disks
from ...training import space
from ...training.history import Retention
from ...training.run import Run, Series
from .. import trl
from ..accelerate import parts
from ..detect import is_foreign
from ..native import presented_as_fsdp2


class Rehearsal:
    """An overridden save, which one rank may have alone, may never come to ours. Its failure is only foretold."""

    def __init__(self, trainer: Any, series: Series) -> None:
        self._trainer, self._series = trainer, series
        self._will_save = self._is_save_ours = self._saves_state = False
        self._disks: Disks | None = None

    def before_the_first_step(self) -> None:
        trainer, args, options = self._trainer, self._trainer.args, settings.current()
        is_unattended = options.auto_resume or options.save_every or options.stop_after
        own = (
            bool(args.save_strategy != "no" or args.enable_jit_checkpoint or is_unattended),
            not is_foreign(trainer._save_checkpoint),
            not is_foreign(trainer._save_optimizer_and_scheduler),
        )
        self._will_save, self._is_save_ours, self._saves_state = world().consult(
            own, lambda found: list(map(all, zip(*found.values(), strict=True)))
        )
        self._validate_state()
        if self._will_save:
            trl.warn_of_unknown_rollouts(trainer)
            with self._foretelling():
                self._disks = rehearse_commit(args.output_dir, TRAINER_PREFIX, per_node=args.save_on_each_node)
                self._measure(self._disks)
        self._preallocate_snapshots()

    def on_first_step_end(self) -> None:
        self._validate_state()
        self._preallocate_snapshots()

    def _preallocate_snapshots(self) -> None:
        """Pin the memory of background saves while the first steps run."""
        if self._disks is None or not (self._saves_state and settings.current().async_save):
            return
        checkpointer = Run.of(self._trainer.accelerator).checkpointer
        with presented_as_fsdp2(self._trainer), world().operation("save this run"):
            checkpointer.preallocate(PartName("model"), self._weights(), self._disks)
            checkpointer.preallocate(PartName("optimizer"), self._optimizer_state(), self._disks)

    def _validate_state(self) -> None:
        """Most optimizers make their state in the first step, so this is due before that step and after it."""
        if not (self._will_save and self._saves_state):
            return
        with self._foretelling(), presented_as_fsdp2(self._trainer), world().operation("save this run"):
            is_full = parts.is_full(self._trainer.accelerator.state.fsdp_plugin)
            rehearse_part(PartName("model"), self._weights(), full=is_full)
            rehearse_part(PartName("optimizer"), self._optimizer_state(), full=is_full)

    def _weights(self) -> dict[str, Any]:
        plugin = self._trainer.accelerator.state.fsdp_plugin
        return parts.entries_to_save(self._trainer.model, plugin, adapter_only=True)[0]

    def _optimizer_state(self) -> Any:
        trainer = self._trainer
        if trainer.args.save_only_model:
            return {}
        return optimizer_state(trainer.optimizer, parts.models_of(trainer.accelerator, trainer.model))

    def _measure(self, disks: Disks) -> None:
        trainer = self._trainer
        with presented_as_fsdp2(trainer), world().operation("save this run"):
            # Under FULL_STATE_DICT, Trainer writes the weights twice.
            is_twice = parts.is_full(trainer.accelerator.state.fsdp_plugin) and not trainer.args.save_only_model
            optimizer = None if trainer.args.save_only_model else trainer.optimizer
            state = self._optimizer_state() if self._saves_state else None
            nbytes = space.own_bytes(self._weights(), optimizer, state, disks, copies=1 + is_twice)
            count = most_held(trainer, len(self._series.disk.folders()) if world().leads else 0)
            space.warn_unless_they_fit(self._series.parent, disks, nbytes, count)

    @contextmanager
    def _foretelling(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError as error:
            if self._is_save_ours or isinstance(error, LostRankCheckpointError):
                raise
            self._saves_state = False
            world().warn(
                f"If this Trainer's _save_checkpoint calls the inherited one, its first save will fail. {error}"
            )


def most_held(trainer: Any, there: int) -> int:
    """How many more checkpoints than are `there` the rest of this run keeps on its disk at once."""
    best = ["best"] if trainer.args.metric_for_best_model else []
    retention = Retention(trainer.args.save_total_limit, best, settings.current().keep_every)
    return space.most_held(_planned_saves(trainer), retention, there)


def _planned_saves(trainer: Any) -> Sequence[int]:
    """Those by the clock or by the score cannot be foreseen. There is at least one, at the end."""
    state, strategy = trainer.state, trainer.args.save_strategy
    intervals = {"steps": state.save_steps, "epoch": math.ceil(state.max_steps / max(state.num_train_epochs, 1))}
    every = int(intervals.get(getattr(strategy, "value", strategy)) or state.max_steps)
    first = (state.global_step // every + 1) * every
    return range(first, state.max_steps + every, every)
