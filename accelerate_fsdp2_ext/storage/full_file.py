"""FULL_STATE_DICT's single `torch.save` file, streamed through the leader of each disk a few tensors at a time."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import torch

from .. import settings
from ..errors import CheckpointError, some
from ..format import framing, values
from ..format.manifest import Catalog, ChunkEntry, DataFile, checksum
from ..format.values import leaves, substitute
from ..fs.layout import PartName
from ..fs.view import FolderView
from ..ranks import Ranks
from ..tensors import host
from ..tensors.chunks import Chunks
from ..tensors.host import as_bytes
from ..tensors.transfer import Gathering
from .files import Disks, RankFiles, write_archives
from .inventory import Inventory
from .reader import FileRange, ReadPlan, StoredChunk, StoredState

# Fills the given whole tensors, which only the writers have, for the given keys.
_Fill = Callable[[list[str], Mapping[str, torch.Tensor]], None]


def require_gatherable(catalog: Catalog) -> None:
    if catalog.bound:
        raise CheckpointError(
            f"Cannot gather {some(catalog.bound)} into one file: each rank's piece has meaning only on that rank. Use "
            "SHARDED_STATE_DICT."
        )


class FullFile:
    """All keys here start with the part's name, so that the files of several parts can share one plan."""

    def __init__(self, name: PartName, chunks: Chunks, inventory: Inventory) -> None:
        require_gatherable(inventory.catalog)
        self._name, self._aliases, self._prefix = name, inventory.aliases, f"{name}/"
        self._tree = values.decode(inventory.catalog.tree)[name.kind]
        used = (self._key(leaf) for _, leaf in leaves(self._tree) if isinstance(leaf, values.TensorRef))
        self._infos = {key: inventory.catalog.tensors[key.removeprefix(self._prefix)] for key in used}
        self.infos = {key: info for key, info in self._infos.items() if info.nbytes}
        self.chunks = {self._prefix + key: each for key, each in chunks.items() if self._prefix + key in self.infos}
        self.common = [self._prefix + key for key in inventory.common]
        self.batches = list(self._batches())
        self.written: DataFile | None = None

    def write(self, files: RankFiles, buffer: torch.Tensor, fill: _Fill) -> None:
        placeholders = {key: framing.placeholder(*self._form(key)) for key in self._infos}
        skeleton = substitute(self._tree, lambda ref: placeholders[self._key(ref)])
        frames, entries = iter(framing.frames(skeleton, [placeholders[key] for key in self.infos])), {}
        with files.create(self._name.full_file) as output:
            output.write(next(frames))
            for batch in self.batches:
                wholes = self.wholes(batch, buffer)
                fill(list(batch), wholes)
                for key, whole in wholes.items():
                    shape, data = self.infos[key].shape, as_bytes(whole)
                    entry = ChunkEntry((0,) * len(shape), shape, output.position, checksum(data))
                    entries[key.removeprefix(self._prefix)] = [entry]
                    output.write(data)
                    output.write(next(frames))
        entries |= {alias: entries[key] for alias, key in self._aliases.items() if key in entries}
        self.written = DataFile(self._name.full_file, entries)

    def wholes(self, batch: dict[str, int], buffer: torch.Tensor) -> dict[str, torch.Tensor]:
        return {key: host.carve(buffer, start, *self._form(key)) for key, start in batch.items()}

    def _key(self, ref: values.TensorRef) -> str:
        return self._prefix + self._aliases.get(ref.key, ref.key)

    def _form(self, key: str) -> tuple[torch.dtype, torch.Size]:
        return values.DTYPES[self._infos[key].dtype], torch.Size(self._infos[key].shape)

    def _batches(self) -> Iterator[dict[str, int]]:
        """Where each tensor of a batch starts in the buffer."""
        limit, used = settings.current().memory_budget // 2, 0
        batch: dict[str, int] = {}
        for key, info in self.infos.items():
            if batch and used + info.nbytes > limit:
                yield batch
                batch, used = {}, 0
            batch[key] = used
            used += host.aligned(info.nbytes)
        if batch:
            yield batch


def write(parts: list[FullFile], files: RankFiles, everyone: Ranks, disks: Disks, spill: Path | None) -> None:
    """A collective, with one agreement."""
    if not parts:
        return
    # One buffer for all batches. Freed tensors of many sizes would stay resident beside the next ones.
    ends = (start + part.infos[key].nbytes for part in parts for batch in part.batches for key, start in batch.items())
    buffer = host.empty(max(ends, default=0) if disks.leads else 0)
    if spill is not None:
        fill = _by_way_of_files(parts, everyone, disks, spill)
        for part in parts if disks.leads else ():
            part.write(files, buffer, fill)
        return

    held = {key: chunks for part in parts for key, chunks in part.chunks.items()}
    shapes = {key: info.shape for part in parts for key, info in part.infos.items()}
    common = [key for part in parts for key in part.common]
    gathering = Gathering(everyone, dict.fromkeys(disks.leaders, shapes), held, shapes, common)
    waiting = [(part, batch) for part in reversed(parts) for batch in reversed(part.batches)]

    def receive(keys: list[str], wholes: Mapping[str, torch.Tensor]) -> None:
        left = waiting[:-1]
        waiting.clear()  # if the transfer itself fails, there is no going on with it
        gathering.fill_whole({key: shapes[key] for key in keys}, wholes)
        waiting.extend(left)

    try:
        for part in parts if disks.leads else ():
            part.write(files, buffer, receive)
    finally:
        # The others go on sending whatever becomes of this rank's file.
        for part, batch in reversed(waiting):
            gathering.fill_whole({key: shapes[key] for key in batch}, part.wholes(batch, buffer) if disks.leads else {})


def _by_way_of_files(parts: list[FullFile], everyone: Ranks, disks: Disks, folder: Path) -> _Fill:
    """A background thread may not use the training group, and there need be no other network than the shared disk."""
    with RankFiles(folder, disks.rank).create(str(disks.rank)) as output:
        own, _ = write_archives(output, {key: each for part in parts for key, each in part.chunks.items()}, {})
    _, everyones = everyone.exchange(None, {disks.leader: own})
    view, infos = FolderView(folder), {key: info for part in parts for key, info in part.infos.items()}
    table: dict[str, list[StoredChunk]] = {}
    for rank, chunks in everyones.items():
        for key, entries in chunks.items():
            for entry in entries:
                source = FileRange(view, str(rank), entry.start, values.DTYPES[infos[key].dtype])
                table.setdefault(key, []).append(StoredChunk(entry.offsets, entry.sizes, source))

    def fill(keys: list[str], wholes: Mapping[str, torch.Tensor]) -> None:
        plan = ReadPlan(StoredState(folder, None, infos, lambda: [{key: table.get(key, []) for key in keys}]))
        for key in keys:
            plan.into(key, wholes[key])
        plan.locate()
        plan.run()

    return fill
