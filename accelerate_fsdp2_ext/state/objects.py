"""What was given to `register_for_checkpointing`, rank by rank.

A state may hold anything that pickles, as on stock. Its tensors are taken out of the pickle and saved like a model's,
so that they need no second copy, replicas are written once, and DTensors reshard.

A user's objects go by their numbers. Those that we register ourselves have names, and since nobody has chosen to trust
their pickles, they pass an allow-list.
"""

import functools
import io
import pickle
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Replicate

from ..errors import CheckpointError
from ..format.values import DTYPES
from ..storage import stock
from ..storage.capture import parse_placements
from ..storage.reader import ReadPlan, StoredState
from ..tensors import chunks
from .model import named_parameters

_ALLOWED = (
    *(bytearray, complex, dict, float, frozenset, int, list, range, set, slice),
    *(Counter, OrderedDict, defaultdict, deque),
    *(torch.Size, torch.device, *stock.ALLOWED_NUMPY),
)


def take_apart(states: Mapping[str, Any], models: Sequence[nn.Module]) -> dict[str, Any]:
    """The objects' states as one state dict."""
    guides: Callable[[], dict[Any, tuple[int, str]]] = functools.cache(
        lambda: {_sharding(each): name for name, each in reversed(_sharded_parameters(models).items())}
    )
    entries = {}
    for key, state in states.items():
        entry = entries[key] = _split(state)
        # A DTensor that is sharded like some parameter follows that parameter onto another mesh.
        entry["guides"] = [guides().get(_sharding(tensor)) for tensor in entry["sharded"]]
    return entries


def _split(state: Any) -> dict[str, Any]:
    tensors: dict[str, list[torch.Tensor]] = {"sharded": [], "plain": []}
    places: dict[int, Any] = {}

    class Splitter(pickle.Pickler):
        def persistent_id(self, value: Any) -> Any:
            is_plain = type(value) in (torch.Tensor, nn.Parameter) and chunks.is_strided(value) and not vars(value)
            if not (isinstance(value, DTensor) or is_plain) or value.is_meta:
                return None
            if id(value) not in places:
                kind = "plain" if is_plain else "sharded"
                places[id(value)] = kind, len(tensors[kind]), isinstance(value, nn.Parameter), value.requires_grad
                tensors[kind].append(value)
            return places[id(value)]

    Splitter(buffer := io.BytesIO(), protocol=4).dump(state)
    return {"pickle": buffer.getvalue(), **tensors}


def plan(
    stored: StoredState, owners: Mapping[str, Any], models: Sequence[nn.Module]
) -> tuple[ReadPlan, Callable[[], dict[str, Any]]]:
    """Prepare to read the objects' states. The returned function does it. Plain tensors go to the CPU, as on stock."""
    read_plan, parameters = ReadPlan(stored), _sharded_parameters(models)

    def destinations(entry: dict[str, Any], owner: Any) -> dict[str, Any]:
        live = functools.cache(lambda: _split(owner.state_dict())["sharded"])
        sharded = []
        for number, (node, guide) in enumerate(zip(entry["sharded"], entry["guides"], strict=True)):
            like = parameters[guide] if guide in parameters else next(iter(live()[number:]), None)
            make = functools.partial(_empty, stored, like, next(iter(parameters.values()), None))
            sharded.append(read_plan.build(node, make, like))
        return {"pickle": entry["pickle"], "sharded": sharded, "plain": read_plan.build(entry["plain"], stored.empty)}

    entries = {key: destinations(stored.tree[key], owner) for key, owner in owners.items() if key in stored.tree}
    read_plan.locate()

    def apply() -> dict[str, Any]:
        read_plan.run()
        return {key: _Joiner(entry, key, stored.path).load() for key, entry in entries.items()}

    return read_plan, apply


def plain_values(entry: dict[str, Any]) -> Any:
    """An entry's state with a word for each tensor, or its pickle if it names a class, which is not run here."""

    class Reader(pickle.Unpickler):
        def persistent_load(self, place: Any) -> str:
            return f"{place[0]} tensor {place[1]}"

        def find_class(self, module: str, name: str) -> Any:
            raise pickle.UnpicklingError

    try:
        return Reader(io.BytesIO(entry["pickle"])).load()
    except pickle.UnpicklingError:
        return entry["pickle"]


def is_allowed(state: Any) -> bool:
    """Whether an object that we register ourselves could load this again."""
    try:
        _Joiner(_split(state), "", "").load()
    except (CheckpointError, pickle.PicklingError, AttributeError, TypeError):  # or it cannot be pickled at all
        return False
    return True


class _Joiner(pickle.Unpickler):
    def __init__(self, entry: dict[str, Any], key: str, source: object) -> None:
        super().__init__(io.BytesIO(entry["pickle"]))
        self._entry, self._key, self._source = entry, key, source

    def find_class(self, module: str, name: str) -> Any:
        if self._key.isdigit():
            return super().find_class(module, name)
        if module == "torch" and name in DTYPES:
            return DTYPES[name]
        for each in (*_ALLOWED, *torch.serialization.get_safe_globals()):
            if (getattr(each, "__module__", None), getattr(each, "__qualname__", None)) == (module, name):
                return each
        raise CheckpointError(
            f"{self._source} holds {module}.{name} in its {self._key}. That is not allowed, so it was not run. If you "
            "trust it, pass it to torch.serialization.add_safe_globals."
        )

    def persistent_load(self, place: Any) -> torch.Tensor:
        kind, number, is_parameter, requires_grad = place
        tensors = self._entry[kind]
        if is_parameter and not isinstance(tensors[number], nn.Parameter):
            tensors[number] = nn.Parameter(tensors[number], requires_grad)
        return tensors[number].requires_grad_(requires_grad)


def _empty(stored: StoredState, like: Any, any_parameter: Any, key: str) -> torch.Tensor:
    info = stored.tensors[key]
    if like is not None and like.shape == info.shape:
        return chunks.empty_like(like, DTYPES[info.dtype])
    if (guide := any_parameter if like is None else like) is None:
        raise CheckpointError(
            f"{stored.path} holds DTensors, and this run has no mesh for them. Build the registered object with its "
            "DTensors, or prepare the model, before loading."
        )
    mesh, placements = guide.device_mesh, parse_placements(info.layout)
    if len(placements) != mesh.ndim:
        fits = like is not None and like.ndim == len(info.shape)
        placements = list(like.placements) if fits else [Replicate()] * mesh.ndim
    return chunks.empty_distributed(info.shape, DTYPES[info.dtype], guide.device, mesh, placements)


def _sharded_parameters(models: Sequence[nn.Module]) -> dict[tuple[int, str], DTensor]:
    return {
        (number, name): parameter
        for number, model in enumerate(models)
        for name, parameter in named_parameters(model).items()
        if isinstance(parameter, DTensor)
    }


def _sharding(tensor: DTensor) -> Any:
    return tensor.device_mesh, tensor.placements, tensor.shape, tensor.device
