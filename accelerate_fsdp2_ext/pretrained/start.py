"""Starting from pretrained files: they stay unread until the model is sharded, and then each rank reads its slices."""

import functools
from collections.abc import Collection, Mapping
from typing import Any

import torch
import xxhash
from torch import nn
from torch.overrides import TorchFunctionMode

from .. import compat, device, settings
from ..checkpoint.process import under_way
from ..fs.store import read_range
from ..ranks import Ranks, world
from ..state.full_state_dict import distribute, load_from_leader
from ..state.model import unwrap
from ..storage.reader import StoredState
from ..tensors.chunks import is_sharded, is_strided, local_data
from . import lazy, reading
from .lazy import Origin, Recipe
from .reading import LazyWeight

_SAMPLES, _SAMPLE_BYTES = 256, 64

Targets = dict[str, tuple[LazyWeight, torch.Tensor]]


# In `from_pretrained`


def can_wait(tensor: Any) -> bool:
    """Vectors are a vanishing part of a model, and what code most often computes with."""
    return tensor.dtype in lazy.DTYPES and len(tensor.shape) > 1 and 0 not in tensor.shape


def values_for(parameters: Collection[str], stored: StoredState, weights: Mapping[str, LazyWeight]) -> dict[str, Any]:
    """Placeholders for those of the `parameters` that can wait, and all other weights as they are."""
    late = {key: weight for key, weight in weights.items() if key in parameters and can_wait(weight)}
    origin = Origin(str(stored.path), late, _identity(stored, late))
    values = {
        key: Recipe(origin, key, weight.shape, (weight.dtype,)).placeholder()
        if key in late
        else torch.empty(weight.shape, dtype=weight.dtype, device=device.HOST)
        for key, weight in weights.items()
    }
    reading.fill({key: (weight, values[key]) for key, weight in weights.items() if key not in late})
    return values


def _identity(stored: StoredState, weights: Mapping[str, LazyWeight]) -> str:
    """Each node may have its own copy under any name, so only the bytes tell. A few of them have to do."""
    forms = [(key, weight.shape, weight.dtype, sorted(weight.sources)) for key, weight in weights.items()]
    digest, (table,) = xxhash.xxh3_128(repr(forms).encode()), stored.tables()
    for key in sorted(table)[:: len(table) // _SAMPLES + 1]:
        where: Any = table[key][0].source
        middle = stored.tensors[key].nbytes // 2
        with where.view.open(where.file) as reader:
            digest.update(read_range(reader, where.start + middle, min(middle, _SAMPLE_BYTES)))
    return digest.hexdigest()


# In `prepare`


def check_own_weights(model: nn.Module) -> None:
    """Before a model is trained on the weights that this rank has."""
    is_lazy = lazy.unguard(model) or any(map(lazy.is_unread, model.parameters()))
    if is_lazy or settings.current().lazy_weights:
        lazy.check(model, is_lazy=is_lazy)


def weights_of(model: nn.Module) -> dict[str, Any]:
    """This rank's argument to `load_full_state_dict`. Only rank 0's values count."""
    for recipe in lazy.recipes_in(dict(model.named_parameters())).values():
        if recipe.origin.damage is not None:
            raise recipe.origin.damage
    if world().leads:
        check_own_weights(model)
        return _get_state_dict(model)
    lazy.unguard(model)
    return {key: value for key, value in _get_state_dict(model).items() if is_sharded(value) or lazy.is_unread(value)}


def _get_state_dict(model: nn.Module) -> dict[str, Any]:
    """Return `model.state_dict()`, without detaching the buffers whose attributes describe their chunks."""
    state = model.state_dict()
    state.update((name, buffer) for name, buffer in model.named_buffers() if name in state and is_sharded(buffer))
    return state


def load_full_state_dict(
    accelerator: Any, model: nn.Module, full_sd: Any, cpu_offload: bool = False, strict: bool = True
) -> nn.Module:
    """`fsdp2_load_full_state_dict`, except that what rank 0 has left unread does not pass through it."""
    return load_from_leader(model, full_sd, functools.partial(_fill, model), cpu_offload=cpu_offload, strict=strict)


def _fill(model: nn.Module, everyone: Ranks, source: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]) -> None:
    recipes = lazy.recipes_in(source)
    origins = {recipe.origin.identity: recipe.origin for recipe in recipes.values()}

    def choose(held: dict[int, list[str]]) -> dict[str, tuple[str, str, tuple[torch.dtype, ...]]]:
        """Rank 0's recipes, wherever all ranks have the files."""
        common = set(origins).intersection(*held.values())
        late = {key: each for key, each in recipes.items() if key in tensors and each.origin.identity in common}
        return {key: (each.origin.identity, each.key, each.casts) for key, each in late.items()}

    late = everyone.consult(sorted(origins), choose)
    for tensor in tensors.values():
        if type(tensor) is lazy.Placeholder:  # it stays whole, and need not be read in order to be overwritten
            tensor.data = torch.empty_like(tensor)
    targets = {key: (origins[origin].weight(name, casts), tensors[key]) for key, (origin, name, casts) in late.items()}
    resuming = next((each for each in under_way(Postponement) if each.model is unwrap(model)), None)
    reading.fill(targets if resuming is None else resuming.postpone(targets))
    others = {key: tensor for key, tensor in tensors.items() if key not in late}
    lazy.make_real(local_data(source[key]) for key in others if everyone.leads and is_strided(source[key]))
    distribute(everyone, source, others, use_broadcast=bool(late))


class Postponement(TorchFunctionMode):
    """The reads that a resume is about to make needless. The shards hold our NaN until it has overwritten them.

    As a mode, it has them read as soon as the code within uses one.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = unwrap(model)
        self._targets: Targets = {}
        self._watched: set[int] = set()

    def postpone(self, targets: Targets) -> Targets:
        """Returns those that cannot wait. A model's own load logic gets copies, and may compute with them."""
        for key, (weight, tensor) in targets.items():
            if isinstance(tensor, nn.Parameter) and tensor.dtype in lazy.DTYPES:
                shard = lazy.fill_with_our_nan(local_data(tensor))
                self._targets[key] = weight, tensor
                self._watched |= {id(tensor), id(shard)}
        return {key: target for key, target in targets.items() if key not in self._targets}

    def read_what_is_left(self) -> None:
        targets, self._targets, self._watched = self._targets, {}, set()
        left = [key for key, (_, tensor) in targets.items() if lazy.holds_our_nan(local_data(tensor), is_likely=False)]
        reading.fill({key: targets[key] for key in left})

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if lazy.needs_values(func) and self._watched.intersection(map(id, compat.tree_leaves((args, kwargs)))):
            self.read_what_is_left()
        return func(*args, **(kwargs or {}))
