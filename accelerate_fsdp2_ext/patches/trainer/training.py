"""One call of `Trainer.train`: where it starts, what it adds to a checkpoint, and its unplanned saves and stops."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from transformers import TrainerCallback
from transformers.trainer_utils import has_length

from ... import settings
from ...checkpoint.process import RUINED, process
from ...errors import CheckpointError
from ...fs import locations
from ...fs.layout import TRAINER_PREFIX, record_folder
from ...fs.paths import local_path
from ...log import logger
from ...ranks import world
from ...state.held_generators import HeldGenerators
from ...state.hyperparameters import Hyperparameters
from ...supervision import is_supervised
from ...swaps import swapped
from ...training.decisions import SIGTERM, TIME, Decider
from ...training.run import Run
from ..accelerate import loaders
from .arguments import INTERVALS
from .rehearsal import Rehearsal
from .resume import TrainerResume
from .steps import dropping_batches, recording

# The attribute under which a Trainer has its `Training`.
TRAINING = "_fsdp2_ext_training"
# The one that says whether it must write nothing: its last `train()` came after a stop, or was ruined.
SKIPPED = "_fsdp2_ext_skipped"
_CAUSES = {
    SIGTERM: "of SIGTERM",
    TIME: "the time that stop_after allows is nearly up",
    RUINED: "the run is ruined. A restart goes on from its newest sound checkpoint",
}
_TOTALS = ("_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step")


class Training(TrainerCallback):
    """It is the first of the Trainer's callbacks for as long as the call lasts."""

    def __init__(self, trainer: Any, given: Any, *, is_trial: bool) -> None:
        """`given` is the argument `resume_from_checkpoint`. The trials of a search share one `output_dir`."""
        self._trainer, self.run = trainer, Run.of(trainer.accelerator)
        # After a stop, a later stage of the script would train on from unfinished weights, and a restart from there.
        self.is_skipped = vars(trainer)[SKIPPED] = process.stop is not None
        self.is_unattended = settings.current().auto_resume and not is_trial and not self.is_skipped
        self.series = self.run.series(local_path(trainer.args.output_dir), TRAINER_PREFIX)
        process.scratch = self.series.parent
        if self.is_unattended:
            given = given or trainer.args.resume_from_checkpoint
            _refuse_partial_checkpoints(trainer.args)
        if self.is_skipped:
            world().warn("An earlier stage was stopped before its end, so this Trainer neither trains nor saves.")
        elif not is_trial:
            self.series.connect(afresh=True)
        self.resume = None if self.is_skipped else self._open(given)
        # What the script has named, if the run starts from something else.
        self.passed_over = None if self.is_skipped else self._passed_over(given)
        self._until_the_first_epoch, self._until_the_steps_end = ExitStack(), ExitStack()
        self._skip_steps = settings.current().skip_steps
        self.is_saving_unplanned = False
        self.loader: Any = None
        self.epoch, self.has_epoch_ended = 0, False
        # The last step's grad norm and learning rate, which the end of an epoch may log.
        self.last_step: tuple[Any, Any] = (None, None)
        self.saved_step: int | None = None
        self.decider: Decider | None = None
        self._rehearsal = Rehearsal(trainer, self.series)
        self.is_preempted = self._saved_its_stop = False

    @property
    def is_over(self) -> bool:
        return self.is_skipped or (self.resume is not None and self.resume.is_over)

    def _open(self, given: Any) -> TrainerResume | None:
        series = self.series
        named = given if given and given is not True else None
        if named is not None and self._stands_for_the_newest(named):
            given, named = True, None
        start, resume = None if named is None else series.describe_start(named), None
        if self.is_unattended or given is True:
            self._refuse_anothers_places(is_asked=bool(given))
            resume = series.open_newest(lambda path: TrainerResume(self._trainer, path), start)
        if resume is not None:
            resume.is_restart, start = self.is_unattended, start or resume.checkpoint.start
        elif named is not None:
            resume = series.open_named(lambda path: TrainerResume(self._trainer, path), named)
        if resume is None:
            series.start_afresh()
        else:
            series.go_on_from(resume.checkpoint, resume.step, start)
        if resume is None and series.mirror is not None and series.mirror.seen:
            world().warn(
                f"{series.mirror.url} holds checkpoints, and this run starts afresh. It will take their place once it "
                "has come as far. To go on from them, pass resume_from_checkpoint=True or set FSDP2_EXT_AUTO_RESUME=1."
            )
        return resume

    def _stands_for_the_newest(self, named: Any) -> bool:
        is_own_last = any(named is each for each in process.last_checkpoints) and self.series.holds(named)
        if any(world().all_gather(is_own_last).values()):
            return True
        return self.is_unattended and self.series.is_a_blind_pick(named)

    def _passed_over(self, given: Any) -> Any:
        if not given or given is True:
            return None
        if self.resume is not None and locations.is_same(self.resume.checkpoint.folder, locations.location(given)):
            return None
        taken = "starts afresh" if self.resume is None else f"resumes from {self.resume.checkpoint.folder}"
        advice = " To go back to a checkpoint under auto_resume, use fsdp2-ext rollback." * (self.resume is not None)
        world().warn(f"This run {taken}, and not from {given}, which it was given.{advice}")
        return given

    def _refuse_anothers_places(self, *, is_asked: bool) -> None:
        """This Trainer would take a finished one's checkpoint for its own, and take no step."""
        for place in self.series.places:
            folder, run = process.finished.get(place, (self.series.parent, self.run.token))
            if run is not self.run.token and not (is_asked and folder == self.series.parent):
                way_out = "an output_dir" if place == self.series.parent else "a prefix, with configure(remote=...),"
                raise CheckpointError(
                    f"An earlier Trainer of this script has finished its run in {place}, which this one would resume. "
                    f"Give each Trainer {way_out} of its own."
                )

    # Trainer's events

    def on_train_begin(self, *event: Any, **details: Any) -> None:
        note_hyperparameters(self._trainer)

    def on_epoch_begin(self, *event: Any, **details: Any) -> None:
        self._until_the_first_epoch.close()
        if self.resume is not None and self.resume.entry is not None and not self.resume.entry.is_within_epoch:
            self.resume.restore_rng()

    def on_step_begin(self, *event: Any, **details: Any) -> None:
        step = self._trainer.state.global_step + 1
        if any(step in each for each in self._skip_steps):
            self._until_the_steps_end.enter_context(dropping_batches(self._trainer))
            if world().leads:
                logger.info(f"step {step} drops its batches, as skip_steps asks")

    def on_step_end(self, *event: Any, **details: Any) -> None:
        self._until_the_steps_end.close()

    def on_epoch_end(self, *event: Any, **details: Any) -> None:
        self._until_the_steps_end.close()
        self.has_epoch_ended = True

    def begin(self) -> None:
        """Once all callbacks have seen `on_train_begin`."""
        trainer, args = self._trainer, self._trainer.args
        if self.resume is not None:
            self.resume.finish()
            self.series.catch_up(args.save_total_limit, filter(None, [trainer.state.best_model_checkpoint]))
        if self.is_skipped or (self.resume is not None and self.resume.is_restart):  # the run has had that evaluation
            self._until_the_first_epoch.enter_context(swapped(args, eval_on_start=False))
        elif self.resume is not None and args.eval_on_start:  # which must not use up an early stop's patience
            self._until_the_first_epoch.callback(self.resume.restore_callbacks)
        if self.is_skipped:
            return
        if not self.is_over:
            self._rehearsal.before_the_first_step()
        resume, record = self.resume, self.run.record
        changed = [name for name in resume.changes if name not in INTERVALS] if resume else []
        record.start(resume.load if resume else None, changed, record_folder(self.series.parent, self.series.prefix))
        if not self.is_over:
            record.begin(may_write=bool(self.series.disk.folders()))
        folder = args.output_dir if args.should_save else None
        self.decider = Decider("trainer", folder, heeds_sigterm=args.enable_jit_checkpoint)
        self.run.checkpointer.listeners.add(self.decider)

    @contextmanager
    def taking_steps(self, epoch: int, loader: Any) -> Iterator[None]:
        self.epoch, self.loader, self.has_epoch_ended = epoch, loader, False
        self.restore_totals()
        with recording(self._trainer, self.run.record), self._until_the_steps_end:
            yield

    def restore_totals(self) -> None:
        self.last_step = (self.resume and self.resume.restore_totals()) or self.last_step

    def note_step(self, grad_norm: Any, learning_rate: Any) -> None:
        """Before the step is logged, evaluated and saved."""
        self.last_step = grad_norm, learning_rate
        if self._trainer.state.global_step == 1 and not self.has_epoch_ended:
            self._rehearsal.on_first_step_end()

    def act_on_decision(self, trial: Any) -> None:
        if self.decider is None:
            return
        trainer = self._trainer
        self.run.record.look()
        decision, is_last = self.decider.after_step(), trainer.control.should_training_stop
        process.stop = process.stop or (None if is_last else decision.stop)
        if decision.save and not (is_last and decision.stop):
            self.save_unless_saved(trial)
        if is_last:
            self.decider.stop = None
        elif decision.stop:
            trainer.control.should_training_stop = self.is_preempted = True
            world().warn(f"Stopping after step {trainer.state.global_step} because {_CAUSES[decision.stop]}.")

    def end(self) -> None:
        """The last checkpoint is what tells a restart that there is nothing to do, and gives it the final weights."""
        self._until_the_first_epoch.close()
        self.restore_totals()
        if self.resume is not None and self.is_over:
            self.resume.restore_rng()  # for the rest of the script
        if self.is_unattended and not (self.is_preempted or self.is_over):
            state = self._trainer.state
            self._trainer.control.should_training_stop = True
            if state.global_step < state.max_steps and not self._saved_its_stop:
                self.saved_step = None
            with self.series.holding_uploads_back():
                self.save_unless_saved(None)
        self.run.record.flush()
        process.stop_if_ruined()
        if process.stop == RUINED and not self.is_skipped:
            world().warn("No final model is written of a ruined run.")
            vars(self._trainer)[SKIPPED] = self.is_preempted = True
        if not (self.is_preempted or self.is_skipped):
            process.finished |= dict.fromkeys(self.series.places, (self.series.parent, self.run.token))
        if process.stop is not None and is_supervised():  # before `on_train_end`, which may write a final model too
            vars(self._trainer)[SKIPPED] = True
            process.leave()

    def close(self) -> None:
        self.run.record.close()
        self._until_the_first_epoch.close()
        if self.decider is not None:
            self.run.checkpointer.listeners.discard(self.decider)
        self.run.checkpointer.close()

    # Saving

    def save_unless_saved(self, trial: Any) -> None:
        trainer = self._trainer
        if self.saved_step != trainer.state.global_step:
            self.is_saving_unplanned = True
            try:
                trainer._save_checkpoint(trainer.model_wrapped, trial)
            finally:
                self.is_saving_unplanned = False
            trainer.control = trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)
        elif self.decider is not None:
            self.decider.on_earlier_save()

    def record(self) -> dict[str, Any]:
        """What a resume needs beyond `TrainerState`."""
        trainer, cursor, (grad_norm, learning_rate) = self._trainer, loaders.cursor_of(self.loader), self.last_step
        this = cursor and cursor.current
        at_length = this and has_length(self.loader) and this.consumed >= len(self.loader)
        evaluation = {key: loaders.position(each) for key, each in getattr(trainer, "_eval_dataloaders", {}).items()}
        state, control = trainer.state, trainer.control
        self._saved_its_stop = control.should_training_stop and state.global_step < state.max_steps
        return {
            "has_stopped_early": self._saved_its_stop,
            "step": state.global_step,
            "step_offset": self.resume.step_offset if self.resume else 0,
            "epoch": self.epoch,
            "accumulation": trainer.args.gradient_accumulation_steps,
            "is_data_used_up": bool(this and (this.exhausted or at_length or control.should_epoch_stop)),
            "has_epoch_ended": self.has_epoch_ended,
            "train": loaders.position(self.loader) if this else None,
            "eval": (self.resume.eval_positions if self.resume else {}) | evaluation,
            "eval_rng": HeldGenerators(dataset=trainer.eval_dataset).capture(),
            "loss": trainer._tr_loss,
            "totals": {name: getattr(trainer, name) for name in _TOTALS if hasattr(trainer, name)},
            "last_step": (grad_norm.item() if torch.is_tensor(grad_norm) else grad_norm, learning_rate),
        }


class LookingForRequests(TrainerCallback):
    """The last of the callbacks, so that a save which another asks for as a step begins follows that very step."""

    def __init__(self, training: Training) -> None:
        self._training = training

    def on_step_begin(self, *event: Any, **details: Any) -> None:
        if self._training.decider is not None:
            self._training.decider.look()


def training_of(trainer: Any) -> Training | None:
    return vars(trainer).get(TRAINING)


def resume_of(trainer: Any) -> TrainerResume | None:
    return training.resume if (training := training_of(trainer)) else None


def note_hyperparameters(trainer: Any) -> Hyperparameters:
    asked = Run.of(trainer.accelerator).hyperparameters
    asked.note([trainer.optimizer], [trainer.lr_scheduler], has_trained=False)
    return asked


def _refuse_partial_checkpoints(args: Any) -> None:
    options = settings.current()
    if args.save_only_model and (options.load_optimizer or options.load_scheduler or options.load_rng):
        raise CheckpointError("auto_resume needs whole checkpoints to restart from. Turn save_only_model off.")
