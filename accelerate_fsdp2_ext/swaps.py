"""Replacing attributes of another library's objects for the length of a block. `patches/table.py` lists them all."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .errors import CheckpointError, some


@contextmanager
def swapped(owner: Any, **attributes: Any) -> Iterator[None]:
    """Set attributes on an instance, class or module, past any `__setattr__` of its own, then put it back as it was."""
    if gone := [name for name in attributes if not hasattr(owner, name)]:
        raise CheckpointError(f"accelerate-fsdp2-ext cannot patch {type(owner).__name__}: it has no {some(gone)}.")
    base: Any = type if isinstance(owner, type) else object
    before = {name: vars(owner)[name] for name in attributes if name in vars(owner)}
    for name, value in attributes.items():
        base.__setattr__(owner, name, value)
    try:
        yield
    finally:
        for name in attributes:
            if name in before:
                base.__setattr__(owner, name, before[name])
            else:
                base.__delattr__(owner, name)
