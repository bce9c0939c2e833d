"""Between a model in memory and its files: its configs, and transformers' names and layouts."""

import copy
import functools
import json
import math
import re
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers import PreTrainedModel
from transformers import core_model_loading as core
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.dynamic_module_utils import custom_object_save

from ..format.manifest import TensorInfo
from ..format.values import DTYPE_NAMES, TensorRef
from ..fs.paths import is_file
from ..fs.store import make_folder, read_file
from ..state.adapter import PEFT_PREFIX, get_active_adapter, get_base_model, has_adapter, is_peft
from ..state.model import (
    KeyRenamer,
    as_unsharded_classes,
    canonical,
    model_state,
    original_class,
    transient_buffers,
    unwrap,
)
from ..storage.reader import StoredChunk, StoredState
from ..tensors.chunks import Region, bands, is_strided
from .converters import frozen
from .reading import LazyWeight, as_stored, can_dequantize, dequantizer_for, find_weights
from .tracing import Conversion

# The values of a converted weight that `from_disk` reads at a time.
_BAND = 2**20
# An adapter's folder must have no config.json of its own, or transformers takes it for a whole model.
BASE_CONFIG = "base/config.json"


def as_built(model: nn.Module) -> AbstractContextManager[None]:
    """transformers picks conversions by class, and takes FSDP's classes for custom code that has none."""
    return as_unsharded_classes(each for each in model.modules() if isinstance(each, PreTrainedModel))


def to_disk(model: nn.Module | None) -> Conversion:
    """What `save_pretrained` does to any part of the model's state dict."""
    if not isinstance(model, PreTrainedModel):
        return dict
    if _was_dequantized(model):
        model = frozen(model)
        vars(model)["_weight_conversions"] = None  # so it is saved like one that was built from its config

    def convert(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        with as_built(model):
            return core.revert_weight_conversion(model, tensors)

    return convert


def _was_dequantized(model: PreTrainedModel) -> bool:
    """Some releases keep the dequantizer among a model's conversions, and would save through its reverse."""
    conversions = getattr(model, "_weight_conversions", None) or ()
    operations = [operation for each in conversions for operation in getattr(each, "operations", ())]
    return any(can_dequantize(each.hf_quantizer) for each in operations if getattr(each, "hf_quantizer", None))


def keys_to_write(model: nn.Module, entries: Mapping[str, Any]) -> list[str]:
    """One name for each tied tensor, wherever loading will tie it again."""
    names: dict[int, list[str]] = {}
    for key, value in entries.items():
        names.setdefault(id(value), []).append(key)
    if not isinstance(model, PreTrainedModel):
        return [keys[0] for keys in names.values()]
    retied = {canonical(key) for key in model.get_expanded_tied_weights_keys(all_submodels=True)}
    kept = {key for keys in names.values() for key in [key for key in keys if key not in retied] or keys[:1]}
    return [key for key in entries if key in kept and key not in (model._keys_to_ignore_on_save or ())]


def unwritten_keys(model: nn.Module) -> set[str]:
    """Those that `keys_to_write` leaves out."""
    entries = model_state(model)
    return entries.keys() - set(keys_to_write(model, entries))


def required_keys(model: nn.Module, entries: Mapping[str, Any]) -> list[str]:
    unsaved = getattr(model, "_keys_to_ignore_on_save", None) or ()
    return [key for key, value in entries.items() if is_strided(value) and key not in unsaved]


def weights_for(
    model: nn.Module, entries: dict[str, Any], files: StoredState, quantization: Any = None
) -> dict[str, LazyWeight]:
    """The files' tensors as the model names them, and the surplus ones as the files do.

    `quantization` is the files' `quantization_config`.
    """
    if not isinstance(model, PreTrainedModel):
        return as_stored(files)
    with as_built(model):
        transforms = get_model_conversion_mapping(model, None, dequantizer_for(quantization))
    unneeded = [*(model._keys_to_ignore_on_load_unexpected or ()), r"rotary_emb\.inv_freq$"]
    found, transient = find_weights(model, entries, files, transforms), transient_buffers(model)
    return found.weights | {
        key: weight
        for key, (name, weight) in found.unused.items()
        if name not in transient and not any(re.search(each, name) for each in unneeded)
    }


def get_key_renamer(model: nn.Module) -> KeyRenamer:
    """Return a function that renames a key as transformers does when it loads the files of an earlier release."""
    inner: Any = get_base_model(model)
    prefix = PEFT_PREFIX if is_peft(model) else ""

    @functools.cache
    def list_renamings() -> list[core.WeightRenaming]:
        with as_built(inner):
            transforms = get_model_conversion_mapping(inner) if isinstance(inner, PreTrainedModel) else []
        return [transform for transform in transforms if isinstance(transform, core.WeightRenaming)]

    return lambda key: prefix + core.rename_source_key(key.removeprefix(prefix), list_renamings(), [])[0]


def from_disk(model: nn.Module, entries: dict[str, Any], files: StoredState) -> StoredState:
    """`weights_for`, for code that reads any kind of stored state."""
    return to_stored_state(weights_for(model, entries, files), files.path)


def to_stored_state(weights: Mapping[str, LazyWeight], path: Path) -> StoredState:
    """Return `weights` as a flat state dict that is stored at `path`."""
    tensors = {name: TensorInfo(DTYPE_NAMES[each.dtype], tuple(each.shape), "?") for name, each in weights.items()}
    table = {name: _chunks_of(weight) for name, weight in weights.items()}
    return StoredState(path, {name: TensorRef(name) for name in tensors}, tensors, lambda: [table])


def _chunks_of(weight: LazyWeight) -> list[StoredChunk]:
    whole = Region.whole("", tuple(weight.shape))
    if (in_file := weight.file_range()) is not None:
        return [StoredChunk(whole.offsets, whole.sizes, in_file)]
    most = min(_BAND, math.prod(whole.sizes[1:])) if len(whole.sizes) > 2 else _BAND  # no more than one expert
    boxes = bands(whole, most) if weight.can_be_sliced() else [whole]
    return [StoredChunk(offsets, sizes, functools.partial(weight.read, offsets, sizes)) for _, offsets, sizes in boxes]


def forget_quantization(model: Any) -> None:
    """A model that was built from the config of quantized files must not claim to be quantized when it is saved."""
    for config in (model.config, model.config.get_text_config(decoder=True)):
        vars(config).pop("quantization_config", None)


def write_config(model: nn.Module, folder: Path, dtype: torch.dtype | None = None) -> None:
    """Nothing for a module that is neither a transformers nor a peft model. The live config is left as it is."""
    if has_adapter(model):
        write_adapter_config(model, folder)
        _write_model_config(unwrap(get_base_model(model)), (folder / BASE_CONFIG).parent)
    else:
        _write_model_config(unwrap(model), folder, dtype)


def write_adapter_config(model: nn.Module, directory: Path) -> None:
    """Write the config of the active adapter as peft would."""
    config = copy.copy(unwrap(model).peft_config[get_active_adapter(model)])
    config.inference_mode = True
    config.base_model_name_or_path = (
        config.base_model_name_or_path or vars(get_base_model(model)).get("name_or_path") or None
    )
    config.save_pretrained(str(directory))


def _write_model_config(model: nn.Module, directory: Path, dtype: torch.dtype | None = None) -> None:
    if not isinstance(model, PreTrainedModel):
        return
    make_folder(directory)
    config = copy.deepcopy(model.config)
    config.architectures = [original_class(model).__name__]
    config.dtype = dtype or model.dtype
    if model._auto_class is not None:
        custom_object_save(object.__new__(original_class(model)), directory, config=config)
        custom_object_save(config, directory, config=config)
    config.to_json_file(directory / "config.json")
    write_generation_config(model, directory)


def write_generation_config(model: nn.Module, folder: Path) -> None:
    if (config := getattr(unwrap(model), "generation_config", None)) is not None:
        config.to_json_file(folder / "generation_config.json")


def class_in(folder: Path) -> Any:
    """The model's class, if transformers itself has it. No code in the folder is run."""
    if not is_file(folder / "config.json"):
        return None
    name = (json.loads(read_file(folder / "config.json")).get("architectures") or [""])[0].removeprefix("FSDP")
    kind = getattr(transformers, name, None)
    return kind if PreTrainedModel in getattr(kind, "__mro__", ()) else None


def skeleton_of(folder: Path | None) -> Any:
    """The model that a folder's config describes, on the meta device."""
    if folder is None or (kind := class_in(folder)) is None:
        return None
    with torch.device("meta"):
        return kind(kind.config_class.from_pretrained(folder))
