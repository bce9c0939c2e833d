"""What is asked of obstore. This runs in a helper process, which `bucket.py` starts, and never imports torch."""

import collections
import functools
import itertools
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import PurePosixPath
from typing import Any

import xxhash
from obstore.exceptions import AlreadyExistsError, BaseError, InvalidPathError, NotFoundError, PreconditionError

from .clouds import Cloud

_MIB = 2**20
_PART_BYTES, _MOST_PARTS, _MOST_AT_ONCE = (5 * _MIB, 16 * _MIB), 9000, 8  # a store takes 10,000 parts of 5 MiB or more
_LARGEST_COPY = 4 * 2**30  # S3 copies up to 5 GB in one request
# obstore's timeout is for a whole request, so it grows with the bytes in flight.
_SLOWEST_BYTES_PER_SECOND = _MIB // 2
_COPIED_BYTES_PER_SECOND = 8 * _MIB
_LEAST_ATTEMPTS = 3
_LABEL = "xxh3"  # of the checksum in an object's metadata
_SIZES_OF_FOLDER_MARKS = 0, len("placeholder")  # some tools write that word
_ABSENT = FileNotFoundError, NotFoundError
# obstore has one type for all these errors.
_BROKEN_OFF = re.compile(r"kind: (Timeout|Interrupted|Decode)\b|<Code>RequestTimeout<")
_OUTAGE = re.compile(rf"{_BROKEN_OFF.pattern}|kind: (Connect|Request)\b|status code: (5\d\d|408|429)")
_SECRET_VARIABLE = re.compile(r"(AWS|GOOGLE|AZURE)_.*(KEY|SECRET|TOKEN|SAS).*", re.IGNORECASE)


class _WrongBytes(Exception):
    """A local file is not what its manifest says."""


def _repeated_if_broken_off(request: Callable[..., Any]) -> Callable[..., Any]:
    """obstore repeats what is refused. A stall uses up its time for that, and it repeats no listing that ends early."""

    @functools.wraps(request)
    def repeated(client: "Client", *arguments: Any) -> Any:
        deadline, attempt = time.monotonic() + client.seconds, 0
        while True:
            attempt += 1
            try:
                return request(client, *arguments)
            except BaseError as error:
                if not _BROKEN_OFF.search(str(error)) or (attempt >= _LEAST_ATTEMPTS and time.monotonic() > deadline):
                    raise
            time.sleep(client.seconds / 30)

    return repeated


class Client:
    # By the key of a lease. They outlive the client that started them, which a change of the environment replaces.
    renewals: dict[str, tuple[threading.Event, threading.Thread]] = {}

    def __init__(self, bucket: str, memory_budget: int, seconds: float, variables: tuple[tuple[str, str], ...]) -> None:
        """`seconds` is how long a small request may take, and for how long one that fails is tried again."""
        self._cloud, self._budget, self.seconds = Cloud(bucket, dict(variables)), memory_budget, seconds
        self._stores: dict[tuple[int, bool, bool], Any] = {}

    def objects(self, prefix: str) -> dict[str, tuple[int, str | None]]:
        """Without those that stand for folders. obstore drops the slash at their end, so it cannot find them again."""
        listed = sorted(self._list(prefix), key=lambda each: each["size"])
        found = {each["path"][len(prefix) :].lstrip("/"): (each["size"], each["e_tag"]) for each in listed}
        folders = {"", *(str(parent) for name in found for parent in PurePosixPath(name).parents)}
        small = [name for name in found.keys() - folders if found[name][0] in _SIZES_OF_FOLDER_MARKS]
        with ThreadPoolExecutor(_MOST_AT_ONCE) as pool:
            heads = pool.map(self._head, [f"{prefix}/{name}".lstrip("/") for name in small])
            folders.update(name for name, head in zip(small, heads, strict=True) if head is None)
        return {name: each for name, each in found.items() if name not in folders}

    @_repeated_if_broken_off
    def has_objects(self, prefix: str) -> bool:
        return bool(next(iter(self._store().list(prefix, chunk_size=1)), None))

    @_repeated_if_broken_off
    def folders(self, prefix: str) -> list[str]:
        return [each.rpartition("/")[2] for each in self._store().list_with_delimiter(prefix)["common_prefixes"]]

    @_repeated_if_broken_off
    def put(self, key: str, data: bytes) -> None:
        self._put_pieces(key, iter([data]), len(data), xxhash.xxh3_64_hexdigest(data))

    def upload(self, key: str, path: str, checksum: str | None, earlier: list[str]) -> None:
        """Nothing is sent if one of the `earlier` keys holds these bytes."""
        head = os.path.getsize(path), checksum or _checksum_of(path)
        source = next((each for each in earlier if self._head(each) == head), None)
        if source is None:
            self._put_file(key, path, checksum, head[1])
        elif source != key:
            self.copy(source, key, head[0])

    def copy(self, source: str, key: str, size: int) -> None:
        """Returns once the copy is seen whole. Azure may answer sooner, and refuses to copy onto a pending one."""
        if (head := self._head(source)) is None:
            raise FileNotFoundError("it is missing")
        with suppress(AlreadyExistsError):
            self._copy(source, key, size, head[1])
        deadline = time.monotonic() + self.seconds + size / _COPIED_BYTES_PER_SECOND
        while self._head(key) != head:
            if time.monotonic() > deadline:
                raise TimeoutError("the store did not finish the copy")
            time.sleep(self.seconds / 30)

    @_repeated_if_broken_off
    def delete(self, prefix: str, names: list[str]) -> None:
        keys = [f"{prefix}/{name}".lstrip("/") for name in names]
        try:
            self._store().delete(keys)
        except _ABSENT:  # only S3 takes a second deletion, which a lost answer brings about
            for key in keys:
                with suppress(*_ABSENT):
                    self._store().delete(key)

    def read(self, key: str, tag: str | None, start: int, length: int) -> bytes:
        return b"".join(self._pieces(key, tag, start, length))

    def download(self, key: str, tag: str | None, size: int, path: str) -> str:
        """Returns the checksum."""
        state = xxhash.xxh3_64()
        with open(path, "wb") as file:
            for piece in self._pieces(key, tag, 0, size):
                state.update(piece)
                file.write(piece)
        return state.hexdigest()

    @_repeated_if_broken_off
    def lease_at(self, key: str) -> tuple[str, Any]:
        """Its holder and its tag. The holder is empty if there is none."""
        try:
            found = self._store().get(key)
        except _ABSENT:
            return "", None
        meta: Any = found.meta
        tag = {name: meta[name] for name in ("e_tag", "version") if meta[name]}  # Google's store goes by the second
        return bytes(found.bytes()).decode(errors="replace").partition(" ")[0] or "?", tag

    def take_lease(self, key: str, holder: str, tag: Any, seconds: float) -> bool:
        """If the object still has that tag, or with None, if there is none. It is renewed until `stop_renewal`."""
        if is_taken := self._put_if(key, f"{holder} 0", tag):
            stop_event = threading.Event()
            thread = threading.Thread(target=self._renew, args=[key, holder, seconds, stop_event], daemon=True)
            self.renewals[key] = stop_event, thread
            thread.start()
        return is_taken

    def stop_renewal(self, key: str) -> None:
        """Return once no renewal of the lease `key` is in flight. On some stores, one would undo its deletion."""
        if key in self.renewals:
            stop_event, thread = self.renewals.pop(key)
            stop_event.set()
            thread.join()

    def _renew(self, key: str, holder: str, seconds: float, stop_event: threading.Event) -> None:
        for beat in itertools.count(1):
            if stop_event.wait(seconds):
                return
            with suppress(BaseError):  # the upload meets the same outage, and reports it
                found, tag = self.lease_at(key)
                if found != holder:
                    return
                self._put_if(key, f"{holder} {beat}", tag)

    @_repeated_if_broken_off
    def _put_if(self, key: str, text: str, tag: Any, retries: bool = False) -> bool:
        """The first request is made only once, since obstore takes "501 Not Implemented" for an outage."""
        try:
            self._store(retries=retries).put(key, text.encode(), mode="create" if tag is None else tag)
        except (AlreadyExistsError, PreconditionError):
            return False
        except BaseError as error:
            if "501 Not Implemented" not in str(error):
                if retries or not _OUTAGE.search(str(error)):
                    raise
                return bool(self._put_if(key, text, tag, True))
            # On a store without conditional writes, two jobs that come within one request of each other both get it.
            if self.lease_at(key)[1] != tag:
                return False
            self.put(key, text.encode())
        return True

    @_repeated_if_broken_off
    def _list(self, prefix: str) -> list[Any]:
        return self._store().list(prefix).collect()

    @_repeated_if_broken_off
    def _head(self, key: str) -> tuple[int, str | None] | None:
        """An object's size and label, if it is there."""
        try:
            found = self._store().get(key, options={"head": True})
        except _ABSENT:
            return None
        return found.meta["size"], found.attributes.get(_LABEL)

    @_repeated_if_broken_off
    def _get(self, store: Any, key: str, options: dict[str, Any]) -> Any:
        return store.get(key, options=options).bytes()

    @_repeated_if_broken_off
    def _put_file(self, key: str, path: str, checksum: str | None, label: str) -> None:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            pieces = _checked(iter(functools.partial(file.read, self._cut(size)[0]), b""), checksum)
            self._put_pieces(key, pieces, size, label)

    @_repeated_if_broken_off
    def _copy(self, source: str, key: str, size: int, label: str | None) -> None:
        if size <= _LARGEST_COPY:
            self._store(size * _SLOWEST_BYTES_PER_SECOND // _COPIED_BYTES_PER_SECOND).copy(source, key)
        else:
            self._put_pieces(key, self._pieces(source, None, 0, size), size, label)

    def _cut(self, size: int) -> tuple[int, int]:
        """The bytes of one part, and how many parts are in flight. Each may be in memory twice."""
        part = max(min(max(self._budget // 32, _PART_BYTES[0]), _PART_BYTES[1]), -(-size // _MOST_PARTS))
        return part, min(max(self._budget // part // 2 - 1, 1), _MOST_AT_ONCE)

    def _put_pieces(self, key: str, pieces: Iterator[Any], size: int, label: str | None) -> None:
        part, at_once = self._cut(size)
        store, attributes = self._store(min(part * at_once, size)), {_LABEL: label} if label else None
        if size <= part:
            store.put(key, b"".join(pieces), attributes=attributes, use_multipart=False)
        else:
            store.put(key, pieces, attributes=attributes, chunk_size=part, max_concurrency=at_once)

    def _pieces(self, key: str, tag: str | None, start: int, length: int) -> Iterator[Any]:
        (part, at_once), end = self._cut(0), start + length
        store = self._store(min(part * at_once, length), reads=True)
        with ThreadPoolExecutor(at_once) as pool:
            coming: collections.deque[Any] = collections.deque()
            for first in range(start, end, part):
                options = {"range": (first, min(first + part, end)), "if_match": tag}
                coming.append(pool.submit(self._get, store, key, options))
                if len(coming) >= at_once:
                    yield coming.popleft().result()
            while coming:
                yield coming.popleft().result()

    def _store(self, nbytes: int = 0, *, reads: bool = False, retries: bool = True) -> Any:
        """Only where it `reads` can silence be told from a slow line."""
        allowance = 2 ** (nbytes // _SLOWEST_BYTES_PER_SECOND).bit_length() - 1
        if (allowance, reads, retries) not in self._stores:
            patience = timedelta(seconds=self.seconds)
            timeouts = {"timeout": patience + timedelta(seconds=allowance)}
            if reads:
                timeouts["read_timeout"] = patience
            backoff = {"init_backoff": patience / 300, "max_backoff": patience / 10}
            repeats = {"retry_timeout": patience, "max_retries": 2**31 * retries, "backoff": backoff}
            self._stores[allowance, reads, retries] = self._cloud.store(repeats, timeouts)
        return self._stores[allowance, reads, retries]


def _checksum_of(path: str) -> str:
    state = xxhash.xxh3_64()
    with open(path, "rb") as file:
        while piece := file.read(_MIB):
            state.update(piece)
    return state.hexdigest()


def _checked(pieces: Iterator[bytes], checksum: str | None) -> Iterator[bytes]:
    """An error at the end keeps the object from coming into being."""
    state = xxhash.xxh3_64()
    for piece in pieces:
        state.update(piece)
        yield piece
    if checksum not in (None, state.hexdigest()):
        raise _WrongBytes("the local file does not match its checksum")


def _describe(error: Exception) -> str:
    """A server's answer can quote the signed request, and a URL can hold a token. Neither is passed on."""
    text, _, body = str(error).partition("\n\nDebug source")[0].partition("<")
    text += " ".join(re.findall(r"<(?:Code|Message)>([^<\n]*)", body))
    text = re.sub(r"(?<=//)[^/\s]*@|\?\S*", "", text)
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.fullmatch(name) and len(value) > 3:
            text = text.replace(value, f"${name}")
    return " ".join(text.split()).rstrip(".") or type(error).__name__


def _end_with(parent: int) -> None:
    """An upload must not outlive a killed rank, or it would go on beside the restart."""
    while os.getppid() == parent:
        time.sleep(0.05)
    os._exit(1)


def serve(parent: int, descriptor: int) -> None:
    threading.Thread(target=_end_with, args=[parent], daemon=True).start()
    connection = Connection(descriptor)
    client_for = functools.lru_cache(maxsize=1)(Client)
    while True:
        try:
            setup, method, arguments = connection.recv()
        except EOFError:
            return
        try:
            answer = "done", getattr(client_for(*setup), method)(*arguments)
        except (*_ABSENT, _WrongBytes) as error:
            answer = "damaged" if "NoSuchBucket" not in str(error) else "failed", _describe(error)
        except PreconditionError:
            answer = "failed", "it was written to while it was being read"
        except InvalidPathError as error:
            answer = "failed", f"{_describe(error)}. obstore cannot list such a name, so rename or delete that object"
        except ImportError as error:
            answer = "failed", f"{error}. Install this package's extra `remote`"
        except Exception as error:
            answer = "away" if _OUTAGE.search(str(error)) else "failed", _describe(error)
        connection.send(answer)
