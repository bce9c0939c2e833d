"""Whether this run is one of ours. Imports nothing heavy, since every patched call asks."""

import functools
import gc
import os
import sys
import threading
from types import FunctionType
from typing import Any

from .. import settings
from ..supervision import is_supervised

# The key under which accelerate's shared state describes a run whose model transformers has sharded.
NATIVE = "_fsdp2_ext_native"


def _accelerator_state() -> dict[str, Any]:
    module = sys.modules.get("accelerate.state")
    return getattr(getattr(module, "AcceleratorState", None), "_shared_state", {})


def is_fsdp2_run(*args: Any, **kwargs: Any) -> bool:
    state = _accelerator_state()
    return state.get("distributed_type") == "FSDP" and is_fsdp2_plugin(state.get("fsdp_plugin"))


def is_native_run(*args: Any, **kwargs: Any) -> bool:
    return NATIVE in _accelerator_state()


def is_sharded_run(*args: Any, **kwargs: Any) -> bool:
    return is_fsdp2_run() or is_native_run()


def is_native(model: Any) -> bool:
    """Whether `from_pretrained` has sharded this model. In releases that cannot, no model has these attributes."""
    is_module = hasattr(type(model), "forward") and getattr(model, "is_distributed_loading_by_transformers", False)
    return is_module is True and getattr(model, "_mesh_manager", None) is not None


def trains_sharded(trainer: Any, *args: Any, **kwargs: Any) -> bool:
    """One process may have several Trainers, of which only some have a native model."""
    return is_fsdp2_run() or (is_native(trainer.model) and trainer.model.config.distributed_config.pp_size == 1)


def is_given_native(*args: Any, **kwargs: Any) -> bool:
    return any(map(is_native, (*args, *kwargs.values())))


def may_build_native(*args: Any, **kwargs: Any) -> bool:
    return is_given_native(*args, **kwargs) or (kwargs.get("model_init") is not None and is_launched())


def prepares_sharded(*args: Any, **kwargs: Any) -> bool:
    return is_sharded_run() or is_given_native(*args, **kwargs)


def idle_settings() -> list[str]:
    """Those that a user counts on to keep a run safe, and that do nothing unless it is sharded."""
    return [
        name
        for name in ("remote", "auto_resume", "save_every", "stop_after", "keep_every", "skip_steps")
        if getattr(settings.current(), name)
    ]


def prepares_sharded_or_in_vain(*args: Any, **kwargs: Any) -> bool:
    return prepares_sharded(*args, **kwargs) or bool(idle_settings())


def is_tensor_parallel_on_host(config: Any, accelerator: Any) -> bool:
    return bool(config.tp_size > 1 and accelerator.distributed_type == "MULTI_CPU")


def is_fsdp2_plugin(fsdp_plugin: Any, *args: Any, **kwargs: Any) -> bool:
    return getattr(fsdp_plugin, "fsdp_version", None) == 2


def is_given_fsdp2(*args: Any, fsdp_plugin: Any = None, **kwargs: Any) -> bool:
    return is_fsdp2_plugin(fsdp_plugin) and is_launched()


def is_checked() -> bool:
    """Under `fsdp2-ext check`, even a run that is not sharded is kept from training to its end."""
    return settings.CHECK in os.environ


def is_sharded_or_checked(*args: Any, **kwargs: Any) -> bool:
    return is_sharded_run() or is_checked()


def trains_sharded_or_checked(trainer: Any, *args: Any, **kwargs: Any) -> bool:
    return trains_sharded(trainer) or is_checked()


def loads_on_first_rank(*args: Any, **kwargs: Any) -> bool:
    """Whether FSDP2 will shard this run under `cpu_ram_efficient_loading`. There may be no accelerator yet."""
    is_asked = os.environ.get("FSDP_CPU_RAM_EFFICIENT_LOADING", "").lower() in ("1", "true", "yes", "on")
    if state := _accelerator_state():  # the variable is how code turns it off for one model
        return is_asked and is_fsdp2_run() and bool(state["fsdp_plugin"].cpu_ram_efficient_loading)
    return is_asked and is_fsdp2_launch()


def may_shard_later(*args: Any, **kwargs: Any) -> bool:
    """Return whether a model that is loaded now may be sharded. A script can ask for that after it has loaded one."""
    return is_launched() and _accelerator_state().get("distributed_type") != "DEEPSPEED"


def may_load_base_model(*args: Any, **kwargs: Any) -> bool:
    return is_sharded_run() if _accelerator_state() else is_launched()


def saves_sharded_model(model: Any, *args: Any, state_dict: Any = None, **kwargs: Any) -> bool:
    """Return whether `save_pretrained` is called on a model that accelerate has sharded, or on its DTensors."""
    if not is_fsdp2_run() or is_native_run():
        return False
    if state_dict is not None:
        return any(hasattr(tensor, "placements") for tensor in state_dict.values())
    # After a forward pass with no backward, FSDP's modules may show their gathered parameters.
    has_fsdp_module = any(
        isinstance(module, sys.modules["torch.distributed.fsdp"].FSDPModule) for module in model.modules()
    )
    return has_fsdp_module or any(hasattr(parameter, "placements") for parameter in model.parameters())


def reads_late(*args: Any, **kwargs: Any) -> bool:
    return loads_on_first_rank() and settings.current().lazy_weights


def has_fsdp_arguments(arguments: Any) -> bool:
    return bool(arguments.fsdp) and is_launched()


def may_ask_for_fsdp2(arguments: Any) -> bool:
    return is_checked() or is_fsdp2_launch() or has_fsdp_arguments(arguments)


def may_train_sharded(trainer: Any) -> bool:
    """After a native run, the next Trainer must not be taken for one."""
    return may_ask_for_fsdp2(trainer.args) or is_native(trainer.model) or is_native_run()


def may_shard(*args: Any, **kwargs: Any) -> bool:
    """By public names alone, for releases in which a private one is gone."""
    models = (getattr(each, "__dict__", {}).get("model", each) for each in (*args, *kwargs.values()))
    configs = (getattr(each, "config", None) for each in models if hasattr(type(each), "forward"))
    is_distributed = any(getattr(each, "distributed_config", None) for each in configs)
    return is_sharded_run() or is_fsdp2_launch() or is_given_fsdp2(**kwargs) or is_distributed


def is_fsdp2_launch(*args: Any, **kwargs: Any) -> bool:
    """Whether `accelerate launch` was given an FSDP2 config."""
    uses_fsdp = os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"
    return uses_fsdp and os.environ.get("FSDP_VERSION") == "2" and is_launched()


def may_shield_ranks(*args: Any, **kwargs: Any) -> bool:
    """Only the main thread can say what becomes of a signal."""
    return is_supervised() and threading.current_thread() is threading.main_thread()


def is_launched() -> bool:
    return os.environ.get("LOCAL_RANK", "-1") != "-1" or os.environ.get("WORLD_SIZE", "1") not in ("", "1")


def is_foreign(*functions: Any) -> bool:
    """Whether any of these is, or wraps, code of a user or of another library than those that we have read."""
    for function in functions:
        function = getattr(function, "__func__", function)
        while function is not None:
            home = function.__globals__.get("__name__", "") if type(function) is FunctionType else ""
            if home.partition(".")[0] not in ("accelerate", "transformers", "peft", __name__.partition(".")[0]):
                return True
            function = getattr(function, "__wrapped__", None)
    return False


def refers_to(function: Any, target: Any) -> bool:
    """Return whether `function` wraps `target`, or has it in a variable, at any depth of wrapping."""
    queue = [function]
    visited_ids = {id(function)}
    for owner in queue:
        if owner is target:
            return True
        references = [getattr(owner, name, None) for name in ("__wrapped__", "func")]
        if type(owner) is FunctionType:
            references += gc.get_referents(*owner.__closure__ or ())
            references += [*(owner.__defaults__ or ()), *(owner.__kwdefaults__ or {}).values()]
            references += map(owner.__globals__.get, owner.__code__.co_names)
        for reference in references:
            if isinstance(reference, FunctionType | functools.partial) and id(reference) not in visited_ids:
                visited_ids.add(id(reference))
                queue.append(reference)
    return False


def always(*args: Any, **kwargs: Any) -> bool:
    return True
