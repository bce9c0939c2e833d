"""Reading a stored state dict into whatever shards this rank holds now."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .. import device
from ..errors import CheckpointError, DamagedCheckpointError, some
from ..format.manifest import TensorInfo
from ..format.values import DTYPES, RankBound, TensorRef, leaves, substitute
from ..fs.store import FileReader
from ..fs.view import FolderView
from ..tensors.chunks import Destinations, Dims, LocalChunk, narrow, overlap, part_of
from ..tensors.host import HostBuffer, as_bytes, is_plain_memory
from .capture import put_together


class FileRange(NamedTuple):
    """Row-major bytes in a file."""

    view: FolderView
    file: str
    start: int
    dtype: torch.dtype


class StoredChunk(NamedTuple):
    """A stored box of a tensor."""

    offsets: Dims
    sizes: Dims
    source: FileRange | Callable[[], torch.Tensor]


class Form(NamedTuple):
    """What a source tells of a tensor before it is read."""

    shape: Dims
    dtype: torch.dtype | None
    is_plain: bool


class _Read(NamedTuple):
    chunk: StoredChunk
    offsets: Sequence[int]  # within the chunk
    destination: torch.Tensor


@dataclass
class StoredState:
    """A state dict on disk, in any format."""

    path: Path
    tree: Any
    tensors: dict[str, TensorInfo]
    # Tables of chunks, the most promising first. They are opened only until a plan is complete.
    tables: Callable[[], Iterable[Mapping[str, list[StoredChunk]]]]
    # Some of the entries that differed between the saving ranks, if this rank cannot be given its own.
    unmatched: list[str] = field(default_factory=list)
    is_same_mesh: bool = True
    # Why chunks may be absent from an undamaged folder.
    absent_because: str = ""
    # In an optimizer's state, the parameters that were not sharded at the save.
    unsharded: Collection[str] = ()

    def form_of(self, node: Any) -> Form | None:
        """None for anything but a stored tensor."""
        if isinstance(node, RankBound):
            return Form(tuple(node.fields["shape"]), None, is_plain=False)
        if not isinstance(node, TensorRef):
            return None
        info = self.tensors[node.key]
        return Form(info.shape, DTYPES[info.dtype], info.is_plain)

    def empty(self, key: str, place: torch.device | str = device.HOST) -> torch.Tensor:
        info = self.tensors[key]
        return torch.empty(info.shape, dtype=DTYPES[info.dtype], device=place)

    def empty_where_saved(self, key: str) -> torch.Tensor:
        return self.empty(key, device.training_device() if self.tensors[key].layout == "device" else device.HOST)

    def read_whole(self, keys: Iterable[str]) -> dict[str, torch.Tensor]:
        plan = ReadPlan(self)
        tensors = {key: plan.into(key, self.empty(key)) for key in keys}
        plan.locate()
        plan.run()
        return tensors


class ReadPlan:
    """Name the destinations, `locate` their bytes, and `run`. No destination changes before `run`."""

    def __init__(self, stored: StoredState) -> None:
        self.stored = stored
        self._wanted: dict[str, list[LocalChunk]] = {}
        self._reads: list[_Read] = []
        self._destinations = Destinations()

    def into(self, key: str, tensor: torch.Tensor) -> torch.Tensor:
        self._wanted.setdefault(key, []).extend(self._destinations.chunks_of(tensor, key))
        return tensor

    def into_chunk(self, key: str, chunk: LocalChunk) -> None:
        self._wanted.setdefault(key, []).append(chunk)

    def build(self, tree: Any, make: Callable[[str], torch.Tensor], like: torch.Tensor | None = None) -> Any:
        """A piece of the stored tree with `make(key)` for each tensor. Rank-bound ones go where `like` is."""

        def replace(node: TensorRef | RankBound) -> torch.Tensor:
            if isinstance(node, TensorRef):
                return self.into(node.key, make(node.key))
            if not self.stored.is_same_mesh:
                key = next((leaf.key for _, leaf in leaves(node) if isinstance(leaf, TensorRef)), "a tensor")
                raise CheckpointError(
                    f"{self.stored.path} holds state that cannot be resharded, such as {key}. Resume on the mesh that "
                    "saved it, or leave the optimizer out with FSDP2_EXT_LOAD_OPTIMIZER=0."
                )
            place = device.HOST if like is None else like.device
            return put_together(self.build(node.fields, lambda key: self.stored.empty(key, place), like), like)

        return substitute(tree, replace)

    def locate(self) -> None:
        missing = {key: sum(shard.data.numel() for shard in shards) for key, shards in self._wanted.items() if shards}
        used = set()
        for table in self.stored.tables() if missing else ():
            for key in [key for key in table if key in missing]:
                for chunk in table[key]:
                    if (key, chunk.offsets) in used:
                        continue
                    for read in _overlaps(key, chunk, self._wanted[key]):
                        used.add((key, chunk.offsets))
                        self._reads.append(read)
                        missing[key] -= read.destination.numel()
                if missing[key] == 0:
                    del missing[key]
            if not missing:
                break
        if missing:
            problem = f"{self.stored.path} does not hold all of {some(missing)}."
            if self.stored.absent_because:
                raise CheckpointError(f"{problem} {self.stored.absent_because}")
            raise DamagedCheckpointError(problem)
        for view, file in {read.chunk.source[:2] for read in self._reads if isinstance(read.chunk.source, FileRange)}:
            view.prepare(file)

    @property
    def nbytes(self) -> int:
        return sum(read.destination.nbytes for read in self._reads)

    @torch.no_grad()
    def run(self) -> None:
        by_file: dict[tuple[FolderView, str], list[tuple[FileRange, _Read]]] = {}
        loaded: tuple[Any, Any] = (None, None)
        for read in self._reads:
            source = read.chunk.source
            if isinstance(source, FileRange):
                by_file.setdefault((source.view, source.file), []).append((source, read))
                continue
            if loaded[0] is not source:
                loaded = (source, source())
            read.destination.copy_(narrow(loaded[1].reshape(read.chunk.sizes), read.offsets, read.destination.shape))
        host_buffer = HostBuffer()
        for (view, file), reads in by_file.items():
            with view.open(file) as reader:
                for source, (chunk, offsets, destination) in sorted(reads, key=lambda pair: pair[0].start):
                    if destination.shape == chunk.sizes and _takes_bytes(destination, source.dtype):
                        _read_exactly(reader, source.start, destination)
                        continue
                    strides = [math.prod(chunk.sizes[dim + 1 :]) for dim in range(len(chunk.sizes))]
                    skipped = sum(offset * stride for offset, stride in zip(offsets, strides, strict=True))
                    start = source.start + skipped * source.dtype.itemsize
                    _read_box(reader, start, source.dtype, strides, destination, host_buffer)
        host_buffer.settle()
        self._destinations.finish()


def _overlaps(key: str, chunk: StoredChunk, shards: list[LocalChunk]) -> Iterator[_Read]:
    for offsets, data in shards:
        if offsets == chunk.offsets and data.shape == chunk.sizes:
            yield _Read(chunk, (0,) * len(offsets), data)
            continue
        if common := overlap(chunk.offsets, chunk.sizes, offsets, data.shape):
            within = [start - origin for start, origin in zip(common[0], chunk.offsets, strict=True)]
            yield _Read(chunk, within, part_of(data, offsets, *common))


def _takes_bytes(destination: torch.Tensor, dtype: torch.dtype) -> bool:
    return destination.dtype == dtype and is_plain_memory(destination)


def _read_box(
    reader: FileReader,
    start: int,
    dtype: torch.dtype,
    strides: list[int],
    destination: torch.Tensor,
    host_buffer: HostBuffer,
) -> None:
    """Read a strided box: straight into place if it can be, else through the host buffer, halving it to fit."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(destination.shape, strides, strict=True))
    if span == destination.numel() and _takes_bytes(destination, dtype):
        _read_exactly(reader, start, destination)
    elif span * dtype.itemsize <= host_buffer.nbytes:
        if not host_buffer.fits(span * dtype.itemsize):
            host_buffer.settle()
        room = host_buffer.take(dtype, torch.Size([span]), destination.device)
        _read_exactly(reader, start, room)
        device.queue_copy(destination, room.as_strided(destination.shape, strides))
    else:
        dim = next(dim for dim, size in enumerate(destination.shape) if size > 1)
        first, second = destination.tensor_split(2, dim)
        _read_box(reader, start, dtype, strides, first, host_buffer)
        _read_box(reader, start + first.shape[dim] * strides[dim] * dtype.itemsize, dtype, strides, second, host_buffer)


def _read_exactly(reader: FileReader, start: int, tensor: torch.Tensor) -> None:
    if (count := reader.read_into(start, as_bytes(tensor))) < tensor.nbytes:
        raise DamagedCheckpointError(f"{reader.path} is damaged: it ends at byte {start + count}, within a tensor.")
