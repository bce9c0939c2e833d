"""Paths and URLs as users type them, and what is at a path right now."""

import difflib
import os
import re
import shutil
import stat
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from ..credentials import is_secret_query
from ..errors import CheckpointError
from .caches import refresh
from .store import is_link as is_link
from .store import store

# `Path("s3://bucket")` drops a slash.
_FORM = re.compile(r"(?P<scheme>s3|gs|az)://?(?P<bucket>[^/]*)(?P<key>.*)", re.IGNORECASE | re.DOTALL)
_MAX_KEY_BYTES = 800  # stores allow 1,024, and a checkpoint's own names need the rest


@dataclass(frozen=True)
class Url:
    """It is joined and taken apart like a path. Every character of the key stands for itself, `%`, `?` and `#` too."""

    bucket: str  # with its scheme
    key: str = ""

    @classmethod
    def parse(cls, text: "str | os.PathLike[str] | Url") -> "Url | None":
        """None for anything that does not name a bucket."""
        if isinstance(text, Url):
            return text
        if (found := _FORM.fullmatch(os.fsdecode(text).strip())) is None:
            return None
        scheme, parts = found["scheme"].lower(), [part for part in found["key"].split("/") if part]
        query = found["key"].partition("?")[2]
        if not re.fullmatch(r"[\w.-]+", found["bucket"], re.ASCII) or is_secret_query(query):
            raise CheckpointError(  # it may hold a secret, so it is not quoted
                f"A URL must read {scheme}://bucket/prefix. Credentials and endpoints go in environment variables."
            )
        url = cls(f"{scheme}://{found['bucket']}", "/".join(parts))
        if {".", ".."} & {*parts} or not url.key.isprintable() or len(url.key.encode()) > _MAX_KEY_BYTES:
            raise CheckpointError(
                f"{str(url)!r:.200} cannot name objects. Use at most {_MAX_KEY_BYTES} bytes of printable text, with no "
                "`.` or `..` between slashes."
            )
        return url

    def __str__(self) -> str:
        return f"{self.bucket}/{self.key}".rstrip("/")

    def __truediv__(self, name: str) -> "Url":
        return Url(self.bucket, f"{self.key}/{name}".strip("/"))

    @property
    def name(self) -> str:
        return str(self).rpartition("/")[2]

    @property
    def parent(self) -> "Url":
        return Url(self.bucket, self.key.rpartition("/")[0])


Location = Path | Url


PathLike = str | os.PathLike[str]

# `Path("s3://bucket")` drops a slash. With just one left, only the schemes that people use count as URLs.
_URL = re.compile(r"[a-z][a-z0-9+.-]+://|(s3a?|gc?s|az|abfss?|hf|https?|hdfs|oss|r2|file):/", re.IGNORECASE)


def local_path(path: PathLike) -> Path:
    """The absolute path that `open` would take this for, with `~` expanded. URLs are refused."""
    text = os.fsdecode(path)
    if scheme := _URL.match(text):
        address, _, query = text[scheme.end() :].partition("?")
        address = "..." if "@" in query else address.rpartition("@")[2]  # the rest may hold a secret
        raise CheckpointError(
            f"{scheme[0]}{address} is a URL, and this must be a local folder. Checkpoints can go to s3://, gs:// and "
            "az://: give that to save_state, or to the setting remote."
        )
    parts = Path(os.path.expanduser(text)).absolute().parts
    # After a link, `..` leads to the parent of what the link points to.
    resolved = len(parts) - parts[::-1].index("..") if ".." in parts else 1
    return Path(os.path.realpath(Path(*parts[:resolved])), *parts[resolved:])


def is_folder(path: Path) -> bool:
    return stat.S_ISDIR(_mode_of(path))


def is_file(path: Path) -> bool:
    return stat.S_ISREG(_mode_of(path))


def _mode_of(path: Path) -> int:
    refresh(path)
    return status.st_mode if (status := store.status(path)) else 0


def folders_in(parent: Path) -> list[str]:
    refresh(parent)
    return [name for name, is_folder in store.list(parent).items() if is_folder]


def stamp_of(path: Path, *, retries: bool = True) -> tuple[int, int] | None:
    """A file's size and time, as this machine remembers them. None if there is no such file."""
    status = store.status(path, retries=retries)
    return (status.st_size, status.st_mtime_ns) if status and stat.S_ISREG(status.st_mode) else None


def free_bytes(folder: Path) -> int | None:
    """On the disk where the folder is or will be. None where a mount does not say."""
    with suppress(OSError):
        usage = shutil.disk_usage(next(filter(is_folder, (folder, *folder.parents))))
        return usage.free if usage.total else None
    return None


def is_same(first: Path, second: Path) -> bool:
    return first.resolve() == second.resolve()


def existing_folder(path: PathLike) -> Path:
    folder = local_path(path)
    if is_folder(folder):
        return folder
    if store.status(folder):
        raise CheckpointError(f"{folder} is a file, not a folder. Did you mean {folder.parent}?")
    raise CheckpointError(f"{folder} does not exist.{_suggestion(folder)}")


def stays_inside(name: str) -> bool:
    """Whether a file name read from a checkpoint is a plain path below the checkpoint's folder."""
    path = PurePosixPath(name)
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts and "\0" not in name


def closest(name: str, names: Iterable[str]) -> str | None:
    """The one that a user who typed `name` most likely meant."""

    def fold(text: str) -> str:
        return unicodedata.normalize("NFC", text).casefold()

    folded = {fold(each): each for each in names}
    return next((folded[each] for each in difflib.get_close_matches(fold(name), folded, n=1)), None)


def _suggestion(missing: Path) -> str:
    found = next(parent for parent in missing.parents if is_folder(parent))
    for part in missing.relative_to(found).parts:
        entries = store.list(found) if os.access(found, os.R_OK) else {}
        if (close := closest(part, filter(entries.get, entries))) is None:
            return ""
        found /= close
    return f" Did you mean {found}?"
