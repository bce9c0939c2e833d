"""Sending the registered generators to a worker that is not forked from its rank.

Such a worker imports the modules again and unpickles the dataset and the collator, so one generator of the rank would
become several unrelated objects. Here they become one object again, and it is registered, as in a forked worker.
"""

import functools
import pickle
import random
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy
import torch
import wrapt

from ...log import logger
from .. import rng
from ..held_generators import HeldGenerators
from .references import ReferencePath, find_paths, is_cached, is_reachable

# The objects behind the functions of `random` and `numpy.random`, which a dataset may hold as bound methods.
_GLOBAL_GENERATORS: dict[str, Any] = {
    "python": random.seed.__self__,  # type: ignore[attr-defined]
    "numpy": numpy.random.random.__self__,  # type: ignore[attr-defined]
    "torch": torch.default_generator,
}
_UNTRACEABLE_REASON = (
    "is referenced through a cache, a slot, custom pickling, or a container that is large or has unusual keys"
)
_active_transfer: ContextVar["RegistryTransfer | None"] = ContextVar("active_transfer", default=None)


class RegistryTransfer:
    """The registered host generators of a rank, with the paths by which its modules refer to them."""

    def __init__(self, user_objects: dict[str, object], *, shares_globals: bool) -> None:
        """With `shares_globals`, a reference to a global generator becomes one to the worker's global generator."""
        self._generators = rng.get_registered_host_generators()
        self._global_names = {id(value): name for name, value in _GLOBAL_GENERATORS.items() if shares_globals}
        self._paths: dict[int, list[ReferencePath]] = {}
        if self._generators:
            self._paths = find_paths(self._generators.values(), HeldGenerators(**user_objects).list_owners())
        self._pickled_ids: set[int] = set()
        self._argument_ids: set[int] = set()  # of those that the dataset and the collator hold
        self._is_checked = False

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickle as the worker's registry. This must follow the dataset and the collator in the same pickle."""
        self._argument_ids = set(self._pickled_ids)
        return _replace_registry, (self._generators,)

    @contextmanager
    def activate_reducers(self) -> Iterator[None]:
        """Pickle each reference to a registered generator in the block as a call of `_rebuild_generator`."""
        for generator_type in set(map(type, (*_GLOBAL_GENERATORS.values(), *self._generators.values()))):
            ForkingPickler.register(generator_type, _reduce_generator)
        token = _active_transfer.set(self)
        try:
            yield
        finally:
            _active_transfer.reset(token)

    def reduce_generator(self, generator: rng.Generator) -> tuple[Any, ...]:
        if id(generator) in self._global_names:
            return _get_global_generator, (self._global_names[id(generator)],)
        # The standard pickler copies a torch generator's state. `ForkingPickler` would share it by a file descriptor,
        # which is closed before the worker starts.
        payload = pickle.dumps(generator)
        if id(generator) not in self._paths:
            return pickle.loads, (payload,)
        self._pickled_ids.add(id(generator))
        name = next(name for name, registered in self._generators.items() if registered is generator)
        return _rebuild_generator, (name, payload, self._paths[id(generator)])

    def warn_of_untraceable_generators(self, worker_arguments: Collection[object]) -> None:
        """Warn of each generator that a worker may use although neither its pickle nor a path leads to it."""
        if self._is_checked:
            return
        self._is_checked = True
        for name, generator in self._generators.items():
            is_traced = self._paths[id(generator)] or id(generator) in self._argument_ids
            if is_cached(generator, worker_arguments) or (not is_traced and is_reachable(generator, worker_arguments)):
                _warn_of_untraceable_generator(name, _UNTRACEABLE_REASON)


def _get_global_generator(name: str) -> rng.Generator:
    return _GLOBAL_GENERATORS[name]


def _reduce_generator(generator: rng.Generator) -> Any:
    transfer = _active_transfer.get()
    return (
        generator.__reduce_ex__(pickle.DEFAULT_PROTOCOL) if transfer is None else transfer.reduce_generator(generator)
    )


# In a worker, the generators that `_rebuild_generator` has returned.
_rebuilt_generators: list[rng.Generator] = []


def _rebuild_generator(name: str, payload: bytes, paths: list[ReferencePath]) -> rng.Generator:
    """Return the worker's one object for the generator `name`, and bind all `paths` to it.

    An object that the worker's imports have created is preferred, since they may have made other references to it.
    """
    generator: rng.Generator = pickle.loads(payload)
    candidates: list[Any] = [rng.registered.get(name), *(path.get_target() for path in paths)]
    for candidate in candidates:
        if _get_algorithm(candidate) == _get_algorithm(generator) and candidate not in _rebuilt_generators:
            rng.set_state(candidate, rng.state_of(generator))
            generator = candidate
            break
    _rebuilt_generators.append(generator)
    for module_name in {path.module_name for path in paths} - sys.modules.keys():
        wrapt.register_post_import_hook(lambda module: _bind_generator(name, generator, paths), module_name)
    _bind_generator(name, generator, paths)
    return generator


def _bind_generator(name: str, generator: rng.Generator, paths: list[ReferencePath]) -> None:
    """Register `generator`, and bind those of `paths` to it whose modules have been imported."""
    rng.registered[name] = generator
    bound_paths = [path for path in paths if path.bind_target(generator)]
    rooted_paths = [path for path in paths if path.has_root()]
    if rooted_paths and not bound_paths:
        _warn_of_untraceable_generator(name, f"is at {rooted_paths[0]}, which importing that module does not create")


def _get_algorithm(generator: object) -> tuple[type, str | None]:
    """Return what two generators must have in common for one to accept the other's state."""
    state = rng.state_of(generator) if isinstance(generator, rng.GENERATOR_TYPES) else None
    return type(generator), state["bit_generator"] if isinstance(state, dict) else None


def _replace_registry(generators: dict[str, rng.Generator]) -> None:
    rng.registered.clear()
    rng.registered.update(generators)


@functools.cache
def _warn_of_untraceable_generator(name: str, reason: str) -> None:
    logger.warning(
        f"The registered generator {name!r} {reason}, so loader workers that are not forked cannot identify it. If "
        "the dataset or the collator uses it, their copies are neither seeded for each batch nor restored on a resume. "
        "Store it in a module-level variable or in an attribute of the dataset or the collator, or start the workers "
        'with "fork".'
    )
