"""Paths from a module's globals to an object, which another process can follow in its own import of that module."""

import functools
import gc
import inspect
import sys
import sysconfig
import types
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ..held_generators import MAX_ITEMS, OPAQUE_TYPES, get_members
from ..rng import GENERATOR_TYPES

_MAX_OBJECTS = 20_000
_MAX_PATHS = 256
# The search behind a warning goes much further than the search for paths, so that it finds what that one has missed.
_MAX_REFERENTS = 200_000
_MAX_CONTAINER_ITEMS = 10_000
_PACKAGE_NAME = __name__.partition(".")[0]
# These large packages hold no generator of the user's below their globals and class attributes.
_UPSTREAM_PACKAGES = {"accelerate", "datasets", "numpy", "peft", "torch", "torchdata", "transformers", "trl"}
_CACHE_WRAPPER_TYPE = type(functools.cache(id))
# The name under which multiprocessing runs the main script in a child process.
_CHILD_MAIN_NAME = "__mp_main__"


@dataclass(frozen=True)
class ReferencePath:
    """The name of a module, and the attribute names, item keys and closure variables that lead on from its globals."""

    module_name: str
    keys: tuple[str | int, ...]

    def __str__(self) -> str:
        return ".".join(map(str, (self.module_name, *self.keys)))

    def get_target(self) -> Any:
        """Return the object at this path in the current process, or None if there is none."""
        return self._follow_keys(self.keys)

    def has_root(self) -> bool:
        """Return whether the module defines the global with which this path begins."""
        return self.keys[0] in _get_references(self._follow_keys(()))

    def bind_target(self, target: object) -> bool:
        """Make this path lead to `target`. Return False if the last reference's owner is missing or immutable."""
        owner = self._follow_keys(self.keys[:-1])
        key: Any = self.keys[-1]
        if _get_references(owner).get(key) is target:
            return True
        if isinstance(owner, types.ModuleType):
            for namespace in _list_namespaces(owner):
                namespace[key] = target
        elif isinstance(owner, type):
            setattr(owner, key, target)
        elif isinstance(owner, types.FunctionType) and key in owner.__code__.co_freevars:
            (owner.__closure__ or ())[owner.__code__.co_freevars.index(key)].cell_contents = target
        elif isinstance(owner, list) and key < len(owner):
            owner[key] = target
        else:
            get_members(owner)[key] = target  # a copy, if `owner` is immutable
        return self.get_target() is target

    def _follow_keys(self, keys: Iterable[str | int]) -> Any:
        target: Any = sys.modules.get(self.module_name)
        for key in keys:
            target = _get_references(target).get(key)
        return target


def find_paths(targets: Collection[object], loader_objects: Iterable[object]) -> dict[int, list[ReferencePath]]:
    """Return the paths to each of `targets` by its `id`.

    The search covers any depth of the user's modules, and of each installed package that defines one of their globals
    or of `loader_objects`. In other libraries, it covers the globals and class attributes.
    """
    user_modules = _get_user_modules()
    user_objects = [*loader_objects, *_list_globals(user_modules)]
    package_names = set(map(_get_package_name, user_objects)) - _UPSTREAM_PACKAGES - sys.stdlib_module_names
    results = [_find_module_paths(targets, user_modules), _find_library_paths(tuple(targets))]
    results += [_find_package_paths(tuple(targets), name) for name in sorted(package_names)]
    return {
        id(target): list(dict.fromkeys(path for paths in results for path in paths[id(target)])) for target in targets
    }


@functools.lru_cache(maxsize=64)
def _find_package_paths(targets: tuple[object, ...], package_name: str) -> dict[int, list[ReferencePath]]:
    modules = {name: module for name, module in _iterate_modules() if name.partition(".")[0] == package_name}
    return _find_module_paths(targets, {name: module for name, module in modules.items() if _is_library(module)})


def _find_module_paths(
    targets: Collection[object], modules: dict[str, types.ModuleType]
) -> dict[int, list[ReferencePath]]:
    module_names = {id(module): name for name, module in modules.items()}
    referrers = _map_referrers(modules)
    paths = {}
    for target in targets:
        # Each entry has the ids of the objects from the current one to `target`, and the keys between them.
        suffixes: list[tuple[tuple[int, ...], tuple[str | int, ...]]] = [((id(target),), ())]
        for ids, keys in suffixes:
            if len(suffixes) < _MAX_PATHS:
                suffixes += [((owner, *ids), (key, *keys)) for owner, key in referrers[ids[0]] if owner not in ids]
        paths[id(target)] = [
            ReferencePath(module_names[ids[0]], keys) for ids, keys in suffixes if ids[0] in module_names
        ]
    return paths


def _get_package_name(value: Any) -> str:
    """Return the top-level package that defines a module, a function, a class, or an instance's class."""
    if issubclass(type(value), types.ModuleType):
        module_name = _get_references(value).get("__name__")
    elif type(value) is types.FunctionType or issubclass(type(value), type):
        module_name = value.__module__
    else:
        module_name = type(value).__module__
    return str(module_name).partition(".")[0]


def _list_globals(modules: dict[str, types.ModuleType]) -> list[object]:
    return [value for module in modules.values() for value in list(vars(module).values())]


def is_reachable(target: object, roots: Iterable[object]) -> bool:
    """Return whether `roots` or the user's modules refer to `target` in any way, including those that have no path.

    It is also True if there are too many objects to tell.
    """
    user_modules = _get_user_modules()
    return _search_referents(target, [*roots, *_list_globals(user_modules)], user_modules) is not False


def is_cached(target: object, worker_arguments: Iterable[object]) -> bool:
    """Return whether a `functools.cache` in the user's modules holds `target`. A worker's cache starts empty.

    A reference through one of `worker_arguments` does not count, since the worker receives those in its pickle.
    """
    user_modules = _get_user_modules()
    wrappers: list[object] = [value for value in _list_globals(user_modules) if type(value) is _CACHE_WRAPPER_TYPE]
    return bool(_search_referents(target, wrappers, user_modules, worker_arguments))


def _search_referents(
    target: object, queue: list[object], user_modules: Collection[str], excluded_objects: Iterable[object] = ()
) -> bool | None:
    """Return whether the objects in `queue` lead to `target`, or None if the search has reached its limit."""
    visited = set(map(id, excluded_objects))
    for owner in queue:
        if owner is target:
            return True
        is_namespace = type(owner) is dict and "__spec__" in owner
        is_data = type(owner) in (dict, list, tuple, set) and len(owner) > _MAX_CONTAINER_ITEMS  # type: ignore[arg-type]
        if id(owner) in visited or is_namespace or is_data or not _is_searched(owner, user_modules):
            continue
        visited.add(id(owner))
        if len(visited) > _MAX_REFERENTS:
            return None
        queue += gc.get_referents(owner)
    return False


def _map_referrers(user_modules: dict[str, types.ModuleType]) -> dict[int, list[tuple[int, str | int]]]:
    """Return the ids of each object's owners by its own `id`, with the key under which they refer to it."""
    referrers: dict[int, list[tuple[int, str | int]]] = defaultdict(list)
    queue: list[object] = list(user_modules.values())
    for owner in queue:
        for key, value in list(_get_references(owner).items()):
            if type(key) not in (str, int) or key == "__builtins__" or not _is_searched(value, user_modules):
                continue
            if id(value) not in referrers and not issubclass(type(value), GENERATOR_TYPES):
                if len(queue) >= _MAX_OBJECTS:
                    continue
                queue.append(value)
            referrers[id(value)].append((id(owner), key))
    return referrers


def _is_searched(value: Any, user_modules: Collection[str]) -> bool:
    if issubclass(type(value), type):
        return vars(value).get("__module__") in list(user_modules)
    return not issubclass(type(value), OPAQUE_TYPES)


def _get_references(owner: Any) -> dict[Any, Any]:
    if issubclass(type(owner), type):
        return dict(vars(owner))
    if type(owner) in (staticmethod, classmethod):
        return {"__func__": owner.__func__}
    if type(owner) is types.BuiltinMethodType:
        return {"__self__": owner.__self__}
    if type(owner) is types.FunctionType:
        defaults = {"__defaults__": owner.__defaults__, "__kwdefaults__": owner.__kwdefaults__}
        return {**get_members(owner), **defaults, "__dict__": vars(owner)}
    if issubclass(type(owner), dict):  # the `items` of transformers' model mappings would import every model
        return dict(dict.items(owner)) if dict.__len__(owner) <= MAX_ITEMS else {}
    if issubclass(type(owner), list | tuple | functools.partial | types.MethodType):
        return get_members(owner)
    try:
        # `isinstance` and `getattr` would run the code of a lazy proxy.
        attributes = object.__getattribute__(owner, "__dict__")
    except AttributeError:
        return {}
    return attributes if isinstance(attributes, dict) else {}


@functools.lru_cache(maxsize=1)
def _find_library_paths(targets: tuple[object, ...]) -> dict[int, list[ReferencePath]]:
    """Return the libraries' globals and class attributes that are `targets`. The scan takes about 0.1 s."""
    paths: dict[int, list[ReferencePath]] = {id(target): [] for target in targets}
    for module_name, module in _iterate_modules():
        if not _is_library(module):
            continue
        for name, value in list(_get_references(module).items()):
            if id(value) in paths:
                paths[id(value)].append(ReferencePath(module_name, (name,)))
            elif issubclass(type(value), type) and vars(value).get("__module__") == module_name:
                for key, attribute in list(vars(value).items()):
                    if id(attribute) in paths:
                        paths[id(attribute)].append(ReferencePath(module_name, (name, key)))
    return paths


def _iterate_modules() -> Iterator[tuple[str, types.ModuleType]]:
    for name, module in list(sys.modules.items()):
        is_excluded = name == _CHILD_MAIN_NAME or name.partition(".")[0] == _PACKAGE_NAME
        if issubclass(type(module), types.ModuleType) and not is_excluded:
            yield name, module


def _get_user_modules() -> dict[str, types.ModuleType]:
    return {name: module for name, module in _iterate_modules() if name == "__main__" or not _is_library(module)}


def _is_library(module: types.ModuleType) -> bool:
    file = _get_references(module).get("__file__")
    if not isinstance(file, str):
        return True
    return "site-packages" in file or "dist-packages" in file or file.startswith(_get_stdlib_directory())


@functools.cache
def _get_stdlib_directory() -> str:
    return sysconfig.get_path("stdlib")


def _list_namespaces(module: types.ModuleType) -> list[dict[str, Any]]:
    """Return the globals of `module`. In a child process, `__main__` has a copy of those that its functions use."""
    if module.__name__ != _CHILD_MAIN_NAME:
        return [vars(module)]
    classes = [value for value in vars(module).values() if inspect.isclass(value)]
    members = [member for owner in (module, *classes) for member in vars(owner).values()]
    functions = [inspect.unwrap(member) for member in members if inspect.isroutine(member)]
    namespaces = [getattr(function, "__globals__", {}) for function in functions]
    return [vars(module), *(namespace for namespace in namespaces if namespace.get("__name__") == _CHILD_MAIN_NAME)]
