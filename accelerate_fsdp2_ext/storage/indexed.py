"""Opening and verifying what we wrote, by way of the manifest."""

import dataclasses
import functools
import math
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager

from ..errors import DamagedCheckpointError, some
from ..format import manifest
from ..format.manifest import MAX_JSON_BYTES, DataFile, Index, Manifest, Mesh, Part, TensorInfo, checksum, parse_json
from ..format.values import DTYPES
from ..fs import layout
from ..fs.layout import PartName
from ..fs.store import FileReader, hash_range
from ..fs.view import FolderView
from ..ranks.topology import extents, have_same_roles
from .reader import FileRange, StoredChunk, StoredState

_Table = dict[str, list[StoredChunk]]


def read_listed(view: FolderView, manifest: Manifest, name: str) -> bytes:
    if name not in manifest.files:
        raise DamagedCheckpointError(f"{view.path / name} is not in the manifest.")
    data = view.read(name, MAX_JSON_BYTES if name.endswith(".json") else manifest.files[name].size)
    if checksum(data) != manifest.files[name].checksum:
        raise DamagedCheckpointError(f"{view.path / name} is damaged: it does not match its checksum.")
    return data


def _read_index(view: FolderView, manifest: Manifest, name: PartName, rank: int) -> Index:
    return parse_json(read_listed(view, manifest, name.index_file(rank)), Index, view.path / name.index_file(rank))


def open_part(
    view: FolderView, manifest: Manifest, name: PartName, part: Part, rank: int | None, mesh: Mesh | None
) -> StoredState:
    saved_size, size = (math.prod(each.values()) for each in (part.mesh, mesh or part.mesh))
    is_same_mesh = rank in part.ranks and extents(mesh or part.mesh) == extents(part.mesh)
    index_of = functools.lru_cache(maxsize=16)(functools.partial(_read_index, view, manifest, name))
    own = index_of(rank) if is_same_mesh else Index()
    catalog = own.catalog or part.catalog
    largest = manifest.nbytes if manifest.disks == 1 else sys.maxsize
    tree = catalog.decoded(view.path / layout.MANIFEST, largest, functools.partial(read_listed, view, manifest))

    def tables() -> Iterator[_Table]:
        private = _table(view, manifest, own.own, catalog.tensors) if own.own else {}
        yield private
        # Shards lie in rank order, so ours are near our own place in it. Plain tensors are with the first rank.
        place = (rank or 0) * saved_size // size
        nearest = sorted(part.ranks, key=lambda writer: abs(writer - place))
        keeps_own_copy = is_same_mesh and have_same_roles(mesh or part.mesh, part.mesh)
        for writer in dict.fromkeys(
            [*(() if keeps_own_copy else part.first_copy), *nearest[:1], *part.ranks[:1], *own.borrowed, *nearest]
        ):
            if shared := index_of(writer).shared:
                infos = {key: info for key, info in part.catalog.tensors.items() if key not in private}
                yield _table(view, manifest, shared, infos)

    stored = StoredState(view.path / name.dcp_file(""), tree, catalog.tensors, tables, is_same_mesh=is_same_mesh)
    if not is_same_mesh:
        stored.unmatched = part.differing
    if manifest.disks > 1:
        stored.absent_because = (
            f"It was saved to {manifest.disks} separate disks and this one has the shards of ranks {some(part.ranks)}. "
            "Resume with the same ranks on the same nodes."
        )
    return stored


def _table(view: FolderView, manifest: Manifest, file: DataFile, infos: dict[str, TensorInfo]) -> _Table:
    if file.name not in manifest.files:
        raise DamagedCheckpointError(
            f"{view.path} is damaged: an index names {file.name!r}, which is not in the manifest."
        )
    size, table = manifest.files[file.name].size, {}
    for key, entries in file.chunks.items():
        if key not in infos:
            continue
        shape, dtype = infos[key].shape, DTYPES[infos[key].dtype]
        for entry in entries:
            fits = len(entry.offsets) == len(entry.sizes) == len(shape)
            if not fits or entry.start + math.prod(entry.sizes) * dtype.itemsize > size:
                raise DamagedCheckpointError(
                    f"{view.path / file.name} is damaged: it cannot hold the chunk declared for {key}."
                )
        table[key] = [StoredChunk(at.offsets, at.sizes, FileRange(view, file.name, at.start, dtype)) for at in entries]
    return table


def find_damage(view: FolderView, manifest: Manifest, name: str, *, checksums: bool) -> str | None:
    """What is wrong with one of the manifest's files, if anything."""
    path, entry = view.path / name, manifest.files[name]
    if entry.checksum is None:
        return None
    try:
        if (size := view.size(name)) != entry.size:
            return f"{path} has {size} bytes instead of {entry.size}"
        if not checksums or view.matches_checksum(name):
            return None
    except DamagedCheckpointError:
        return f"{path} is missing"
    try:
        tensors = some(dict.fromkeys(_damaged_tensors(view, manifest, name)))
    except DamagedCheckpointError as error:
        return f"{path} does not match its checksum ({error})"
    return f"{path} does not match its checksum" + (f" (in {tensors})" if tensors else "")


def _damaged_tensors(view: FolderView, manifest: Manifest, name: str) -> Iterator[str]:
    for part_name in filter(None, map(PartName.parse, manifest.parts)):
        if name.endswith(".json") or not part_name.owns(name):
            continue
        index = _read_index(view, manifest, part_name, manifest.files[name].rank)
        tensors = {**manifest.parts[str(part_name)].catalog.tensors, **(index.catalog.tensors if index.catalog else {})}
        for file in (index.shared, index.own):
            for key, entries in file.chunks.items() if file and file.name == name else ():
                for entry in entries if key in tensors and tensors[key].dtype in DTYPES else ():
                    nbytes = math.prod(entry.sizes) * DTYPES[tensors[key].dtype].itemsize
                    with view.open(name) as reader:
                        if hash_range(reader, entry.start, nbytes)[1] != entry.checksum:
                            yield key


# A checkpoint that was saved to several disks, as one folder in a bucket. Each disk keeps a manifest of its own.


class _DiskView(FolderView):
    """The files of a later disk, under the names that they had there."""

    def __init__(self, whole: FolderView, disk: int) -> None:
        super().__init__(whole.path)
        self._whole, self._disk = whole, disk

    def open(self, name: str) -> AbstractContextManager[FileReader]:  # type: ignore[override]
        return self._whole.open(self._name_there(name))

    def prepare(self, name: str) -> None:
        self._whole.prepare(self._name_there(name))

    def _name_there(self, name: str) -> str:
        apart = layout.of_other_disk(self._disk, name)
        return apart if apart in self._whole.checksums else name


def open_joined_part(
    view: FolderView, whole: Manifest, name: PartName, rank: int | None, mesh: Mesh | None
) -> StoredState:
    """A rank on the mesh that saved it gets what its own disk had, and any other, the first disk's."""
    starts = [whole.disk, *whole.other_disks]

    def on_disk(disk: int, rank: int | None) -> StoredState:
        its_view, its_manifest = view, whole
        if disk != whole.disk:
            file = layout.of_other_disk(disk, layout.MANIFEST)
            its_manifest = manifest.parse(read_listed(view, whole, file), view.path / file)
            its_view = _DiskView(view, disk)
        part = its_manifest.part(name)
        assert part is not None
        return open_part(its_view, its_manifest, name, part, rank, mesh)

    # The ranks of a disk usually follow its first.
    is_same_mesh = rank is not None and extents(mesh or whole.mesh) == extents(whole.mesh)
    nearest = sorted(starts, key=lambda disk: (disk > (rank or 0), -disk)) if is_same_mesh else []
    own = (stored for disk in nearest if (stored := on_disk(disk, rank)).is_same_mesh)
    home = next(own, None) or on_disk(whole.disk, rank)

    def tables() -> Iterator[Mapping[str, list[StoredChunk]]]:
        yield from home.tables()
        for disk in starts:
            yield from on_disk(disk, None).tables()

    return dataclasses.replace(home, tables=tables, absent_because="")
