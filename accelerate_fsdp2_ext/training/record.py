"""A run's record, outside its checkpoints: its starts, and on each rank the steps that followed each checkpoint.

A resumed run takes those steps again, and so can tell whether it is the same run. A thread does the writing and the
comparing, so that no step waits for the disk or for another rank.
"""

import atexit
import os
import queue
import threading
import uuid
from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from .. import settings
from ..checkpoint.resume import Resume
from ..checkpoint.save import Save
from ..errors import CheckpointError, some
from ..fs import layout
from ..fs.appending import Lines
from ..log import logger
from ..ranks import world
from ..ranks.group import world_for_a_new_thread
from ..tensors.digest import Digest
from ..tensors.summaries import Fingerprinter
from .verification import Step, Verification

_STEPS_AFTER_A_CHECKPOINT = 1000
_SECONDS_AT_THE_END = 5.0
_SAVED, _RESUMED = "saved", "resumed"
# The last word of a checkpoint's line. Change it with `Digest`: steps of another version are not compared.
_DIGEST_VERSION = "v2"


class Launch(msgspec.Struct):
    """One start of a run. A later line with the same `id` takes the place of an earlier one."""

    id: str
    time: str
    world_size: int
    resumed_from: str | None
    step: int
    # "verified", "not bitwise" or "batches verified". None if nothing was compared.
    outcome: str | None = None


def starts_in(folder: Path) -> list[Launch]:
    found = {}
    for line in Lines(folder / "starts").read():
        with suppress(msgspec.DecodeError, UnicodeError, RecursionError):  # a kill has cut it short
            start = msgspec.json.decode(line, type=Launch)
            found[start.id] = start
    return list(found.values())


class Record:
    """That of one run on this rank. It writes nothing until it is told to `begin`, or is given a step.

    Nor is it the first thing in a Trainer's folder, since many scripts refuse one that has files and no checkpoint.
    """

    def __init__(self) -> None:
        self._worker: _Worker | None = None
        # Under Trainer there is one `folder`. For a plain loop, it is beside the latest checkpoint.
        self._folder: Path | None = None
        self._is_fixed = False
        self._start: Launch | None = None
        # The checkpoints that the next step follows, and whether each was saved or resumed.
        self._marks: list[tuple[str, str]] = []
        self._verification: Verification | None = None
        self._room = 0
        self._fingerprinter = Fingerprinter()
        self._digests: list[tuple[Digest, Digest]] = []
        # Whole steps, until their tensors have reached the host.
        self._unread: deque[tuple[int, list[tuple[Digest, Digest]]]] = deque()
        self.listeners: list[Callable[[Step], None]] = []

    def start(self, resume: Resume | None, changed: Collection[str] = (), folder: Path | None = None) -> None:
        """Every rank makes this call. The script has `changed` some of the arguments of the run that it resumes."""
        self.close()
        time = datetime.now(UTC).isoformat(timespec="seconds")
        place = os.fsencode(str(resume.checkpoint.folder)).decode(errors="replace") if resume else None
        self._start = Launch(uuid.uuid4().hex[:6], time, world().size, place, resume.step if resume else 0)
        self._folder, self._is_fixed = folder, folder is not None
        self._marks, self._verification = [], None
        if resume is None or (manifest := resume.checkpoint.manifest) is None:
            return
        if resume.dropped_parameters:
            changed = [*changed, f"the optimizer's parameters ({some(resume.dropped_parameters, 3)})"]
        source = resume.checkpoint.folder
        beside = layout.record_folder(source.parent, source.name) if isinstance(source, Path) else folder
        self._folder = folder or beside
        if beside is not None and manifest.mesh == resume.topology.mesh:
            self._follow(_RESUMED, manifest.id)
            expected = _steps_after(beside, manifest.id) if settings.current().verify_resume else []
            if length := world().consult(len(expected), lambda found: min(found.values())):
                self._verification = Verification(world_for_a_new_thread(), expected[:length], changed)

    @property
    def will_compare(self) -> bool:
        return self._verification is not None

    def begin(self, *, may_write: bool = True) -> None:
        if self._start is not None and self._folder is not None:
            self._worker = _Worker(self._start.id, may_write)
            self._worker.do(self._worker.begin, self._folder, self._start, self._verification)
            self._start = None
            atexit.register(self.close)

    def on_save(self, save: Save) -> None:
        if "step" not in save.fields or save.stage.url is not None:
            return
        folder = layout.record_folder(save.target.parent, save.target.name)
        if self._is_fixed and folder != self._folder:
            return
        self.flush()  # a save has waited for the device anyway
        if self._start is None and self._worker is None:
            self.start(None)
        self._marks, self._folder = self._marks[-3:] if folder == self._folder else [], folder
        self._follow(_SAVED, save.stage.id)
        if self._worker is not None:
            self._worker.do(self._worker.allow_writing)

    def _follow(self, kind: str, checkpoint: str) -> None:
        if settings.current().verify_resume:
            self._marks.append((kind, checkpoint))
            self._room = _STEPS_AFTER_A_CHECKPOINT
        else:
            self._room = 0

    def digest(self, value: Any) -> Digest | None:
        """Hash a batch. Return None if `verify_resume` is off or the step is too far past the last checkpoint."""
        return Digest(value, self._fingerprinter) if self._room else None

    def add(self, step: int, batch: Digest | None, loss: Any, *, is_last: bool) -> None:
        """One of the step's batches, and its loss."""
        if batch is None:
            return
        self._digests.append((batch, Digest(loss, self._fingerprinter)))
        if is_last:
            self._unread.append((step, self._digests))
            self._digests, self._room = [], self._room - 1
        self.look()

    def look(self) -> None:
        self._pass_on(waits=False)

    def _pass_on(self, *, waits: bool) -> None:
        while self._unread and (waits or all(each.is_ready for pair in self._unread[0][1] for each in pair)):
            number, digests = self._unread.popleft()
            batches, losses = ("".join(each.text() for each in column) for column in zip(*digests, strict=True))
            skipped_types = {name for pair in digests for digest in pair for name in digest.skipped_types}
            batch_hash = xxhash.xxh3_64_hexdigest(batches.encode())
            loss_hash = xxhash.xxh3_64_hexdigest(losses.encode())
            step = Step(number, batch_hash, loss_hash, frozenset(skipped_types))
            self.begin()
            assert self._worker is not None
            while self._marks:
                self._worker.do(self._worker.mark, self._folder, *self._marks.pop(0))
            self._worker.do(self._worker.add, step)
            for listener in self.listeners:
                listener(step)

    def flush(self) -> None:
        self._pass_on(waits=True)

    def close(self) -> None:
        """It does not wait for the device, which after a failure may never answer."""
        self.look()
        self._unread.clear()
        self._fingerprinter = Fingerprinter()  # frees the cached factors on the device
        self._digests, self._room, worker, self._worker = [], 0, self._worker, None
        if worker is not None:
            atexit.unregister(self.close)
            worker.stop()


class _Worker:
    """The record's thread. Its lines begin with a `tag`, since other starts have written to the same file."""

    def __init__(self, tag: str, may_write: bool) -> None:
        self._tag, self._rank, self._may_write = tag, world().rank, may_write
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._steps: Lines | None = None
        self._start: tuple[Lines, Launch] | None = None
        self._verification: Verification | None = None
        self._has_failed = False
        self._thread = threading.Thread(target=self._work, name="fsdp2-ext-record", daemon=True)
        self._thread.start()

    def do(self, method: Callable[..., None], *arguments: Any) -> None:
        self._tasks.put(partial(method, *arguments))

    def stop(self) -> None:
        self._tasks.put(None)
        self._thread.join(_SECONDS_AT_THE_END)

    def _work(self) -> None:
        while (task := self._tasks.get()) is not None:
            task()
        self._conclude()
        if self._steps is not None:
            self._write(self._steps.close)

    def begin(self, folder: Path, start: Launch, verification: Verification | None) -> None:
        self._verification = verification
        if self._rank == 0:
            self._start = Lines(folder / "starts"), start
            self._note_start()

    def allow_writing(self) -> None:
        is_new, self._may_write = not self._may_write, True
        if is_new and self._start is not None:
            self._note_start()

    def mark(self, folder: Path, kind: str, checkpoint: str) -> None:
        if self._steps is not None and self._steps.path.parent != folder:
            self._write(self._steps.close)
            self._steps = None
        self._steps = self._steps or _file_of_steps(folder, self._rank)
        self._write(self._steps.drop_the_oldest)
        self._append(kind, checkpoint, _DIGEST_VERSION)

    def add(self, step: Step) -> None:
        self._append(str(step.number), step.batch, step.loss)
        if self._verification is not None and self._verification.compare(step):
            self._conclude()

    def _conclude(self) -> None:
        verification, self._verification = self._verification, None
        if verification is not None and (outcome := verification.report()) and self._start is not None:
            self._start[1].outcome = outcome
            self._note_start()

    def _append(self, *words: str) -> None:
        assert self._steps is not None
        text = " ".join([self._tag, *words])
        self._write(partial(self._steps.append, f"{text} {_check(text)}".encode()))

    def _note_start(self) -> None:
        assert self._start is not None
        lines, start = self._start
        for action in (lines.drop_the_oldest, partial(lines.append, msgspec.json.encode(start)), lines.close):
            self._write(action)

    def _write(self, action: Callable[[], None]) -> None:
        try:
            if self._may_write:
                action()
        except (OSError, CheckpointError) as error:
            if not self._has_failed and self._rank == 0:  # no warning, since some mounts never append to a file
                logger.info(f"The record of steps cannot be written, so a resume may go unverified: {error}")
            self._has_failed = True


def _file_of_steps(folder: Path, rank: int) -> Lines:
    return Lines(folder / f"steps-{rank}")


def _check(text: str) -> str:
    return xxhash.xxh32_hexdigest(text.encode())


def _steps_after(folder: Path, checkpoint: str) -> list[Step]:
    """Those that the run which saved it took next. If it took none, those of the first run that resumed from it."""
    stretches: dict[str, list[Step]] = {}
    try:
        lines = _file_of_steps(folder, world().rank).read()
    except CheckpointError as error:
        logger.warning(f"{error} This resume goes unverified.")
        lines = []
    for line in lines:
        text, _, check = line.decode(errors="replace").rpartition(" ")
        if check != _check(text):
            continue
        tag, first, *rest = text.split()
        if rest == [checkpoint, _DIGEST_VERSION]:
            stretches[tag] = []
        elif first.isdigit() and tag in stretches:
            batch_hash, loss_hash = rest
            stretches[tag].append(Step(int(first), batch_hash, loss_hash))
    return next(filter(None, stretches.values()), [])
