"""Telling a slow rank from a dead or stuck one. Other ranks wait for a thread as long as it shows progress."""

import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import psutil

# Showing progress


_LAST_TICK = "_fsdp2_ext_last_tick"


def tick() -> None:
    """Note that this thread has got something done."""
    vars(threading.current_thread())[_LAST_TICK] = time.monotonic()


def last_tick() -> float:
    return vars(threading.current_thread()).get(_LAST_TICK, 0.0)


def progress_of(thread: threading.Thread) -> str:
    """Other libraries' reads and writes do not tick, but Linux counts them."""
    counters = ""
    with suppress(OSError):
        counters = Path(f"/proc/self/task/{thread.native_id}/io").read_text()
    return f"{vars(thread).get(_LAST_TICK)} {counters.split()[1:4:2]}"


# Waiting for other ranks


_SHORTEST_PAUSE, _LONGEST_PAUSE = 1e-4, 0.05
_SECONDS_FOR_A_QUESTION = 1e-5  # of the store's time, so that waiting ranks do not crowd out those that report
_SECONDS_BETWEEN_LOOKS_AT_PROCESSES = 0.1

ProcessIdentity = tuple[int, float]


def own_process() -> ProcessIdentity:
    return os.getpid(), psutil.Process().create_time()


def processes_on_this_machine(identities: Mapping[int, ProcessIdentity]) -> dict[int, psutil.Process]:
    """The ranks whose death this process can see at once. That of the others shows only as silence."""
    found = {}
    for rank, (pid, created) in identities.items():
        try:
            if (process := psutil.Process(pid)).create_time() == created:
                found[rank] = process
        except psutil.Error:
            continue  # it runs on another machine
    return found


def is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


def seconds_between_beats(timeout: float) -> float:
    return min(timeout / 16, 5.0)


class Watch:
    """One wait. `beat_of(rank)` changes whenever that rank has made progress."""

    def __init__(
        self, beat_of: Callable[[int], bytes], processes: Mapping[int, psutil.Process], timeout: float, since: float
    ) -> None:
        self._beat_of, self._processes, self._timeout, self._since = beat_of, processes, timeout, since
        self._started = self._beats_read = self._processes_seen = time.monotonic()
        self._beats: dict[int, tuple[bytes, float]] = {}

    def pause(self, crowd: int = 1) -> None:
        """Pauses grow with the wait, so that they add little to it and a long one costs the store little.

        `crowd` is about how many such questions all ranks together ask the store between two pauses.
        """
        tick()
        grown = min((time.monotonic() - self._started) / 32, _LONGEST_PAUSE)
        time.sleep(max(grown, _SHORTEST_PAUSE, crowd * _SECONDS_FOR_A_QUESTION))

    def dead(self, ranks: Iterable[int]) -> list[int]:
        if time.monotonic() - self._processes_seen < _SECONDS_BETWEEN_LOOKS_AT_PROCESSES:
            return []
        self._processes_seen = time.monotonic()
        return [rank for rank in ranks if rank in self._processes and not is_alive(self._processes[rank])]

    def silent(self, ranks: Iterable[int]) -> list[int]:
        now, interval = time.monotonic(), seconds_between_beats(self._timeout)
        if now - self._beats_read < interval:
            return []
        self._beats_read, found = now, []
        for rank in ranks:
            beat = self._beat_of(rank)
            if rank not in self._beats or self._beats[rank][0] != beat:
                self._beats[rank] = beat, now if rank in self._beats else self._since
            elif now - self._beats[rank][1] >= self._timeout and now - self._started > 3 * interval:
                found.append(rank)
        return found
