"""What all the runs of one process have in common, and the calls that take no handle to any of them."""

import atexit
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Protocol
from weakref import WeakSet

from .. import supervision
from ..errors import CheckpointError
from ..fs.paths import Location
from ..log import logger
from ..ranks import world

# The saves and loads from within which upstream's code has been called, the innermost first.
_under_way: ContextVar[tuple[Any, ...]] = ContextVar("fsdp2_ext_under_way", default=())


def under_way[T](kind: type[T]) -> list[T]:
    return [each for each in _under_way.get() if isinstance(each, kind)]


@contextmanager
def calling_upstream(save_or_resume: object) -> Iterator[None]:
    """When the code in the block calls back into ours, `under_way` tells for which save or load."""
    token = _under_way.set((save_or_resume, *_under_way.get()))
    try:
        yield
    finally:
        _under_way.reset(token)


# As a reason to stop.
RUINED = "ruined"


class Ruin(NamedTuple):
    description: str
    # Whether the run has been ruined before, since the checkpoint that a restart would take.
    is_repeated: bool


class Listener(Protocol):
    def on_save(self, save: Any) -> None:
        """Training is about to go on after a save, which may still be committing."""


class Uploads(Protocol):
    @property
    def has_failed(self) -> bool: ...

    @property
    def seconds_for_a_stop(self) -> float: ...

    def wait(self) -> None: ...


class _BackgroundCommit(threading.Thread):
    def __init__(self, work: Callable[[], None]) -> None:
        super().__init__(name="fsdp2-ext-save")
        self._work, self.pid = [work], os.getpid()
        self.error: Exception | None = None

    def run(self) -> None:
        try:
            self._work.pop()()  # so that the snapshot is not held once it is written
        except Exception as error:
            self.error = error
            logger.error(f"A background save failed: {error}")


class Process:
    """One commit is in flight at a time, whichever run it is of, since any save or load may touch its folder."""

    def __init__(self) -> None:
        self.checkpointers: WeakSet[Any] = WeakSet()
        self.listeners: WeakSet[Listener] = WeakSet()
        self.uploads: list[Uploads] = []
        # The latest run's folder is known to have room for a checkpoint, and the system's temporary one is not.
        self.scratch: Path | None = None
        # The seconds for which saves have held training up, and the longest that each kind of work has taken.
        self.stalled = 0.0
        self.longest: dict[str, float] = {}
        # Why training has been stopped before its end, and the places in which a Trainer has trained to its end.
        self.stop: str | None = None
        self.finished: dict[Location, tuple[Path, object]] = {}
        # Set while the newest checkpoint of an unattended run is ruined.
        self.ruin: Ruin | None = None
        # Whether a plain loop has answered its stop with any save, and whether with one of the whole run.
        self._has_saved = self._has_saved_run = False
        # The very strings that `get_last_checkpoint` has returned. To resume one is to ask for the newest checkpoint.
        self.last_checkpoints: deque[str] = deque(maxlen=16)
        self._in_flight: _BackgroundCommit | None = None
        atexit.register(self._tell_how_it_ended)

    def note_duration(self, kind: str, seconds: float) -> None:
        self.longest[kind] = max(self.longest.get(kind, 0.0), seconds)

    def commit_in_background(self, work: Callable[[], None]) -> None:
        self._in_flight = _BackgroundCommit(work)
        self._in_flight.start()

    def wait_for_commit(self) -> None:
        if self._in_flight is None or self._in_flight.pid != os.getpid():
            return
        self._in_flight.join()
        finished, self._in_flight = self._in_flight, None
        if finished.error is not None:
            raise finished.error

    def close(self) -> None:
        wait_for_saves()
        for checkpointer in list(self.checkpointers):
            checkpointer.close()

    def stop_if_ruined(self) -> None:
        """The same on every rank, since it waits for the commit."""
        self.wait_for_commit()
        if self.ruin is None:
            return
        self.stop = RUINED
        if self.ruin.is_repeated:
            raise CheckpointError(
                f"{self.ruin.description}. That has happened again from the same checkpoint, so another restart would "
                "not help. Lower the learning rate, leave out batches with FSDP2_EXT_SKIP_STEPS, or go further back "
                "with fsdp2-ext rollback."
            )

    def note_loops_stop(self, reason: str) -> None:
        self.stop = self.stop or reason
        supervision.report(supervision.Event.STOPPING)

    def note_loops_last_save(self, *, is_whole_run: bool) -> None:
        self._has_saved, self._has_saved_run = True, self._has_saved_run or is_whole_run

    def leave(self) -> NoReturn:
        """End a supervised script whose stop has been saved. A collective."""
        with world().operation("finish the last save"):
            wait_for_saves()
        supervision.report(supervision.Event.STOPPED)
        sys.exit()

    def leave_before_a_final_model(self) -> None:
        """Until the whole run is saved, the model that a plain loop writes may be a part of its checkpoint."""
        if self._has_saved_run and supervision.is_supervised() and not _under_way.get():
            self.leave()

    def _tell_how_it_ended(self) -> None:
        """Python has joined the threads by now."""
        last = self._in_flight
        if (last and last.pid == os.getpid() and last.error) or any(each.has_failed for each in self.uploads):
            supervision.exit_at_once(1)
        if self._has_saved and not hasattr(sys, "last_exc"):  # which is the uncaught exception
            supervision.report(supervision.Event.STOPPED)


process = Process()


def wait_for_saves() -> None:
    """Return once the background save, if there is one, is committed, and all uploads are done.

    Any ranks may make this call. The end of training and the end of the process wait by themselves. Call this before
    code of your own reads or copies a checkpoint that was just saved.

    Raises:
        CheckpointError: If that save failed, or the bucket stays away. The checkpoint before it is then still whole.

    Example:
        >>> accelerator.save_state("state")
        >>> accelerate_fsdp2_ext.wait_for_saves()
        >>> shutil.copytree("state", "backup")
    """
    process.wait_for_commit()
    for uploads in list(process.uploads):
        uploads.wait()
