"""A live model as a destination to load into."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.experimental import implicit_replication

from .. import compat, device, settings
from ..compat import IncompatibleKeys
from ..errors import CheckpointError, some
from ..format.values import TensorRef
from ..ranks import world
from ..storage.reader import Form, ReadPlan, StoredState
from ..tensors import chunks
from ..tensors.checkpointable import get_global_shape
from ..tensors.chunks import Dims, overwrite
from .model import all_modules, canonical, has_extra_state, materialize, rebuild_transient_buffers, unwrap
from .quantization import list_quantization_state_keys


class Strictness(NamedTuple):
    """Whether faults are errors, where None means the setting of that name, and the words in which to report them."""

    subject: str
    way_out: str
    strict: bool | None


@dataclass
class KeyMatch:
    keys: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    surplus: list[str] = field(default_factory=list)
    misshapen: dict[str, str] = field(default_factory=dict)

    def compare(self, key: str, offered: Dims | None, needed: Dims | None) -> bool:
        if offered != needed:
            self.misshapen[key] = f"{key} is {_shape(offered)} there and {_shape(needed)} here"
        return offered == needed

    def enforce(self, strictness: Strictness) -> None:
        """Raise if there are faults, or warn of them."""
        subject, way_out, strict = strictness
        faults = {"Missing": self.missing, "Surplus": self.surplus, "Wrong shape": list(self.misshapen.values())}
        report = " ".join(f"{kind}: {some(keys, 20)}." for kind, keys in faults.items() if keys)
        if report and (settings.current().strict if strict is None else strict):
            raise CheckpointError(f"{subject}. {report} To load only what matches, {way_out}.")
        if report:
            world().warn(f"{subject}; only what matches is loaded. {report}")

    def result(self) -> IncompatibleKeys:
        return IncompatibleKeys([*self.missing, *self.misshapen], self.surplus)


def _shape(shape: Dims | None) -> str:
    return "not a dense tensor" if shape is None else str(list(shape))


def _is_extra_state(key: str) -> bool:
    return key == "_extra_state" or key.endswith("._extra_state")


class ModelTarget:
    """Parameters and buffers are filled in place, which keeps ties, attributes and the optimizer's hold on them.

    Extra state, and whatever state-dict hooks make up, goes through `load_state_dict`. So does everything if the model
    has load logic of its own. Call `match`, fill the `destinations`, and `finish`.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = unwrap(model)
        self._raw = self.model.state_dict(keep_vars=True)
        self._raw_names = {canonical(name): name for name in self._raw}
        self.entries = {key: self._raw[name] for key, name in self._raw_names.items()}
        self._modules = all_modules(self.model)
        self.has_logic = has_load_logic(self._modules)
        held: list[Any] = []
        for module in self._modules:
            held += compat.own_parameters(module).values()
            held += compat.own_buffers(module).values()
        held_ids = set(map(id, held))
        self._tensors = {
            key: value for key, value in self.entries.items() if chunks.is_strided(value) and not _is_extra_state(key)
        }
        # The tensors that the model itself holds, each with the identity that its tied names share.
        self._live = {key: each for key, tensor in self._tensors.items() if (each := id(tensor)) in held_ids}

    def match(
        self, offered: Mapping[str, Form | None], strictness: Strictness, required: Collection[str] | None = None
    ) -> None:
        """Choose the `keys` to load, and of those the `tensor_keys`, which need a destination.

        What the model's own logic makes of the entries is known only in `finish`, so then the faults are raised there.
        """
        # The quantization state stays that of the model's own 4-bit weights. Stock saves it for only some of them.
        quantization_keys = list_quantization_state_keys([*self.entries, *offered])
        if quantization_keys:
            offered = {key: form for key, form in offered.items() if key not in quantization_keys}
            required = [key for key in (self.entries if required is None else required) if key not in quantization_keys]
        self._offered, self._strictness, self._required = offered, strictness, required
        if self.has_logic:
            self.keys = list(offered)
            self.tensor_keys = [key for key, form in offered.items() if form and not _is_extra_state(key)]
            return
        self._match = match = KeyMatch(surplus=[key for key in offered if key not in self.entries])
        chosen: dict[Any, str] = {}  # a tied tensor needs only one of its names
        for key, value in self.entries.items():
            if key in offered:
                form = offered[key]
                if key not in self._tensors or match.compare(key, form and form.shape, get_global_shape(value)):
                    chosen[self._live.get(key, key)] = key
        absent = (key for key in (self.entries if required is None else required) if key not in offered)
        match.missing = [key for key in absent if id(self.entries[key]) not in chosen]
        match.enforce(strictness)
        self.keys = list(chosen.values())
        self.tensor_keys = [key for key in self.keys if key in self._tensors]

    def destinations(self, *, cpu_offload: bool = False) -> dict[str, torch.Tensor]:
        """The tensors to fill. Those of the model that are on the meta device get their memory here."""
        loaded = self._live if self.has_logic else (key for key in self.tensor_keys if key in self._live)
        materialize(self._modules, [self.entries[key] for key in loaded], cpu_offload=cpu_offload)
        if self.has_logic:
            for key in self._live:
                chunks.with_memory(chunks.local_data(self.entries[key]), key)
            return _own_destinations({key: self._offered[key] for key in self.tensor_keys}, self._tensors)
        tensors = {key: self.entries[key] for key in self.tensor_keys}
        return {key: tensor if key in self._live else chunks.empty_like(tensor) for key, tensor in tensors.items()}

    def finish(self, loaded: Mapping[str, Any]) -> compat.IncompatibleKeys:
        """Hand over what was not filled in place. This also runs the model's load hooks. A collective."""
        handed = {
            self._raw_names.get(key, key): value for key, value in loaded.items() if value is not self.entries.get(key)
        }
        if self.has_logic:
            with undone_on_error(self._modules):
                self._match = _run_load_logic(self.model, self._modules, compat.like_state_dict(handed, self._raw))
                self._match.missing = self._really_missing(self._match.missing)
                self._match.enforce(self._strictness)
        elif handed or has_hooks_after(self._modules):
            state = compat.like_state_dict({**self._raw, **handed} if handed else {}, self._raw)
            self.model.load_state_dict(state, strict=False)
        return self._match.result()

    def plan(self, stored: StoredState, saved: Mapping[str, Any]) -> tuple[ReadPlan, Callable[[], Any]]:
        """Prepare to load the matched keys of `saved`, a dict within `stored`. The returned function does it."""
        plan = ReadPlan(stored)
        if any(self._tensors[key].is_meta for key in (self._tensors if self.has_logic else self.tensor_keys)):
            rebuild_transient_buffers(self.model)
        loaded = self.destinations()
        for key in self.keys:
            if key in loaded and isinstance(saved[key], TensorRef):
                plan.into(saved[key].key, loaded[key])
            else:
                loaded[key] = plan.build(saved[key], stored.empty_where_saved, loaded.get(key))
        plan.locate()

        def apply() -> Any:
            plan.run()
            return self.finish(loaded)

        return plan, apply

    def _really_missing(self, missing: list[str]) -> list[str]:
        absent = set(missing)
        found = {each for key, each in self._live.items() if key not in absent}
        needed = (key for key in missing if self._required is None or key in self._required)
        return [key for key in needed if self._live.get(key) not in found]


# Loading a model that has pre-hooks, or its own `_load_from_state_dict` or `load_state_dict`.
#
# Such logic may rename, add or convert entries, so it gets all that was saved, in tensors of their own. That takes a
# second copy of this rank's shards on the device, and a third on the host, from which a failed load is undone.


# What these do to a state dict is either nothing for a checkpoint of today, or done by `canonical` as well.
_HARMLESS = ("torch.nn.modules.", "torch.distributed.", "torch._dynamo.")


def has_load_logic(modules: Sequence[nn.Module]) -> bool:
    functions = [modules[0].load_state_dict, *(each for module in modules for each in compat.load_logic(module))]
    return not all(map(_is_harmless, functions))


def has_hooks_after(modules: Sequence[nn.Module]) -> bool:
    return not all(_is_harmless(hook) for module in modules for hook in compat.hooks_after_load(module))


def _is_harmless(function: Any) -> bool:
    return (getattr(function, "__module__", None) or "").startswith(_HARMLESS)


def _own_destinations(offered: Mapping[str, Any], live: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """An entry is sharded like the model's tensor of its name and shape, or else like one of its shape, or not."""
    by_shape: dict[tuple[int, ...], torch.Tensor] = {}
    for tensor in sorted(live.values(), key=lambda tensor: isinstance(tensor, DTensor)):
        by_shape.setdefault(get_global_shape(tensor), tensor)

    def destination(key: str, form: Form) -> torch.Tensor:
        if key in live and get_global_shape(live[key]) == form.shape:
            return chunks.empty_like(live[key], form.dtype)
        if form.shape in by_shape and not form.is_plain:
            return chunks.empty_like(by_shape[form.shape], form.dtype)
        return torch.empty(form.shape, dtype=form.dtype, device=device.training_device())

    return {key: destination(key, form) for key, form in offered.items()}


def _run_load_logic(model: nn.Module, modules: Sequence[nn.Module], state: dict[str, Any]) -> KeyMatch:
    with loading_into_shards(modules) as match:
        result = model.load_state_dict(state, strict=False)
    match.missing = list(map(canonical, getattr(result, "missing_keys", ())))
    match.surplus = list(map(canonical, getattr(result, "unexpected_keys", ())))
    return match


@contextmanager
def loading_into_shards(modules: Sequence[nn.Module]) -> Iterator[KeyMatch]:
    """Within the block, `load_state_dict` takes whole tensors as well as sharded ones, and notes the misshapen."""
    match = KeyMatch()

    def fit(module: nn.Module, entries: dict[str, Any], prefix: str, *_: Any) -> None:
        """The last hook of each module, for what `copy_` would refuse."""
        for name, tensor in _own_tensors(module).items():
            value: Any = entries.get(key := prefix + name)
            if not (chunks.is_strided(value) and chunks.is_strided(tensor)):
                continue
            if match.compare(canonical(key), tuple(value.shape), tuple(tensor.shape)):
                _copy(tensor, value, key)
            entries[key] = tensor

    with torch.no_grad(), ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_load_state_dict_pre_hook(fit))
        stack.enter_context(implicit_replication())  # a hook may mix its own plain tensors with sharded ones
        yield match


def _copy(tensor: torch.Tensor, value: torch.Tensor, key: str) -> None:
    if isinstance(tensor, DTensor) and isinstance(value, DTensor):
        tensor.copy_(value)
    elif isinstance(tensor, DTensor):
        for offsets, data in chunks.local_chunks(tensor, key):
            data.copy_(chunks.narrow(value, offsets, data.shape))
    else:
        if isinstance(value, DTensor):  # an offloaded shard cannot travel from the host
            value = cast(DTensor, value.to(value.device_mesh.device_type)).full_tensor()
        overwrite(tensor, value)
    chunks.drop_caches(tensor)


@contextmanager
def undone_on_error(modules: Sequence[nn.Module]) -> Iterator[None]:
    """If the block raises on any rank, every rank gets its tensors and extra state back. A collective."""
    tensors = {id(each): each for module in modules for each in _own_tensors(module).values() if not each.is_meta}
    copies = [(data, data.detach().to(device.HOST, copy=True)) for data in map(chunks.local_data, tensors.values())]
    extra = [(module, module.get_extra_state()) for module in modules if has_extra_state(module)]
    try:
        with world().operation("run the model's own load logic", gathers=False):
            yield
    except Exception:
        for data, copy in copies:
            if chunks.is_strided(data) and data.shape == copy.shape:
                overwrite(data, copy)
        for module, state in extra:
            module.set_extra_state(state)
        raise


def _own_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    named = {**compat.own_parameters(module), **compat.own_buffers(module)}
    return {
        name: each
        for name, each in named.items()
        if each is not None and name not in compat.non_persistent_names(module)
    }
