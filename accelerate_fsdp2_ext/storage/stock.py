"""Opening stock accelerate's DCP folders, single files and per-rank files.

Every pickle passes an allow-list, and only wrong bytes count as damage.
"""

import errno
import functools
import io
import os
import pickle
import pickletools
import re
import sys
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.distributed.checkpoint import metadata
from torch.distributed.tensor import DTensor

from .. import compat, device
from ..errors import CheckpointError, DamagedCheckpointError
from ..format import values
from ..format.manifest import TensorInfo
from ..format.values import DTYPE_NAMES, DTYPES, TensorRef
from ..fs import layout
from ..fs.layout import PartName
from ..fs.paths import stays_inside
from ..fs.store import MAX_FILE_BYTES, SeekableFile, hash_range, read_range, require_within
from ..fs.view import FolderView
from ..tensors.chunks import boxes, narrow
from .capture import describe_placements
from .reader import StoredChunk, StoredState

# Pickles


class _TensorProperties:
    """Replaces DCP's `TensorProperties`, which cannot unpickle the additional fields of a newer torch release."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = state[0]


# It has an entry for every chunk of every rank.
_MAX_METADATA_BYTES = 2 * 2**30
_METADATA_CLASSES: tuple[Any, ...] = (
    *(getattr(metadata, name) for name in metadata.__all__),
    compat.MemoryFormatCode,
    compat.StorageInfo,
    compat.layout_named,
    torch.Size,
)
_ALLOWED_IN_METADATA = {
    **{(each.__module__, each.__name__): each for each in _METADATA_CLASSES},
    (metadata.__name__, "TensorProperties"): _TensorProperties,
    **{("torch", name): dtype for name, dtype in DTYPES.items()},
    **{(module, "PosixPath"): PurePosixPath for module in ("pathlib", "pathlib._local")},
}
# What NumPy's random state and scalars are made of.
ALLOWED_NUMPY: list[Any] = [
    np.ndarray,
    np.dtype,
    np.zeros(1).__reduce__()[0],
    np.float64().__reduce__()[0],
    *(type(np.dtype(name)) for name in ("uint32", "int64", "float32", "float64")),
]


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ALLOWED_IN_METADATA:
            raise pickle.UnpicklingError(f"{module}.{name} has no place in DCP metadata and was not run")
        return _ALLOWED_IN_METADATA[module, name]


@contextmanager
def parsing(path: Path) -> Iterator[None]:
    """A damaged pickle or zip can raise nearly anything. A read that fails raises `CheckpointError`."""
    try:
        yield
    except (CheckpointError, MemoryError):
        raise
    except Exception as error:
        if "add_safe_globals" in str(error):
            raise CheckpointError(f"{path} holds an object that is not allowed, so it was not run. {error}") from error
        raise DamagedCheckpointError(f"{path} is damaged: {type(error).__name__}: {error}") from error


def load_dcp_metadata(view: FolderView, file: str) -> Any:
    with view.open(file) as reader, parsing(view.path / file):
        require_within(reader, _MAX_METADATA_BYTES)
        return _MetadataUnpickler(io.BufferedReader(SeekableFile(reader), 2**24)).load()


def load_file(view: FolderView, file: str, start: int = 0, length: int = sys.maxsize) -> Any:
    if length == sys.maxsize and view.size(file) > MAX_FILE_BYTES:
        return map_file(view, file)
    view.prepare(file)
    with view.open(file) as reader:
        data = read_range(reader, start, length)
    with parsing(view.path / file):
        return _load(io.BytesIO(data), mmap=False)


def map_file(view: FolderView, file: str) -> Any:
    """torch reads this one itself, and words a failed read much like a wrong byte."""
    view.keep_downloads()
    view.prepare(file)
    with view.open(file) as reader:
        try:
            return _load(view.local / file, mmap=True)
        except Exception:
            hash_range(reader)  # raises if the file cannot be read; otherwise the second attempt tells what is wrong
    with parsing(view.path / file):
        try:
            return _load(view.local / file, mmap=True)
        except OSError as error:
            if error.errno == errno.EINVAL:  # a seek to where wrong bytes point
                raise
            raise CheckpointError(f"Could not read {view.path / file}: {error.strerror or error}.") from error


def names_shards(view: FolderView, file: str) -> bool:
    """Whether a file of `torch.save` holds a DTensor that is not whole on each rank. Nothing in it is run."""
    with view.open(file) as reader, parsing(view.path / file), zipfile.ZipFile(SeekableFile(reader)) as archive:
        program = archive.read(next(name for name in archive.namelist() if name.endswith("/data.pkl")))
        named = (str(argument) for opcode, argument, _ in pickletools.genops(program) if opcode.name == "GLOBAL")
        return any(re.fullmatch(r"torch\.\S* \w*(Shard|Partial)", each) for each in named)


def _load(source: Any, *, mmap: bool) -> Any:
    already = torch.serialization.get_safe_globals()
    with torch.serialization.safe_globals([each for each in ALLOWED_NUMPY if each not in already]):
        return torch.load(source, map_location=device.HOST, weights_only=True, mmap=mmap)


# Parts


class Archive(NamedTuple):
    """Where one output of `torch.save` lies. A whole file has no key."""

    file: str
    start: int
    length: int
    key: str


def sources(view: FolderView, name: PartName) -> list[str]:
    """The `.metadata` of the DCP folder that holds a part, or the files that do, whichever form it was saved in."""
    found = forms(view, name)
    if len(found) > 1:
        first, second = (form[0].partition("/")[0] for form in found[:2])
        raise CheckpointError(f"{view.path} holds {name} twice, as {first} and {second}. Move the stale one away.")
    return found[0] if found else []


def forms(view: FolderView, name: PartName) -> list[list[str]]:
    """The `sources` of each form in which a part is there."""
    in_dcp = view.entries(name.dcp_file("").rstrip("/"))
    is_dcp = layout.DCP_METADATA in in_dcp or any(each.endswith(".distcp") for each in in_dcp)
    per_rank = sum(bool(re.fullmatch(name.rank_file(r"\d+"), each)) for each in view.entries())
    candidates = [
        [name.dcp_file(layout.DCP_METADATA)] * is_dcp,
        [name.full_file] * view.has(name.full_file),
        [name.rank_file(rank) for rank in range(per_rank)],
    ]
    return [form for form in candidates if form]


def has_written(view: FolderView, name: PartName) -> list[str]:
    """The forms of a part that stock, and not we, wrote. It fills in the CRCs that we leave at zero."""
    found = []
    for first, *_ in forms(view, name):
        try:
            largest = max(archives(view, first), key=lambda archive: archive.length, default=None)
            if largest is not None and _has_crcs(view, largest):
                found.append(first)
        except (DamagedCheckpointError, zipfile.BadZipFile):
            continue  # then nobody wrote it like this
    return found


def _has_crcs(view: FolderView, archive: Archive) -> bool:
    with view.open(archive.file) as reader, zipfile.ZipFile(_stream(reader, archive)) as opened:
        tensors = [member for member in opened.infolist() if "/data/" in member.filename and member.file_size]
        return bool(tensors) and all(member.CRC for member in tensors)


def open_part(view: FolderView, name: PartName, rank: int, size: int) -> StoredState | None:
    files = sources(view, name)
    if not files:
        return None
    if files[0].endswith(layout.DCP_METADATA):
        return open_dcp(view, os.path.dirname(files[0]))
    return _open_files(view, files, rank if len(files) == size else 0, name.kind)


def _read_metadata(view: FolderView, folder: str) -> Any:
    file = os.path.join(folder, layout.DCP_METADATA)
    found = load_dcp_metadata(view, file)
    with parsing(view.path / file):
        ends: dict[str, int] = {}
        for info in found.storage_data.values():
            ends[info.relative_path] = max(ends.get(info.relative_path, 0), info.offset + info.length)
        for name, end in ends.items():
            if not stays_inside(name):
                raise DamagedCheckpointError(f"{view.path / file} is damaged: {name!r} points outside the checkpoint.")
            if (size := view.size(os.path.join(folder, name))) < end:
                raise DamagedCheckpointError(f"{view.path / folder / name} has {size} bytes instead of {end}.")
    return found


def open_dcp(view: FolderView, folder: str) -> StoredState:
    found = _read_metadata(view, folder)
    flat: dict[str, Any] = {}
    tensors, table = {}, {}

    def item(key: str, offsets: Any = None) -> Callable[[], Any]:
        info = found.storage_data[metadata.MetadataIndex(key, offsets)]
        file = os.path.join(folder, info.relative_path)
        return functools.partial(load_file, view, file, info.offset, info.length)

    with parsing(view.path / folder / layout.DCP_METADATA):
        for key, entry in found.state_dict_metadata.items():
            if isinstance(entry, metadata.BytesStorageMetadata):
                flat[key] = item(key)()
                continue
            flat[key] = TensorRef(key)
            tensors[key] = TensorInfo(DTYPE_NAMES[entry.properties.dtype], tuple(entry.size), "?")
            held = [chunk for chunk in entry.chunks if 0 not in chunk.sizes]
            table[key] = [StoredChunk(tuple(each.offsets), tuple(each.sizes), item(key, each.offsets)) for each in held]
        tree = compat.unflatten_state_dict(flat, found.planner_data) if found.planner_data else flat
    return StoredState(view.path / folder, tree, tensors, lambda: [table])


def _open_files(view: FolderView, files: list[str], first: int, root: str) -> StoredState:
    """One whole state dict, or one for each rank with DTensors in it. Only the pages that are needed get read."""

    def scan(rank: int) -> tuple[Any, dict[str, TensorInfo], dict[str, list[StoredChunk]]]:
        tensors, table = {}, {}

        def note(key: str, tensor: torch.Tensor) -> TensorRef:
            shape = tuple(tensor.shape)
            if isinstance(tensor, DTensor):
                mesh, local = tensor.device_mesh, compat.local_tensor(tensor)
                kind = describe_placements(tensor.placements)
                _, held = boxes(shape, mesh.shape, (mesh.mesh == rank).nonzero()[0].tolist(), tensor.placements)
                table[key] = [
                    StoredChunk(box.offsets, box.sizes, functools.partial(narrow, local, box.local_offsets, box.sizes))
                    for box in held
                ]
            else:
                kind, table[key] = "?", [StoredChunk((0,) * len(shape), shape, tensor.detach)]
            tensors[key] = TensorInfo(DTYPE_NAMES[tensor.dtype], shape, kind)
            return TensorRef(key)

        return values.decode(values.encode({root: map_file(view, files[rank])}, note)), tensors, table

    tree, tensors, own = scan(first)

    def tables() -> Iterator[dict[str, list[StoredChunk]]]:
        yield own
        yield from (scan(rank)[2] for rank in range(len(files)) if rank != first)

    return StoredState(view.path / files[first], tree, tensors, tables)


def archives(view: FolderView, source: str) -> list[Archive]:
    """Those of one of the `sources`."""
    if not source.endswith(layout.DCP_METADATA):
        return [Archive(source, 0, view.size(source), "")]
    folder = os.path.dirname(source)
    found = _read_metadata(view, folder).storage_data.items()
    return [Archive(os.path.join(folder, at.relative_path), at.offset, at.length, index.fqn) for index, at in found]


def find_damage(view: FolderView, archive: Archive, *, checksums: bool) -> str | None:
    """`torch.save` writes a CRC for each record, which `torch.load` never looks at."""
    path = view.path / archive.file
    with view.open(archive.file) as reader, parsing(path):
        try:
            with zipfile.ZipFile(_stream(reader, archive)) as opened:
                for member in opened.infolist():
                    if checksums and member.CRC:
                        with opened.open(member) as record:
                            while record.read(2**20):
                                pass
        except zipfile.BadZipFile as error:
            return f"{path} is damaged{archive.key and f' (in {archive.key})'}: {error}"
    return None


def _stream(reader: Any, archive: Archive) -> Any:
    is_whole = not archive.key and archive.length > 2**20
    return SeekableFile(reader) if is_whole else io.BytesIO(read_range(reader, archive.start, archive.length or 1))
