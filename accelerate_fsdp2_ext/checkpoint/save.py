"""One save, from what goes into it to its commit."""

from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec
import torch

from ..errors import CheckpointError, DamagedCheckpointError
from ..format import manifest, values
from ..format.manifest import Manifest, Part
from ..fs import layout, paths
from ..fs.layout import PartName
from ..fs.paths import PathLike, Url
from ..fs.store import MAX_FILE_BYTES
from ..ranks import Ranks, world
from ..ranks.topology import Topology
from ..storage.capture import capture
from ..storage.files import RankFiles
from ..storage.writer import PendingPart, write_parts
from ..tensors.snapshot import Snapshot
from ..tensors.staging import Stager, select_overlappable
from . import upload
from .folder import PreviousSave
from .process import under_way
from .stage import Stage


class Save:
    """What goes into one checkpoint. Other code may write files of its own into `folder` meanwhile."""

    def __init__(
        self, stage: Stage, previous: PreviousSave, topology: Topology, snapshots: Mapping[PartName, Snapshot] | None
    ) -> None:
        """With `snapshots`, each part is copied into its own, so that training can go on before it is written."""
        self.stage, self.folder, self.target, self.disks = stage, stage.folder, stage.target, stage.disks
        self.topology, self.runs_foreign_code = topology, stage.runs_foreign_code
        self.files, self.nbytes = RankFiles(stage.folder, stage.disks.rank), 0
        # What the manifest says beside the files: its `step`, `arguments` and place in the run, and its `details`.
        self.fields: dict[str, Any] = {}
        self.details: dict[str, Any] = {}
        # Files that upstream writes on this very rank, which spares the leader reading them.
        self.own_files: list[str] = []
        # The states of registered objects, by name, until all are there.
        self.objects: dict[str, Any] = {}
        # The first are called on each disk's leader before any rank returns, and the second on every rank at the end.
        self.after_commit: list[Callable[[], None]] = []
        self.when_done: list[Callable[[], None]] = []
        # What the manifest says under that name. Every rank knows it after the commit.
        self.non_finite: dict[str, str] = {}
        self._non_finite_here: dict[str, tuple[int, str]] = {}
        self._previous, self._snapshots = previous, snapshots
        self.stager = Stager()
        self._pending: dict[PartName, PendingPart] = {}
        self._parts: dict[PartName, Part] = {}
        self._records: dict[str, values.Json] = {}

    @classmethod
    def filling(cls, folder: PathLike) -> "Save | None":
        """The save into this folder within which upstream's code, or a user's, has been called."""
        saves = under_way(cls) if Url.parse(folder) is None else []
        return next((each for each in saves if paths.is_same(each.folder, paths.local_path(folder))), None)

    def add_part(
        self,
        name: PartName,
        state: dict[str, Any],
        *,
        full: bool = False,
        optimizer_tensors: Iterable[torch.Tensor] = (),
        infinite_tensors: Iterable[torch.Tensor] = (),
    ) -> None:
        """Save a state dict as it is now. Every rank makes this call.

        `optimizer_tensors` are those that the forward and backward passes do not use, and that only torch's operators
        change. A background save may still be copying them when it returns. `infinite_tensors` may contain infinity.
        """
        overlappable = [] if self._snapshots is None else select_overlappable(optimizer_tensors)
        captured = capture(state, self.disks.rank, self.disks.neighbours, infinite_tensors)
        captured.refuse_freed_tensors()
        if self._snapshots is not None:
            captured.data = self.stager.stage(captured.data, self._snapshots[name], overlappable)
        self._pending[name] = PendingPart(name, captured, full)
        if self.runs_foreign_code:  # which may read the files, change the tensors, or use the training group
            if self._snapshots is None:
                self._write_pending(world(), None)
            world().check_in()

    def add_record(self, kind: str, state: Any) -> None:
        """Save state that belongs to this rank's mesh coordinate."""
        self._records[kind] = values.encode(state, key=kind)

    @property
    def can_finish_in_background(self) -> bool:
        """Between separate disks, shards can travel only over the training group, which is the main thread's."""
        needs_group = len(self.disks.leaders) > 1 and any(part.is_full for part in self._pending.values())
        return self._snapshots is not None and not needs_group

    def commit(self, everyone: Ranks, foreign: list[str] | None = None) -> None:
        """Write, publish and upload. In the background, `foreign` is what other code wrote before training went on."""
        files, stage = self.files, self.stage
        self.stager.wait_for_overlapped_copies()
        self._write_pending(everyone, None if foreign is None else stage.scratch)
        for kind, encoded in self._records.items():
            self._write_record(layout.record_file(kind, self.topology.key), encoded)
        for file in self.own_files:
            self._adopt(file)
        reports, listings = everyone.exchange(self._non_finite_here, {self.disks.leader: files.entries})
        for name in map(str, self._parts):
            if found := [each[name] for each in reports.values() if name in each]:
                self.non_finite[name] = min(found)[1]
        for entries in listings.values():
            files.entries.update(entries)
        if self.disks.leads:
            for file in stage.written() if foreign is None else foreign:
                if file not in files.entries and _is_unicode(file):
                    self._adopt(file)
            self._write_manifest()
        stage.publish(everyone, filter(layout.role, files.entries))
        for call in self.after_commit if self.disks.leads else ():
            call()
        if stage.url is not None:
            everyone.check_in()
            stage.refresh()
            upload.send_checkpoint(everyone, stage.target, stage.url, self._previous.supersedes)

    def _write_pending(self, everyone: Ranks, spill: Path | None) -> None:
        if parts := list(self._pending.values()):
            self._pending.clear()
            for part in parts:
                if found := part.captured.first_non_finite(
                    None if part.name.kind == "optimizer" else part.captured.trained
                ):
                    self._non_finite_here[str(part.name)] = found
            self._parts |= write_parts(parts, self.files, everyone, self.disks, self.topology.mesh, spill)

    def _write_record(self, file: str, encoded: values.Json) -> None:
        try:
            values.decode(encoded)
        except ValueError as error:
            raise CheckpointError(f"{self.target / file} would not load, so it was not saved: {error}.") from error
        encoded = manifest.inline_or_file(encoded, file.removesuffix(".json") + ".bin", self.files.write)
        self.files.write(file, msgspec.json.encode(encoded))

    def _adopt(self, file: str) -> None:
        try:
            self.files.adopt(file, checksummed=not layout.is_editable(file))
        except DamagedCheckpointError:
            if not self.runs_foreign_code:  # which is free to delete files, and to leave links that lead nowhere
                raise

    def _write_manifest(self) -> None:
        if (state := self.files.entries.get(layout.TRAINER_STATE)) and state.size > MAX_FILE_BYTES:
            raise CheckpointError(
                f"{self.target / layout.TRAINER_STATE} would not load, so it was not saved: it is past the limit of "
                f"{MAX_FILE_BYTES} bytes. Shorten trainer.state.log_history."
            )
        written = Manifest(
            id=self.stage.id,
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            versions=manifest.get_library_versions(),
            mesh=self.topology.mesh,
            disk=self.disks.leader,
            disks=len(self.disks.leaders),
            files=dict(sorted(self.files.entries.items())),
            parts={str(name): part for name, part in self._parts.items() if name != layout.OBJECTS},
            records=dict.fromkeys(self._records, self.topology.mesh),
            details=self.details,
            objects=self._parts.get(layout.OBJECTS),
            non_finite=self.non_finite,
            **self.fields,
        )
        self.nbytes = written.nbytes
        self._previous.hand_down(written)
        self.files.write(layout.MANIFEST, manifest.serialize(written, self.target / layout.MANIFEST))


def _is_unicode(name: str) -> bool:
    """JSON cannot hold any other name. Such a file stays in the folder, unlisted."""
    return name.encode(errors="replace").decode() == name
