"""The state that TRL's trainers keep besides the model: its checkpointing, and the update of the reference model.

TRL is never imported here. Its names are in `table.py`, and each trainer has some of them.
"""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from .. import compat
from ..errors import some
from ..log import logger
from ..ranks import world
from ..state import objects
from ..state.model import model_state
from .table import TRL_COUNTERS, TRL_METRICS, TRL_ROLLOUTS

# With other values of these, a rank's rollouts no longer line up with its steps.
_SHAPE_OF_ROLLOUTS = (
    "world_size per_device_train_batch_size gradient_accumulation_steps steps_per_generation num_iterations "
    "num_generations"
).split()


def owners_of(trainer: Any) -> dict[str, Any]:
    if not any(kind.__module__.partition(".")[0] == "trl" for kind in type(trainer).__mro__):
        return {}
    owners: dict[str, Any] = {"trl counters": _Counters(trainer)}
    if all(hasattr(trainer, name) for name in TRL_ROLLOUTS):
        owners["trl rollouts"] = _Rollouts(trainer)
    if getattr(trainer.args, "sync_ref_model", False) and getattr(trainer, "ref_model", None) is not None:
        owners["trl reference model"] = _MovingModel(trainer.ref_model)
    return owners


def warn_of_unknown_rollouts(trainer: Any) -> None:
    owners = owners_of(trainer)
    if owners and "trl rollouts" not in owners and getattr(trainer.args, "steps_per_generation", None):
        world().warn(
            f"{type(trainer).__name__} has no {' and '.join(TRL_ROLLOUTS)}, where TRL keeps its rollouts. They are not "
            "saved, so a resume between two generations is not bitwise."
        )


def note_dropped_batch(trainer: Any) -> None:
    """Later generations keep their steps. If this one was due, or is in use, the next batch generates."""
    if "trl rollouts" in owners_of(trainer):
        trainer._step, trainer._buffered_inputs = trainer._step + 1, None


def apply_changes(trainer: Any, changed: Collection[str]) -> None:
    """Some counters start at the argument of their name."""
    for name in TRL_COUNTERS:
        if name in changed and hasattr(trainer, name):
            setattr(trainer, name, getattr(trainer.args, name))


def sync_reference_model(
    original: Callable[..., None], model: nn.Module, target_model: nn.Module, **kwargs: Any
) -> None:
    """Reshard `model` and `target_model` before TRL interpolates their parameters.

    An FSDP root keeps its parameters unsharded from a forward pass until the backward pass, and a reference model has
    no backward pass. TRL would mix those tensors with the DTensors of `model`.
    """
    for module in (*model.modules(), *target_model.modules()):
        if isinstance(module, FSDPModule):
            module.reshard()
    original(model, target_model, **kwargs)


def _allowed(state: dict[str, Any]) -> dict[str, Any]:
    """Stock saves none of this, so what a load could not take does not end the run."""
    if left_out := [name for name, value in state.items() if not objects.is_allowed(value)]:
        logger.warning(
            f"The checkpoint leaves out TRL's {some(left_out)}: a load would have to run code to rebuild it. To keep "
            "it, pass its class to torch.serialization.add_safe_globals."
        )
    return {name: value for name, value in state.items() if name not in left_out}


class _Counters:
    """Running totals, and the metrics gathered since the last log line. Timings belong to no particular run."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def state_dict(self) -> dict[str, Any]:
        metrics = getattr(self._trainer, TRL_METRICS, {})
        by_mode = {mode: found for mode, found in metrics.items() if isinstance(found, dict)}
        totals = {name: getattr(self._trainer, name) for name in TRL_COUNTERS if hasattr(self._trainer, name)}
        return {
            "totals": _allowed(totals),
            "metrics": {
                mode: _allowed({name: values for name, values in found.items() if not name.endswith("_time")})
                for mode, found in by_mode.items()
            },
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self._trainer).update(state["totals"])
        for mode, found in state["metrics"].items():
            getattr(self._trainer, TRL_METRICS)[mode].update(found)


class _Rollouts:
    """One generation feeds several steps."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def state_dict(self) -> dict[str, Any]:
        return {"shape": self._shape(), "kept": _allowed({name: getattr(self._trainer, name) for name in TRL_ROLLOUTS})}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if changed := [name for name, value in self._shape().items() if state["shape"].get(name) != value]:
            world().warn(
                f"{', '.join(changed)} changed since the save, so the rollouts do not fit. They are generated again."
            )
            return
        if not all(world().all_gather(len(state["kept"]) == len(TRL_ROLLOUTS)).values()):
            world().warn("The rollouts could not be saved. They are generated again.")
            return
        place = self._trainer.accelerator.device
        vars(self._trainer).update(compat.tree_map_only(torch.Tensor, lambda each: each.to(place), state["kept"]))

    def _shape(self) -> dict[str, Any]:
        return {name: getattr(self._trainer.args, name, None) for name in _SHAPE_OF_ROLLOUTS}


class _MovingModel:
    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def state_dict(self) -> dict[str, Any]:
        return {key: value.detach() for key, value in model_state(self._model).items() if torch.is_tensor(value)}

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        for key, tensor in self.state_dict().items():
            tensor.copy_(state[key])
