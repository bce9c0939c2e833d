"""Which weights of a peft model's base model are those of its pretrained files.

Each `from_pretrained` call marks its modules with its files. At `prepare`, every rank compares its shards with them.
A weight that is still a placeholder needs no comparison. A model from other sources is hashed when it is loaded.
"""

import functools
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch
from torch import nn

from .. import compat, device
from ..errors import CheckpointError
from ..fs.paths import is_file
from ..log import logger
from ..ranks import world
from ..state.adapter import get_base_model, is_adapter_key
from ..state.base_model import Provenance, get_base_name, get_base_tensors, list_cast_dtypes, sum_fingerprints
from ..state.model import canonical, unwrap
from ..state.quantization import get_quantization_state
from ..tensors import chunks
from ..tensors.checkpointable import get_global_shape
from ..tensors.digest import Digest
from ..tensors.summaries import Fingerprinter, is_opaque, to_numbers
from . import files, lazy, reading
from .converters import frozen
from .reading import LazyWeight

if TYPE_CHECKING:
    from transformers import PreTrainedModel
    from transformers.modeling_utils import LoadStateDictConfig

# Attributes of a module: its `_ModuleSource`, and on rank 0 the hashes of what a load without known files has set.
_SOURCE = "_fsdp2_ext_source"
_LOADED_HASHES = "_fsdp2_ext_loaded_hashes"
# An attribute of each `quant_state` that `from_pretrained` has made.
_IS_FROM_FILES = "_fsdp2_ext_is_from_files"


class PretrainedFiles:
    """The safetensors files of one `from_pretrained` call, which are not opened before `get_weights`."""

    def __init__(self, model: "PreTrainedModel", paths: Sequence[str], load_config: "LoadStateDictConfig") -> None:
        """`model` must not have been loaded yet."""
        self._entries = model.state_dict()
        # Only converters look into the model, and no reference to it may keep its weights alive.
        has_converters = any(hasattr(transform, "operations") for transform in load_config.weight_mapping or ())
        self._meta_model = (
            frozen(model) if has_converters else SimpleNamespace(base_model_prefix=model.base_model_prefix)
        )
        self._paths = list(map(os.path.abspath, paths))
        self.directory = os.path.dirname(self._paths[-1])
        self._load_config = load_config

    def get_weights(self, *, is_packed: bool) -> Mapping[str, LazyWeight]:
        """Return the weights as the call has loaded them, or with `is_packed`, before any cast or quantization."""
        config = self._load_config
        transforms = config.weight_mapping or []
        if config.hf_quantizer is not None and not reading.can_dequantize(config.hf_quantizer):
            transforms = [transform for transform in transforms if not _uses_quantizer(transform)]
        casts = [] if is_packed else [reading.Casts(config.hf_quantizer, config.dtype_plan or {})]
        try:
            stored = files.hold(self._paths)
            return reading.find_weights(self._meta_model, self._entries, stored, transforms, *casts).weights
        except CheckpointError as error:
            logger.info(f"{error} The adapter's checkpoints will contain the weights that came from those files.")
            return {}


def _uses_quantizer(transform: object) -> bool:
    return any(hasattr(operation, "hf_quantizer") for operation in getattr(transform, "operations", ()))


class _ModuleSource:
    """The files of a module's tensors, and its name in the model that was loaded. A copy has the same source."""

    def __init__(self, pretrained_files: PretrainedFiles, module_name: str) -> None:
        self.files = pretrained_files
        self.prefix = f"{module_name}." if module_name else ""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> Any:
        """Pickle as None, so that a pickled model does not depend on this package."""
        return type(None), ()


def record_files(model: nn.Module, pretrained_files: PretrainedFiles) -> None:
    """Mark the modules of `model` as loaded from `pretrained_files`."""
    for name, module in model.named_modules():
        vars(module)[_SOURCE] = _ModuleSource(pretrained_files, name)
        quantization_state = get_quantization_state(module, "weight")
        if quantization_state is not None:
            vars(quantization_state)[_IS_FROM_FILES] = True


def record_load(model: nn.Module, missing_keys: Collection[str]) -> None:
    """Hash the tensors of `model` that were set from a source that cannot be read again here, such as a state dict."""
    missing_keys = set(map(canonical, missing_keys))
    for key, module, name, tensor in _iterate_slots(model) if lazy.is_first_rank() else ():
        if key not in missing_keys and _is_hashable(tensor):
            # A later cast to more bits can be undone, and one to fewer cannot.
            dtypes = [tensor.dtype, torch.bfloat16] if tensor.dtype == torch.float32 else [tensor.dtype]
            vars(module).setdefault(_LOADED_HASHES, {})[name] = [
                (dtype, _hash_tensor(tensor, dtype)) for dtype in dtypes
            ]


def _is_hashable(tensor: torch.Tensor) -> bool:
    return type(tensor) in (nn.Parameter, torch.Tensor) and device.is_on_host(tensor)


def _hash_tensor(tensor: torch.Tensor, dtype: torch.dtype) -> str:
    return Digest(tensor.detach().to(dtype)).text()


class _Slot(NamedTuple):
    """A parameter or buffer in one of the modules that own it."""

    key: str
    module: nn.Module
    name: str
    tensor: torch.Tensor


def _iterate_slots(model: nn.Module) -> Iterator[_Slot]:
    for module_name, module in model.named_modules(remove_duplicate=False):
        for name, tensor in (*compat.own_parameters(module).items(), *compat.own_buffers(module).items()):
            if chunks.is_strided(tensor):
                yield _Slot(canonical(f"{module_name}.{name}".lstrip(".")), module, name, tensor)


def _get_source(model: nn.Module, slot: _Slot) -> _ModuleSource | None:
    """Return the source of `slot`, unless the script has taken its module from another model or another position."""
    source: _ModuleSource | None = vars(slot.module).get(_SOURCE)
    root_source = vars(get_base_model(model)).get(_SOURCE)
    if source is None or root_source is None:  # the script has put the base model together
        return source
    is_replicated = any(getattr(config, "layer_replication", None) for config in unwrap(model).peft_config.values())
    # Wrappers add parts to a module's name, and remove none.
    current_parts = iter(slot.key.split("."))
    is_in_position = all(
        part in current_parts for part in source.prefix.removeprefix(root_source.prefix).split(".")[:-1]
    )
    return source if source.files is root_source.files and (is_in_position or is_replicated) else None


@torch.no_grad()
def list_unchanged_keys(model: nn.Module) -> set[str]:
    """Return the tensors of a peft model that need no comparison with files. Call this before it is sharded."""
    model = unwrap(model)
    slots = [slot for slot in _iterate_slots(model) if not is_adapter_key(model, slot.key)]
    has_files = any(vars(slot.module).get(_SOURCE) for slot in slots)
    recipes = lazy.recipes_in({slot.key: slot.tensor for slot in slots})
    keys = set()
    for slot in slots:
        key, module, name, tensor = slot
        source = _get_source(model, slot)
        if key in recipes and source is not None:
            is_unchanged = (recipes[key].origin.folder, recipes[key].key) == (
                source.files.directory,
                source.prefix + name,
            )
        else:
            hashes = [] if has_files or not _is_hashable(tensor) else vars(module).get(_LOADED_HASHES, {}).get(name, [])
            is_unchanged = any(_is_lossless_cast(tensor, dtype, expected) for dtype, expected in hashes)
        if is_unchanged:
            keys.add(key)
    return keys


def _is_lossless_cast(tensor: torch.Tensor, dtype: torch.dtype, expected_hash: str) -> bool:
    """Return whether `tensor` has exactly the values of a tensor of `dtype` whose hash is `expected_hash`."""
    if _hash_tensor(tensor, dtype) != expected_hash:
        return False
    return tensor.dtype == dtype or torch.equal(tensor.to(dtype).to(tensor.dtype), tensor)


@torch.no_grad()
def compare_with_files(model: nn.Module, unchanged_keys: Collection[str]) -> Provenance:
    """Compare the base model of a sharded peft model with its files, one shard at a time. A collective.

    `unchanged_keys` is the result of `list_unchanged_keys` on rank 0.
    """
    communicator = world()
    get_weights = functools.cache(PretrainedFiles.get_weights)
    tensors = {key: tensor for key, tensor in get_base_tensors(model).items() if not is_adapter_key(model, key)}
    fingerprint = Fingerprinter()
    provenance = Provenance(directory=_find_config_directory(model))
    packed_sources: dict[str, LazyWeight] = {}
    # These two have the `id` of a tensor, since a tied one is in the files under only one of its keys.
    reproducible_ids = set()
    comparisons: dict[tuple[int, str], torch.Tensor] = {}
    slots = [slot for slot in _iterate_slots(unwrap(model)) if slot.key in tensors]
    for slot in slots:
        key, module, name, tensor = slot
        source = _get_source(unwrap(model), slot)
        quantization_state = get_quantization_state(module, name)
        # A quantized weight cannot be saved. If it is not from the files, its own hash is checked.
        if key in unchanged_keys or quantization_state is not None or is_opaque(tensor):
            reproducible_ids.add(id(tensor))
            if source is not None and hasattr(quantization_state, _IS_FROM_FILES):
                weight = get_weights(source.files, is_packed=True).get(source.prefix + name)
                if weight is not None:
                    packed_sources[get_base_name(key)] = weight
                    provenance.quantized_keys[get_base_name(key)] = source.prefix + name
                    provenance.quantized_dtype = quantization_state.dtype
        elif source is not None:
            weight = get_weights(source.files, is_packed=False).get(source.prefix + name)
            if weight is not None and weight.shape == get_global_shape(tensor):
                expected = chunks.empty_like(tensor)
                reading.fill({key: (weight.to(tensor.dtype), expected)})
                comparisons[id(tensor), key] = fingerprint(expected) == fingerprint(tensor)
    reproducible_ids.update(tensor_id for (tensor_id, _), is_equal in to_numbers(comparisons).items() if is_equal)
    names = [get_base_name(slot.key) for slot in slots if id(slot.tensor) not in reproducible_ids]
    provenance.unreproducible_names = communicator.consult(names, lambda by_rank: set().union(*by_rank.values()))
    provenance.source_hashes = _hash_weights(packed_sources)
    return provenance


def _find_config_directory(model: nn.Module) -> str | None:
    """Return the directory of the base model's files, if it still has their config."""
    source: _ModuleSource | None = vars(get_base_model(model)).get(_SOURCE)
    if source is None or source.prefix or not is_file(Path(source.files.directory, files.CONFIG)):
        return None
    return source.files.directory


def _hash_weights(weights: Mapping[str, LazyWeight]) -> dict[str, dict[str, str]]:
    """Return the hashes of `weights`, which the ranks divide among them. A collective.

    Unlike those of the packed values, they do not depend on the device that has quantized them.
    """
    communicator = world()
    fingerprint = Fingerprinter()
    fingerprints: dict[tuple[str, str], torch.Tensor] = {}
    for name in sorted(weights)[communicator.rank :: communicator.size]:
        tensor = weights[name].read()
        fingerprints |= {(name, str(dtype)): fingerprint(tensor, dtype) for dtype in list_cast_dtypes(tensor)}
    return sum_fingerprints(fingerprints)
