"""Objects in a bucket, by way of helper processes.

obstore stops working in the child of a process that has used it. A data loader forks its workers, whose dataset may
well use obstore too. So no rank loads it, and a helper moves the bytes between the bucket and the local disk.
"""

import functools
import importlib.util
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from .. import settings
from ..errors import CheckpointError, DamagedCheckpointError
from ..ranks import heartbeat
from .paths import Url, stays_inside

_SECONDS_FOR_A_REQUEST = 30.0


class OutageCheckpointError(CheckpointError):
    """The bucket did not answer, or stayed busy, for as long as we tried."""


class Stored(NamedTuple):
    """An object, as one listing found it. A read fails if it has been replaced since."""

    url: Url
    size: int
    tag: str | None


def objects_under(url: Url) -> dict[str, Stored]:
    found = _ask("list", url, "objects")
    return {name: Stored(url / name, size, tag) for name, (size, tag) in found.items()}


def has_objects_under(url: Url) -> bool:
    return _ask("list", url, "has_objects")


def check_access(url: Url) -> None:
    """Finds wrong credentials before a save is written. In an outage it is written all the same, and so is not lost."""
    with suppress(OutageCheckpointError):
        has_objects_under(url)


def folders_in(url: Url) -> list[str]:
    return _ask("list", url, "folders")


def put(url: Url, data: bytes) -> None:
    _ask("write", url, "put", data)


def upload(source: Path, url: Url, checksum: str | None, earlier: Iterable[Url] = ()) -> None:
    """Nothing is sent if one of the `earlier` objects has these bytes."""
    _ask(f"upload {source} to", url, "upload", str(source), checksum, [each.key for each in earlier])


def copy(source: Url, url: Url, size: int) -> None:
    _ask(f"copy to {url} from", source, "copy", url.key, size)


def delete(folder: Url, names: Iterable[str]) -> None:
    if listed := sorted(names):
        _ask("delete in", folder, "delete", listed)


def read(stored: Stored, start: int = 0, length: int = sys.maxsize) -> bytes:
    return _ask("read", stored.url, "read", stored.tag, start, min(length, stored.size - start))


def download(stored: Stored, path: Path) -> str:
    """Returns the checksum of what it got."""
    return _ask("download", stored.url, "download", stored.tag, stored.size, str(path))


def lease_at(url: Url) -> tuple[str, Any]:
    return _ask("read", url, "lease_at")


def take_lease(url: Url, holder: str, tag: Any, seconds: float) -> bool:
    helper = _Helper.take()
    is_taken = _ask("write", url, "take_lease", holder, tag, seconds, helper=helper)
    if is_taken:
        _Helper.by_lease[url] = helper
    return is_taken


def release_lease(url: Url) -> None:
    """Stop the renewal of a lease in the helper process that took it, and delete the lease."""
    helper = _Helper.by_lease.pop(url, None)
    if helper is not None and helper.reserve():
        _ask("release", url, "stop_renewal", helper=helper)
    delete(url.parent, [url.name])


class _Helper:
    """`ProcessPoolExecutor` would not do: it runs the user's script again, and takes no work once Python is exiting."""

    # Those of this process that no thread is using.
    idle: list["_Helper"] = []
    # The helper that renews each lease of this process.
    by_lease: dict[Url, "_Helper"] = {}

    def __init__(self) -> None:
        if not all(map(importlib.util.find_spec, ("obstore", "boto3"))):
            raise CheckpointError("Object storage needs obstore and boto3. Install this package's extra `remote`.")
        self.connection, theirs = multiprocessing.Pipe()
        code = f"import sys; sys.path[:] = sys.argv[1:]; from {__package__}.client import serve"
        command = [sys.executable, "-c", f"{code}; serve({os.getpid()}, {theirs.fileno()})", *sys.path]
        # It inherits the mask. A signal to the whole job must leave it to upload the last checkpoint.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGINT})
        try:
            with theirs:
                self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    @classmethod
    def take(cls) -> "_Helper":
        try:
            return cls.idle.pop()
        except IndexError:
            return cls()

    def reserve(self) -> bool:
        """Take this helper once no other thread uses it. Return False if its process has ended."""
        while self.process.poll() is None:
            with suppress(ValueError):
                self.idle.remove(self)
                return True
            heartbeat.tick()
            time.sleep(0.01)
        return False


os.register_at_fork(after_in_child=_Helper.idle.clear)


def _ask(verb: str, url: Url, method: str, *arguments: Any, helper: _Helper | None = None) -> Any:
    options = settings.current()
    helper = helper or _Helper.take()
    seconds = min(options.timeout or _SECONDS_FOR_A_REQUEST, _SECONDS_FOR_A_REQUEST)
    setup = url.bucket, options.memory_budget, seconds, tuple(os.environ.items())
    try:
        helper.connection.send((setup, method, (url.key, *arguments)))
        while not helper.connection.poll(0.1):
            heartbeat.tick()  # every request has a timeout of its own
        outcome, answer = helper.connection.recv()
    except BaseException as error:
        helper.process.kill()
        status = helper.process.wait()
        if isinstance(error, OSError | EOFError):
            raise CheckpointError(f"Could not {verb} {url}: its helper process ended with status {status}.") from error
        raise
    _Helper.idle.append(helper)
    heartbeat.tick()
    if outcome != "done":
        kind = {"damaged": DamagedCheckpointError, "away": OutageCheckpointError}.get(outcome, CheckpointError)
        raise kind(f"Could not {verb} {url}: {answer}.")
    return answer


# The commit in a bucket, where one object appears at a time and nothing can be renamed.
#
# A journal comes first, and names every object that will be written or deleted. Nothing else is ever deleted. One
# object, a checkpoint's manifest, is written last and deleted first.
#
# Where nothing is replaced, the objects go straight to their names, and that last one is the commit. Otherwise they are
# first written under `STAGED`, and a mark is the commit. They are then copied to their names, while readers take the
# staged ones. Whoever has the lease next finishes or undoes what a kill has left, or uses it for an upload of its own.


_OURS = JOURNAL, _COMPLETE, STAGED, LEASE = [
    f"_fsdp2_ext.{name}" for name in ("journal", "complete", "staged", "lease")
]


class UploadJournal(msgspec.Struct):
    new: list[str]  # the last is the one by which readers know the whole
    obsolete: list[str] = []
    is_staged: bool = False


class Prefix:
    """The objects under one URL, as they were when this was made."""

    def __init__(self, url: Url) -> None:
        self.url, self.found = url, objects_under(url)

    @functools.cached_property
    def journal(self) -> UploadJournal | None:
        if JOURNAL not in self.found:
            return None
        try:
            journal = msgspec.json.decode(read(self.found[JOURNAL]), type=UploadJournal)
        except msgspec.DecodeError as error:
            raise DamagedCheckpointError(f"{self.url / JOURNAL} is damaged: {error}. Delete it.") from error
        if not journal.new or not all(map(stays_inside, journal.new + journal.obsolete)):
            raise DamagedCheckpointError(f"{self.url / JOURNAL} is damaged: it points outside its prefix. Delete it.")
        return journal

    @property
    def is_unfinished(self) -> bool:
        """Whether a first upload or a deletion is under way, or was cut short."""
        return self.journal is not None and not self.journal.is_staged and self.journal.new[-1] not in self.found

    @property
    def uncommitted(self) -> set[str]:
        """The objects of an upload that has not come to its commit."""
        if self.journal is None or _COMPLETE in self.found:
            return set()
        if self.is_unfinished:
            return self.found.keys() & self.journal.new
        return {name for name in self.found if name.startswith(f"{STAGED}/")}

    def committed(self) -> dict[str, Stored]:
        """The objects as of the last commit, by name."""
        journal = self.journal
        objects = {name: each for name, each in self.found.items() if name.partition("/")[0] not in _OURS}
        if journal is not None and self.is_unfinished:
            return {name: objects[name] for name in objects.keys() - {*journal.new}}
        if journal is not None and _COMPLETE in self.found:
            staged = {name: self.found[key] for name in journal.new if (key := f"{STAGED}/{name}") in self.found}
            return {name: objects[name] for name in objects.keys() - {*journal.obsolete, *journal.new}} | staged
        return objects

    def settle(self) -> "Prefix":
        if (journal := self.journal) is None:
            return self
        if self.is_unfinished:
            delete(self.url, self.found.keys() & journal.new)
        elif _COMPLETE in self.found:
            delete(self.url, self.found.keys() & journal.new[-1:])
            for name, stored in self.committed().items():
                if stored.url != self.url / name and name != journal.new[-1]:
                    copy(stored.url, self.url / name, stored.size)
        finish_upload(self.url, journal)
        return Prefix(self.url)


def begin_upload(prefix: Prefix, new: Sequence[str], obsolete: Iterable[str]) -> UploadJournal:
    """The prefix is settled, but for uncommitted objects. Those stay that lie where this upload will write."""
    old = prefix.committed().keys()
    going = sorted(old & {*obsolete} - {*new})
    journal = UploadJournal(list(new), going, is_staged=bool(going or old & new))
    spared = new if journal.is_staged else new[:-1]  # under its own name, the last would be the commit
    delete(prefix.url, prefix.uncommitted - {f"{STAGED}/{name}" if journal.is_staged else name for name in spared})
    put(prefix.url / JOURNAL, msgspec.json.encode(journal))
    return journal


def commit_staged(url: Url, journal: UploadJournal) -> None:
    """Once all is staged. After this, each object but the last is copied to its name."""
    put(url / _COMPLETE, b"\n")
    delete(url, objects_under(url).keys() & journal.new[-1:])


def finish_upload(url: Url, journal: UploadJournal) -> None:
    found = objects_under(url) if journal.is_staged else {}
    if _COMPLETE in found:
        delete(url, found.keys() & journal.obsolete)
        if (last := found.get(f"{STAGED}/{journal.new[-1]}")) is not None:
            copy(last.url, url / journal.new[-1], last.size)
        delete(url, [_COMPLETE])
    delete(url, [name for name in found if name.startswith(f"{STAGED}/")])
    delete(url, [JOURNAL])


def remove_committed(settled: Prefix, names: Sequence[str]) -> None:
    """`names` ends with the manifest. Once that is gone, the rest is like an upload that was cut short."""
    put(settled.url / JOURNAL, msgspec.json.encode(UploadJournal(list(names))))
    for some_of_them in (names[-1:], settled.found.keys() & names[:-1], [JOURNAL]):
        delete(settled.url, some_of_them)
