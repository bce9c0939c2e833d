"""The side of a job's processes under a parent such as `fsdp2-ext run --unattended`, to which they report.

A report is a line in a file of the parent's, so it gets there through any launchers, and they can read it too.
"""

import atexit
import enum
import os
import signal
import sys
from collections.abc import Iterator
from typing import NamedTuple, NoReturn

import psutil

from . import sigterm
from .errors import CheckpointError

# The variable that names the file. It also marks the processes of the job.
REPORTS = "_FSDP2_EXT_REPORTS"
RUN_AGAIN = 75  # EX_TEMPFAIL


class Event(enum.IntEnum):
    STARTED = enum.auto()  # a rank, or a child of one
    TRAINING = enum.auto()  # from now on, all ranks answer a SIGTERM to any of them with a save
    SIGNALLED = enum.auto()  # the parent or a launcher has received SIGTERM
    STOPPING = enum.auto()  # it is up to the script to save
    STOPPED = enum.auto()  # the rank's part of the checkpoint is committed and uploaded


class Report(NamedTuple):
    event: Event
    # The id of the process that reports, and then those of its ancestors.
    lineage: tuple[int, ...]


class Reports:
    """What the processes of this node have said so far."""

    def __init__(self, path: str) -> None:
        self.path, self._offset = path, 0
        self._read: list[Report] = []

    def add(self, event: Event) -> None:
        lineage = [os.getpid(), *(each.pid for each in psutil.Process().parents())]
        try:
            with open(os.open(self.path, os.O_WRONLY | os.O_APPEND), "w") as file:
                file.write(f"{event.name} {' '.join(map(str, lineage))}\n")
        except FileNotFoundError as error:
            raise CheckpointError(
                f"This process cannot report to fsdp2-ext run --unattended, since {self.path} is not there. Start "
                "fsdp2-ext on each node and within any container, as in: srun fsdp2-ext run --unattended torchrun ..."
            ) from error

    def __iter__(self) -> Iterator[Report]:
        with open(self.path) as file:
            file.seek(self._offset)
            lines = [line for line in file if line.endswith("\n")]
        self._offset += sum(map(len, lines))
        self._read += [Report(Event[name], tuple(map(int, lineage))) for name, *lineage in map(str.split, lines)]
        return iter(self._read)

    def senders(self, event: Event) -> set[int]:
        return {each.lineage[0] for each in self if each.event is event}

    def is_from_below(self, event: Event) -> bool:
        """Whether this process or one of its descendants has reported it."""
        return any(each.event is event and os.getpid() in each.lineage for each in self)

    def show_a_safe_stop(self) -> bool:
        stopped = self.senders(Event.STOPPED)
        return bool(stopped) and self.senders(Event.STOPPING) <= stopped


def is_supervised() -> bool:
    return REPORTS in os.environ


def report(event: Event) -> None:
    if is_supervised():
        Reports(os.environ[REPORTS]).add(event)


def is_spawned_process() -> bool:
    """Return whether multiprocessing's `spawn` method has started this process, even before it has bootstrapped."""
    return "--multiprocessing-fork" in sys.orig_argv


def join() -> None:
    """Each Python process calls this as it starts, perhaps with SIGTERM ignored, which only shells should inherit."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if "LOCAL_RANK" in os.environ:
        report(Event.STARTED)
    elif not is_spawned_process():
        _Launcher(os.environ[REPORTS])


class _Launcher:
    """Any process that is no rank may come to have ranks below it. Until then, it behaves as it always does."""

    def __init__(self, path: str) -> None:
        self._path = path
        sigterm.Handler().listen(self._outlive_the_ranks)
        atexit.register(self._pass_a_stop_on)  # as the first, it runs last

    def _heard(self, event: Event) -> bool:
        return os.path.exists(self._path) and Reports(self._path).is_from_below(event)

    def _outlive_the_ranks(self) -> None:
        """They need its store and its pipes for their save."""
        if self._heard(Event.TRAINING):
            Reports(self._path).add(Event.SIGNALLED)
        else:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)

    def _pass_a_stop_on(self) -> None:
        """Stopped ranks exit with 0, lest torchrun kill or restart the others. What follows it must not go on."""
        if self._heard(Event.STOPPED) and Reports(self._path).show_a_safe_stop():
            exit_at_once(RUN_AGAIN)


def exit_at_once(status: int) -> NoReturn:
    """For an exit handler, in which an exception would leave the status as it is."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
