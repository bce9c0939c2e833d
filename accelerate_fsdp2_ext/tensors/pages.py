"""Faulting in newly allocated host memory in bulk. One page fault per 4 KiB costs several times as much as a copy."""

import ctypes
import mmap
import sys
from collections.abc import Iterable

import torch

from .host import is_plain_memory

_HUGE_PAGE_BYTES = 2**21
_MADV_POPULATE_WRITE = 23  # Linux 5.14 and later; Python's mmap module has no constant for it
_LIBC = ctypes.CDLL(None)


def prefault_pages(tensors: Iterable[torch.Tensor]) -> None:
    """Request huge pages for the host `tensors`, which are about to be overwritten, and make their pages resident.

    Both requests are hints that change no value. If the kernel rejects one, pages are faulted in on first access.
    """
    if sys.platform != "linux":
        return
    for start, end in _merge_page_ranges(tensors):
        address = ctypes.c_void_p(start)
        length = ctypes.c_size_t(end - start)
        if end - start >= _HUGE_PAGE_BYTES:
            _LIBC.madvise(address, length, mmap.MADV_HUGEPAGE)
        _LIBC.madvise(address, length, _MADV_POPULATE_WRITE)


def _merge_page_ranges(tensors: Iterable[torch.Tensor]) -> list[tuple[int, int]]:
    """Return the page-aligned address ranges that the dense host `tensors` occupy, with adjacent ones merged."""
    extents = [
        (tensor.data_ptr(), tensor.nbytes)
        for tensor in tensors
        if type(tensor) in (torch.Tensor, torch.nn.Parameter) and is_plain_memory(tensor) and tensor.numel()
    ]
    ranges: list[tuple[int, int]] = []
    for address, nbytes in sorted(extents):
        start = address // mmap.PAGESIZE * mmap.PAGESIZE
        end = -(-(address + nbytes) // mmap.PAGESIZE) * mmap.PAGESIZE
        if ranges and start <= ranges[-1][1]:
            start = ranges.pop()[0]
        ranges.append((start, end))
    return ranges
