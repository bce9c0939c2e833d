"""Objects given to `register_for_checkpointing`. Stock keeps rank 0's state of each, and we keep every rank's."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from ... import settings
from ...checkpoint.resume import Resume
from ...checkpoint.save import Save
from ...errors import CheckpointError
from ...fs import layout
from ...fs.paths import PathLike
from ...ranks import world
from ...state import objects
from ...storage import stock


def owners_of(accelerator: Any) -> dict[str, Any]:
    return {str(number): owner for number, owner in enumerate(accelerator._custom_objects)}


def collect(save: Save, name: str, owner: Any) -> Any:
    world().check_in()  # its `state_dict` may use the training group
    state = save.objects[name] = owner.state_dict()
    return state


def add_collected(save: Save, accelerator: Any, others: Mapping[str, Any] | None = None) -> None:
    """`others` are the states of objects that we register ourselves, under names that are not numbers."""
    states, save.objects = {**save.objects, **(others or {})}, {}
    if states:
        save.add_part(layout.OBJECTS, objects.take_apart(states, accelerator._models))


def save_custom_state(original: Any, obj: Any, path: PathLike, index: int = 0, *args: Any, **kwargs: Any) -> None:
    """Stock's file is written too, for stock to read."""
    if (save := Save.filling(path)) is None:
        original(obj, path, index, *args, **kwargs)
        return
    state = collect(save, str(index), obj)
    if save.disks.leads:
        original(SimpleNamespace(state_dict=lambda: state), path, index, *args, **kwargs)


def plan(resume: Resume, owners: Mapping[str, Any], accelerator: Any) -> None:
    if owners and resume.checkpoint.manifest and resume.checkpoint.manifest.objects:
        resume.plan_objects(owners, accelerator._models)
        if accelerator._custom_objects and resume.open_part(layout.OBJECTS).unmatched:
            world().warn(
                "A registered object's state differed between the ranks. On this mesh every rank gets rank 0's."
            )


def check_stocks(resume: Resume, accelerator: Any) -> None:
    if resume.is_planned(layout.OBJECTS):
        return
    for index, owner in enumerate(accelerator._custom_objects):
        if _lacks_shards(resume, index):
            problem = (
                f"{resume.checkpoint.folder / f'custom_checkpoint_{index}.pkl'} holds only rank 0's shards of the "
                f"registered {type(owner).__name__}, since stock wrote it."
            )
            if resume.strict:
                way_out = settings.how_to_turn_off("strict")
                raise CheckpointError(f"{problem} To leave that object as the script has built it, {way_out}.")
            world().warn(f"{problem} That object stays as the script has built it.")


def check_count(resume: Resume, saved: int, accelerator: Any) -> None:
    if saved != len(accelerator._custom_objects):
        raise CheckpointError(
            f"{resume.checkpoint.folder} holds {saved} custom_checkpoint states and this run has "
            f"{len(accelerator._custom_objects)} objects. Make the same calls to register_for_checkpointing as the run "
            "that saved it."
        )


def load_custom_state(original: Any, obj: Any, path: PathLike, index: int = 0) -> None:
    if (resume := Resume.reading(path)) is None:
        original(obj, path, index)
        return
    if obj is None:  # stands for a stray file
        return
    world().check_in()  # its `load_state_dict` may use the training group
    if str(index) in (states := resume.read_objects()):
        obj.load_state_dict(states.pop(str(index)))
    elif not _lacks_shards(resume, index):
        original(obj, path, index)


def _lacks_shards(resume: Resume, index: int) -> bool:
    """Stock saves only rank 0's state of an object, and would give every rank those shards."""
    checkpoint = resume.checkpoint
    is_alone = world().size == checkpoint.world_size == 1
    return not is_alone and stock.names_shards(checkpoint.view, f"custom_checkpoint_{index}.pkl")
