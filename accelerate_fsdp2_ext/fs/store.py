"""The store: all that the package asks of a mounted filesystem, be it a local disk, NFS, Lustre or a bucket.

A node may know a name as an older file's (`caches.py`). So a file is written only by creating it, and a name is looked
up again before it is read.
"""

import ctypes
import errno
import io
import mmap
import os
import shutil
import stat
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path
from typing import Any, BinaryIO, Literal, Protocol

import xxhash

from ..errors import CheckpointError, DamagedCheckpointError
from ..ranks import heartbeat
from .caches import ADVICE, look_up, refresh


class FileWriter(Protocol):
    def write(self, data: Any) -> None:
        """Append bytes. Nothing ever seeks in a file that is being written, or opens one to append to it."""


class FileReader(Protocol):
    path: Path
    size: int
    # Changes whenever the file is written again.
    stamp: tuple[int, int]
    # The same on all machines that mount this very file, and different for any copy of it.
    identity: tuple[int, ...]

    def read_into(self, start: int, buffer: memoryview) -> int:
        """Fill the buffer from a byte on. Returns how much it got, which is less only at the end of the file."""


_WRITE_BUFFER = 2**20
_WRITEBACK_EVERY = 16 * 2**20
_LARGEST_READ = 2**26
_LIBC, _SYNC_FILE_RANGE_WRITE = ctypes.CDLL(None), 2
_PAUSES_BEFORE_RETRIES = (0.1, 0.5, 2.0)
# The ways in which filesystems say that they have no such operation, at least not between these two places.
_UNSUPPORTED = {errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EXDEV, errno.EINVAL, errno.EPERM, errno.EMFILE}
_ABSENT = (FileNotFoundError, NotADirectoryError)
# In the name of a folder whose files are only passing through. Nobody reads them after a crash, so none is synced.
TRANSIENT = "fsdp2_ext_transient"
# Of any file that is read whole, unless its format has a limit of its own.
MAX_FILE_BYTES = 2**30


def _describe(error: OSError) -> str:
    return f"{error.strerror or error}.{f' {ADVICE}' * (error.errno == errno.ESTALE)}"


def _retried[T](path: Path, read: Callable[[], T], *, retries: bool = True) -> T:
    pauses = iter(_PAUSES_BEFORE_RETRIES if retries else ())
    while True:
        try:
            return read()
        except OSError as error:
            is_lasting = isinstance(error, PermissionError) or error.errno in (errno.ENAMETOOLONG, errno.ELOOP)
            if is_lasting or (pause := next(pauses, None)) is None:
                raise CheckpointError(f"Could not read {path}: {_describe(error)}") from error
            time.sleep(pause)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"Could not write {path}: {_describe(error)}") from error


def _must_last(path: Path) -> bool:
    return TRANSIENT not in str(path)


class _Writer:
    """Has the disk start on what is written while the rest is being produced."""

    def __init__(self, stream: BinaryIO, must_last: bool) -> None:
        self._stream, self._must_last, self._position, self._handed_over = stream, must_last, 0, 0

    def write(self, data: Any) -> None:
        self._stream.write(data)
        self._position += len(data)
        heartbeat.tick()
        if self._position - self._handed_over >= _WRITEBACK_EVERY:
            self.start_writeback()

    def start_writeback(self) -> None:
        self._stream.flush()
        if self._must_last and sys.platform == "linux":
            # Only a hint, to set the disk to work now. It is the fsync that reports errors.
            start, to_the_end = ctypes.c_int64(self._handed_over), ctypes.c_int64(0)
            _LIBC.sync_file_range(self._stream.fileno(), start, to_the_end, _SYNC_FILE_RANGE_WRITE)
        self._handed_over = self._position


class _Reader:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._stream: FileIO | None = None
        # On NFS, only an open file tells its present size.
        status = _retried(path, lambda: os.fstat(self._opened().fileno()))
        self.size, self.stamp = status.st_size, (status.st_size, status.st_mtime_ns)
        self.identity: tuple[int, ...] = (*self.stamp, status.st_ino, status.st_ctime_ns)
        if not stat.S_ISREG(status.st_mode):
            self.close()
            raise DamagedCheckpointError(f"{path} is missing.")

    def read_into(self, start: int, buffer: memoryview) -> int:
        done = 0
        while done < len(buffer) and (count := self._read_some(start + done, buffer[done : done + _LARGEST_READ])):
            done += count
        heartbeat.tick()
        return done

    def close(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None:
            stream.close()

    def _opened(self) -> FileIO:
        if self._stream is None:
            look_up(self.path)
            try:
                self._stream = open(self.path, "rb", buffering=0, opener=_without_waiting)  # noqa: SIM115
            except (*_ABSENT, IsADirectoryError) as error:
                raise DamagedCheckpointError(f"{self.path} is missing.") from error
        return self._stream

    def _read_some(self, start: int, buffer: memoryview) -> int:
        def attempt() -> int:
            if self._stream is None and os.fstat(self._opened().fileno()).st_mtime_ns != self.stamp[1]:
                self.close()
                raise DamagedCheckpointError(f"{self.path} was replaced while it was being read.")
            try:
                return os.preadv(self._opened().fileno(), [buffer], start)
            except OSError:
                self.close()  # a stale handle is cured only by opening the file again
                raise

        return _retried(self.path, attempt)


def _without_waiting(path: str, flags: int) -> int:
    """Opening a named pipe would wait for a writer."""
    return os.open(path, flags | os.O_NONBLOCK)


def _created(path: Path) -> BinaryIO:
    """Opening a name that is taken would write into whichever file this node knows by it."""
    with suppress(FileExistsError):
        return open(path, "xb", buffering=_WRITE_BUFFER)
    with suppress(OSError):  # it fails if the name was only remembered, and the node then forgets it
        os.remove(path)
    return open(path, "xb", buffering=_WRITE_BUFFER)


# A FUSE mount may also move one file after another, with no sign that it does.
Renames = Literal["atomically", "somehow", "by copying or never"]


class Store:
    def __init__(self) -> None:
        # How the folders in each of these are renamed, once a save has tried it.
        self.renames: dict[Path, Renames] = {}

    @contextmanager
    def create(self, path: Path) -> Iterator[_Writer]:
        """Write a new file in place of any other, making the folders above it. It is on the disk after the block."""
        with _writing(path):
            make_folder(path.parent)
            with _created(path) as stream:
                yield _Writer(stream, _must_last(path))
                stream.flush()
                if _must_last(path):
                    os.fsync(stream.fileno())  # some mounts report a failed write to this descriptor alone
        heartbeat.tick()

    @contextmanager
    def open(self, path: Path) -> Iterator[_Reader]:
        """A missing file raises `DamagedCheckpointError`. A failed read is tried again, and is never called damage."""
        reader = _Reader(path)
        try:
            yield reader
        finally:
            reader.close()

    def list(self, folder: Path) -> dict[str, bool]:
        """What a folder holds right now, and whether each entry is a folder. A missing folder is empty."""

        def scan() -> dict[str, bool]:
            with suppress(*_ABSENT), os.scandir(folder) as entries:
                return {entry.name: entry.is_dir() for entry in entries}
            return {}

        return _retried(folder, scan)

    def status(self, path: Path, *, follows_links: bool = True, retries: bool = True) -> os.stat_result | None:
        """As this node remembers it. None if there is no such thing."""

        def look() -> os.stat_result | None:
            with suppress(*_ABSENT):
                return os.stat(path, follow_symlinks=follows_links)
            return None

        return _retried(path, look, retries=retries)

    def delete(self, path: Path) -> None:
        """Delete a file, or a folder with all that it holds, if it is there."""

        def unless_gone(function: object, entry: str, error: BaseException) -> None:
            """On a bucket, a folder may go with its last file."""
            if not isinstance(error, _ABSENT):
                raise error

        try:
            shutil.rmtree(path, onexc=unless_gone) if stat.S_ISDIR(path.lstat().st_mode) else os.remove(path)
        except OSError as error:
            if not isinstance(error, _ABSENT) and path.name in self.list(path.parent):
                raise
        heartbeat.tick()

    def move(self, source: Path, destination: Path) -> None:
        """Move a file, replacing any other. At every instant, it is whole in at least one of the two places."""
        make_folder(destination.parent)
        if not _renamed(source, destination):
            copy_file(source, destination)
            os.remove(source)

    def publish(self, staged: Path, target: Path) -> bool:
        """Give a folder another name. Returns False, with nothing changed, where that cannot be done."""
        return _renamed(staged, target)

    def sync(self, path: Path) -> None:
        """Return once a file that other code wrote, or a folder's list of names, would outlive a loss of power."""
        with _writing(path):
            try:
                _sync(path, os.O_RDONLY)
            except _ABSENT as error:
                raise DamagedCheckpointError(f"{path} is missing.") from error
            except OSError as error:
                if error.errno not in _UNSUPPORTED | {errno.EBADF}:
                    raise
                if not path.is_dir():  # many mounts sync no folder, and some only a file that is open for writing
                    _sync(path, os.O_WRONLY)
        heartbeat.tick()


store = Store()


def _sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        if _must_last(path):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _renamed(source: Path, destination: Path) -> bool:
    heartbeat.tick()
    try:
        os.rename(source, destination)
    except OSError as error:
        # On NFS, a rename whose answer was lost is sent again, and then reports an error although it was done.
        if source.name not in store.list(source.parent) and destination.name in store.list(destination.parent):
            return True
        if error.errno in _UNSUPPORTED:
            return False
        raise
    return True


def make_folder(folder: Path) -> None:
    for _ in folder.parts:
        with suppress(FileExistsError):
            folder.mkdir(parents=True, exist_ok=True)
            return
        refresh(folder)  # another node has just made one of them, which this one remembers as missing
    folder.mkdir(parents=True, exist_ok=True)


def copy_file(source: Path, destination: Path) -> None:
    buffer, position = memoryview(bytearray(_WRITE_BUFFER)), 0
    with store.open(source) as reader, store.create(destination) as writer:
        while count := reader.read_into(position, buffer):
            writer.write(buffer[:count])
            position += count
    copy_rights(source, destination)


def copy_rights(source: Path, destination: Path) -> None:
    """Give a file the mode, group and owner of another, as far as this user and this filesystem can."""
    old, new = source.stat(), destination.stat()
    with suppress(OSError):
        if old.st_mode != new.st_mode:
            os.chmod(destination, stat.S_IMODE(old.st_mode))
        if old.st_gid != new.st_gid:
            os.chown(destination, -1, old.st_gid)
        if old.st_uid != new.st_uid:
            os.chown(destination, old.st_uid, -1)


def give_usual_mode(path: Path) -> None:
    """Give a file the mode that `open` would have, going by a file that it makes beside it."""
    example = path.with_name(f"{path.name}.mode")
    example.touch()
    copy_rights(example, path)
    example.unlink()


# Whole files and folders


# It stays in the CPU's cache between the read and the hash. With a quarter of it, a cold read takes four times as long.
_READ_BUFFER = 2**21


def write_file(path: Path, data: bytes) -> None:
    with store.create(path) as writer:
        writer.write(data)


def read_range(reader: FileReader, start: int, length: int) -> bytes:
    """Fewer bytes only where the file ends."""
    buffer = bytearray(min(length, max(reader.size - start, 1)))
    return bytes(memoryview(buffer)[: reader.read_into(start, memoryview(buffer))])


def require_within(reader: FileReader, limit: int) -> None:
    if reader.size > limit:
        raise DamagedCheckpointError(f"{reader.path} is damaged: it is past the limit of {limit} bytes.")


def read_all(reader: FileReader, limit: int) -> bytes:
    require_within(reader, limit)
    return read_range(reader, 0, sys.maxsize)


def read_file(path: Path, limit: int = MAX_FILE_BYTES) -> bytes:
    with store.open(path) as reader:
        return read_all(reader, limit)


def hash_range(reader: FileReader, start: int = 0, length: int = sys.maxsize) -> tuple[int, str]:
    """The number of bytes that were there, and their checksum."""
    # Page-aligned: some CPUs copy several times slower to an address just past a page's start, where malloc puts it.
    state, buffer, done = xxhash.xxh3_64(), memoryview(mmap.mmap(-1, _READ_BUFFER)), 0
    while count := reader.read_into(start + done, buffer[: length - done]):
        state.update(buffer[:count])
        done += count
    return done, state.hexdigest()


def is_link(path: Path) -> bool:
    return (status := store.status(path, follows_links=False)) is not None and stat.S_ISLNK(status.st_mode)


def files_below(folder: Path, enter: Callable[[str], bool] | None = None, prefix: str = "") -> list[str]:
    """Each file's path from `folder`. Subfolders are entered if `enter(path)`, and by default unless they are links."""
    found = []
    for name, is_folder in sorted(store.list(folder).items()):
        if not is_folder:
            found.append(prefix + name)
        elif enter(prefix + name) if enter else not is_link(folder / name):
            found += files_below(folder / name, enter, f"{prefix}{name}/")
    return found


class SeekableFile(io.RawIOBase):
    """A reader as the file object that other libraries take."""

    def __init__(self, reader: FileReader) -> None:
        self._reader, self._position = reader, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._reader.size)[whence]
        if position < 0:
            raise OSError("negative position")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        count = self._reader.read_into(self._position, memoryview(buffer).cast("B"))
        self._position += count
        return count
