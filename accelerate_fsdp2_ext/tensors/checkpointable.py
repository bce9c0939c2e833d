"""DCP's `CheckpointableTensor` protocol: four attributes that map slices of a local tensor into a global tensor.

The protocol is structural, so it is also recognized on torch releases that do not define it.
"""

from typing import Any, NamedTuple, Self

import torch
from torch.distributed.tensor import DTensor

from ..errors import CheckpointError

type _Indices = tuple[int, ...]


class ChunkLayout(NamedTuple):
    """The protocol's attributes. The last three have one entry for each chunk of the local tensor."""

    global_shape: _Indices
    global_offsets: tuple[_Indices, ...]
    local_offsets: tuple[_Indices, ...]
    local_sizes: tuple[_Indices, ...]

    @classmethod
    def from_tensor(cls, tensor: torch.Tensor) -> Self:
        global_shape, *chunk_attributes = (getattr(tensor, name) for name in cls._fields)
        return cls(tuple(global_shape), *(tuple(map(tuple, entries)) for entries in chunk_attributes))

    def attach_to(self, tensor: torch.Tensor) -> torch.Tensor:
        """Set the protocol's attributes on `tensor`, and return it."""
        vars(tensor).update(self._asdict())
        return tensor

    def validate(self, key: str, local_shape: _Indices) -> None:
        """Raise `CheckpointError` unless every chunk lies within both `global_shape` and `local_shape`."""
        if not len(self.global_offsets) == len(self.local_offsets) == len(self.local_sizes):
            raise CheckpointError(
                f"{key} has {len(self.global_offsets)} global_offsets, {len(self.local_offsets)} local_offsets and "
                f"{len(self.local_sizes)} local_sizes. A CheckpointableTensor needs one of each for every chunk."
            )
        for name, shape in (("global_offsets", self.global_shape), ("local_offsets", local_shape)):
            for index, (offsets, sizes) in enumerate(zip(getattr(self, name), self.local_sizes, strict=True)):
                if not _is_within_bounds(offsets, sizes, shape):
                    raise CheckpointError(
                        f"{key} has a chunk outside the shape {shape}: {name}[{index}] is {offsets} and "
                        f"local_sizes[{index}] is {sizes}. Correct these attributes of the CheckpointableTensor."
                    )


def _is_within_bounds(offsets: _Indices, sizes: _Indices, shape: _Indices) -> bool:
    return len(offsets) == len(sizes) == len(shape) and all(
        0 <= offset <= offset + size <= limit for offset, size, limit in zip(offsets, sizes, shape, strict=True)
    )


def is_checkpointable(value: Any) -> bool:
    """Return whether `value` follows the protocol. As in DCP, a DTensor's placements take precedence."""
    if isinstance(value, DTensor) or not hasattr(value, "global_offsets"):
        return False
    return isinstance(value, torch.Tensor) and all(hasattr(value, name) for name in ChunkLayout._fields)


def get_global_shape(tensor: Any) -> _Indices:
    """Return the shape under which any tensor is saved, which for a `CheckpointableTensor` is not its own."""
    return tuple(tensor.global_shape if is_checkpointable(tensor) else tensor.shape)
