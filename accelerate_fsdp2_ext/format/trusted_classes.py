"""The classes beyond torch's allow-list that a checkpoint may contain: those that the script's own state uses."""

import io
import pickle
import pkgutil
from contextlib import AbstractContextManager
from typing import Any

import torch

from ..errors import some
from ..ranks import world

_PRIMITIVE_TYPES = frozenset({type(None), bool, int, float, str, bytes})

_trusted_classes: set[type] = set()


def trust_classes_in(state: Any) -> None:
    """Allow the classes of the objects in `state`, which is the live state of a model or an optimizer."""
    pending = [state]
    visited_ids = set()
    for value in pending:
        if type(value) in _PRIMITIVE_TYPES or isinstance(value, torch.Tensor) or id(value) in visited_ids:
            continue
        visited_ids.add(id(value))
        if type(value).__module__ in ("builtins", "collections") and isinstance(value, dict | list | tuple):
            pending += value.values() if isinstance(value, dict) else value
        else:
            _trusted_classes.update(_list_pickled_classes(value))


def trust_classes_to_save(state: Any) -> None:
    """Allow the classes in `state`, and warn of those that a run which has not trained yet will not know."""
    known_classes = set(_trusted_classes)
    trust_classes_in(state)
    if _trusted_classes != known_classes:
        names = sorted(target.__qualname__ for target in _trusted_classes - known_classes)
        world().warn(
            f"The checkpoints will contain objects of {some(names)}, which training has created. To resume from them, "
            "pass these classes to torch.serialization.add_safe_globals."
        )


def _list_pickled_classes(value: object) -> list[type]:
    buffer = io.BytesIO()
    try:
        torch.save(value, buffer)
        buffer.seek(0)
        names = torch.serialization.get_unsafe_globals_in_checkpoint(buffer)
    except (pickle.PickleError, TypeError, AttributeError):
        return []  # the save raises, with the key of `value`
    return [target for target in map(pkgutil.resolve_name, names) if isinstance(target, type)]


def allow_trusted_classes() -> AbstractContextManager[None]:
    """Add the trusted classes to torch's allow-list within the block."""
    allowed = torch.serialization.get_safe_globals()
    return torch.serialization.safe_globals([target for target in _trusted_classes if target not in allowed])
