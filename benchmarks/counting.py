"""Counting this process's memory, agreements and messages. A counter stays on until the process ends."""

import ctypes
import gc
import re
import threading
from pathlib import Path

import torch.distributed as dist

from accelerate_fsdp2_ext.ranks.channel import Channel


def release_memory():
    """Hand freed memory back to the system, so that nothing inherits the pages of what ran before."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


def _status(field):
    return int(re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) / 1024


def extra_mib(work):
    """How far this process's resident memory rises during `work`. Linux only."""
    release_memory()
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _status("VmRSS")
    work()
    return _status("VmHWM") - before


def count_agreements():
    """By the thread that waits for them."""
    counts, agree = {"main": 0, "background": 0}, Channel.agree

    def counting(*args, **kwargs):
        counts["main" if threading.current_thread() is threading.main_thread() else "background"] += 1
        return agree(*args, **kwargs)

    Channel.agree = counting
    return counts


def count_messages():
    """The size of each point-to-point message that this rank sends."""
    sizes, post = [], dist.batch_isend_irecv

    def counting(operations):
        sizes.extend(operation.tensor.nbytes for operation in operations if operation.op is dist.isend)
        return post(operations)

    dist.batch_isend_irecv = counting
    return sizes


def describe_messages(sizes, model_bytes):
    return {
        "models that rank 0 sends": sum(sizes) / model_bytes,
        "its messages": len(sizes),
        "share of bytes in messages of 4 MiB or more": sum(each for each in sizes if each >= 2**22) / (sum(sizes) or 1),
    }
