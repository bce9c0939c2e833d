"""The ways in which peft itself writes to a base model's weights."""

from typing import Any

from ..state import base_model


def set_state_dict(original: Any, model: Any, peft_model_state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    """What an earlier run has changed in the base model comes with its adapter, and must go on to the next."""
    base_model.note_loaded(model, peft_model_state_dict)
    return original(model, peft_model_state_dict, *args, **kwargs)


def merge(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    with base_model.merging(self):
        return original(self, *args, **kwargs)
