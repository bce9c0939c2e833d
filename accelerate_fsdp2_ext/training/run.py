"""What outlives one save: a run's checkpointer, its numbered checkpoints, and where it began."""

import itertools
import os
import re
import uuid
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from .. import settings
from ..checkpoint.checkpointer import Checkpointer
from ..checkpoint.folder import Checkpoint, describe_ruin, why_incomplete
from ..checkpoint.process import Ruin, process, wait_for_saves
from ..checkpoint.save import Save
from ..errors import CheckpointError, DamagedCheckpointError, some
from ..format.manifest import Start
from ..fs import layout, locations, paths, workspace
from ..fs.paths import Location, PathLike, Url
from ..fs.view import holds_nothing
from ..ranks import world
from ..state.hyperparameters import Hyperparameters
from . import rollback
from .disk import Disk, entry_of, number_of, read_entry, several_runs, unreadable_entry
from .history import Entry, History, Lineage, Retention, SeveralRuns
from .mirror import Mirror
from .record import Record

_UNFINISHED = "unfinished: its save was cut short"


class Run:
    """That of one accelerator, and so of one Trainer."""

    def __init__(self) -> None:
        self.checkpointer, self.hyperparameters = Checkpointer(), Hyperparameters()
        self.record = Record()
        self.checkpointer.listeners.add(self.record)
        process.checkpointers.add(self.record)
        # Stands for this run where holding it would hold its memory.
        self.token = object()
        self._series: dict[tuple[Path, str], Series] = {}

    @classmethod
    def of(cls, accelerator: Any) -> "Run":
        if "_fsdp2_ext_run" not in vars(accelerator):
            vars(accelerator)["_fsdp2_ext_run"] = cls()
        return vars(accelerator)["_fsdp2_ext_run"]

    def series(self, parent: Path, prefix: str) -> "Series":
        return self._series.setdefault((parent, prefix), Series(parent, prefix, self.checkpointer))

    def mirror_of_named_folders(self, root: Path) -> Mirror | None:
        """For the saves that are in no series. A collective the first time."""
        series = self.series(root, "named folders")
        series.connect()
        return series.mirror

    def close(self) -> None:
        try:
            wait_for_saves()
            self.record.flush()
        finally:
            self.record.close()
            self.checkpointer.close()

    def __reduce__(self) -> Any:
        """A copy of an accelerator is another run."""
        return Run, ()


class Series:
    """A run's numbered checkpoints in one folder, and their copies in the bucket."""

    def __init__(self, parent: Path, prefix: str, checkpointer: Checkpointer) -> None:
        self._checkpointer = checkpointer
        self.parent, self.prefix, self.disk = parent, prefix, Disk(parent, prefix)
        self.mirror: Mirror | None = None
        self._lineage: Lineage | None = None
        # The checkpoint that was resumed or saved last.
        self._latest: Entry | None = None
        # By the id of the checkpoint that an automatic resume has opened, the one that it had tried first.
        self._meant: dict[str, Entry] = {}
        self._has_led_a_disk = False
        # Whether it restarts by itself, and whether it has been ruined once since its newest sound checkpoint.
        self._is_unattended = self._was_ruined = False

    @property
    def places(self) -> list[Location]:
        return [self.parent, *([self.mirror.url] if self.mirror else [])]

    def holds(self, path: str) -> bool:
        return bool(self._names_of([path]))

    # The bucket

    def connect(self, below: str = "", *, afresh: bool = False) -> None:
        """Follow the setting `remote`. That is a collective the first time, and `afresh` lists the bucket again."""
        remote, known = Url.parse(settings.current().remote or ""), self.mirror
        url = remote and remote / below
        if url is None:
            self.mirror = None
        elif afresh or known is None or known.url != url or known.everyone is not world():
            wait_for_saves()
            self.mirror = Mirror(self.disk, url)
            if known is not None:
                process.uploads.remove(known)

    def is_in_the_bucket(self, name: str) -> bool:
        return self.mirror is not None and name in self.mirror.seen

    def holding_uploads_back(self) -> AbstractContextManager[None]:
        return self.mirror.holding_back() if self.mirror else nullcontext()

    def catch_up(self, limit: int | None, keep: Iterable[str] = ()) -> None:
        if self.mirror is not None and (origin := self._latest) is not None:
            self.mirror.catch_up(origin, self._retention(limit, [str(self.parent / origin.name), *keep]))

    # Saving

    def refuse_if_taken(self, folder: Path) -> None:
        """Trainer writes over a checkpoint of the same number, and accelerate does not."""
        if (is_here := paths.is_folder(folder) and not why_incomplete(folder)) or self.is_in_the_bucket(folder.name):
            raise CheckpointError(
                f"{folder} already exists{'' if is_here else ' in the bucket'}. Resume with load_state(), use "
                "another project_dir, or set ProjectConfiguration.iteration past it."
            )

    def first_free_number(self, lowest: int) -> int:
        """A collective."""
        names = [*(folder.name for folder in self.disk.folders()), *(self.mirror.seen if self.mirror else ())]
        return max(world().all_gather(max([lowest, *(number_of(name) + 1 for name in names)])).values())

    def prepare(self, name: str) -> None:
        """Before each save. The first of a run that has resumed nothing is a collective."""
        self._checkpointer.wait()
        if self._lineage is None:
            self.go_on_from(None)
        if self.mirror is not None:
            self.mirror.note_save(name)

    def has_planned(self, number: int) -> bool:
        """Whether the script's own schedule has saved this run's checkpoint of that number, and it is still there."""
        name = f"{self.prefix}{number}"
        is_planned = self._lineage is not None and number in self._lineage.planned
        return is_planned and (paths.is_folder(self.parent / name) or self.is_in_the_bucket(name))

    def add(self, save: Save, limit: int | None, best: str | None = None, *, is_planned: bool = True) -> None:
        """Make it the newest. Once it is committed, the oldest beyond the limit go."""
        name, lineage, self._has_led_a_disk = save.target.name, self._lineage, save.disks.leads
        assert lineage is not None
        retention = self._retention(limit, [str(save.target), *filter(None, [best])])
        best_number = next(map(number_of, self._names_of(filter(None, [best]))), None)
        entry = lineage.entry(
            name, number_of(name), save.stage.id, save.fields["step"], best_number, is_planned=is_planned
        )
        save.fields |= {"run": entry.run, "start": entry.start}
        save.fields |= {"resumed_from": lineage.resumed_from, "abandoned": sorted(entry.abandoned)}

        def tidy() -> None:
            self.disk.note_commit(name)
            self.disk.clear_leftovers()
            with workspace.housekeeping(self.parent):
                self.disk.rotate(entry, retention)

        def advance() -> None:
            self._lineage, self._latest = lineage.after(entry), entry
            ruin = describe_ruin(save.target, save.non_finite)
            self._was_ruined &= ruin is not None
            if self._is_unattended:
                process.ruin = None if ruin is None else Ruin(ruin, self._was_ruined)

        save.after_commit.append(tidy)
        save.when_done += [advance, *([self.mirror.uploader(entry, retention)] if self.mirror else [])]

    def keep_only(self, best: str | None) -> None:
        """A collective."""
        with world().operation("delete all but the best checkpoint"):
            is_local = best is not None and not Url.parse(best)
            if is_local and self._latest is not None and (self._has_led_a_disk or world().leads):
                self.disk.rotate(self._latest, replace(self._retention(1, [str(best)]), spares_newest=False))

    def _retention(self, limit: int | None, keep: Iterable[str]) -> Retention:
        return Retention(limit, self._names_of(keep), settings.current().keep_every)

    def _names_of(self, places: Iterable[str]) -> list[str]:
        """Of those that are in this series."""
        found = (each for each in map(locations.location, places) if re.fullmatch(f"{self.prefix}[0-9]+", each.name))
        return [each.name for each in found if any(locations.is_same(each.parent, home) for home in self.places)]

    # Resuming

    def describe_start(self, path: PathLike) -> Start:
        """A checkpoint that the user has named, as rank 0 finds it. It may be gone by the time of a restart."""

        def describe(_: object) -> Start:
            folder, identity = locations.location(path), None
            with suppress(CheckpointError):  # if it is needed, opening it says what is wrong
                identity = Checkpoint(folder).id
            place = folder.name if any(locations.is_same(folder.parent, home) for home in self.places) else str(folder)
            return Start(os.fsencode(place).decode(errors="replace"), identity)

        with world().operation("find the checkpoint to start from", describe) as start:
            return start

    def is_a_blind_pick(self, path: PathLike) -> bool:
        """Frameworks name the folder with the highest number, be it unfinished, ruined or abandoned. A collective."""

        def judge(_: object) -> bool:
            folders = self.disk.folders()
            if not folders or not locations.is_same(folders[-1], locations.location(path)):
                return False
            self.disk.forget()
            entry = read_entry(folders[-1], looks_at_files=True)
            return not entry.is_whole or entry.is_ruined or self._history(self.disk.entries()).is_abandoned(entry.name)

        with world().operation("find the checkpoint to start from", judge) as is_blind:
            return is_blind

    def open_named[T](self, open_one: Callable[[Any], T], path: PathLike) -> T:
        """If a framework has picked it, the user needs to know what is wrong with it, and how to get past it."""
        try:
            return open_one(path)
        except DamagedCheckpointError as error:
            folder = locations.location(path)
            if not re.fullmatch(f"{self.prefix}[0-9]+", folder.name) or not locations.is_folder(folder):
                raise
            advice = "With FSDP2_EXT_AUTO_RESUME=1, a run passes over such a checkpoint to the newest sound one."
            failure = DamagedCheckpointError(f"{_describe_unusable(folder)} {error} {advice}".strip())
            failure.on_every_rank = error.on_every_rank
            raise failure from error

    def open_newest[T](self, open_one: Callable[[Any], T], start: Start | None = None) -> T | None:
        """The newest checkpoint that `open_one` finds undamaged on every rank. None if there is no candidate."""
        self._checkpointer.wait()
        everyone, mirror, reasons = world(), self.mirror, []

        def order(found: dict[int, list[str]]) -> list[Entry]:
            self.disk.forget()
            known = {each.name: each for each in self.disk.entries()}
            local = (known.get(name) or unreadable_entry(self.parent / name) for name in set().union(*found.values()))
            try:
                return self._history(local).line(start)
            except SeveralRuns as error:
                newest = {self._place_of(each): each for each in error.args}
                raise several_runs(newest, "Name the checkpoint to resume from") from None

        with everyone.operation("find the newest checkpoint"):
            may_start_afresh = settings.current().auto_resume
            mine = [each.name for each in self.disk.folders() if not (may_start_afresh and _holds_no_state(each))]
            line = everyone.consult(mine, order)
        candidates = self._past_the_ruined(line, is_unattended=may_start_afresh)
        for entry in candidates:
            place = self._place_of(entry)
            try:
                with everyone.operation(f"open {entry.name}"):
                    if entry.is_local and entry.name not in mine:
                        raise DamagedCheckpointError(f"{place} is not on every rank's disk.")
                    opened = open_one(place)
            except DamagedCheckpointError as error:
                self._checkpointer.drop_downloads()
                if entry.is_local:
                    self.disk.damaged.add(entry.name)
                elif mirror is not None:
                    mirror.note_damage(entry.name)
                reasons.append(f"{entry.name}: {error}")
                continue
            if not entry.is_readable:
                raise CheckpointError(f"{place} could not be read a moment ago, and may be another run's. Try again.")
            self._meant = {entry.id: next(each for each in candidates if each.is_readable)}
            if reasons:
                everyone.warn(f"Resuming from {place}, since the newer ones are unusable. {' '.join(reasons)}")
            return opened
        if reasons:
            searched = f"{self.parent} or {mirror.url}" if mirror else self.parent
            raise DamagedCheckpointError(f"No checkpoint in {searched} can be resumed. {' '.join(reasons)}")
        return None

    def _past_the_ruined(self, line: list[Entry], *, is_unattended: bool) -> list[Entry]:
        newer = itertools.takewhile(lambda each: each.is_ruined or not each.is_whole, line)
        ruined = dict.fromkeys(each.name for each in newer if each.is_ruined)
        sound = [each for each in line if not each.is_ruined]
        self._is_unattended, self._was_ruined, process.ruin = is_unattended, bool(ruined), None
        if ruined and not (sound or is_unattended):
            raise CheckpointError(
                f"Every checkpoint in {self.parent} is ruined by non-finite values. To load one all the same, name it."
            )
        if ruined:
            world().warn(f"Passing over {some(ruined)}, ruined by non-finite values.")
        return sound

    def _history(self, local: Iterable[Entry]) -> History:
        """On rank 0."""
        theirs = self.mirror.choice if self.mirror else None
        choice = rollback.latest([rollback.choice_in(self.parent, self.prefix), theirs])
        return History([*local, *(self.mirror.entries() if self.mirror else ())], choice)

    def _place_of(self, entry: Entry) -> Location:
        return self.parent / entry.name if entry.is_local or self.mirror is None else self.mirror.url / entry.name

    def start_afresh(self) -> None:
        self._lineage = self._latest = None

    def go_on_from(self, checkpoint: Checkpoint | None, number: int = -1, start: Start | None = None) -> None:
        """A collective. `number` serves if the folder is not named as this series' checkpoints are."""
        meant, self._meant = self._meant, {}

        def trace(_: object) -> tuple[Lineage, Entry | None]:
            origin = None
            if checkpoint is not None:
                name = checkpoint.folder.name
                origin = entry_of(checkpoint, number_of(name) if re.fullmatch(f"{self.prefix}[0-9]+", name) else number)
            history = self._history(self.disk.entries())
            return history.lineage(
                uuid.uuid4().hex[:12], origin, start, meant.get(origin.id) if origin else None
            ), origin

        if not (meant and world().leads):  # which has only just read them
            self.disk.forget()
        with world().operation("read the run's history", trace) as traced:
            self._lineage, self._latest = traced


def _describe_unusable(folder: Location) -> str:
    """Of a Trainer's checkpoint that could not be opened. Nothing, if it is as its save has meant it to be."""
    view = None
    try:
        checkpoint = Checkpoint(view := locations.newest_view(folder))
    except DamagedCheckpointError:
        return f"{folder} is {'damaged' if view is not None and view.has(layout.MANIFEST) else _UNFINISHED}."
    if checkpoint.manifest is None and not checkpoint.view.has(layout.TRAINER_STATE):  # which stock writes last
        return f"{folder} is {_UNFINISHED}."
    listed = checkpoint.manifest.files if checkpoint.manifest else checkpoint.view.entries()
    return f"{folder} is damaged." if "scheduler.pt" in listed or why_incomplete(checkpoint) else ""


def _holds_no_state(folder: Path) -> bool:
    """A framework may write files of its own into the folder before the save begins."""
    if holds_nothing(folder):
        return True
    names = locations.newest_view(folder).entries()
    return not any(
        name in (layout.MANIFEST, layout.EXTRAS) or layout.is_trainers(name) or layout.PartName.parse(name)
        for name in names
    )
