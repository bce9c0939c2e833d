"""Measuring time and device memory."""

import contextlib
import os
import time

import torch


def read_clock():
    """Return the time once the current stream is idle. Copies on other streams continue."""
    if torch.accelerator.is_available():
        torch.accelerator.current_stream().synchronize()
    return time.perf_counter()


def read_device_memory():
    """Return the MiB in use and their peak since the last call, with what lies outside torch's allocator."""
    if not torch.cuda.is_available():
        return 0, 0
    free, total = torch.cuda.mem_get_info()
    external = total - free - torch.cuda.memory_reserved()
    current = external + torch.cuda.memory_allocated()
    peak = external + torch.cuda.max_memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return current / 2**20, peak / 2**20


@contextlib.contextmanager
def measure(result):
    """Fill `result` with the block's duration, and with the device memory that it adds at its peak and at its end."""
    initial, _ = read_device_memory()
    started = read_clock()
    yield
    result["seconds"] = read_clock() - started
    final, peak = read_device_memory()
    result |= {"peak MiB": peak - initial, "kept MiB": final - initial}


def evict_page_cache(directory):
    os.sync()
    for path in directory.rglob("*"):
        if path.is_file():
            with path.open("rb") as stream:
                os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
