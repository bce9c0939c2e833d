"""transformers' `from_pretrained` in a run that FSDP2 will shard. It stays a local call, and reads no large weight."""

import copy
import os
from contextlib import ExitStack
from typing import Any

import torch
import transformers
from torch import nn
from transformers import PreTrainedModel, modeling_utils
from transformers import core_model_loading as core

from .. import compat, settings
from ..checkpoint.process import calling_upstream
from ..errors import CheckpointError, DamagedCheckpointError, some
from ..log import logger
from ..pretrained import files, lazy, provenance, reading, start
from ..ranks import world
from ..signatures import get_signature
from ..state import adapter, rng
from ..swaps import swapped
from .detect import is_foreign, reads_late

_INITIALIZED = "_is_hf_initialized"
# What a release must have for weights to be read late, and the parameters that we count on.
_LOADER = (PreTrainedModel, "_load_pretrained_model", "model state_dict checkpoint_files load_config")
_SEAMS = (
    (core, "set_param_for_module", "model target_name param_value loading_info hf_quantizer"),
    (core, "rename_source_key", ""),
    (core, "build_glob_alternation", ""),
    (core, "dot_natural_key", ""),
)


def announce_fsdp2(original: Any, self: Any) -> Any:
    """Without `accelerate launch`, only these arguments know of it before there is a Trainer.

    So they set the launcher's variables. A framework that misses those loads the whole model onto each device.
    """
    plugin_arguments = original(self)
    asked = plugin_arguments or {}
    if asked.get("fsdp_version") == 2 and asked.get("cpu_ram_efficient_loading"):
        os.environ.update(ACCELERATE_USE_FSDP="true", FSDP_VERSION="2")
    return plugin_arguments


# Leaving the weights in their files


def load_weights(original: Any, *args: Any, **kwargs: Any) -> Any:
    if _lacks(*_LOADER):
        return original(*args, **kwargs)
    call = get_signature(original).bind(*args, **kwargs).arguments
    if call.get("expected_keys") is not None:  # an adapter
        return original(*args, **kwargs)
    model = call["model"]
    paths = call["checkpoint_files"]
    config = call["load_config"]
    has_files = call["state_dict"] is None
    is_comparable = has_files and _are_safetensors(paths) and not any(_lacks(*seam) for seam in _SEAMS)
    pretrained_files = provenance.PretrainedFiles(model, paths, config) if is_comparable else None
    is_lazy = has_files and reads_late() and config.device_mesh is None
    result = _load_lazily(original, model, paths, config) if is_lazy else None
    report, offload_index = result or original(*args, **kwargs)
    if pretrained_files is None:
        provenance.record_load(model, report.missing_and_mismatched())
    else:
        provenance.record_files(model, pretrained_files)
    return report, offload_index


def load_state_dict(original: Any, self: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Record that the script has loaded these weights itself, so that an adapter's checkpoint need not contain them."""
    result = original(self, *args, **kwargs)
    provenance.record_load(self, result.missing_keys)
    return result


def _load_lazily(original: Any, model: Any, paths: list[str], config: Any) -> tuple[Any, Any] | None:
    """Put placeholders into `model`. Return None, with nothing changed, if its files must be read now."""
    if obstacle := _obstacle(paths, config):
        _say_why(config.pretrained_model_name_or_path, obstacle)
        return None
    parameters = dict(model.named_parameters(remove_duplicate=False))
    try:
        stored = files.hold(paths)
        found = reading.lazy_weights(model, stored, config)
        values, unexpected = start.values_for(parameters, stored, found.weights), found.unexpected
    except DamagedCheckpointError as damage:
        values, unexpected = _unreadable(model, parameters, damage), set()
    except CheckpointError as error:
        _say_why(config.pretrained_model_name_or_path, str(error).rstrip("."))
        return None
    if config.hf_quantizer is not None:
        _refuse_unscaled(parameters, unexpected)
    report, offload_index = original(model, {}, paths, config)
    report.unexpected_keys |= unexpected
    rest = dict.fromkeys({"distributed_operation"} & get_signature(core.set_param_for_module).parameters.keys())
    for key, value in values.items():
        core.set_param_for_module(model, key, value, report, hf_quantizer=config.hf_quantizer, **rest)
    lazy.guard(model)
    return report, offload_index


def _obstacle(paths: list[str], config: Any) -> str | None:
    if gone := [seam[1] for seam in _SEAMS if _lacks(*seam)]:
        return _describe_gone(gone[0])
    if config.hf_quantizer is not None and not reading.can_dequantize(config.hf_quantizer):
        method = config.hf_quantizer.quantization_config.quant_method
        return f"they are loaded through the quantizer {getattr(method, 'value', method)}"
    if config.device_map is not None:
        return "from_pretrained was given a device_map"
    if not _are_safetensors(paths):
        return "they are not in safetensors files"
    return None


def _are_safetensors(paths: list[str]) -> bool:
    return all(os.fspath(path).endswith(".safetensors") for path in paths)


def _refuse_unscaled(parameters: dict[str, nn.Parameter], unexpected: set[str]) -> None:
    if unscaled := sorted(key for key in parameters if f"{key}_scale_inv" in unexpected):
        raise CheckpointError(
            f"transformers {transformers.__version__} leaves out the FP8 scales of {some(unscaled, 2)}, so the run "
            "would train on wrong weights. Install a newer transformers."
        )


def _unreadable(model: Any, parameters: dict[str, nn.Parameter], damage: DamagedCheckpointError) -> dict[str, Any]:
    """The other ranks may have the file. They hear of it in `prepare`, provided that this rank gets there."""
    logger.warning(f"{damage} This will be an error as soon as the model is prepared or used.")
    origin = lazy.Origin("", damage=damage)
    return {
        key: lazy.Recipe(origin, key, each.shape, (each.dtype,)).placeholder()
        for key, each in parameters.items()
        if start.can_wait(each) and key not in model.all_tied_weights_keys
    }


def _lacks(owner: Any, name: str, parameters: str) -> bool:
    function = getattr(owner, name, None)
    return function is None or not set(parameters.split()) <= get_signature(function).parameters.keys()


def _describe_gone(name: str) -> str:
    return f"transformers {transformers.__version__} does not have {name} as we know it"


def _say_why(source: object, reason: str) -> None:
    if lazy.is_first_rank():
        logger.info(f"The weights of {source} are read whole, and not by each rank in slices, because {reason}.")


def say_if_seams_are_gone(model: nn.Module) -> None:
    """In `prepare`, since then no code of ours runs in `from_pretrained`."""
    inner = next((each for each in model.modules() if isinstance(each, PreTrainedModel)), None)
    if inner is not None and inner.name_or_path and settings.current().lazy_weights and _lacks(*_LOADER):
        _say_why(inner.name_or_path, _describe_gone(_LOADER[1]))


# Finishing the model on every rank.
#
# On all but a node's first rank, transformers counts on FSDP to fill it. It leaves a new head without values, and in
# some releases sets all weights to zero. A model that is never prepared would be used like that.


def _is_left_unfinished() -> bool:
    has_seams = hasattr(modeling_utils, "is_fsdp_enabled") and hasattr(modeling_utils, "is_local_dist_rank_0")
    return has_seams and modeling_utils.is_fsdp_enabled() and not modeling_utils.is_local_dist_rank_0()


def move_missing_keys(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
    with ExitStack() as stack:
        if _is_left_unfinished():
            stack.enter_context(swapped(modeling_utils, is_local_dist_rank_0=lambda: True))
        original(self, *args, **kwargs)


def initialize_missing_keys(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
    """The random state ends as on stock, so stock's own pass follows ours, on tensors that are thrown away."""
    if not _is_left_unfinished():
        original(self, *args, **kwargs)
        return
    modules = [module for module in self.modules() if _INITIALIZED not in vars(module)]
    with rng.preserved(), swapped(modeling_utils, is_local_dist_rank_0=lambda: True):
        original(self, *args, **kwargs)
    with ExitStack() as stack:
        if lazy.unguard(self):  # the spares may hold anything
            stack.callback(lazy.guard, self)
        for module in modules:
            vars(module).pop(_INITIALIZED, None)
            own = compat.own_parameters(module), compat.own_buffers(module)
            stack.enter_context(compat.holding(module, *({key: _spare(it[key]) for key in it} for it in own)))
        original(self, *args, **kwargs)


def _spare(tensor: torch.Tensor | None) -> torch.Tensor | None:
    if tensor is None or tensor.ndim < 2 or lazy.is_unread(tensor):
        return copy.deepcopy(tensor)
    spare = torch.empty_like(tensor)  # its pages stay untouched
    return nn.Parameter(spare, requires_grad=False) if isinstance(tensor, nn.Parameter) else spare


# Resuming


def prepare_for_training(
    original: Any, self: Any, max_steps: int, train_dataloader: Any, resume_from_checkpoint: Any
) -> Any:
    """Trainer prepares the model, makes the optimizer and loads the checkpoint. That may leave nothing to read."""
    arguments = (self, max_steps, train_dataloader, resume_from_checkpoint)
    if resume_from_checkpoint is None or adapter.has_adapter(self.model) or is_foreign(self._load_from_checkpoint):
        return original(*arguments)
    postponement = start.Postponement(self.model)

    def create_optimizer(*args: Any, call: Any = self.create_optimizer, **kwargs: Any) -> Any:
        with postponement:
            return call(*args, **kwargs)

    try:
        with calling_upstream(postponement), swapped(self, create_optimizer=create_optimizer):
            prepared = original(*arguments)
    except Exception:  # the script may go on without the checkpoint
        postponement.read_what_is_left()
        raise
    with world().operation("read the pretrained weights that the checkpoint lacks"):
        postponement.read_what_is_left()
    return prepared
