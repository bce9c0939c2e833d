"""The reusable host memory from which a background save writes."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from operator import attrgetter

import torch

from .. import device
from .host import HostCopy, SplitCopy, aligned, empty

_MAX_SLAB_BYTES = 2**30

type _Layout = tuple[torch.dtype, torch.Size, torch.device]
_get_layout = attrgetter("dtype", "shape", "device")


class Snapshot:
    """Host memory for a copy of one state dict. The memory for device tensors is pinned."""

    def __init__(self) -> None:
        self.copies: list[HostCopy] = []
        self._layouts: list[_Layout] = []
        self._pinned_slabs: list[torch.Tensor] = []
        # The sizes of slabs that a thread is pinning, with its result.
        self._pending_slabs: list[tuple[list[int], Future[list[torch.Tensor]]]] = []

    def preallocate(self, tensors: Iterable[torch.Tensor]) -> None:
        """Start to pin the memory for `tensors` on a background thread, since that takes far longer than a copy."""
        layouts = [layout for layout in map(_get_layout, tensors) if not device.is_host(layout[-1])]
        sizes = self._plan_slabs(_count_bytes(layouts))
        if not sizes:
            return
        _, _, tensor_device = layouts[0]
        executor = ThreadPoolExecutor(1, "fsdp2-ext-pin", device.set_current_device, (tensor_device,))
        self._pending_slabs.append((sizes, executor.submit(_allocate_pinned_slabs, sizes)))
        executor.shutdown(wait=False)

    def allocate(self, tensors: Iterable[torch.Tensor]) -> list[HostCopy]:
        """Return an uninitialized copy for each tensor. The copies of an earlier call become invalid."""
        while self._pending_slabs:
            _, future = self._pending_slabs.pop(0)
            self._pinned_slabs += future.result()
        layouts = list(map(_get_layout, tensors))
        if layouts != self._layouts:
            # Free the old host memory first.
            self._layouts = []
            self.copies = []
            self.copies = self._allocate_copies(layouts)
            self._layouts = layouts
        return self.copies

    def _plan_slabs(self, nbytes: int) -> list[int]:
        """Return the sizes of the slabs that are missing for a total of `nbytes`."""
        pending_sizes = (sizes for sizes, _ in self._pending_slabs)
        return list(slab_sizes(nbytes - sum(map(len, self._pinned_slabs)) - sum(map(sum, pending_sizes))))

    def _allocate_copies(self, layouts: Sequence[_Layout]) -> list[HostCopy]:
        host_nbytes = _count_bytes(layout for layout in layouts if device.is_host(layout[-1]))
        pinned_nbytes = _count_bytes(layout for layout in layouts if not device.is_host(layout[-1]))
        self._pinned_slabs += _allocate_pinned_slabs(self._plan_slabs(pinned_nbytes))
        pageable = _SlabAllocator([empty(host_nbytes)])
        pinned = _SlabAllocator(self._pinned_slabs)
        return [
            (pageable if device.is_host(tensor_device) else pinned).allocate(dtype, shape)
            for dtype, shape, tensor_device in layouts
        ]


def slab_sizes(nbytes: int) -> Iterator[int]:
    """Powers of two, to which torch rounds pinned blocks up, that add up to at most a sixteenth more than `nbytes`."""
    remaining = nbytes
    while remaining > 0:
        size = min(1 << (remaining.bit_length() - 1), _MAX_SLAB_BYTES)
        if size < remaining < _MAX_SLAB_BYTES and 2 * size - remaining <= nbytes // 16:
            size *= 2
        yield size
        remaining -= size


def _count_bytes(layouts: Iterable[_Layout]) -> int:
    return sum(aligned(shape.numel() * dtype.itemsize) for dtype, shape, _ in layouts)


def _allocate_pinned_slabs(sizes: Iterable[int]) -> list[torch.Tensor]:
    return [device.pinned_bytes(size) for size in sizes]


class _SlabAllocator:
    """Allocates tensors from a sequence of byte buffers, in order."""

    def __init__(self, slabs: Iterable[torch.Tensor]) -> None:
        self._slabs = iter(slabs)
        self._free = empty(0)

    def allocate(self, dtype: torch.dtype, shape: torch.Size) -> HostCopy:
        chunks = []
        remaining = shape.numel() * dtype.itemsize
        while remaining:
            if not len(self._free):
                self._free = next(self._slabs)
            chunks.append(self._free[:remaining].view(dtype))
            self._free = self._free[aligned(remaining) :]
            remaining -= chunks[-1].nbytes
        return chunks[0].view(shape) if len(chunks) == 1 else SplitCopy(dtype, shape, chunks)
