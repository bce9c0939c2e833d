"""DCP's `.metadata`, which only stock readers use.

It is one pickle with an entry for every chunk of every rank: millions on a large job, too many for one process to
build as objects. A pickle is a stack program, though, and programs concatenate. The header puts each key and its
empty chunk list in a memo slot, each rank contributes the instructions that add its own chunks, and the footer
assembles the `Metadata` around the filled lists.
"""

import functools
import io
import pickle
import struct
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint import filesystem, metadata

from .. import compat
from .manifest import TensorInfo
from .values import DTYPES, KeyPath


class Item(NamedTuple):
    """Where one `torch.save` output lies in a `.distcp` file. A non-tensor item has no offsets or sizes."""

    key: str
    offsets: tuple[int, ...] | None
    sizes: tuple[int, ...] | None
    start: int
    length: int


def _literal(value: Any) -> bytes:
    """Instructions that push `value` and leave the memo alone."""
    buffer = io.BytesIO()
    pickler = pickle.Pickler(buffer, protocol=2)
    pickler.fast = True
    pickler.dump(value)
    return buffer.getvalue()[2:-1]


def _put(slot: int) -> bytes:
    return pickle.LONG_BINPUT + struct.pack("<I", slot) + pickle.POP


def _get(slot: int) -> bytes:
    return pickle.BINGET + bytes([slot]) if slot < 256 else pickle.LONG_BINGET + struct.pack("<I", slot)


def _call(function: bytes, *arguments: bytes) -> bytes:
    return b"".join((function, pickle.MARK, *arguments, pickle.TUPLE, pickle.REDUCE))


def _integer(number: int) -> bytes:
    return pickle.BININT + struct.pack("<i", number) if number < 2**31 else _literal(number)


_SHARED: tuple[Any, ...] = (
    torch.Size,
    metadata.ChunkStorageMetadata,
    metadata.MetadataIndex,
    compat.StorageInfo,
    {},
)
_SIZE, _CHUNK, _INDEX, _STORAGE_INFO, _STORAGE_DATA = map(_get, range(len(_SHARED)))
_FILE_SLOT = len(_SHARED)


def _key_slot(number: int) -> int:
    """The slot of a tensor's key. Its chunk list is in the next one."""
    return _FILE_SLOT + 1 + 2 * number


@functools.lru_cache(maxsize=4096)
def _size(dims: tuple[int, ...]) -> bytes:
    return _call(_SIZE, _literal(tuple(dims)))


@functools.lru_cache(maxsize=4096)
def _tensor_metadata(info: TensorInfo) -> tuple[bytes, ...]:
    # A constructor call unpickles on every torch release. An instance's state has a release-specific length.
    properties = _call(_literal(metadata.TensorProperties), _literal(DTYPES[info.dtype]))
    return _literal(metadata.TensorStorageMetadata), properties, _size(info.shape)


def ends(tensors: Mapping[str, TensorInfo], paths: Mapping[str, KeyPath]) -> tuple[bytes, bytes]:
    """`paths` has the place of every item in the nested state. Items that are not in `tensors` are plain values."""
    return b"".join(_header(tensors)), b"".join(_footer(tensors, paths))


def _header(tensors: Iterable[str]) -> Iterator[bytes]:
    yield pickle.PROTO + b"\x02"
    yield from (_literal(value) + _put(slot) for slot, value in enumerate(_SHARED))
    for number, key in enumerate(tensors):
        yield _literal(key) + _put(_key_slot(number)) + pickle.EMPTY_LIST + _put(_key_slot(number) + 1)


def fragment(tensors: Iterable[str], file: str, items: Iterable[Item]) -> bytes:
    """One rank's share of the program."""
    slots = {key: _key_slot(number) for number, key in enumerate(tensors)}
    program, in_file = bytearray(_literal(file) + _put(_FILE_SLOT) + _STORAGE_DATA), _get(_FILE_SLOT)
    for key, offsets, sizes, start, length in items:
        if offsets is None or sizes is None:
            program += _call(_INDEX, _literal(key))
        else:
            program += _get(slots[key] + 1) + _call(_CHUNK, _size(offsets), _size(sizes)) + pickle.APPEND + pickle.POP
            program += _call(_INDEX, _get(slots[key]), _size(offsets))
        program += _call(_STORAGE_INFO, in_file, _integer(start), _integer(length)) + pickle.SETITEM
    return bytes(program + pickle.POP)


def _footer(tensors: Mapping[str, TensorInfo], paths: Mapping[str, KeyPath]) -> Iterator[bytes]:
    """A call of `Metadata`, argument by argument."""
    yield _literal(metadata.Metadata) + pickle.MARK + pickle.EMPTY_DICT
    for number, info in enumerate(tensors.values()):
        yield _get(_key_slot(number)) + _call(*_tensor_metadata(info), _get(_key_slot(number) + 1)) + pickle.SETITEM
    value = _literal(metadata.BytesStorageMetadata())
    yield from (_literal(key) + value + pickle.SETITEM for key in paths if key not in tensors)
    yield _literal(dict(paths))
    yield _STORAGE_DATA + _literal(metadata.StorageMeta()) + _literal(filesystem.CURRENT_DCP_VERSION)
    yield pickle.TUPLE + pickle.REDUCE + pickle.STOP
