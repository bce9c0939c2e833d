"""A live model's entries under the names that a checkpoint uses, and its way to the meta device and back."""

import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from .. import compat, device
from ..compat import identity
from ..errors import CheckpointError, some
from ..swaps import swapped
from ..tensors import chunks, pages
from . import rng

_WRAPPERS = ("_orig_mod.", "_checkpoint_wrapped_module.")

unwrap = compat.uncompiled

# From a key under an earlier release of the model's library to the present one.
KeyRenamer = Callable[[str], str]


def canonical(name: str) -> str:
    """A name without the parts that `torch.compile` and activation checkpointing add."""
    for wrapper in _WRAPPERS:
        name = name.replace(wrapper, "")
    return name


def model_state(model: nn.Module) -> dict[str, Any]:
    """The live tensors themselves, so that tied ones are one object. FSDP's own hook reshards them."""
    return {canonical(name): value for name, value in model.state_dict(keep_vars=True).items()}


def named_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """As `model.named_parameters()` has them once the model is sharded again."""
    return dict(parameters_by_identity(model).values())


def parameters_by_identity(model: nn.Module) -> dict[int, tuple[str, nn.Parameter]]:
    """Return each parameter with its name by its `identity`, in the order of `named_parameters`, but faster.

    A recursive closure would be a reference cycle, and keep unsharded parameters on the device until a collection.
    """
    parameters: dict[int, tuple[str, nn.Parameter]] = {}
    visited: set[nn.Module] = set()
    stack = [(model, "")]
    while stack:
        module, prefix = stack.pop()
        if module in visited:
            continue
        visited.add(module)
        if isinstance(module, FSDPModule):
            module.reshard()  # a forward pass with no backward leaves some showing their gathered parameters
        for name, parameter in compat.own_parameters(module).items():
            if parameter is not None:
                parameters.setdefault(identity(parameter), (prefix + name, parameter))
        for name, child in reversed(compat.own_modules(module).items()):
            if child is not None:
                stack.append((child, prefix if f"{name}." in _WRAPPERS else f"{prefix}{name}."))
    return parameters


def has_extra_state(module: nn.Module) -> bool:
    """Return whether the class of `module` overrides `get_extra_state`."""
    return type(module).get_extra_state is not nn.Module.get_extra_state


def list_extra_states(model: nn.Module) -> list[Any]:
    """Return what `get_extra_state` gives for each module that overrides it."""
    return [module.get_extra_state() for module in all_modules(model) if has_extra_state(module)]


def rename_unknown_keys(keys: Iterable[str], known_keys: Container[str], rename_key: KeyRenamer) -> dict[str, str]:
    """Return the new name of each of `keys` that is not among `known_keys`, unless `rename_key` is applied to it."""
    renamed = {key: rename_key(key) for key in keys if key not in known_keys}
    return {key: new_key for key, new_key in renamed.items() if new_key in known_keys}


def transient_buffers(model: nn.Module) -> dict[str, torch.Tensor]:
    """The buffers that no state dict holds."""
    return {
        canonical(f"{prefix}.{name}".lstrip(".")): buffer
        for prefix, module in model.named_modules()
        for name, buffer in compat.own_buffers(module).items()
        if buffer is not None and name in compat.non_persistent_names(module)
    }


def all_modules(model: nn.Module) -> list[nn.Module]:
    """`model.modules()` builds every name on its way, and takes several times as long."""
    modules, seen = [model], {model}
    for module in modules:
        for child in compat.own_modules(module).values():
            if child is not None and child not in seen:
                seen.add(child)
                modules.append(child)
    return modules


# As it was before it was sharded, for code that knows nothing of FSDP


def original_class(module: Any) -> Any:
    """`fully_shard` gives a module a class of its own making."""
    return type(module).__bases__[1] if isinstance(module, FSDPModule) else type(module)


@contextmanager
def as_unsharded_classes(modules: Iterable[nn.Module]) -> Iterator[None]:
    with ExitStack() as stack:
        for module in modules:
            if isinstance(module, FSDPModule):
                stack.callback(setattr, module, "__class__", type(module))
                module.__class__ = original_class(module)
        yield


@contextmanager
def holding_whole(model: nn.Module, entries: Mapping[str, Any], wholes: Mapping[str, Any]) -> Iterator[None]:
    """Within the block, this is an ordinary model on the host, which one rank can save, move or run by itself.

    It holds the `wholes` in place of the `entries` of the same names.
    """
    stand_ins = {
        identity(live): nn.Parameter(wholes[key], live.requires_grad) if isinstance(live, nn.Parameter) else wholes[key]
        for key, live in entries.items()
        if chunks.is_strided(live)
    }
    stand_ins |= {identity(each): each.to(device.HOST) for each in transient_buffers(model).values()}

    def replaced(tensors: dict[str, Any]) -> dict[str, Any]:
        return {name: stand_ins.get(identity(each), each) for name, each in tensors.items()}

    modules = all_modules(model)
    with ExitStack() as stack:
        for module in modules:
            parameters, buffers = replaced(compat.own_parameters(module)), replaced(compat.own_buffers(module))
            stack.enter_context(compat.holding(module, parameters, buffers))
            if isinstance(module, FSDPModule):  # whose hooks would gather from the other ranks
                stack.enter_context(swapped(module, _call_impl=module.forward, _compiled_call_impl=None))
        stack.enter_context(as_unsharded_classes(modules))
        yield


# To the meta device and back, without breaking ties or references to the parameters


def parameters_to_meta(model: nn.Module, spare: Iterable[nn.Parameter] = ()) -> None:
    """`model.to("meta")` would give each owner of a shared parameter its own."""
    replacements: dict[torch.Tensor, torch.Tensor] = {parameter: parameter for parameter in spare}
    for module in model.modules():
        for name, parameter in compat.own_parameters(module).items():
            if parameter is not None:
                if parameter not in replacements:
                    replacements[parameter] = _twin(parameter, "meta")
                compat.own_parameters(module)[name] = replacements[parameter]


@torch.no_grad()
def materialize(modules: Iterable[nn.Module], tensors: Iterable[torch.Tensor], *, cpu_offload: bool = False) -> None:
    """Give uninitialized memory to those of the modules' `tensors` that are on meta. Each stays the same object."""
    on_meta = {id(tensor): tensor for tensor in tensors if tensor.is_meta}
    if not on_meta:
        return
    ordinary_place, records = device.training_device(), compat.fsdp_records(modules)
    for address, tensor in on_meta.items():
        record, has_started = records.get(address, (None, False))
        place: Any = ordinary_place
        if isinstance(tensor, DTensor):
            is_offloaded = record is not None and (cpu_offload or record.offload_to_cpu)
            place = device.HOST if is_offloaded else compat.spec_of(tensor).mesh.device_type
        torch.utils.swap_tensors(tensor, _twin(tensor, place))
        # This pads and pins the shard, and has FSDP gather from it. FSDP does so itself, but only on its first forward.
        if record is not None and has_started:
            record.reset_sharded_param()
    pages.prefault_pages(chunks.local_data(tensor) for tensor in on_meta.values() if chunks.is_strided(tensor))


def own_attributes(tensor: torch.Tensor) -> dict[str, Any]:
    """What users and libraries have set on a tensor, less a wrapper's own parts, such as the weight that it wraps."""
    attributes = vars(tensor)
    parts = vars(tensor.detach()) if attributes and hasattr(tensor, "__tensor_flatten__") else {}
    return {name: value for name, value in attributes.items() if name not in parts}


def _twin(tensor: torch.Tensor, place: Any) -> torch.Tensor:
    """Of the same class, with the same attributes, and with uninitialized memory."""
    if chunks.is_ordinary(tensor):
        old = compat.local_tensor(tensor)
        local = torch.empty(old.shape, dtype=old.dtype, device=place)
        twin: torch.Tensor = DTensor(local, compat.spec_of(tensor), requires_grad=tensor.requires_grad)
        vars(twin).update(vars(tensor))
        return twin
    if isinstance(tensor, DTensor):
        local = _twin(compat.local_tensor(tensor), place).requires_grad_(False)
        twin = chunks.distributed(local, tensor.shape, tensor.device_mesh, tensor.placements)
    else:
        twin = torch.empty_like(tensor.detach(), device=place)
    if type(twin) is not type(tensor):
        twin = compat.as_subclass(twin, type(tensor))
    vars(twin).update(own_attributes(tensor))
    return twin.requires_grad_(tensor.requires_grad)


def rebuild_transient_buffers(model: nn.Module) -> None:
    """Compute the non-persistent buffers that are on meta, which no file holds, with the model's own initializer."""
    initializers: dict[str, Any] = {}
    unknown = []
    for prefix, module in model.named_modules():
        initializers[prefix] = getattr(module, "_init_weights", None) or initializers.get(prefix.rpartition(".")[0])
        buffers = {name: compat.own_buffers(module).get(name) for name in sorted(compat.non_persistent_names(module))}
        on_meta = {name: buffer for name, buffer in buffers.items() if buffer is not None and buffer.is_meta}
        if not on_meta:
            continue
        # Two runs from different fillings agree only on what the initializer really sets.
        first, second = (_initialized(module, on_meta, initializers[prefix], filling) for filling in (0, math.pi))
        for name in on_meta:
            if torch.equal(first[name], second[name]):
                compat.own_buffers(module)[name] = first[name].to(device.training_device())
            else:
                unknown.append(f"{prefix}.{name}".lstrip("."))
    if unknown:
        raise CheckpointError(
            f"The non-persistent buffers {some(unknown)} are on the meta device, and no file holds them. Build the "
            "model under accelerate.init_empty_weights(), which keeps buffers real."
        )


def _initialized(
    module: nn.Module, on_meta: dict[str, torch.Tensor], initializer: Any, filling: float
) -> dict[str, torch.Tensor]:
    """Run the initializer on fresh buffers, with everything else of the module out of its reach."""

    def hidden(tensors: dict[str, Any]) -> dict[str, Any]:
        return {
            name: None if tensor is None else torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            for name, tensor in tensors.items()
        }

    fresh = {
        name: torch.full(buffer.shape, filling, device=device.HOST).to(buffer.dtype) for name, buffer in on_meta.items()
    }
    buffers = hidden(compat.own_buffers(module)) | fresh
    with compat.holding(module, hidden(compat.own_parameters(module)), buffers), rng.preserved(), torch.no_grad():
        if initializer is not None:
            initializer(module)
    return {name: buffers[name] for name in on_meta}
