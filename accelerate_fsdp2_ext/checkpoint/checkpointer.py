"""The life of a checkpoint, from the call that saves it to the call that opens it."""

import os
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakSet

import humanfriendly
from torch.distributed.device_mesh import DeviceMesh

from .. import device
from ..fs import workspace
from ..fs.layout import PartName
from ..fs.paths import PathLike, Url
from ..fs.store import write_file
from ..fs.view import FolderView
from ..log import logger
from ..ranks import world
from ..ranks.topology import Topology
from ..storage.capture import capture
from ..storage.files import Disks
from ..storage.full_file import require_gatherable
from ..tensors.snapshot import Snapshot
from .folder import PreviousSave, Wanted, describe_ruin
from .opening import open_verified
from .process import Listener, calling_upstream, process, under_way
from .resume import Resume
from .save import Save
from .stage import StageRequest, staging


@dataclass(frozen=True)
class Target:
    """Where a save goes, and how."""

    folder: PathLike
    what: str = "save a checkpoint"
    mesh: DeviceMesh | None = None
    per_node: bool = False
    in_background: bool = False
    # Whether other code than ours and upstream's gets the folder, which must then be the target itself.
    runs_foreign_code: bool = False
    # For a save of single parts, the files that it replaces. The folder keeps all others.
    supersedes: Callable[[str], bool] | None = None
    # The prefix of the run's numbered checkpoints, if this is one of them.
    series: str | None = None
    # Called on each disk's leader before anything there changes. It may raise to refuse the folder.
    check: Callable[[Path], None] | None = None


class Checkpointer:
    """Saves and loads one run. Every rank makes each call, which succeeds on all of them or raises on all."""

    def __init__(self) -> None:
        self.listeners: WeakSet[Listener] = WeakSet()
        self._snapshots: dict[PartName, Snapshot] = defaultdict(Snapshot)
        self._opened: FolderView | None = None
        # The folders of numbered checkpoints in which a save has cleared what killed ones left.
        self._cleared: set[str] = set()
        process.checkpointers.add(self)

    def save(self, target: Target, fill: Callable[[Save], None]) -> None:
        """Commit what `fill` adds to the save. It must check in before it uses the training group."""
        if target.supersedes is not None and (outer := Save.filling(target.folder)) is not None:
            fill(outer)
            return
        started, previous = time.perf_counter(), PreviousSave(target.supersedes)
        snapshots = self._snapshots if target.in_background and not under_way(Save) else None
        request, parent = _request(target, previous), os.path.dirname(str(target.folder))
        request.clears_series = parent not in self._cleared
        with staging(request, target.what) as stage:
            if target.series is not None:
                self._cleared.add(parent)
            save = Save(stage, previous, Topology.of(target.mesh), snapshots)
            with save.stager, calling_upstream(save):
                fill(save)
            if not (in_background := save.can_finish_in_background):
                save.commit(world())
        foreign = stage.written() if in_background else []
        process.stalled += (stall := time.perf_counter() - started)
        for listener in (*self.listeners, *process.listeners):
            listener.on_save(save)
        if not in_background:
            _finish(save, started, stall)
            return
        helpers = world(thread="save")

        def commit() -> None:
            with stage.discarded_on_error(), helpers.operation(f"save {stage.url or stage.target}", gathers=False):
                save.commit(helpers, foreign)
            _finish(save, started, stall)

        process.commit_in_background(commit)

    def preallocate(self, name: PartName, state: Any, disks: Disks) -> None:
        """Start to pin the memory into which background saves will copy the part `name`. Involves no other rank."""
        self._snapshots[name].preallocate(capture({name.kind: state}, disks.rank, disks.neighbours).data)

    def open(self, source: PathLike | Url, wanted: Wanted, mesh: DeviceMesh | None = None) -> Resume:
        """The `wanted` files are verified, and nothing has been loaded yet."""
        started = time.perf_counter()
        self.wait()
        checkpoint = open_verified(source, wanted, process.scratch)
        if checkpoint.ruin:
            world().warn(f"{checkpoint.ruin}. It is loaded all the same, since it was named.")
        self.drop_downloads()
        self._opened = checkpoint.view
        return Resume(checkpoint, mesh, started)

    def drop_downloads(self) -> None:
        """Those of the last checkpoint that was opened, once no rank reads it any more."""
        if self._opened is not None:
            self._opened.drop_downloads()
        self._opened = None

    def wait(self) -> None:
        """Return once the last save is committed, or raise its error."""
        process.wait_for_commit()

    def close(self) -> None:
        """Give the snapshots' memory back. A commit in flight keeps it until it is done, and a later save gets more."""
        self.drop_downloads()
        if self._snapshots:
            self._snapshots.clear()
            device.release_pinned_memory()


# That of the functions which take no accelerator.
public_checkpointer = Checkpointer()


def _request(target: Target, previous: PreviousSave) -> StageRequest:
    def old_files(folder: Path) -> tuple[list[str], list[str]]:
        if target.check is not None:
            target.check(folder)
        return previous.examine(FolderView(folder))

    return StageRequest(
        target.folder, "checkpoint", old_files, target.per_node, target.runs_foreign_code, target.series
    )


def _finish(save: Save, started: float, stall: float) -> None:
    save.stage.close()
    process.note_duration("save", seconds := time.perf_counter() - started)
    for call in save.when_done:
        call()
    if save.disks.rank == 0:
        size = humanfriendly.format_size(save.nbytes, binary=True)
        logger.info(f"saved {save.stage.url or save.target}: {size} in {seconds:.2f} s, stall {stall:.2f} s")
        if ruin := describe_ruin(save.stage.url or save.target, save.non_finite):
            logger.warning(f"{ruin}. It is marked, and an automatic resume passes over it.")


# Going through the steps of a save that can fail, without writing a tensor


def rehearse_commit(parent: PathLike, series: str, *, per_node: bool) -> Disks:
    """Every rank writes a file where it would for a checkpoint in `parent`. Nothing stays."""
    everyone = world()
    # Named like a workspace of this run, it is cleared by a later save if a kill leaves it behind.
    target = os.path.join(parent, everyone.broadcast(workspace.name_of("rehearsal", series, workspace.new_id())))
    request = StageRequest(target, "checkpoint", lambda folder: ([], []), per_node, series=series, clears_series=True)
    with staging(request, "write checkpoints") as stage:
        write_file(stage.folder / str(everyone.rank), b"\n")
        everyone.check_in()
        stage.discard()
    return stage.disks


def rehearse_part(name: PartName, state: Any, *, full: bool) -> None:
    """Involves no other rank."""
    everyone = world()
    catalog = capture({name.kind: state}, everyone.rank, tuple(range(everyone.size))).catalog
    if full:
        require_gatherable(catalog)
