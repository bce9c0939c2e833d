"""Preparing a model: upstream decides what is sharded how, and we carry the weights across."""

import functools
import sys
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
import torch.distributed.fsdp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from ... import device
from ...compat import CheckpointWrapper
from ...errors import CheckpointError
from ...format.trusted_classes import trust_classes_in
from ...log import logger
from ...pretrained import lazy, provenance, schedule_free, start
from ...ranks import world
from ...state import adapter, base_model
from ...state.full_state_dict import distribute, share_transient_buffers
from ...state.model import list_extra_states, materialize, named_parameters, own_attributes, parameters_to_meta, unwrap
from ...state.optimizer import keeping_groups_linked, wrapped_by
from ...swaps import swapped
from ...tensors import chunks
from .. import native, pretrained
from ..detect import idle_settings, is_fsdp2_run, is_native, is_sharded_run
from .state import series_of
from .steps import get_initial_infinities, restart_count


def load_full_state_dict(original: Any, *args: Any, **kwargs: Any) -> nn.Module:
    return start.load_full_state_dict(*args, **kwargs)


def prepare(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    native.adopt(self, args)
    if not is_sharded_run():
        if any(isinstance(each, nn.Module) for each in args) and self.is_main_process:
            _warn_of_idle_settings(", ".join(idle_settings()))
        return original(self, *args, **kwargs)
    if any(isinstance(each, nn.Module) for each in args) and self.project_configuration.project_dir is not None:
        series_of(self)  # so that a bucket that cannot be used is found before the first step
    if any(isinstance(each, nn.Module) for each in args) and not self._models:
        get_initial_infinities(self).reset()  # all accelerators of a process share it
    new_adapters = [model for model in args if base_model.needs_baseline(model)]
    unchanged_keys = {key for model in new_adapters for key in provenance.list_unchanged_keys(model)}
    prepared = remember_names(original, self, *args, **kwargs)
    for model in self._models:
        _record_base_model(model, unchanged_keys)
        trust_classes_in(list_extra_states(model))
        schedule_free.note_optimizers(model, self._optimizers)
    return prepared


def _record_base_model(model: nn.Module, unchanged_keys: Collection[str] = ()) -> None:
    """Take the baseline of a sharded peft model, unless it has one. A collective."""
    if base_model.needs_baseline(model):
        with world().operation(
            "compare the base model with its files", lambda by_rank: by_rank[0], unchanged_keys
        ) as keys:
            comparison = provenance.compare_with_files(model, keys)
            base_model.remember_base(model, comparison)
            adapter.agree_on_embeddings(model, comparison.directory)


@functools.cache
def _warn_of_idle_settings(names: str) -> None:
    if names:
        logger.warning(f"This run is not sharded with FSDP2, so these settings do nothing in it: {names}.")


def prepare_one(
    original: Any, self: Any, model: nn.Module, device_placement: Any = None, evaluation_mode: bool = False
) -> Any:
    if is_native(model):
        native.adopt(self, [model])
        native.keep_copies_alike(self, model)
        _record_base_model(model)
    elif evaluation_mode and "trl" in sys.modules:
        _share_whole_model(self, model)
    return original(self, model, device_placement, evaluation_mode)


def _share_whole_model(accelerator: Any, model: nn.Module) -> None:
    """TRL leaves reward models and teachers unsharded. transformers has counted on FSDP to fill those too."""
    is_loaded_by_all = getattr(model, "hf_quantizer", None) is not None or not hasattr(model, "from_pretrained")
    if not is_fsdp2_run() or not accelerator.state.fsdp_plugin.cpu_ram_efficient_loading or is_loaded_by_all:
        return
    if not any(isinstance(module, FSDPModule) for module in model.modules()):
        with world().operation("prepare a model"):
            source = start.weights_of(model)
        start.load_full_state_dict(accelerator, model, source)
        share_transient_buffers(model)


def apply_activation_checkpointing(original: Any, accelerator: Any, model: nn.Module) -> nn.Module:
    """Recompute under the forward pass's random state, or dropout's gradients belong to other masks."""
    before = set(model.modules())
    model = original(accelerator, model)
    for module in model.modules():
        if isinstance(module, CheckpointWrapper) and module not in before:
            module.checkpoint_fn = functools.partial(module.checkpoint_fn, preserve_rng_state=True)
    return model


def prepare_model(original: Any, accelerator: Any, model: nn.Module) -> nn.Module:
    return _sharded(accelerator, model, lambda: original(accelerator, model))


def prepare_trl_model(original: Any, model: nn.Module, accelerator: Any) -> nn.Module:
    """TRL calls `fully_shard` itself, on a model that only the first rank may have loaded whole."""
    if not hasattr(sys.modules["trl.models.utils"], "FSDPModule"):  # such a release takes FSDP1, whatever the run has
        return sys.modules["accelerate.utils.fsdp_utils"].fsdp2_prepare_model(accelerator, model).eval()
    return _sharded(accelerator, model, lambda: original(model, accelerator))


def _sharded(accelerator: Any, model: nn.Module, shard: Callable[[], nn.Module]) -> nn.Module:
    if isinstance(unwrap(model), FSDPModule):
        start.check_own_weights(model)
        return shard()
    plugin, fsdp_utils = accelerator.state.fsdp_plugin, sys.modules["accelerate.utils.fsdp_utils"]
    is_4bit = any(type(parameter).__name__ == "Params4bit" for parameter in model.parameters())
    from_rank0 = plugin.cpu_ram_efficient_loading and not is_4bit
    attributes = {name: own_attributes(parameter) for name, parameter in named_parameters(model).items()}

    # Upstream's own RAM-efficient path unties weights and trusts each rank's buffers, so it is told not to take it.
    source = None
    if from_rank0:
        source, is_empty = _hand_over(
            model, fsdp_utils.get_parameters_from_modules(plugin.ignored_modules, model, None)
        )
        pretrained.say_if_seams_are_gone(model)
    else:
        start.check_own_weights(model)
    fully_shard = _careful(torch.distributed.fsdp.fully_shard, model, accelerator.device)
    with (
        swapped(plugin, cpu_ram_efficient_loading=False),
        swapped(torch.distributed.fsdp, fully_shard=fully_shard),
        _allow_missing_embeddings(model),
    ):
        model = shard()
    if source is not None:
        # A model that is on meta everywhere is waiting for `load_sharded_model` or a checkpoint.
        if not is_empty:
            cpu_offload = isinstance(plugin.cpu_offload, CPUOffloadPolicy)
            fsdp_utils.fsdp2_load_full_state_dict(accelerator, model, source, cpu_offload=cpu_offload)
        share_transient_buffers(model)
    for name, parameter in named_parameters(model).items():
        vars(parameter).update({**attributes.get(name, {}), **vars(parameter)})
    return model


def _allow_missing_embeddings(model: nn.Module) -> AbstractContextManager[None]:
    """Upstream asks for the embeddings to shard them apart. A vision or audio model that has none raises instead."""
    try:
        getattr(model, "get_input_embeddings", lambda: None)()
    except NotImplementedError:
        return swapped(model, get_input_embeddings=lambda: None)
    return nullcontext()


def _hand_over(model: nn.Module, ignored: set[nn.Parameter]) -> tuple[dict[str, Any], bool]:
    """Take the weights out of the model. Returns them, and whether rank 0 had none."""
    everyone = world()
    with everyone.operation("prepare a model"):
        source = start.weights_of(model)
        is_empty = all(parameter.is_meta for parameter in model.parameters())
        # Upstream moves ignored modules to the device, which it cannot do from meta.
        materialize(model.modules(), ignored)
        parameters_to_meta(model, spare=ignored)
    return source, everyone.broadcast(is_empty)


def _careful(fully_shard: Any, root: nn.Module, place: torch.device) -> Callable[..., Any]:
    """`fully_shard`, except that a module which shares a parameter with one outside it is left to an ancestor.

    One that a sharded ancestor already manages is left alone too.
    """
    paths = defaultdict(list)
    for path, parameter in root.named_parameters(remove_duplicate=False):
        paths[id(parameter)].append(path)
    shared = [names for names in paths.values() if len(names) > 1]
    places = defaultdict(list)
    for path, module in root.named_modules(remove_duplicate=False):
        places[module].append(f"{path}." if path else "")

    managed: set[nn.Module] = set()

    @functools.cache
    def host_mesh() -> Any:
        return init_device_mesh(place.type, (torch.distributed.get_world_size(),))

    @functools.wraps(fully_shard)
    def shard(module: Any, **kwargs: Any) -> Any:
        group = [member for member in (module if isinstance(module, list) else [module]) if member not in managed]
        prefixes = tuple(prefix for member in group for prefix in places[member])
        if not group or any(len({name.startswith(prefixes) for name in names}) > 1 for names in shared):
            return module
        managed.update(inner for member in group for inner in member.modules())
        if kwargs.get("mesh") is None and device.is_host(place):  # torch's default is the accelerator it was built for
            kwargs["mesh"] = host_mesh()
        if "offload_policy" in kwargs:
            kwargs["offload_policy"] = device.offload_policy_for(place, kwargs["offload_policy"])
        return fully_shard(group if isinstance(module, list) else module, **kwargs)

    return shard


# Carrying an optimizer, and any state that it already has, through `Accelerator.prepare`


# During `prepare`, an accelerator's attribute with the names that the parameters had at its start, by their ids.
_EARLIER_NAMES = "_fsdp2_ext_earlier_names"


def remember_names(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    """Conversions such as fp8's replace the parameters that an optimizer holds, before the model reaches FSDP."""
    has_optimizer = any(isinstance(each, Optimizer) for each in args)
    models = [each for each in args if has_optimizer and isinstance(each, nn.Module)]
    vars(self)[_EARLIER_NAMES] = {id(each): name for model in models for name, each in named_parameters(model).items()}
    try:
        return original(self, *args, **kwargs)
    finally:
        vars(self).pop(_EARLIER_NAMES, None)


def prepare_all(original: Any, self: Any, *args: Any) -> Any:
    """Upstream finds the new parameters by address, which meta tensors lack, and drops state. This goes by name."""
    model = next((each for each in args if isinstance(each, nn.Module)), None)
    given = [each for each in args if isinstance(each, Optimizer)]
    optimizers = [inner for each in given for inner in _holders_of_parameters(each)]
    if model is None or not optimizers:
        with _without_addresses(self, model):
            return original(self, *args)
    names = {id(parameter): name for name, parameter in named_parameters(model).items()}
    present = set(names.values())
    names |= {each: name for each, name in vars(self).get(_EARLIER_NAMES, {}).items() if name in present}
    with world().operation("prepare a model and its optimizer"):
        _refuse_strays(optimizers, names)
    if not self._optimizers:
        restart_count(self)
    detached = [_detach(optimizer, names) for optimizer in optimizers]
    with _without_addresses(self, model), ExitStack() as stack:
        for each in given:
            stack.enter_context(keeping_groups_linked(each))
        result = original(self, *args)
    parameters = named_parameters(next(each for each in result if isinstance(each, nn.Module)))
    for optimizer, (groups, state) in zip(optimizers, detached, strict=True):
        for group, members in zip(optimizer.param_groups, groups, strict=True):
            group["params"] = [parameters[each] if isinstance(each, str) else each for each in members]
        if state:
            _reattach_state(optimizer, state, parameters)
    return result


def _without_addresses(accelerator: Any, model: nn.Module | None) -> AbstractContextManager[None]:
    """Upstream would take each parameter's address for nothing, and a placeholder has one only once it is read."""
    if model is None or not any(map(lazy.is_unread, model.parameters())):
        return nullcontext()
    return swapped(accelerator, _get_named_parameters=lambda *_, **__: {})


def _holders_of_parameters(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizers that it wraps, and itself unless its groups are theirs."""
    inner = wrapped_by(optimizer)
    theirs = {id(group) for each in inner for group in each.param_groups}
    return inner if inner and all(id(group) in theirs for group in optimizer.param_groups) else [optimizer, *inner]


def _refuse_strays(optimizers: list[Optimizer], names: dict[int, str]) -> None:
    for optimizer in optimizers:
        for number, group in enumerate(optimizer.param_groups):
            if any(id(each) not in names and not isinstance(each, DTensor) for each in group["params"]):
                raise CheckpointError(
                    f"Group {number} of {type(optimizer).__name__} holds a tensor that is no parameter of the model "
                    "being prepared, so FSDP would not train it. Make it one, or build the optimizer afterwards."
                )


def _detach(optimizer: Optimizer, names: dict[int, str]) -> tuple[list[list[Any]], dict[str, Any]]:
    """Empty the optimizer, so that it does not keep the unsharded parameters alive."""
    groups = [[names.get(id(each), each) for each in group["params"]] for group in optimizer.param_groups]
    state = {}
    for parameter in [each for each in getattr(optimizer, "state", ()) if isinstance(each, torch.Tensor)]:
        state[names.get(id(parameter), parameter)] = (parameter.dtype, optimizer.state.pop(parameter))
    for group in optimizer.param_groups:
        group["params"] = []
    return groups, state  # type: ignore[return-value]


def _reattach_state(optimizer: Optimizer, state: dict[Any, Any], parameters: dict[str, nn.Parameter]) -> None:
    """State that predates `prepare`, such as Adagrad's, is sharded like its parameter, from rank 0's copy."""
    source, destinations = {}, {}
    for name, (dtype, entries) in state.items():
        parameter: Any = parameters[name] if isinstance(name, str) else name
        optimizer.state[parameter] = entries
        for key, value in entries.items():
            if not torch.is_tensor(value) or not value.ndim or not isinstance(name, str):
                continue
            if value.shape != parameter.shape:
                entries[key] = value.to(parameter.device)
            elif getattr(value, "placements", None) != getattr(parameter, "placements", ()):
                entries[key] = chunks.empty_like(parameter, parameter.dtype if value.dtype == dtype else value.dtype)
                source[f"{name}.{key}"], destinations[f"{name}.{key}"] = value, entries[key]
    everyone = world()
    with everyone.operation("shard the optimizer's state"):
        with everyone.operation("shard the optimizer's state", gathers=False):
            if everyone.leads and any(value.is_meta for value in source.values()):
                raise CheckpointError(
                    f"{type(optimizer).__name__} made its state on the meta device. Build it after loading the weights."
                )
        distribute(everyone, source, destinations)
