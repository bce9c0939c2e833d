"""Finding numbered checkpoints, and those of a run on this rank's disk."""

import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import cast

from ..checkpoint.folder import Checkpoint, why_incomplete
from ..errors import CheckpointError
from ..fs import commit, locations, paths, workspace
from ..fs.layout import TRAINER_PREFIX
from ..fs.paths import Location
from ..fs.store import files_below
from ..fs.view import FolderView, refresh_checkpoint
from .history import NAMELESS, Entry, History, Retention
from .rollback import choice_in

# At each save, this many of the newest checkpoints are looked at for files that have gone or changed their size.
_WATCHED = 4


def number_of(name: str) -> int:
    return int(name[len(TRAINER_PREFIX) :])


def numbered[LocationT: Location](parent: LocationT, prefix: str) -> list[LocationT]:
    return [cast(LocationT, parent / name) for name in _names_in(parent, prefix)]


def _names_in(parent: Location, prefix: str) -> list[str]:
    """The folders that are named exactly as checkpoints are, lowest number first."""
    named = filter(re.compile(f"{prefix}[0-9]+").fullmatch, locations.folders_in(parent))
    return sorted(named, key=lambda name: (number_of(name), name))


def history_in(parent: Location, prefix: str) -> History:
    entries = [read_entry(each) for each in numbered(parent, prefix)]
    return History(entries, choice_in(parent, prefix) if entries else None)


def several_runs(newest: Mapping[Location, Entry], way_out: str) -> CheckpointError:
    runs = " and ".join(f"{place} (run {each.run.id or 'with no identity'})" for place, each in newest.items())
    return CheckpointError(
        f"These are the newest checkpoints of different runs, and nothing says which is meant: {runs}. {way_out}, or "
        "choose one with fsdp2-ext rollback."
    )


def entry_of(checkpoint: Checkpoint, number: int) -> Entry:
    name, manifest = checkpoint.folder.name, checkpoint.manifest
    entry = Entry(number, name, isinstance(checkpoint.folder, Path), checkpoint.id)
    if manifest is None:
        return entry._replace(step=number if name.startswith(TRAINER_PREFIX) else None)
    run, abandoned = manifest.run or NAMELESS, frozenset(manifest.abandoned)
    entry = entry._replace(run=run, abandoned=abandoned, start=manifest.start, step=manifest.step)
    return entry._replace(is_ours=True, is_ruined=bool(manifest.non_finite))


def unreadable_entry(place: Location) -> Entry:
    return Entry(
        number_of(place.name), place.name, isinstance(place, Path), f"unreadable {place.name}", is_readable=False
    )


def read_entry(source: Location | FolderView, *, looks_at_files: bool = False) -> Entry:
    place = source.path if isinstance(source, FolderView) else source
    try:
        checkpoint = Checkpoint(source)
        entry = entry_of(checkpoint, number_of(place.name))
    except CheckpointError:  # loading it says what is wrong
        return unreadable_entry(place)
    return entry._replace(is_whole=looks_at_files and not why_incomplete(checkpoint))


class Disk:
    """The threads that commit and upload share one with the main thread."""

    def __init__(self, parent: Path, prefix: str) -> None:
        self.parent, self.prefix = parent, prefix
        # What no look at the files' sizes shows: the checkpoints of these names have failed their checksums.
        self.damaged: set[str] = set()
        # Those that are being uploaded, and whether rotation has come for each meanwhile.
        self._spared: dict[str, bool] = {}
        self._deleting = threading.Lock()
        # By name, the stamp of its files if they have been looked at, and what was found.
        self._known: dict[str, tuple[int | None, Entry]] = {}
        # Those in which no save has left anything unfinished.
        self._tidied: set[str] = set()

    def folders(self) -> list[Path]:
        return numbered(self.parent, self.prefix)

    def entries(self, must_be_whole: Callable[[Entry], bool] | None = None) -> list[Entry]:
        """Only of those that `must_be_whole` are the files looked at, once. The others are taken to be so."""
        names = _names_in(self.parent, self.prefix)
        self._known = {name: known for name in names if (known := self._known.get(name))}
        watched = names[-_WATCHED:] if must_be_whole else ()
        entries = [self._look_at(name) if name in watched else self._entry(name, must_be_whole) for name in names]
        return [each._replace(is_whole=False) if each.name in self.damaged else each for each in entries]

    def _entry(self, name: str, must_be_whole: Callable[[Entry], bool] | None) -> Entry:
        if name not in self._known:
            entry = read_entry(self.parent / name)
            self._known[name] = None, entry._replace(is_whole=entry.is_readable)
        stamp, entry = self._known[name]
        is_due = stamp is None and must_be_whole is not None and must_be_whole(entry)
        return self._look_at(name) if is_due or not entry.is_whole else entry

    def _look_at(self, name: str) -> Entry:
        """Its manifest is opened again only if its files have changed, or could not be read."""
        (before, entry), now = self._known.get(name) or (None, None), _stamp(self.parent / name)
        if entry is None or now is None or now != before or not entry.is_readable:
            entry = read_entry(self.parent / name, looks_at_files=True)
            self._known[name] = now, entry
        return entry

    def forget(self) -> None:
        """Anything may have happened to the folder since this process last saved into it."""
        self._known, self._tidied = {}, set()

    def note_commit(self, name: str) -> None:
        """What was known of an earlier checkpoint of that name no longer holds."""
        self.damaged.discard(name)
        self._known.pop(name, None)
        with self._deleting:
            if name in self._spared:
                self._spared[name] = False

    def clear_leftovers(self) -> None:
        with workspace.housekeeping(self.parent):
            names = _names_in(self.parent, self.prefix)
            for name in {*names[-_WATCHED:], *({*names} - self._tidied)}:
                commit.clear_unfinished(self.parent / name, self.prefix)
                if not workspace.workspaces_in(self.parent / name):
                    self._tidied.add(name)

    def rotate(self, own: Entry, retention: Retention) -> None:
        if not retention.is_limited:
            return
        entries = {each.name: each for each in self.entries(lambda each: not retention.is_milestone(each))}
        checked = set[str]()
        while unchecked := {*(doomed := History(entries.values()).to_delete(own, retention))} - checked:
            for name in unchecked:  # a link is the user's own, and neither counts nor goes
                entry = self._look_at(name)
                entries[name] = entry._replace(is_whole=False) if paths.is_link(self.parent / name) else entry
            checked |= unchecked
        with self._deleting:
            for name in doomed:
                if name in self._spared:
                    self._spared[name] = True
                elif paths.is_folder(self.parent / name):
                    commit.remove(self.parent / name, self.prefix)

    @contextmanager
    def sparing(self, name: str) -> Iterator[None]:
        """If rotation comes for this checkpoint within the block, it is deleted after the block."""
        with self._deleting:
            self._spared[name] = False
        try:
            yield
        finally:
            with self._deleting:
                if self._spared.pop(name):
                    commit.remove(self.parent / name, self.prefix)


def _stamp(folder: Path) -> int | None:
    """It changes with any file of the folder. None if they cannot be listed."""
    try:
        refresh_checkpoint(folder)
        return hash(tuple((name, paths.stamp_of(folder / name)) for name in files_below(folder)))
    except (OSError, CheckpointError):  # reading the checkpoint says what is wrong
        return None
