"""Opening the same checkpoint on all ranks, and dividing its files among them for verification."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import cast

from .. import ranks, settings
from ..errors import CheckpointError, DamagedCheckpointError, some
from ..fs import layout, locations, paths
from ..fs.paths import PathLike, Url
from ..fs.view import FolderView, staged_views, views_of
from .folder import SETTING_FOR, Checkpoint, Wanted

# What tells one save from another, and which of its disks this is.
_Identity = tuple[str, int]


def open_verified(path: PathLike | Url, wanted: Wanted, scratch: Path | None = None) -> Checkpoint:
    """The same save on every rank, with its `wanted` files verified. A bucket's are downloaded into `scratch`."""
    everyone, checkpoint = ranks.world(), None
    try:
        with everyone.operation("open a checkpoint"), everyone.within(f"open {path}"):
            if (url := Url.parse(path)) is not None:
                checkpoint, neighbours = _open_remote(url, everyone, scratch), list(range(everyone.size))
            else:
                checkpoint, neighbours = _open_alike(paths.existing_folder(cast(PathLike, path)), everyone)
            with checkpoint.view.reading():
                _verify(checkpoint, checkpoint.without_duplicates(wanted), everyone, neighbours)
                _ = checkpoint.view.local  # a bucket's small files are fetched here, where a failure is shared
    except CheckpointError:
        if checkpoint is not None:
            checkpoint.view.drop_downloads()
        raise
    return checkpoint


def _open_remote(url: Url, everyone: ranks.Ranks, scratch: Path | None) -> Checkpoint:
    """Rank 0 lists the objects for all."""
    view, name = everyone.consult(
        None, lambda _: (locations.newest_view(locations.existing(url)), locations.Scratch.new_name())
    )
    checkpoint = Checkpoint(view)
    view.keep_downloads(scratch, name)
    return checkpoint


def _open_alike(folder: Path, everyone: ranks.Ranks) -> tuple[Checkpoint, list[int]]:
    """The newest save in the folder that every rank has, and the ranks that share this rank's copy of it."""
    searches: tuple[Callable[[Path], Iterable[FolderView]], ...] = (views_of, staged_views)
    mine: dict[str, Checkpoint] = {}
    for search in searches:
        for number, view in enumerate(search(folder)):
            try:
                with view.reading():
                    checkpoint = Checkpoint(view)
                mine.setdefault(_identity(checkpoint)[0], checkpoint)
            except DamagedCheckpointError:
                if not (number or mine):  # only the newest must be sound
                    raise
        found = everyone.all_gather(dict(map(_identity, mine.values())))
        for save in found[0]:
            if all(save in saves for saves in found.values()):
                return mine[save], [rank for rank, saves in found.items() if saves[save] == found[everyone.rank][save]]
    for checkpoint in mine.values():
        checkpoint.view.check_unchanged()
    everyone.check_in()
    others = [rank for rank, saves in found.items() if saves.keys() != found[0].keys()]
    raise DamagedCheckpointError(f"Rank 0 has another checkpoint at {folder} than ranks {some(others)}.")


def _identity(checkpoint: Checkpoint) -> _Identity:
    if checkpoint.manifest is not None:
        return checkpoint.manifest.id, checkpoint.manifest.disk
    return checkpoint.folder.name if re.fullmatch(r"checkpoint[-_]\d+", checkpoint.folder.name) else "", 0


def _verify(checkpoint: Checkpoint, wanted: Wanted, everyone: ranks.Ranks, neighbours: list[int]) -> None:
    """Each rank takes the files that it wrote, which it is about to read anyway.

    Those of the first rank are read by all, and so is all that stock wrote. If the folder was copied to each node, the
    ranks of every copy divide them. A rank that later needs another file from a copy of its own verifies it then.
    """
    view = checkpoint.view
    rank = everyone.rank
    neighbour_set = set(neighbours)
    if rank == neighbours[0] and checkpoint.has_unlisted_forms and (cause := checkpoint.why_outdated()):
        raise CheckpointError(f"{cause}.")
    checks = list(checkpoint.checks(wanted, checksums=settings.current().checksums))
    manifest = checkpoint.manifest
    common = {
        check.file
        for check in checks
        if (manifest is None or check.file not in manifest.files or check.rank == manifest.disk)
        and view.has(check.file)
    }
    copies = everyone.all_gather(sum(map(view.fingerprint, common)))
    same_copy = [each for each in neighbours if copies[each] == copies[rank]]
    for check in checks:
        if check.file in common:
            checker = same_copy[check.rank % len(same_copy)]
        else:
            checker = check.rank if check.rank in neighbour_set else neighbours[check.rank % len(neighbours)]
        if rank == checker and (damage := check.run()):
            if cause := checkpoint.why_outdated():
                raise CheckpointError(f"{cause}.")
            setting = SETTING_FOR.get(layout.role(check.file) or "")
            way_out = f", or to go on without this state, {settings.how_to_turn_off(setting)}" if setting else ""
            raise DamagedCheckpointError(f"{damage}. Use another checkpoint or copy this one again{way_out}.")
    view.verified = everyone.consult(view.verified, lambda found: set().union(*found.values()))
