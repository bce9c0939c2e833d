"""`fsdp2-ext export --merge`: the trained model is rebuilt in memory and verified, and peft merges its adapter."""

import importlib.util
import os
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from torch import nn
from transformers import PreTrainedModel

from .. import compat
from ..checkpoint.folder import Checkpoint
from ..errors import CheckpointError, some
from ..format.values import DTYPES
from ..fs import layout, paths
from ..pretrained.conversion import BASE_CONFIG, class_in
from ..state import adapter
from ..state.base_model import (
    FLOAT_DTYPES,
    HASHES_DETAIL,
    QUANTIZED_DETAIL,
    QUANTIZED_DTYPE_DETAIL,
    Hashes,
    get_base_name,
)
from ..state.model import model_state
from ..state.quantization import list_quantization_state_keys
from ..storage.reader import ReadPlan, StoredState
from ..tensors.summaries import Fingerprinter

if TYPE_CHECKING:
    from peft import PeftConfig, PeftModel

_HINT = "Pass the base model of the run with --base, or export the adapter without --merge."


def merge_into_base(
    checkpoint: Checkpoint,
    adapter_directory: Path,
    base: str | None,
    stored: StoredState,
    other_keys: Mapping[str, str],
    adapter_keys: Collection[str],
    output_dtype: torch.dtype | None,
) -> PreTrainedModel:
    """Return the trained model with its adapter merged, or raise if the checkpoint and `base` do not give it.

    `adapter_directory` has the checkpoint's `adapter_keys` as peft saves them. `other_keys` maps the model's keys of
    its remaining tensors to those in `stored`. The merge is computed in the dtype of the base model's files, or in
    one that also holds every value of `output_dtype`.
    """
    config = _read_adapter_config(checkpoint, adapter_directory)
    source = base or config.base_model_name_or_path
    if not source:
        raise CheckpointError("The adapter does not name its base model. Give that with --base.")
    base_model = _BaseModel(checkpoint, os.path.expanduser(source), config, output_dtype)
    model = base_model.attach_adapter(adapter_directory)
    loaded_keys = base_model.load_tensors(model, stored, base_model.add_prefix(other_keys))
    base_model.verify_weights(model, [*loaded_keys, *base_model.add_prefix(dict.fromkeys(adapter_keys))])
    return _merge_adapter(model)


def _read_adapter_config(checkpoint: Checkpoint, adapter_directory: Path) -> "PeftConfig":
    if importlib.util.find_spec("peft") is None:
        raise CheckpointError("--merge needs peft. Install it with `pip install peft`.")
    import peft

    if not paths.is_file(adapter_directory / "adapter_config.json"):
        raise CheckpointError(f"Merging needs an adapter_config.json. Copy the run's into {checkpoint.folder}.")
    config = peft.PeftConfig.from_pretrained(str(adapter_directory))
    if config.is_prompt_learning:
        raise CheckpointError("A learned prompt is no change to the weights, so it cannot be merged. Drop --merge.")
    if checkpoint.details.get("active_adapter_count", 1) > 1:
        raise CheckpointError(f"{checkpoint.folder} had several active adapters, and --merge takes one. Drop --merge.")
    return config


class _BaseModel:
    """The base model from its files, with the class, config and quantization that it had in the run."""

    def __init__(
        self, checkpoint: Checkpoint, source: str, adapter_config: "PeftConfig", output_dtype: torch.dtype | None
    ) -> None:
        self._checkpoint = checkpoint
        self._source = source
        self._hashes: dict[str, Hashes] = self.add_prefix(checkpoint.details.get(HASHES_DETAIL) or {})
        self._quantized_keys: dict[str, str] = self.add_prefix(checkpoint.details.get(QUANTIZED_DETAIL) or {})
        self._quantization: dict[str, Any] | None = None
        self._model, loading_info = self._load(adapter_config, output_dtype)
        # The weights that `from_pretrained` has initialized at random.
        keys = [*loading_info["missing_keys"], *(key for key, *_ in loading_info["mismatched_keys"])]
        self._random_names = {adapter.PEFT_PREFIX + key for key in keys}
        self._is_prequantized = getattr(self._model, "is_quantized", False)
        if self._quantization or self._is_prequantized:
            self._dequantize()

    def add_prefix[T](self, values: Mapping[str, T]) -> dict[str, T]:
        """Return `values` under a `PeftModel`'s keys, which a model with an injected adapter does not have."""
        prefix = self._checkpoint.details.get("name_prefix", "")
        return {prefix + key: value for key, value in values.items()}

    def _load(
        self, adapter_config: "PeftConfig", output_dtype: torch.dtype | None
    ) -> tuple[PreTrainedModel, dict[str, Any]]:
        source = self._source
        config_directory = (self._checkpoint.view.local / layout.MODEL_CONFIG / BASE_CONFIG).parent
        try:
            original = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise CheckpointError(
                f"Cannot open the base model {source}. Say where it is with --base. {error}"
            ) from error
        dtype = original.dtype or "auto"
        if output_dtype is not None:
            dtype = torch.promote_types(original.dtype or torch.float32, output_dtype)
        model_class = class_in(config_directory)
        if model_class is None:
            model_class = getattr(transformers, (original.architectures or [""])[0], None)
            if model_class is None:
                raise CheckpointError(f"transformers has no class for {source}, and no other code is run here.")
            return model_class.from_pretrained(source, dtype=dtype, output_loading_info=True)
        config = model_class.config_class.from_pretrained(config_directory)
        self._quantization = vars(config).pop("quantization_config", None)
        if hasattr(original, "quantization_config"):
            config.quantization_config = original.quantization_config
        if getattr(adapter_config, "layer_replication", None):  # peft replicates the layers again
            config.num_hidden_layers = original.num_hidden_layers
        options = {"dtype": dtype, "ignore_mismatched_sizes": True, "output_loading_info": True}
        model, loading_info = model_class.from_pretrained(source, config=config, **options)
        if paths.is_file(config_directory / "generation_config.json"):
            model.generation_config = transformers.GenerationConfig.from_pretrained(config_directory)
        return model, loading_info

    def _dequantize(self) -> None:
        """Give each 4-bit weight the values with which the run has computed."""
        if not self._quantized_keys:
            raise CheckpointError(
                f"{self._checkpoint.folder} was trained on quantized weights that --merge cannot reproduce. It takes "
                "bitsandbytes' 4-bit weights, as from_pretrained has made them. Export the adapter without --merge."
            )
        if importlib.util.find_spec("bitsandbytes") is None:
            raise CheckpointError(
                "--merge of a QLoRA run needs bitsandbytes. Install it with `pip install bitsandbytes`."
            )
        from bitsandbytes import functional

        parameters = dict(self._model.named_parameters())
        weights = {name: parameters.get(key) for name, key in self._quantized_keys.items()}
        self._validate([name for name, weight in weights.items() if not _has_hashes(weight, self._hashes.pop(name))])
        if self._is_prequantized:
            self._model.dequantize()
            return
        quantization = self._quantization or {}
        options = {
            "quant_type": quantization["bnb_4bit_quant_type"],
            "compress_statistics": quantization["bnb_4bit_use_double_quant"],
        }
        load_dtype = DTYPES[self._checkpoint.details[QUANTIZED_DTYPE_DETAIL]]
        for key in set(self._quantized_keys.values()):
            weight = parameters[key].data
            packed_weight, state = functional.quantize_4bit(weight.to(load_dtype), blocksize=64, **options)
            weight.copy_(functional.dequantize_4bit(packed_weight, state))

    def attach_adapter(self, adapter_directory: Path) -> "PeftModel":
        """Give the adapter its name in the run, so that no other adapter's tensors in the checkpoint match it."""
        import peft

        adapter_name = self._checkpoint.details.get("active_adapter") or "default"
        try:
            return peft.PeftModel.from_pretrained(self._model, str(adapter_directory), adapter_name)
        except (KeyError, RuntimeError, ValueError) as error:
            raise CheckpointError(
                f"peft cannot load the adapter of {self._checkpoint.folder} into {self._source}. {_HINT} {error}"
            ) from error

    def load_tensors(self, model: "PeftModel", stored: StoredState, keys: Mapping[str, str]) -> list[str]:
        """Fill `model` with the checkpoint's tensors that are no part of the adapter, and return their keys."""
        entries = {get_base_name(key): value for key, value in model_state(model).items()}
        skipped_keys = list_quantization_state_keys(keys)
        keys = {
            key: stored_key
            for key, stored_key in keys.items()
            if not (key in skipped_keys or adapter.is_shadowed_key(key) or get_base_name(key) in self._quantized_keys)
        }
        required_keys = self.add_prefix(dict.fromkeys(self._checkpoint.details.get("trained_beside", ())))
        tensors = {key: entries[get_base_name(key)] for key in keys if get_base_name(key) in entries}
        self._validate(
            [key for key in keys if key in required_keys and key not in tensors]
            + [key for key, tensor in tensors.items() if tensor.shape != stored.tensors[keys[key]].shape]
        )
        plan = ReadPlan(stored)
        for key, tensor in tensors.items():
            plan.into(keys[key], tensor)
        plan.locate()
        plan.run()
        return list(tensors)

    def verify_weights(self, model: "PeftModel", loaded_keys: Collection[str]) -> None:
        """Raise unless each weight of the base model is from the checkpoint, or has the hash that the run has recorded.

        For a checkpoint without hashes, it is enough that the files have given the weight.
        """
        parameters = dict(model.named_parameters(remove_duplicate=False))
        unused_names = {get_base_name(key) for key in parameters if adapter.is_shadowed_key(key)}
        weights = {
            get_base_name(key): value for key, value in parameters.items() if not adapter.is_adapter_key(model, key)
        }
        hashes = {name: hashes for name, hashes in self._hashes.items() if name not in unused_names}
        differing_names = [name for name in hashes if not _has_hashes(weights.get(name), hashes[name])]
        known_names = {*hashes, *unused_names, *self._quantized_keys, *map(get_base_name, loaded_keys)}
        known_ids = {id(weights[name]) for name in known_names if name in weights}
        unknown_names = [name for name, weight in weights.items() if id(weight) not in known_ids]
        self._validate(differing_names + [name for name in unknown_names if hashes or name in self._random_names])

    def _validate(self, differing_keys: list[str]) -> None:
        if differing_keys:
            raise CheckpointError(
                f"{self._source} and {self._checkpoint.folder} do not give the trained model: "
                f"{some(differing_keys, 4)} differ from the run's weights, or are in only one of the models. {_HINT}"
            )


def _has_hashes(weight: torch.Tensor | None, hashes: Hashes) -> bool:
    """Return whether `weight` is the one that the run has hashed, which it may have loaded in fewer bits."""
    dtype_name, expected = next(iter(hashes.items()))
    if weight is None or dtype_name not in DTYPES:
        return False
    load_dtypes = (weight.dtype, *FLOAT_DTYPES) if weight.dtype in FLOAT_DTYPES else (weight.dtype,)
    fingerprints = (Fingerprinter()(weight.data.to(dtype), DTYPES[dtype_name]) for dtype in load_dtypes)
    return any(int(fingerprint) % 2**64 == int(expected, 16) for fingerprint in fingerprints)


@torch.no_grad()
def _merge_adapter(model: "PeftModel") -> PreTrainedModel:
    """Layers that share a weight have adapters of their own, so each gets a copy, which stays if they differ."""
    owners_by_weight = defaultdict(list)
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            owners_by_weight[weight].append((compat.own_parameters(module), name))
    shared = [owners for owners in owners_by_weight.values() if len(owners) > 1]
    for parameters, name in (owner for owners in shared for owner in owners[1:]):
        parameters[name] = nn.Parameter(parameters[name].clone(), requires_grad=False)
    try:
        merged = model.merge_and_unload()
    except (AttributeError, NotImplementedError, TypeError, ValueError) as error:
        raise CheckpointError(f"peft cannot merge this adapter. Export it without --merge. {error}") from error
    for (first_parameters, first_name), *others in shared:
        for parameters, name in others:
            if torch.equal(parameters[name], first_parameters[first_name]):
                parameters[name] = first_parameters[first_name]
    entries = model_state(merged)
    tied_keys = merged.get_expanded_tied_weights_keys(all_submodels=True)
    if any(entries.get(target) is not entries.get(source) for target, source in tied_keys.items()):
        for config in (merged.config, merged.config.get_text_config()):
            config.tie_word_embeddings = False
    return merged
