"""Saving and loading state that accelerate did not wrap."""

from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from .. import compat, ranks, settings
from ..errors import DamagedCheckpointError, some
from ..format import values
from ..format.values import KeyPath, TensorRef
from ..fs import layout
from ..fs.layout import PartName
from ..fs.paths import PathLike
from ..state import rng
from ..state.model_target import KeyMatch, Strictness
from ..storage.reader import ReadPlan, StoredState
from ..tensors.checkpointable import get_global_shape
from ..tensors.chunks import is_strided
from .checkpointer import Target, public_checkpointer

_STATE = PartName("state")


def save_checkpoint(state: dict[str, Any], folder: PathLike) -> None:
    """Save any nested state, such as a moving average of the weights. Every rank makes this call.

    The result is a folder that `torch.distributed.checkpoint` opens too. Whatever else the folder holds stays.

    Args:
        state: A dict of DTensors, tensors, numbers, strings, and containers of those.
        folder: Where to save it. An earlier `save_checkpoint` there stays whole until this one is.

    Raises:
        CheckpointError: On every rank, if a value cannot be saved or a write fails on any.

    Example:
        >>> accelerate_fsdp2_ext.save_checkpoint({"model": model.state_dict(), "epoch": 3}, "ema")
    """
    target = Target(folder, supersedes=_STATE.owns, in_background=settings.current().async_save)
    public_checkpointer.save(target, lambda save: save.add_part(_STATE, _as_dict(state)))


def load_checkpoint(state: dict[str, Any], folder: PathLike, *, strict: bool | None = None) -> dict[str, Any]:
    """Load what `save_checkpoint` or `torch.distributed.checkpoint` saved, on any mesh. Every rank makes this call.

    Args:
        state: What to load. Its tensors are filled in place, and its other values are replaced.
        folder: The folder to load from.
        strict: Whether a missing, surplus or misshapen entry is an error. By default, the setting of that name.

    Returns:
        `state` itself.

    Raises:
        CheckpointError: On every rank, and before `state` changes, if the folder is damaged or does not fit.

    Example:
        >>> state = accelerate_fsdp2_ext.load_checkpoint({"model": model.state_dict(), "epoch": 0}, "ema")
    """
    resume, everyone = public_checkpointer.open(folder, _STATE.owns), ranks.world()
    with everyone.operation("load a checkpoint"):
        filling = _Filling(resume.open_part(_STATE))
        filling.visit(_as_dict(state), filling.stored.tree, ())
        # In a pipeline, what this rank has no place for may belong to another.
        unclaimed = set.intersection(*map(set, everyone.all_gather(filling.match.surplus).values()))
        filling.match.surplus = [key for key in filling.match.surplus if key in unclaimed]
        filling.match.enforce(Strictness(f"{filling.stored.path} does not fit the state", "pass strict=False", strict))
        if filling.stored.unmatched:
            everyone.warn(f"{some(filling.stored.unmatched, 3)} differed between the saving ranks. All get rank 0's.")
        filling.plan.locate()
    resume.add(_STATE, filling.plan, filling.apply)
    resume.run(_STATE)
    resume.finish()
    return state


def _as_dict(state: Any) -> dict[str, Any]:
    if not isinstance(state, dict):
        raise TypeError(f"the state must be a dict, not a {type(state).__name__}")
    return state


class _Filling:
    """Pairs the caller's nested state with the stored one."""

    def __init__(self, stored: StoredState) -> None:
        self.stored, self.plan, self.match = stored, ReadPlan(stored), KeyMatch()
        self._assignments: list[tuple[Any, Any, Any]] = []

    def visit(self, live: Any, saved: Any, path: KeyPath) -> Any:
        """The value that takes the place of `live`, which is `live` itself wherever it can be filled."""
        key = values.key_of(path)
        if is_strided(live):
            if live.is_meta:
                raise ValueError(f"{key} is on the meta device, so there is no memory to fill")
            form = self.stored.form_of(saved)
            if not self.match.compare(key, form and form.shape, get_global_shape(live)):
                return live
            if isinstance(saved, TensorRef):
                return self.plan.into(saved.key, live)
        elif isinstance(live, dict) and isinstance(saved, dict) and (live or not path):
            # Stock DCP turns every key into a string.
            names = {str(name): name for name in saved}
            self.match.missing += [values.key_of((*path, name)) for name in live if str(name) not in names]
            known = {str(name) for name in live}
            self.match.surplus += [values.key_of((*path, name)) for name in names if name not in known]
            for name in live:
                if str(name) in names:
                    self._assignments.append(
                        (live, name, self.visit(live[name], saved[names[str(name)]], (*path, name)))
                    )
            return live
        elif _holds_tensors(live):
            if not isinstance(live, list | tuple) or not isinstance(saved, list | tuple) or len(saved) != len(live):
                self.match.misshapen[key] = f"{key} is another kind or length of container there"
                return live
            return type(live)(self.visit(item, saved[index], (*path, index)) for index, item in enumerate(live))
        return self.plan.build(saved, self.stored.empty_where_saved, live if torch.is_tensor(live) else None)

    def apply(self) -> None:
        self.plan.run()
        for container, name, value in self._assignments:
            container[name] = value


def _holds_tensors(value: Any) -> bool:
    return any(map(is_strided, compat.tree_leaves(value)))


def _is_random_state(file: str) -> bool:
    return file.startswith(f"{layout.EXTRAS}/rng/")


def save_rng_state(folder: PathLike, mesh: DeviceMesh | None = None) -> None:
    """Save every rank's random state, beside whatever the folder holds. Every rank makes this call.

    This covers Python's, NumPy's and torch's generators, the device's, and those given to `register_generator`.

    Args:
        folder: Where to save it.
        mesh: The mesh of all ranks. Each state is saved under its rank's coordinate. By default, ranks split the data.

    Raises:
        CheckpointError: On every rank, if a write fails on any.

    Example:
        >>> accelerate_fsdp2_ext.save_rng_state("state", mesh)
    """
    target = Target(folder, mesh=mesh, supersedes=_is_random_state)
    public_checkpointer.save(target, lambda save: save.add_record("rng", rng.capture()))


def load_rng_state(folder: PathLike, mesh: DeviceMesh | None = None) -> None:
    """Restore the random state that `save_rng_state` or a whole checkpoint saved. Every rank makes this call.

    On another mesh, each data rank gets a new stream that is derived from the saved state, and a warning says so.

    Args:
        folder: The folder to load from.
        mesh: The mesh of all ranks, as for `save_rng_state`.

    Raises:
        CheckpointError: On every rank, if the state is missing or damaged, or other generators are registered.

    Example:
        >>> accelerate_fsdp2_ext.load_rng_state("state", mesh)
    """
    resume = public_checkpointer.open(folder, _is_random_state, mesh)
    with ranks.world().operation("load the random state"):
        if not resume.checkpoint.has_record("rng"):
            raise DamagedCheckpointError(f"{resume.checkpoint.folder} holds no random state from save_rng_state.")
        restore = resume.plan_rng()
    assert restore is not None
    resume.checkpoint.view.drop_downloads()
    restore()
