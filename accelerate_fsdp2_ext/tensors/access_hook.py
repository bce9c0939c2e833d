"""Running a callback before the next use of a tensor."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeGuard

import torch
from torch.distributed.tensor import DTensor

from .. import compat
from .chunks import local_data

_SUPPORTED_CLASSES = (torch.Tensor, DTensor)


def supports_access_hook(value: Any) -> TypeGuard[torch.Tensor]:
    """Return whether `value` is a tensor whose memory cannot be reached without passing through its hook."""
    if type(value) not in _SUPPORTED_CLASSES or type(local_data(value)) is not torch.Tensor:
        return False
    return not compat.has_aliases(value)


def register_access_hook(tensors: Iterable[torch.Tensor], callback: Callable[[], None]) -> None:
    """Call `callback` before the next torch function, method or property that receives any of `tensors`.

    An optimizer's step pre-hook would miss other code that changes its state, such as a callback that resets the
    moments. Until its next use, each tensor's class is therefore a subclass with a `__torch_function__`.
    """

    def intercept(cls: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        callback()
        for tensor in _iterate_tensors((args, kwargs)):
            tensor.__class__ = original_classes.get(type(tensor), type(tensor))
        return function(*args, **(kwargs or {}))

    namespace = {"__slots__": (), "__torch_function__": classmethod(intercept)}
    subclasses: dict[type, Any] = {base: type(base.__name__, (base,), namespace) for base in _SUPPORTED_CLASSES}
    original_classes = {subclass: base for base, subclass in subclasses.items()}
    for tensor in _iterate_tensors(list(tensors)):
        tensor.__class__ = subclasses.get(type(tensor), type(tensor))


def _iterate_tensors(value: object) -> Iterator[torch.Tensor]:
    """Yield the tensors in nested containers, and the local tensor of a DTensor, which `to_local` may return."""
    if isinstance(value, torch.Tensor):
        yield value
        if isinstance(value, DTensor):
            yield compat.local_tensor(value)
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iterate_tensors(item)
