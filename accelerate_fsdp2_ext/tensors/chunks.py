"""Which boxes of a global tensor a rank holds, and how to read and fill them."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from .. import compat, device
from ..compat import local_tensor, spec_of
from ..errors import CheckpointError
from .checkpointable import ChunkLayout, is_checkpointable

Dims = tuple[int, ...]

CHUNK_PROTOCOL = "__create_chunk_list__"


class LocalChunk(NamedTuple):
    """A box of a global tensor, and the local memory that holds it."""

    offsets: Dims
    data: torch.Tensor


# Some ranks' chunks of several tensors, by key.
Chunks = Mapping[str, list[LocalChunk]]


class Box(NamedTuple):
    offsets: Dims
    sizes: Dims
    local_offsets: Dims


class Region(NamedTuple):
    """A box of the global tensor of this key."""

    key: str
    offsets: Dims
    sizes: Dims

    @classmethod
    def whole(cls, key: str, shape: Dims) -> "Region":
        return cls(key, (0,) * len(shape), shape)


def bands(region: Region, most: int) -> Iterator[Region]:
    """Regions of at most `most` elements that cover this one in row-major order."""
    key, offsets, sizes = region
    if math.prod(sizes) <= max(most, 1):
        yield region
        return
    dim = next(dim for dim, size in enumerate(sizes) if size > 1)
    step = max(most // math.prod(sizes[dim + 1 :]), 1)
    for start in range(0, sizes[dim], step):
        at = (*offsets[:dim], offsets[dim] + start, *offsets[dim + 1 :])
        yield from bands(Region(key, at, (*sizes[:dim], min(step, sizes[dim] - start), *sizes[dim + 1 :])), most)


def overlap(offsets: Dims, sizes: Sequence[int], at: Dims, extent: Sequence[int]) -> tuple[Dims, Dims] | None:
    """The offsets and sizes of what two boxes have in common."""
    starts, lengths = [], []
    for first, first_size, second, second_size in zip(offsets, sizes, at, extent, strict=True):
        start = max(first, second)
        if (length := min(first + first_size, second + second_size) - start) <= 0:
            return None
        starts.append(start)
        lengths.append(length)
    return tuple(starts), tuple(lengths)


def part_of(data: torch.Tensor, origin: Dims, offsets: Dims, sizes: Dims) -> torch.Tensor:
    """A box of a global tensor, from `data`, which holds that tensor from `origin` on."""
    return narrow(data, [offset - start for offset, start in zip(offsets, origin, strict=True)], sizes)


def narrow(tensor: torch.Tensor, offsets: Sequence[int], sizes: Sequence[int]) -> torch.Tensor:
    shape, sizes = tuple(tensor.shape), tuple(sizes)
    if shape != sizes and shape[1:] == sizes[1:]:  # whole rows, as FSDP cuts them
        return tensor[offsets[0] : offsets[0] + sizes[0]]
    for dim, (offset, size, whole) in enumerate(zip(offsets, sizes, shape, strict=True)):
        if size != whole:
            tensor = tensor.narrow(dim, offset, size)
    return tensor


def is_sharded(tensor: Any) -> bool:
    """Whether a tensor follows one of DCP's two chunk protocols, as every DTensor does."""
    return hasattr(tensor, CHUNK_PROTOCOL) or is_checkpointable(tensor)


def is_strided(value: Any) -> bool:
    """Whether this is a tensor that can be cut into boxes. Sparse ones and quantized dtypes are treated as values."""
    if not isinstance(value, torch.Tensor):
        return False
    return isinstance(value, DTensor) or (value.layout is torch.strided and not value.is_quantized)


def is_ordinary(tensor: Any) -> bool:
    """Whether this is a DTensor around a bare tensor. Nearly all are, so they get the short paths."""
    return type(tensor) is DTensor and type(local := local_tensor(tensor)) is torch.Tensor and not vars(local)


def local_data(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's tensor, past a DTensor and past wrappers around just one tensor of their own shape and dtype.

    What a wrapper leaves behind in `detach()`, such as the scale of torchao's float8 weights, is a cache and not state.
    """
    if isinstance(tensor, DTensor):
        tensor = local_tensor(tensor)
    if type(tensor) is torch.Tensor:
        return tensor
    if isinstance(tensor, compat.AsyncCollectiveTensor):
        return tensor.wait()
    if hasattr(tensor, "__tensor_flatten__"):
        inner = [getattr(tensor, name) for name in _lasting_parts(tensor)]
        if len(inner) == 1 and (inner[0].shape, inner[0].dtype) == (tensor.shape, tensor.dtype):
            return local_data(inner[0])
    return tensor


def _lasting_parts(wrapper: Any) -> list[str]:
    detached = wrapper.detach()
    return (detached if type(detached) is type(wrapper) else wrapper).__tensor_flatten__()[0]


def drop_caches(tensor: torch.Tensor) -> None:
    """After a wrapper's data has been overwritten, forget what it had derived from the old data."""
    wrapper: Any = local_tensor(tensor) if isinstance(tensor, DTensor) else tensor
    if hasattr(wrapper, "__tensor_flatten__") and local_data(wrapper) is not wrapper:
        for name in set(wrapper.__tensor_flatten__()[0]) - set(_lasting_parts(wrapper)):
            setattr(wrapper, name, getattr(wrapper.detach(), name, None))


def with_memory(tensor: torch.Tensor, key: str) -> torch.Tensor:
    """Offloading code frees a tensor's memory and keeps its shape. A copy from or to there would crash the process."""
    if not tensor.untyped_storage().nbytes() and tensor.numel():
        raise CheckpointError(f"{key} has had its memory freed. Restore it first.")
    return tensor


def local_chunks(tensor: Any, key: str) -> list[LocalChunk]:
    """The non-empty boxes that this rank holds, as views that can be read and written."""
    is_simple = is_ordinary(tensor)
    local: Any = local_tensor(tensor) if is_simple else local_data(tensor)
    if not is_simple and hasattr(local, CHUNK_PROTOCOL):
        found = []
        for number, chunk in enumerate(local.__create_chunk_list__()):
            data = tensor.__get_tensor_shard__(MetadataIndex(key, chunk.offsets, number))
            found.append(LocalChunk(tuple(chunk.offsets), with_memory(data, key).detach()))
        return [chunk for chunk in found if chunk.data.numel()]
    local = with_memory(local.detach() if local.requires_grad else local, key)
    if not is_simple and is_checkpointable(tensor):
        return _slice_chunks(local, ChunkLayout.from_tensor(tensor), key)
    if not isinstance(tensor, DTensor):
        return [LocalChunk((0,) * local.ndim, local)] if local.numel() else []
    spec = spec_of(tensor)
    expected, held = own_boxes(spec.shape, spec.mesh, spec.placements)
    if local.shape != expected and (held or local.numel()):
        raise CheckpointError(
            f"{key} has a local shape of {tuple(local.shape)}, but its placements give {expected}. An unevenly "
            "sharded DTensor must describe itself through __create_chunk_list__."
        )
    if len(held) == 1:
        return [LocalChunk(held[0].offsets, local)]
    return [LocalChunk(box.offsets, narrow(local, box.local_offsets, box.sizes)) for box in held]


def _slice_chunks(local: torch.Tensor, layout: ChunkLayout, key: str) -> list[LocalChunk]:
    layout.validate(key, tuple(local.shape))
    local_boxes = map(Box, layout.global_offsets, layout.local_sizes, layout.local_offsets)
    return [
        LocalChunk(box.offsets, narrow(local, box.local_offsets, box.sizes)) for box in local_boxes if all(box.sizes)
    ]


# A chunk without its data: key, offsets, sizes and dtype.
ChunkSpec = tuple[str, Dims, Dims, torch.dtype]


def specs_of(chunks: Chunks) -> list[ChunkSpec]:
    return [(key, offsets, tuple(data.shape), data.dtype) for key, listed in chunks.items() for offsets, data in listed]


def chunks_to_send(tensor: Any, key: str, rank: int) -> list[LocalChunk]:
    """Like `local_chunks`, except that of several ranks with the same chunks only the first has them."""
    is_first = not isinstance(tensor, DTensor) or replicas(tensor.device_mesh, tensor.placements)[:1] == (rank,)
    return local_chunks(tensor, key) if is_first else []


@functools.lru_cache(maxsize=4096)
def own_boxes(shape: Dims, mesh: DeviceMesh, placements: tuple[Placement, ...]) -> tuple[Dims, list[Box]]:
    coordinate = mesh.get_coordinate()
    return ((0,), []) if coordinate is None else boxes(shape, mesh.shape, coordinate, placements)


def boxes(
    shape: Dims, mesh_shape: Dims, coordinate: Sequence[int], placements: Sequence[Placement]
) -> tuple[Dims, list[Box]]:
    """The local shape at a mesh coordinate, and the boxes of which that local tensor is made."""
    with device.HOST:
        if any(isinstance(placement, compat.StridedShard) for placement in placements):
            runs = [_runs(dim, size, mesh_shape, coordinate, placements) for dim, size in enumerate(shape)]
            local_shape = tuple(sum(length for _, length, _ in along) for along in runs)
            return local_shape, [Box(*zip(*corner, strict=True)) for corner in itertools.product(*runs)]
        sizes, offsets = compat.local_shape_and_offset(shape, mesh_shape, list(coordinate), placements)
    return sizes, [] if 0 in sizes else [Box(offsets, sizes, (0,) * len(shape))]


def _runs(
    dim: int, size: int, mesh_shape: Dims, coordinate: Sequence[int], placements: Sequence[Any]
) -> list[tuple[int, int, int]]:
    """Global start, length and local start of each stretch along a dimension. A strided shard can have several."""
    indices = torch.arange(size).view([1] * dim + [size])
    for placement, parts, part in zip(placements, mesh_shape, coordinate, strict=True):
        if getattr(placement, "dim", None) == dim:
            indices = compat.split(placement, indices, parts)[part]
    shifts, lengths = (indices.flatten() - torch.arange(indices.numel())).unique_consecutive(return_counts=True)
    starts = lengths.cumsum(0) - lengths
    return list(zip((starts + shifts).tolist(), lengths.tolist(), starts.tolist(), strict=True))


@functools.lru_cache(maxsize=256)
def replicas(mesh: DeviceMesh, placements: tuple[Placement, ...]) -> Dims:
    """The ranks that hold the same shard as this one."""
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return ()
    along = zip(coordinate, placements, strict=True)
    same = tuple(slice(None) if placement.is_replicate() else index for index, placement in along)
    return tuple(mesh.mesh[same].flatten().tolist())


@functools.lru_cache(maxsize=256)
def members_of(mesh: DeviceMesh) -> frozenset[int]:
    return frozenset(mesh.mesh.flatten().tolist())


cached_spec = functools.lru_cache(maxsize=4096)(compat.make_spec)


def distributed(local: torch.Tensor, shape: Dims, mesh: DeviceMesh, placements: Sequence[Placement]) -> DTensor:
    """Unlike `DTensor.from_local`, this leaves an offloaded shard on the CPU."""
    return DTensor(local, cached_spec(mesh, tuple(placements), shape, local.dtype), requires_grad=False)


def empty_distributed(
    shape: Dims, dtype: torch.dtype, place: torch.device, mesh: DeviceMesh, placements: Sequence[Placement]
) -> DTensor:
    local_shape, _ = own_boxes(shape, mesh, tuple(placements))
    return distributed(torch.empty(local_shape, dtype=dtype, device=place), shape, mesh, placements)


def empty_like(tensor: torch.Tensor, dtype: torch.dtype | None = None, place: Any = None) -> torch.Tensor:
    """A tensor with the same chunks, without any wrapper around them. It skips DTensor's dispatch, which is slow."""
    old = local_data(tensor)
    local = torch.empty_like(old, dtype=dtype, device=place, memory_format=torch.contiguous_format)
    if is_checkpointable(tensor):  # A load does not write the padding between chunks.
        return ChunkLayout.from_tensor(tensor).attach_to(local.zero_())
    if not isinstance(tensor, DTensor):
        return local
    vars(local).update({name: each for name, each in vars(old).items() if name.startswith("__")})
    if local.dtype == old.dtype:
        return DTensor(local, spec_of(tensor), requires_grad=False)
    return distributed(local, tensor.shape, tensor.device_mesh, tensor.placements)


# Tensors as destinations. Nearly all can be written where they lie; the others are filled by way of a copy.


class Destinations:
    """Ask for the `chunks_of` each tensor, write into those, and `finish`."""

    def __init__(self) -> None:
        self._staged: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._unusual: list[torch.Tensor] = []

    def chunks_of(self, tensor: torch.Tensor, key: str) -> list[LocalChunk]:
        if not is_ordinary(tensor):
            self._unusual.append(tensor)
        if not isinstance(tensor, DTensor) and (tensor.is_inference() or _repeated_dims(tensor)):
            staged = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
            if is_checkpointable(tensor):
                ChunkLayout.from_tensor(tensor).attach_to(staged.copy_(with_memory(tensor, key)))
            self._staged.append((with_memory(tensor, key), staged))
            return local_chunks(staged, key)
        return local_chunks(tensor, key)

    def finish(self) -> None:
        for tensor, values in self._staged:
            overwrite(tensor, values)
        for tensor in self._unusual:
            drop_caches(tensor)


def overwrite(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """`copy_` that also takes an expanded tensor. It stays a view of its base, unless the values no longer repeat."""
    dims = _repeated_dims(tensor)
    once = tuple(slice(1) if dim in dims else slice(None) for dim in range(tensor.ndim))
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        if not dims or torch.equal(_bits(values[once].expand_as(values)), _bits(values)):
            tensor[once].copy_(values[once])
        else:
            tensor.data = values.to(tensor, copy=True)


def _repeated_dims(tensor: torch.Tensor) -> list[int]:
    return [dim for dim, stride in enumerate(tensor.stride()) if stride == 0 and tensor.shape[dim] > 1]


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
