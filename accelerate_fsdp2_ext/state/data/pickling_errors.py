"""The error for a dataset or collator that cannot be sent to a worker process."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from ...errors import CheckpointError


@contextmanager
def explain_pickling_errors(user_objects: dict[str, object], start_method: str) -> Iterator[None]:
    """Replace an error of the block by one that names the entry of `user_objects` whose pickling raises it."""
    try:
        yield
    except Exception as error:
        for name, user_object in user_objects.items():
            if _reproduces_error(user_object, error):
                raise CheckpointError(
                    f"The loader's {name} ({_describe_object(user_object)}) cannot be pickled, which workers that "
                    f"start by {start_method!r} require: {type(error).__name__}: {error}. Make it picklable, or pass "
                    'dataloader_multiprocessing_context="fork" to TrainingArguments or multiprocessing_context="fork" '
                    'to DataLoader, or call multiprocessing.set_start_method("fork").'
                ) from None
        raise


class _ProbingPickler(ForkingPickler):
    """A pickler that omits storages and multiprocessing's objects, which only a starting process can be sent."""

    def reducer_override(self, value: Any) -> Any:
        is_storage = type(value) in (torch.UntypedStorage, torch.TypedStorage)
        is_shared = is_storage or type(value).__module__.startswith("multiprocessing.")
        return (object, ()) if is_shared else NotImplemented


def _reproduces_error(user_object: object, error: Exception) -> bool:
    try:
        _ProbingPickler(io.BytesIO()).dump(user_object)
    except Exception as pickling_error:
        return type(pickling_error) is type(error)
    return False


def _describe_object(user_object: object) -> str:
    """Return the name of a function or of an object's class. Trainer's and accelerate's wrappers are left out."""
    if type(user_object).__name__ == "RemoveColumnsCollator":
        return _describe_object(vars(user_object)["data_collator"])
    if type(user_object).__name__ == "IterableDatasetShard":
        return _describe_object(vars(user_object)["dataset"])
    return str(getattr(user_object, "__qualname__", type(user_object).__qualname__))
