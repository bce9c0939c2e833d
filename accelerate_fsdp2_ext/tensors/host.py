"""Tensors in host memory: buffers, and a tensor's bytes."""

import ctypes
import mmap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch

from .. import device, settings
from ..errors import CheckpointError

_ALIGNMENT = 64  # a cache line, as in torch's allocator


# Buffers


def aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT


def empty(nbytes: int) -> torch.Tensor:
    """Bytes that take memory only as they are touched, and give it back as soon as they are freed.

    `torch.empty` fills its memory under `torch.use_deterministic_algorithms`, and its allocator may keep what is freed.
    """
    memory = mmap.mmap(-1, max(nbytes, 1), mmap.MAP_PRIVATE)
    return torch.frombuffer(memory, dtype=torch.uint8)[:nbytes]


def carve(buffer: torch.Tensor, start: int, dtype: torch.dtype, shape: torch.Size) -> torch.Tensor:
    """A tensor that lies in a byte buffer."""
    return buffer[start : start + shape.numel() * dtype.itemsize].view(dtype).view(shape)


@dataclass(slots=True)
class SplitCopy:
    """The copy of a tensor that goes on from one slab into the next, as flat pieces in order."""

    dtype: torch.dtype
    shape: torch.Size
    pieces: list[torch.Tensor]

    def numel(self) -> int:
        return self.shape.numel()

    def joined(self) -> torch.Tensor:
        return torch.cat([piece.view(torch.uint8) for piece in self.pieces]).view(self.dtype).view(self.shape)


type HostCopy = torch.Tensor | SplitCopy


# A tensor's bytes: its own where that is possible, and otherwise through a bounded buffer


class _Memory(ctypes.c_ubyte * 2**48):  # type: ignore[misc]
    """The bytes from an address on. It keeps alive the storage that they belong to."""

    storage: torch.UntypedStorage


def as_bytes(tensor: torch.Tensor) -> memoryview:
    """The memory of a tensor for which `is_plain_memory` holds, as a writable buffer.

    `Tensor.numpy` takes several times as long, and forbids resizing the tensor from then on.
    """
    storage, start, nbytes = tensor.untyped_storage(), int(tensor.storage_offset()) * tensor.itemsize, tensor.nbytes
    if nbytes and (start + nbytes > storage.nbytes() or not storage.data_ptr()):
        raise CheckpointError(f"A tensor of shape {list(tensor.shape)} has had its memory freed. Restore it first.")
    memory = _Memory.from_address(storage.data_ptr() + start)
    memory.storage = storage
    return memoryview(memory).cast("B")[:nbytes]


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether a tensor's bytes are its values, in row-major order."""
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def is_plain_memory(tensor: torch.Tensor) -> bool:
    return device.is_on_host(tensor) and is_dense(tensor)


def blocks(tensor: torch.Tensor, max_numel: int) -> Iterator[torch.Tensor]:
    """Views of at most `max_numel` elements that cover the tensor in row-major order."""
    if tensor.numel() <= max(max_numel, 1):
        yield tensor
    elif (row := tensor.numel() // len(tensor)) > max_numel:
        for item in tensor.unbind():
            yield from blocks(item, max_numel)
    else:
        yield from tensor.split(max_numel // row)


class HostBuffer:
    """A reused host buffer. Copies between it and a device are queued, and awaited only when it is full."""

    def __init__(self) -> None:
        self.nbytes = aligned(-(-settings.current().memory_budget // 4))
        self._buffer: torch.Tensor | None = None
        self._is_pinned, self._used = False, 0
        self._peers: set[torch.device] = set()

    def fits(self, nbytes: int) -> bool:
        return self._used + nbytes <= self.nbytes

    def take(self, dtype: torch.dtype, shape: torch.Size, peer: torch.device) -> torch.Tensor:
        """Room for a tensor that is about to be copied from or to `peer`."""
        if not (self._is_pinned or device.is_host(peer)):
            self._buffer, self._is_pinned = device.pinned_bytes(self.nbytes), True
        elif self._buffer is None:
            self._buffer = empty(self.nbytes)
        self._peers.add(peer)
        view = carve(self._buffer, self._used, dtype, shape)
        self._used += aligned(view.nbytes)
        return view

    def settle(self) -> None:
        """Wait for the queued copies. What was taken stays valid until the next `take`."""
        device.wait_for_copies(self._peers)
        self._peers.clear()
        self._used = 0


def host_bytes(tensors: Iterable[HostCopy]) -> Iterator[tuple[int, memoryview]]:
    """Each tensor's number with its bytes, in one or more pieces. A piece is valid until the next is asked for."""
    buffer = HostBuffer()
    queued: list[tuple[int, torch.Tensor]] = []

    def drain() -> Iterator[tuple[int, memoryview]]:
        buffer.settle()
        yield from ((number, as_bytes(block)) for number, block in queued)
        queued.clear()

    for number, tensor in enumerate(tensors):
        if isinstance(tensor, SplitCopy):
            queued += ((number, piece) for piece in tensor.pieces)
        elif is_plain_memory(tensor):
            queued.append((number, tensor))
        else:
            for block in blocks(tensor, buffer.nbytes // tensor.itemsize):
                if not buffer.fits(block.nbytes):
                    yield from drain()
                queued.append((number, device.queue_copy(buffer.take(block.dtype, block.shape, block.device), block)))
    yield from drain()
