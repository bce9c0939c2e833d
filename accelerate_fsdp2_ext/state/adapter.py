"""Select the entries that a model with an adapter saves, and map their keys to the names in peft's files."""

import sys
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import nn

from ..log import logger
from ..ranks import world
from ..swaps import swapped
from .model import model_state, unwrap
from .quantization import list_quantization_state_keys

# Attributes of a peft model: the cached results of `_query_peft_names`, and whether each adapter saves the embeddings.
_NAMES = "_fsdp2_ext_names"
_SAVES_EMBEDDINGS = "_fsdp2_ext_saves_embeddings"
# What a `PeftModel` puts before the keys of its base model.
PEFT_PREFIX = "base_model.model."


def is_peft(model: nn.Module) -> bool:
    return "peft" in sys.modules and isinstance(unwrap(model), sys.modules["peft"].PeftModel)


def has_injected_adapter(model: nn.Module) -> bool:
    """Return whether transformers' own `add_adapter` or `load_adapter` has put an adapter into `model`."""
    modeling_utils = sys.modules.get("transformers.modeling_utils")
    if modeling_utils is None or not isinstance(model, nn.Module):
        return False
    inner = unwrap(model)
    if not isinstance(inner, modeling_utils.PreTrainedModel):
        return False
    is_flagged = getattr(inner, "_hf_peft_config_loaded", False)
    # peft's `merge_and_unload` deletes `peft_config` and leaves the flag.
    return bool(is_flagged and getattr(inner, "peft_config", None) and list_active_adapters(model))


def has_adapter(model: nn.Module) -> bool:
    """Return whether `save_pretrained` of `model` writes an adapter instead of a whole model."""
    return is_peft(model) or has_injected_adapter(model)


def list_active_adapters(model: nn.Module) -> list[str]:
    """Return the names of the adapters that the forward pass uses."""
    inner = unwrap(model)
    if is_peft(model):
        return list(inner.active_adapters)
    return [name for name in inner.active_adapters() if name in inner.peft_config]


def get_active_adapter(model: nn.Module) -> str:
    """Return the name of the adapter that an export writes."""
    return unwrap(model).active_adapter if is_peft(model) else list_active_adapters(model)[0]


def get_base_model(model: nn.Module) -> nn.Module:
    """Return the transformers model that holds the adapter's layers."""
    return unwrap(model).get_base_model() if is_peft(model) else unwrap(model)


def get_name_prefix(model: nn.Module) -> str:
    """Return what an adapter's file puts before the keys of `model`. Those of a `PeftModel` have it already."""
    return "" if is_peft(model) else PEFT_PREFIX


def _query_peft_names(
    model: nn.Module, entries: dict[str, Any], embeddings: bool | str, adapter: str | None
) -> dict[str, str | None]:
    """Return the model's key for each name in an adapter file, or None where peft computes the saved tensor.

    peft returns some tensors under several names, such as a resized embedding that is in `modules_to_save`.
    """
    from peft import get_peft_model_state_dict

    peft_model = unwrap(model)
    adapter = adapter or get_active_adapter(model)
    if peft_model.peft_config[adapter].is_prompt_learning:  # peft runs the prompt encoder, so it cannot be asked
        return {key: key for key in entries if f".{adapter}." in key} | {"prompt_embeddings": None}
    if embeddings == "auto":
        embeddings = vars(peft_model).get(_SAVES_EMBEDDINGS, {}).get(adapter, embeddings)
    cache = vars(peft_model).setdefault(_NAMES, {})
    query = (adapter, embeddings, tuple(entries))
    if query not in cache:
        tensors = {key: value for key, value in entries.items() if isinstance(value, torch.Tensor)}
        meta_tensors = {key: torch.empty(tensor.shape, device="meta") for key, tensor in tensors.items()}
        keys_by_id = {id(tensor): key for key, tensor in meta_tensors.items()}
        selected = get_peft_model_state_dict(peft_model, dict(meta_tensors), adapter, save_embedding_layers=embeddings)
        cache[query] = {get_name_prefix(model) + name: keys_by_id.get(id(value)) for name, value in selected.items()}
    return cache[query]


def agree_on_embeddings(model: nn.Module, base_directory: str | None) -> None:
    """Let rank 0 decide which adapters are saved with the embeddings. A collective.

    peft compares the vocabulary with the base model's config, for which it asks the Hub. A failed request must not
    change what is saved, so peft is given `base_directory`, from which the model was loaded, if that is known.
    """
    peft_model = unwrap(model)
    entries = model_state(model)
    known_decisions = vars(peft_model).setdefault(_SAVES_EMBEDDINGS, {})

    def saves_embeddings(name: str) -> bool:
        config = peft_model.peft_config[name]
        own_names = _query_peft_names(model, entries, False, name)
        try:
            with swapped(config, base_model_name_or_path=base_directory or config.base_model_name_or_path):
                return _query_peft_names(model, entries, "auto", name) != own_names
        except (AttributeError, OSError, ValueError) as error:  # such as a composite config with no `vocab_size`
            logger.info(f"peft cannot compare the vocabulary sizes, so embeddings are saved if they differ: {error}")
            return False

    def decide(_: object) -> dict[str, bool]:
        return {name: saves_embeddings(name) for name in peft_model.peft_config}

    if not peft_model.peft_config.keys() <= known_decisions.keys():
        known_decisions.update(world().consult(None, decide))


def peft_names(
    model: nn.Module, entries: dict[str, Any], *, embeddings: bool | str = "auto", adapter: str | None = None
) -> dict[str, str]:
    """Return the name by which peft loads each model entry that it would save."""
    queries = [_query_peft_names(model, entries, option, adapter) for option in (embeddings, False)]
    return {key: name for keys_by_name in queries for name, key in keys_by_name.items() if key is not None}


def has_computed_entries(model: nn.Module, entries: dict[str, Any]) -> bool:
    """Return whether the active adapter's file has tensors that are no entry of the model, such as a learned prompt."""
    return None in _query_peft_names(model, entries, False, None).values()


def adapter_state(model: nn.Module, entries: dict[str, Any], beside: Iterable[str], *, rename: bool) -> dict[str, Any]:
    """Only the active adapter's entries are renamed, since peft's names do not say which adapter they belong to."""
    keys_by_name = _query_peft_names(model, entries, "auto", None) if rename else {}
    renamed = {name: entries[key] for name, key in keys_by_name.items() if key is not None}
    renamed_keys = set(keys_by_name.values())
    return {key: entries[key] for key in kept_keys(model, beside, entries) if key not in renamed_keys} | renamed


def kept_keys(model: nn.Module, beside: Iterable[str], entries: dict[str, Any] | None = None) -> list[str]:
    """Those of every adapter, of what is saved `beside` them, and of the buffers, which may differ by rank."""
    entries = model_state(model) if entries is None else entries
    chosen = {id(entries[key]) for key in (*peft_names(model, entries), *beside)}
    quantization_keys = list_quantization_state_keys(entries)
    return [
        key
        for key, value in entries.items()
        if id(value) in chosen or is_adapter_key(model, key) or not (_is_frozen(value) or key in quantization_keys)
    ]


def is_adapter_key(model: nn.Module, key: str) -> bool:
    """Return whether `key` is an entry of one of the model's adapters, as opposed to its base model."""
    return not unwrap(model).peft_config.keys().isdisjoint(key.split("."))


def is_shadowed_key(key: str) -> bool:
    """Return whether `key` is the original of a module in `modules_to_save`, which an active adapter does not use."""
    return ".original_module." in key


def learns_prompts(model: nn.Module) -> bool:
    return any(config.is_prompt_learning for config in unwrap(model).peft_config.values())


def saved_beside(
    model: nn.Module, entries: dict[str, Any], moved: Collection[str], *, embeddings: bool | str = "auto"
) -> list[str]:
    """What trains or has `moved`, and peft would not save, such as an unfrozen projector. One name for each tensor."""
    names = (peft_names(model, entries, embeddings=embeddings, adapter=name) for name in unwrap(model).peft_config)
    known = {id(entries[key]) for keys in names for key in keys}
    found: dict[int, str] = {}
    for key, value in entries.items():
        if id(value) not in known and (key in moved or (isinstance(value, nn.Parameter) and value.requires_grad)):
            found.setdefault(id(value), key)
    return list(found.values())


def _is_frozen(value: Any) -> bool:
    return isinstance(value, nn.Parameter) and not value.requires_grad


def required_keys(model: nn.Module, entries: dict[str, Any]) -> list[str]:
    trained = (key for key, value in entries.items() if isinstance(value, nn.Parameter) and value.requires_grad)
    return list(dict.fromkeys([*peft_names(model, entries, embeddings=False), *trained]))


def under_model_names(
    model: nn.Module, entries: dict[str, Any], saved: dict[str, Any], adapter: str | None = None
) -> dict[str, Any]:
    """`adapter` is the one that was active at the save. If this model has none of that name, its active one serves."""
    adapter = adapter if adapter in unwrap(model).peft_config else None
    keys_by_name = _query_peft_names(model, entries, False, adapter)
    if any(name not in keys_by_name and name not in entries for name in saved):
        keys_by_name = _query_peft_names(model, entries, True, adapter) | keys_by_name
    return {keys_by_name.get(name) or name.removeprefix(get_name_prefix(model)): value for name, value in saved.items()}
