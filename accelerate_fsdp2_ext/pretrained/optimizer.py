"""Optimizer state as size-limited safetensors files, keyed by parameter name."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import msgspec
import torch
from torch import nn
from torch.optim import Optimizer

from .. import ranks, settings
from ..checkpoint.process import process
from ..compat import identity
from ..errors import CheckpointError, DamagedCheckpointError, some
from ..format import values
from ..format.manifest import MAX_JSON_BYTES, Catalog, Dims, check_size, checksum, inline_or_file, parse_json
from ..fs.paths import PathLike
from ..fs.store import write_file
from ..fs.view import FolderView
from ..state.hyperparameters import has_other_evaluation_weights
from ..state.model import named_parameters
from ..state.model_target import Strictness
from ..state.optimizer import optimizer_state, unsharded_names
from ..state.optimizer_target import plan_optimizer
from ..storage.capture import capture
from ..storage.files import plain_checksums
from ..storage.reader import ReadPlan, StoredState
from . import files, schedule_free
from .destination import Destination, replacing
from .writing import DEFAULT_SHARD_SIZE, Source, live, stand_in, write_set

STEM = "optimizer"
STRUCTURE = "optimizer.json"  # parameter groups, other values, and the place of each tensor among them
_LARGE_VALUES = "optimizer.values.bin"
# The model's files have a schedule-free optimizer's evaluation weights, and the way back from those rounds.
TRAINING_WEIGHTS = "training_weights"


class _Structure(Catalog):
    unsharded: list[str] = []
    # Those of the parameters, of which their state's own shapes prove nothing.
    shapes: dict[str, Dims] = {}


def save_sharded_optimizer(
    model: nn.Module, optimizer: Optimizer, folder: PathLike, max_shard_size: int | str = DEFAULT_SHARD_SIZE
) -> None:
    """Write an optimizer's state as safetensors files, keyed by parameter name. Every rank makes this call.

    Args:
        model: The model whose parameters the optimizer trains.
        optimizer: The optimizer.
        folder: Where to write. It may be the folder of `save_sharded_model`.
        max_shard_size: The most that one file holds, in bytes or as text such as "5GB".

    Raises:
        CheckpointError: On every rank, if the state has meaning only on its own rank, or a write fails.

    Example:
        >>> accelerate_fsdp2_ext.save_sharded_optimizer(model, optimizer, "final")
    """
    with replacing(folder, [STEM]) as destination:
        everyone, tensors = destination.everyone, {}

        def collect(key: str, tensor: torch.Tensor) -> values.TensorRef:
            tensors[key] = tensor
            return values.TensorRef(key)

        with everyone.operation("save the optimizer", gathers=False):
            max_bytes = settings.parse_size(max_shard_size, "max_shard_size")
            state = {"optimizer": optimizer_state(optimizer, [model])}
            schedule_free.note_optimizers(model, [optimizer])
            if has_other_evaluation_weights(optimizer):
                state[TRAINING_WEIGHTS] = schedule_free.training_weights(model, schedule_free.in_training_mode(model))
            captured = capture(state, everyone.rank, tuple(range(everyone.size)))
            values.encode(state, collect)
            _, plain = captured.chunks()
            digest = checksum(msgspec.json.encode([captured.catalog, plain_checksums(plain)]))
        if len(set(everyone.all_gather(digest).values())) > 1 or captured.catalog.bound:
            raise CheckpointError(
                f"The state of {type(optimizer).__name__} differs from rank to rank in a way that sharding does not "
                "describe, so it cannot be put into one set of files. Use accelerator.save_state."
            )
        shapes = {name: tuple(each.shape) for name, each in named_parameters(model).items()}
        unsharded = unsharded_names(optimizer, [model])
        write_optimizer(destination, captured.catalog, unsharded, live(tensors, everyone), max_bytes, shapes)


def write_optimizer(
    destination: Destination,
    catalog: Catalog,
    unsharded: Iterable[str],
    source: Source,
    max_bytes: int,
    shapes: Mapping[str, Dims] | None = None,
) -> None:
    metas = {key: stand_in(info.shape, values.DTYPES[info.dtype]) for key, info in catalog.tensors.items()}
    write_set(destination, STEM, metas, source, max_bytes)
    if destination.leads:
        folder = destination.folder
        tree = inline_or_file(catalog.tree, _LARGE_VALUES, lambda file, data: write_file(folder / file, data))
        text = msgspec.json.encode(
            _Structure(catalog.tensors, tree, unsharded=sorted(unsharded), shapes=dict(shapes or {}))
        )
        write_file(folder / STRUCTURE, check_size(text, folder / STRUCTURE))


def load_sharded_optimizer(
    model: nn.Module, optimizer: Optimizer, folder: PathLike, strict: bool | None = None
) -> None:
    """Load what `save_sharded_optimizer` wrote, on any number of ranks. Every rank makes this call.

    A schedule-free optimizer that was saved in training mode also puts the model back at its training weights.

    Args:
        model: The model whose parameters the optimizer trains.
        optimizer: The optimizer. It need not have taken a step.
        folder: The folder to load from.
        strict: Whether a missing, surplus or misshapen entry is an error. By default, the setting of that name.

    Raises:
        CheckpointError: On every rank, and before the optimizer changes, if the files are damaged or do not fit.

    Example:
        >>> accelerate_fsdp2_ext.load_sharded_optimizer(model, optimizer, "final")
    """
    process.wait_for_commit()
    everyone = ranks.world()
    with everyone.operation("load a sharded optimizer"):
        weights = files.locate(folder, STEM)
        with weights.view.reading():
            strictness = Strictness(f"{weights.path} does not fit the optimizer", "pass strict=False", strict)
            stored, saved = _open(weights)
            shapes = {identity(each): saved[name] for name, each in named_parameters(model).items() if name in saved}
            apply = plan_optimizer(optimizer, [model], stored, strictness, shapes).apply
            resume_training = _plan_training_weights(model, stored)
            everyone.check_in()
            apply()
            resume_training()
            schedule_free.note_optimizers(model, [optimizer])


def plan_training_weights_beside(model: nn.Module, view: FolderView) -> Callable[[], None]:
    """For a model that is loaded after its schedule-free optimizer, which then expects its training weights."""
    if schedule_free.in_training_mode(model) and files.holds_set(view, STEM):
        return _plan_training_weights(model, _open(files.locate_in(view, STEM))[0])
    return lambda: None


def _plan_training_weights(model: nn.Module, stored: StoredState) -> Callable[[], None]:
    plan, saved = ReadPlan(stored), stored.tree.get(TRAINING_WEIGHTS, {})
    for name, parameter in named_parameters(model).items() if saved else ():
        if name in saved and not parameter.is_meta and parameter.shape == stored.tensors[saved[name].key].shape:
            plan.into(saved[name].key, parameter)
    plan.locate()
    return plan.run


def _open(weights: files.WeightSet) -> tuple[StoredState, dict[str, Dims]]:
    """With the shapes of the parameters, where they were recorded."""
    stored, path, structure = files.open_set(weights), weights.path, weights.view.path / STRUCTURE
    catalog = parse_json(weights.view.read(STRUCTURE, MAX_JSON_BYTES), _Structure, structure)

    def read(file: str) -> bytes:
        return weights.view.read(_LARGE_VALUES, weights.view.size(_LARGE_VALUES))

    def form(info: Any) -> Any:
        return info and (info.dtype, info.shape)

    if wrong := [key for key, info in catalog.tensors.items() if form(info) != form(stored.tensors.get(key))]:
        raise DamagedCheckpointError(
            f"{structure} and {path} are from different saves: they disagree on {some(wrong)}."
        )
    stored.tree = catalog.decoded(structure, sum(info.nbytes for info in stored.tensors.values()), read)
    stored.tensors, stored.unsharded = catalog.tensors, frozenset(catalog.unsharded)
    return stored, catalog.shapes
