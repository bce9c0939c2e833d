"""The random generators that a dataset, a sampler or a collator holds, found by a search of its attributes."""

import functools
import random
import types
import weakref
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from .rng import GENERATOR_TYPES, States, digest, generator_for, registered, set_state, shared_generators, states_of

# How far `HeldGenerators` searches. A longer container holds data.
_MAX_OBJECTS = 5000
MAX_ITEMS = 256


class HeldGenerators:
    """The generators that some objects hold at any depth, named by path. Shared ones can be saved with them."""

    def __init__(self, without: object = None, **roots: Any) -> None:
        self._roots, self._without = roots, without
        self._slots: dict[str, tuple[dict[Any, Any], Any]] = {}
        self._made: dict[str, bool] = {}  # by `restore`, and whether the attribute was there before
        self._captures = 0

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_slots": {}}

    def expect_changes(self) -> None:
        self._captures = 0

    def capture(self, shared: Collection[str] = ()) -> States:
        if self._captures & (self._captures - 1) == 0:  # ever more rarely: owners make generators on first use
            self._search()
        self._captures += 1
        found = {path: members.get(key) for path, (members, key) in self._slots.items()}
        found = {path: each for path, each in found.items() if isinstance(each, GENERATOR_TYPES)}
        if shared:
            found |= {name: each for name, each in shared_generators(with_device=True).items() if name in shared}
        # A tensor would leave a worker through shared memory, and hold a file open.
        return {name: each.numpy() if torch.is_tensor(each) else each for name, each in states_of(found).items()}

    def restore(self, states: States) -> None:
        owners, shared = self._search(), shared_generators(with_device=True)
        for path in (self._made.keys() - states.keys()) & self._slots.keys():
            members, key = self._slots[path]
            members[key] = None
            if not self._made.pop(path):
                del members[key]
        for path, state in states.items():
            parent, _, key = path.rpartition("/")
            if path in shared:
                set_state(shared[path], state)
            elif parent in owners:
                members, key = self._slots.get(path) or (get_members(owners[parent]), key)
                if not isinstance(members.get(key), GENERATOR_TYPES):
                    self._made[path], members[key] = key in members, generator_for(state)
                # transformers' collators replace a generator that this process did not make for itself.
                if key == "generator" and hasattr(owners[parent], "create_rng") and members.get("seed") is not None:
                    generator = members[key]
                    owners[parent].create_rng()
                    members[key] = generator
                self._slots[path] = members, key
                set_state(members[key], state)

    @contextmanager
    def rewound(self, states: States) -> Iterator[None]:
        now = self.capture(states)
        self.restore(states)
        try:
            yield
        finally:
            self.restore(now)

    def list_owners(self) -> list[Any]:
        """Return the roots and the objects that they hold."""
        return list(self._search().values())

    def _search(self) -> dict[str, Any]:
        """Returns the objects that were searched, by path."""
        modules_own = (getattr(each, "__self__", None) for each in (random.random, np.random.random))
        seen = set(map(id, (self._without, torch.default_generator, *modules_own, *registered.values())))
        owners, self._slots = list(self._roots.items()), {}
        for path, owner in owners:
            members = get_members(owner)
            of_class = {key: each for key, each in vars(type(owner)).items() if type(each) in GENERATOR_TYPES}
            for key, value in (of_class | members).items():
                if id(value) in seen or issubclass(type(value), OPAQUE_TYPES) or not isinstance(key, str | int):
                    continue
                if _saves_own_generators(value):
                    continue
                seen.add(id(value))
                if isinstance(value, GENERATOR_TYPES):
                    self._slots[f"{path}/{key}"] = members if key in members else of_class, key
                elif len(owners) < _MAX_OBJECTS:
                    owners.append((f"{path}/{key}", value))
        return dict(owners)


def _saves_own_generators(value: object) -> bool:
    """Return whether `value` is an accelerator or a prepared loader, whose generators belong to a loader's position."""
    return any(
        base.__name__ in ("Accelerator", "DataLoaderAdapter") and base.__module__.startswith("accelerate.")
        for base in type(value).__mro__
    )


OPAQUE_TYPES: tuple[Any, ...] = (
    str,
    bytes,
    int,
    float,
    type(None),
    type,
    types.ModuleType,
    torch.Tensor,
    np.ndarray,
    random.SystemRandom,
    *weakref.ProxyTypes,
)


def get_members(owner: Any) -> dict[Any, Any]:
    """Return the items, arguments, closure variables or attributes of `owner`."""
    if isinstance(owner, dict | list | tuple):
        return {} if len(owner) > MAX_ITEMS else owner if isinstance(owner, dict) else dict(enumerate(owner))
    if isinstance(owner, functools.partial):
        return {"func": owner.func, "args": owner.args, "keywords": owner.keywords}
    if isinstance(owner, types.MethodType | types.BuiltinMethodType):
        return {"self": owner.__self__}
    if isinstance(owner, types.FunctionType):
        cells = dict(zip(owner.__code__.co_freevars, owner.__closure__ or (), strict=True))
        return {name: cell.cell_contents for name, cell in cells.items() if cell != types.CellType()}
    return getattr(owner, "__dict__", {})


def has_read_alike(first: States, second: States) -> bool:
    """Whether two states agree in all that reading may have drawn from."""
    names = [name for name in {*first, *second} if not name.startswith("collator/")]
    return all(digest(first.get(name)) == digest(second.get(name)) for name in names)
