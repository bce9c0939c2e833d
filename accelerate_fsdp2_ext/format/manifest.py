"""The manifest and the chunk indexes that it vouches for. docs/format.md describes every field.

The manifest grows with ranks plus tensors. What grows with their product is in the indexes, one to a rank.
Both are untrusted input: they are checked for size, shape and reach before anything acts on them.
"""

import functools
import importlib.metadata
import math
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import msgspec
import torch
import xxhash

from ..errors import CheckpointError, DamagedCheckpointError
from ..fs import layout
from ..fs.paths import stays_inside
from ..version import __version__
from . import values
from .values import leaves, substitute

FORMAT = "accelerate-fsdp2-ext"
VERSION = 1
MAX_JSON_BYTES = 256 * 2**20
_MAX_INLINE_BYTES = 16 * 2**20

Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
Dims = Annotated[tuple[Count, ...], msgspec.Meta(max_length=64)]
Mesh = dict[str, Annotated[int, msgspec.Meta(ge=1, le=2**24)]]


class FileEntry(msgspec.Struct, array_like=True):
    size: Count
    checksum: str | None
    rank: Count


class TensorInfo(msgspec.Struct, array_like=True, frozen=True, gc=False):
    dtype: str
    shape: Dims
    # "cpu" or "device" for a plain tensor, placements such as "R,S0" for a DTensor, "?" if the files do not say.
    layout: Annotated[str, msgspec.Meta(pattern=r"^(cpu|device|\?|((R|S\d\d?(/\d{1,9})?)(,|$))+)$")]

    @property
    def is_plain(self) -> bool:
        return self.layout in ("cpu", "device")

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * values.DTYPES[self.dtype].itemsize


class Catalog(msgspec.Struct):
    """A state dict without its tensors' bytes."""

    tensors: dict[str, TensorInfo]
    tree: Any
    bound: list[str] = []

    def decoded(self, source: Path, max_bytes: int, read: Callable[[str], bytes]) -> Any:
        """The nested state, once it has passed every check. `read` is that of `decode_values`."""
        try:
            for info, key in dict(zip(self.tensors.values(), self.tensors, strict=True)).items():  # few are distinct
                if info.dtype not in values.DTYPES:
                    raise ValueError(f"{key} has the unknown dtype {info.dtype}")
                if info.nbytes > max_bytes:
                    raise ValueError(f"{key} is declared larger than the files that hold it")
            tree = decode_values(self.tree, read)
            if not isinstance(tree, dict):
                raise ValueError("the state is not a dict")
            for _, leaf in leaves(tree):
                if isinstance(leaf, values.TensorRef) and leaf.key not in self.tensors:
                    raise ValueError(f"{leaf.key} is not among its tensors")
        except ValueError as error:
            raise DamagedCheckpointError(f"{source} is damaged: {error}.") from error
        return tree


class Part(msgspec.Struct):
    catalog: Catalog
    mesh: Mesh
    ranks: list[Count]
    differing: list[str]
    # If several groups of ranks each hold some tensor, those that hold the first copy. The copies may differ.
    first_copy: list[Count] = []


class ChunkEntry(msgspec.Struct, array_like=True, gc=False):
    offsets: Dims
    sizes: Dims
    start: Count
    checksum: str


class DataFile(msgspec.Struct):
    name: str
    chunks: dict[str, list[ChunkEntry]]


class Index(msgspec.Struct):
    """What one rank wrote of one part."""

    shared: DataFile | None = None
    own: DataFile | None = None
    catalog: Catalog | None = None
    borrowed: list[Count] = []


class Start(msgspec.Struct, frozen=True):
    """The checkpoint that a run was told to begin at: its name in the run's folder or else its path, and its id."""

    place: str
    id: str | None


class Rollback(msgspec.Struct, frozen=True, array_like=True):
    """The run went back to the checkpoint of this `number`. A later rollback has a higher `generation`."""

    generation: int
    number: int


class Ancestry(msgspec.Struct, frozen=True):
    """A checkpoint's place in its run. The `id` is the run's."""

    id: str
    parent: str | None = None
    # More than that of any checkpoint of the run that was seen before, which tells two saves of one step apart.
    depth: int = 0
    rollbacks: tuple[Rollback, ...] = ()
    # The other runs that were in its places. A checkpoint that names no run stands here by its own id.
    beside: tuple[str, ...] = ()
    # Whether the run went on from a checkpoint that names no run.
    is_adopted: bool = False
    # The number of the run's best checkpoint, and whether the script's own schedule asked for this one.
    best: int | None = None
    is_planned: bool = True


class Manifest(msgspec.Struct):
    id: str
    created: str
    versions: dict[str, str]
    mesh: Mesh
    disk: Count
    disks: Count
    files: dict[str, FileEntry]
    parts: dict[str, Part]
    records: dict[str, Mesh]
    step: int | None = None
    arguments: dict[str, Any] = {}
    details: dict[str, Any] = {}
    objects: Part | None = None
    resumed_from: str | None = None
    abandoned: list[str] = []
    beside: list[str] = []
    start: Start | None = None
    # In a bucket, the first ranks of the further disks whose folders have been joined to this one.
    other_disks: list[Count] = []
    run: Ancestry | None = None
    # By part, the first trained weight or tensor of optimizer state that holds a NaN or an infinity.
    non_finite: dict[str, str] = {}

    def part(self, name: layout.PartName) -> Part | None:
        return self.objects if name == layout.OBJECTS else self.parts.get(str(name))

    @property
    def world_size(self) -> int:
        return math.prod(self.mesh.values())

    @property
    def nbytes(self) -> int:
        return sum(entry.size for entry in self.files.values())


class _Envelope(msgspec.Struct):
    format: str
    version: int
    checksum: str = ""
    checkpoint: msgspec.Raw = msgspec.Raw(b"null")


def checksum(data: Any) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def serialize(manifest: Manifest, path: Any) -> bytes:
    """Also makes sure that a load will take it."""
    body = msgspec.json.encode(manifest)
    data = msgspec.json.encode(_Envelope(FORMAT, VERSION, checksum(body), msgspec.Raw(body))) + b"\n"
    try:
        parse(check_size(data, path), path)
    except DamagedCheckpointError as error:
        raise CheckpointError(f"The checkpoint would not load, so it was not saved: {error}") from error
    return data


def check_size(data: bytes, path: Path) -> bytes:
    if len(data) > MAX_JSON_BYTES:
        raise CheckpointError(f"Cannot save {path}: it would pass the limit of {MAX_JSON_BYTES} bytes.")
    return data


def parse(data: bytes, path: Path) -> Manifest:
    envelope = parse_json(data, _Envelope, path)
    if envelope.format == FORMAT and envelope.version > VERSION:
        raise CheckpointError(
            f"{path} has format version {envelope.version}, and this release reads up to {VERSION}. "
            "Upgrade accelerate-fsdp2-ext."
        )
    body = bytes(envelope.checkpoint)
    if envelope.checksum != checksum(body):  # perhaps it was only pretty-printed
        body = msgspec.json.encode(parse_json(body, object, path))
    if (envelope.format, envelope.version, envelope.checksum) != (FORMAT, VERSION, checksum(body)):
        raise DamagedCheckpointError(f"{path} is damaged: it does not match its own checksum.")
    manifest = parse_json(body, Manifest, path)
    for name in manifest.files:
        if not stays_inside(name):
            raise DamagedCheckpointError(f"{path} is damaged: {name!r} points outside the checkpoint.")
    for name in manifest.parts:
        if str(layout.PartName.parse(name) or "?") != name or name == "?":
            raise DamagedCheckpointError(f"{path} is damaged: {name!r} is not the name of a part.")
    return manifest


def parse_json[T](data: bytes, kind: type[T], path: Path) -> T:
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise DamagedCheckpointError(f"{path} is damaged: {error}.") from error


def inline_or_file(encoded: values.Json, file: str, write: Callable[[str, bytes], None]) -> values.Json:
    """Encoded values as they go into JSON. Large ones are written to a file of their own, in MessagePack."""
    if len(msgspec.json.encode(encoded)) <= _MAX_INLINE_BYTES:
        return encoded
    try:
        write(file, msgspec.msgpack.encode(encoded))
    except OverflowError:
        wide = substitute(encoded, lambda each: each if abs(each) < 2**63 else {"$int": str(each)}, int)
        write(file, msgspec.msgpack.encode(wide))
    return {"$file": file}


def decode_values(node: values.Json, read: Callable[[str], bytes]) -> Any:
    """The inverse of `values.encode` and `inline_or_file`. `read` gives the bytes of a file of the checkpoint."""
    if isinstance(node, dict) and isinstance(file := node.get("$file"), str):
        try:
            node = msgspec.msgpack.decode(read(file))
        except (msgspec.DecodeError, RecursionError) as error:
            raise ValueError(f"{file} cannot be decoded: {error}") from error
    return values.decode(node)


@functools.cache
def get_library_versions() -> dict[str, str]:
    """Return the installed versions that a manifest records, by distribution name."""
    libraries = {name: importlib.metadata.version(name) for name in ("accelerate", "transformers")}
    # torch's distribution metadata may omit the build tag, such as "+cu132".
    return {"accelerate-fsdp2-ext": __version__, "torch": str(torch.__version__), **libraries}
