"""Infinity that a weight or an optimizer's state has held from its beginning, such as a mask in a bias."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch import nn
from torch.optim import Optimizer

from ..tensors.chunks import is_strided, local_data
from ..tensors.summaries import detect_infinity, to_numbers
from .model import named_parameters
from .optimizer import is_builtin_optimizer, unwrapped_optimizer, wrapped_by

# The `id` of a parameter, and the name of its optimizer state or None for the weight itself.
_Key = tuple[int, str | None]


class InitialInfinities:
    """Records which of this rank's shards begin with an infinity, so that a save does not take it for divergence.

    Each scan waits for the device once: before the first step, and when another library's optimizer creates state.
    """

    def __init__(self) -> None:
        self._has_infinity: dict[_Key, bool] = {}
        self._has_recorded_weights = False
        # By the `id` of an optimizer, how many of its parameters had state at the last scan.
        self._state_counts: dict[int, int] = {}

    def reset(self) -> None:
        """Take the next weights and optimizer state as the initial ones, after a finite checkpoint was loaded."""
        self._has_infinity.clear()
        self._state_counts.clear()
        self._has_recorded_weights = False

    def record_weights(self, models: Iterable[nn.Module]) -> None:
        """Scan the weights, unless that has been done."""
        if not self._has_recorded_weights:
            for model in models:
                self._has_recorded_weights = True
                self._scan({(id(parameter), None): parameter for parameter in named_parameters(model).values()})

    def record_new_state(self, optimizer: Optimizer) -> None:
        """Scan the state that `optimizer` has created since the last call.

        torch's own optimizers start from finite values or from the weight, so any other infinity there is an overflow.
        """
        for inner in _list_optimizers(optimizer):
            if not is_builtin_optimizer(inner) and self._state_counts.get(id(inner)) != len(inner.state):
                self._state_counts[id(inner)] = len(inner.state)
                self._scan({(id(parameter), name): tensor for parameter, name, tensor in _iterate_state(inner)})

    def list_tensors(self, models: Sequence[nn.Module], optimizer: Optimizer | None = None) -> list[torch.Tensor]:
        """Return the weights that may contain infinity, or with `optimizer`, its state tensors that may."""
        self.record_weights(models)
        if optimizer is not None:
            self.record_new_state(optimizer)
        keys = {key for key, has_infinity in self._has_infinity.items() if has_infinity}
        if not keys:
            return []
        if optimizer is None:
            parameters = (parameter for model in models for parameter in named_parameters(model).values())
            return [parameter for parameter in parameters if (id(parameter), None) in keys]
        state = (entry for inner in _list_optimizers(optimizer) for entry in _iterate_state(inner))
        return [tensor for parameter, name, tensor in state if keys & {(id(parameter), None), (id(parameter), name)}]

    def _scan(self, tensors: Mapping[_Key, torch.Tensor]) -> None:
        new_keys = tensors.keys() - self._has_infinity.keys()
        flags = {key: detect_infinity(local_data(tensors[key])) for key in new_keys}
        self._has_infinity |= to_numbers({key: flag for key, flag in flags.items() if flag is not None})


def _list_optimizers(optimizer: Optimizer) -> list[Optimizer]:
    optimizer = unwrapped_optimizer(optimizer)
    return wrapped_by(optimizer) or [optimizer]


def _iterate_state(optimizer: Optimizer) -> Iterator[tuple[torch.Tensor, str, torch.Tensor]]:
    """Yield each state tensor, after its parameter and its name."""
    for parameter, entries in optimizer.state.items():
        if isinstance(entries, dict):
            yield from ((parameter, name, value) for name, value in entries.items() if is_strided(value))
