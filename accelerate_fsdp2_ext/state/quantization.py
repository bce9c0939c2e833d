"""bitsandbytes' 4-bit weights, whose packed values mean nothing without their `quant_state`."""

from collections.abc import Iterable
from typing import Any

from torch import nn

_QUANTIZATION_STATE_NAMES = ("absmax", "quant_map", "nested_absmax", "nested_quant_map", "quant_state.")


def get_quantization_state(module: nn.Module, name: str) -> Any:
    """Return the `quant_state` of the parameter `name`. The module has it also after FSDP has replaced the weight."""
    if name != "weight" or "quant_state" not in vars(module):
        return None
    return vars(module.get_parameter(name)).get("quant_state") or module.quant_state


def list_quantization_state_keys(keys: Iterable[str]) -> set[str]:
    """Return the keys that a 4-bit layer adds to a state dict below that of its weight. No load restores them."""
    return {key for key in keys if f".{key}".partition(".weight.")[2].startswith(_QUANTIZATION_STATE_NAMES)}
