"""What the commands share: opening what a path stands for, be it a checkpoint, a run or a model's folder."""

from collections.abc import Callable, Iterator
from pathlib import PurePath
from typing import Any

from tqdm import tqdm

from ..checkpoint.folder import Checkpoint, Wanted, why_incomplete
from ..errors import CheckpointError, DamagedCheckpointError
from ..fs import layout, locations
from ..fs.layout import PartName
from ..fs.paths import Location
from ..log import logger
from ..pretrained import files
from ..training.disk import history_in, numbered, several_runs
from ..training.history import History, SeveralRuns

_ATTEMPTS = 20


def progress(label: str, nbytes: int) -> Any:
    """Shown only on a terminal, and only once the work has taken a moment."""
    return tqdm(desc=label, total=nbytes, unit="B", unit_scale=True, disable=None, delay=0.5, leave=False)


def _histories(folder: Location) -> list[tuple[Location, History]]:
    """Of a Trainer's output folder or an Accelerator's project folder."""
    places = [
        *((each, layout.ACCELERATOR_PREFIX) for each in (folder / "checkpoints", folder)),
        (folder, layout.TRAINER_PREFIX),
    ]
    return [(parent, history_in(parent, prefix)) for parent, prefix in places]


def run_checkpoints(folder: Location) -> list[Location]:
    """The newest last."""
    return [parent / each.name for parent, history in _histories(folder) for each in history.newest_first()][::-1]


def abandoned_in(folder: Location) -> set[Location]:
    found = ((parent, history, each.name) for parent, history in _histories(folder) for each in history.newest_first())
    return {parent / name for parent, history, name in found if history.is_abandoned(name)}


def candidates_in(folder: Location) -> list[Location]:
    """What a resume would try, in its order."""
    candidates = []
    for parent, history in _histories(folder):
        try:
            candidates += [parent / each.name for each in history.to_resume()]
        except SeveralRuns as error:
            raise several_runs({parent / each.name: each for each in error.args}, "Name a checkpoint") from None
    return candidates


def despite_rotation[T](path: str, work: Callable[[], T]) -> T:
    """A live run may delete a checkpoint while it is being read. The work then begins again, with the next one."""
    folder = locations.existing(path)
    for _ in range(0 if is_checkpoint(folder) else _ATTEMPTS):
        before = _numbered(folder)
        try:
            return work()
        except (CheckpointError, OSError):
            if before <= _numbered(folder):
                raise
    return work()


def _numbered(folder: Location) -> set[Location]:
    parents, prefixes = (folder, folder / "checkpoints"), (layout.TRAINER_PREFIX, layout.ACCELERATOR_PREFIX)
    return {each for parent in parents for prefix in prefixes for each in numbered(parent, prefix)}


def is_checkpoint(folder: Location) -> bool:
    """Also true of one whose files an unfinished overwrite has put aside."""
    try:
        names = locations.newest_view(folder).entries()
    except DamagedCheckpointError:
        return True
    return any(name in (layout.MANIFEST, layout.EXTRAS) or layout.role(name) or PartName.parse(name) for name in names)


def open_checkpoint(path: str | Location) -> Checkpoint:
    folder = locations.existing(path)
    if folder.name == layout.EXTRAS or (PartName.parse(folder.name) or PartName("state")).kind != "state":
        raise CheckpointError(f"{folder} is one part of a checkpoint. Did you mean {folder.parent}?")
    checkpoint = Checkpoint(folder)
    if not is_checkpoint(folder):
        inside = run_checkpoints(folder)
        advice = f" It is a run's folder. Did you mean {inside[-1]}?" if inside else ""
        raise CheckpointError(f"{folder} is not a checkpoint.{advice}")
    return checkpoint


def damage_in(checkpoint: Checkpoint, wanted: Wanted = lambda file: True) -> Iterator[str]:
    """The files that are not what was written, or else the first that a load would refuse."""
    is_intact = True
    for mismatch in _mismatches(checkpoint, wanted):
        is_intact = False
        yield mismatch
    try:
        if is_intact:
            checkpoint.parse_all(wanted)
    except DamagedCheckpointError as error:
        yield str(error).rstrip(".")


def _mismatches(checkpoint: Checkpoint, wanted: Wanted) -> Iterator[str]:
    checks = list(checkpoint.checks(wanted, checksums=True))
    with progress(f"verifying {checkpoint.folder.name}", sum(check.nbytes for check in checks)) as bar:
        for check in checks:
            if damage := check.run():
                yield damage
            bar.update(check.nbytes)


def refuse_damage(checkpoint: Checkpoint, wanted: Wanted = lambda file: True) -> None:
    checkpoint.view.keep_downloads()  # what is verified is read next
    if damage := next(_mismatches(checkpoint, wanted), None):
        checkpoint.view.check_unchanged()
        raise DamagedCheckpointError(f"{checkpoint.why_outdated() or damage}.")


def sets_in(path: str) -> list[files.WeightSet]:
    """Empty for a checkpoint, which has more to go by."""
    if is_checkpoint(folder := locations.existing(path)):
        return []
    view = locations.newest_view(folder)
    stems = [stem for stem in files.STEMS if any(files.is_of_set(name, stem) for name in view.entries())]
    return [files.locate_in(view, stem) for stem in stems]


def choose_checkpoint(path: str, wanted: Callable[[Checkpoint], Wanted], *, best: bool) -> Checkpoint:
    """The `wanted` files of the result are verified."""
    folder = locations.existing(path)
    candidates = [] if is_checkpoint(folder) else candidates_in(folder)
    if best:
        return _verified(_best_of(candidates or [folder]), wanted)
    if not candidates and not is_checkpoint(folder) and run_checkpoints(folder):
        raise DamagedCheckpointError(f"Every checkpoint in {folder} is ruined. To export one all the same, name it.")
    if not candidates:
        return _verified(folder, wanted)
    reasons = []
    for candidate in candidates:
        try:
            if reason := why_incomplete(candidate):
                raise DamagedCheckpointError(f"{reason}.")
            checkpoint = _verified(candidate, wanted)
        except DamagedCheckpointError as error:
            reasons.append(str(error))
            continue
        if reasons:
            logger.warning(f"Taking {candidate}, since the newer ones are unusable. {' '.join(reasons)}")
        return checkpoint
    raise DamagedCheckpointError(f"No checkpoint in {folder} is whole. {' '.join(reasons)}")


def _verified(folder: Location, wanted: Callable[[Checkpoint], Wanted]) -> Checkpoint:
    checkpoint = open_checkpoint(folder)
    refuse_damage(checkpoint, wanted(checkpoint))
    if checkpoint.ruin:
        logger.warning(f"{checkpoint.ruin}.")
    return checkpoint


def _best_of(candidates: list[Location]) -> Location:
    """The recorded path may be from before the run was moved, so this goes by the name."""
    latest = next((each for each in candidates if not why_incomplete(each)), candidates[0])
    checkpoint = open_checkpoint(latest)
    state = checkpoint.trainer_state() if checkpoint.view.has(layout.TRAINER_STATE) else {}
    if not (best := state.get("best_model_checkpoint")):
        raise CheckpointError(f"{latest} names no best checkpoint. Train with metric_for_best_model, or drop --best.")
    name = PurePath(best).name
    return latest if name == f"{layout.TRAINER_PREFIX}{state['global_step']}" else latest.parent / name
