"""Following backward passes and optimizer steps, to number a save or a recorded step, and to know a save between."""

from dataclasses import dataclass
from typing import Any

import torch

from ... import compat
from ...checkpoint.resume import Resume
from ...checkpoint.save import Save
from ...ranks import world
from ...state import base_model
from ...state.infinities import InitialInfinities
from ...training.checking import Plan
from ...training.run import Run
from ..detect import is_checked

_KEY = "_fsdp2_ext_steps"
_INFINITIES_KEY = "_fsdp2_ext_infinities"
# The detail that marks a save between a backward pass and its optimizer step.
_MID_ACCUMULATION = "is_mid_accumulation"


@dataclass
class StepCount:
    taken: int = 0
    # With several optimizers, the steps that count are those of the first to take one.
    counted_optimizer: int | None = None
    has_unapplied_backward: bool = False
    # A parameter that had a gradient after that backward. None under `no_sync`, where FSDP keeps them out of sight.
    witness: torch.Tensor | None = None


def steps_of(accelerator: Any) -> StepCount:
    """Kept in accelerate's gradient state, the one object that an accelerator and its optimizers share."""
    return vars(accelerator.gradient_state).setdefault(_KEY, StepCount())


def get_initial_infinities(owner: Any) -> InitialInfinities:
    """Return the record of an accelerator's run. `owner` is that accelerator, or one of its optimizers."""
    return vars(owner.gradient_state).setdefault(_INFINITIES_KEY, InitialInfinities())


def restart_count(accelerator: Any, taken: int = 0) -> None:
    vars(accelerator.gradient_state)[_KEY] = StepCount(taken)


def drop_unapplied_gradients(accelerator: Any) -> None:
    """Gradients from before a load must not reach the first step after it."""
    if steps_of(accelerator).has_unapplied_backward:
        for model in accelerator._models:
            compat.drop_unreduced_gradients(model)
            model.zero_grad()


def backward(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    if is_checked() and not Run.of(self).record.listeners:
        Plan.current().refuse("The command trains in a loop of its own, and only a Trainer can be checked.")
    result = original(self, *args, **kwargs)
    for model in self._models:
        base_model.remember_base(model)  # if it was on the meta device when it was prepared
    get_initial_infinities(self).record_weights(self._models)
    steps = steps_of(self)
    trained = (each for optimizer in self._optimizers for group in optimizer.param_groups for each in group["params"])
    steps.has_unapplied_backward = bool(self._optimizers)
    steps.witness = next((parameter for parameter in trained if parameter.grad is not None), None)
    return result


def step(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(self, *args, **kwargs)
    get_initial_infinities(self).record_new_state(self)
    steps = steps_of(self)
    if self.gradient_state.sync_gradients:
        steps.counted_optimizer = steps.counted_optimizer or id(self)
        steps.taken += steps.counted_optimizer == id(self)
        steps.has_unapplied_backward, steps.witness = False, None
    return result


def mark_mid_accumulation(save: Save, accelerator: Any) -> None:
    """Record in the manifest that gradients have not been applied yet, since no checkpoint contains them."""
    steps = steps_of(accelerator)
    were_discarded = steps.witness is not None and steps.witness.grad is None
    if steps.has_unapplied_backward and not were_discarded:
        save.details[_MID_ACCUMULATION] = True


def note_resume(accelerator: Any, resume: Resume) -> None:
    """Call this once the model and the optimizer have been loaded from a checkpoint."""
    checkpoint = resume.checkpoint
    if not checkpoint.ruin:
        infinities = get_initial_infinities(accelerator)
        infinities.reset()
        infinities.record_weights(accelerator._models)
        for optimizer in accelerator._optimizers:
            infinities.record_new_state(optimizer)
    if checkpoint.details.get(_MID_ACCUMULATION):
        world().warn(
            f"{checkpoint.folder} was saved in the middle of gradient accumulation and lacks the gradients so far, so "
            "the resume is not bitwise. Save after optimizer.step(), when accelerator.sync_gradients is true."
        )


def record_step(accelerator: Any, batch: Any, loss: Any) -> None:
    """Let a plain loop's resumes check themselves, as Trainer's do. Every rank calls this after each `backward`.

    It notes a hash of both beside the latest checkpoint, and waits neither for the device nor for another rank. After
    a kill and `load_state`, the steps that are taken again are compared, and rank 0 logs whether they agree.
    With `verify_resume=False` it does nothing.

    Args:
        accelerator: The one that saves and loads the run.
        batch: Tensors, arrays, text and numbers, in any lists and dicts.
        loss: This rank's.

    Example:
        >>> accelerator.backward(loss)
        >>> accelerate_fsdp2_ext.record_step(accelerator, batch, loss)
    """
    record, steps = Run.of(accelerator).record, steps_of(accelerator)
    step = steps.taken + steps.has_unapplied_backward
    record.add(step, record.digest(batch), loss, is_last=accelerator.sync_gradients)
