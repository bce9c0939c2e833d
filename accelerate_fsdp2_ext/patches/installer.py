"""Putting the table's adapters in place, in either import order, keeping them there, and taking them out again."""

import functools
import importlib
import inspect
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from types import FunctionType, ModuleType
from typing import Any

import wrapt

from .. import settings
from ..log import logger
from ..signatures import get_signature
from ..supervision import is_spawned_process
from . import releases
from .detect import always, is_sharded_run, may_shard, refers_to
from .table import BINDERS, LOST_WITHOUT, PATCHES, READS, SWAPS, WRAPPED_UNLESS_CALLED, Patch

_MARK = "_fsdp2_ext"


@dataclass
class _Binding:
    patch: Patch
    owner: Any
    name: str
    original: Any
    wrapper: Any

    @property
    def current(self) -> Any:
        return vars(self.owner).get(self.name)


@dataclass
class _Installation:
    is_on: bool = False
    # By the module after whose import they were made.
    bindings: dict[str, list[_Binding]] = field(default_factory=dict)
    # What the installed releases lack. With any, sharded runs are refused and all others left alone.
    faults: list[str] = field(default_factory=list)
    # The triggers whose names the next patched call checks.
    unchecked_triggers: list[str] = field(default_factory=list)
    hooked: set[str] = field(default_factory=set)
    warned: set[str] = field(default_factory=set)
    observers: set[Callable[..., Any]] = field(default_factory=set)
    # How often the wrapper of each patch has been called, by its name.
    call_counts: Counter[str] = field(default_factory=Counter)

    @property
    def all_bindings(self) -> list[_Binding]:
        return [binding for group in self.bindings.values() for binding in group]


_installation = _Installation()


def install() -> None:
    """Patch accelerate and Trainer, now or when they are imported. Importing this package makes this call.

    It does nothing if the patches are in place, or under `FSDP2_EXT_DISABLE=1`. If an installed library lacks
    something that a patch relies on, a sharded run raises `CheckpointError` as it starts, and others are left alone.

    Example:
        >>> accelerate_fsdp2_ext.uninstall()
        >>> accelerate_fsdp2_ext.install()
    """
    if _installation.is_on or settings.disabled():
        return
    _installation.is_on = True
    for trigger in {**PATCHES, **SWAPS, **READS}:
        if trigger in sys.modules:
            _patch(trigger)
        elif trigger not in _installation.hooked:
            _installation.hooked.add(trigger)
            wrapt.register_post_import_hook(lambda module: _patch(module.__name__), trigger)


def uninstall() -> None:
    """Take every patch out. One that another library has wrapped in turn stays, but only calls through.

    Example:
        >>> accelerate_fsdp2_ext.uninstall()
        >>> accelerator.save_state("saved by stock")
    """
    _installation.is_on = False
    bindings = _installation.all_bindings
    _installation.bindings.clear()
    _installation.faults.clear()
    _installation.unchecked_triggers.clear()
    for binding in bindings:
        if binding.current is binding.wrapper:
            setattr(binding.owner, binding.name, binding.original)
    _rebind_everywhere({id(binding.wrapper): binding.original for binding in bindings})


def is_installed() -> bool:
    """Tell whether the patches are on.

    Returns:
        False after `uninstall`, or under `FSDP2_EXT_DISABLE=1`.

    Example:
        >>> assert accelerate_fsdp2_ext.is_installed()
    """
    return _installation.is_on


def _patch(trigger: str) -> None:
    if not _installation.is_on or trigger in _installation.bindings:
        return
    bindings = _installation.bindings[trigger] = []
    _installation.faults += releases.faults(trigger)
    _installation.unchecked_triggers.append(trigger)
    if not is_spawned_process():  # a spawned loader worker would import FSDP for nothing
        _check_names()
    wrappers: dict[int, Any] = {}
    for patch in PATCHES.get(trigger, ()):
        home, name = releases.owner_of(patch)
        owners = [home] if patch.adapter and home is not None else []
        if owners and isinstance(home, ModuleType):
            owners += [sys.modules[each] for each in BINDERS if each in sys.modules and sys.modules[each] is not home]
        for owner in owners:
            if callable(original := vars(owner).get(name)) and not hasattr(original, _MARK):
                if id(original) not in wrappers:
                    wrappers[id(original)] = _wrap(patch, original, _positional_names(patch, vars(home).get(name)))
                bindings.append(_Binding(patch, owner, name, original, wrappers[id(original)]))
                setattr(owner, name, wrappers[id(original)])
    _rebind_everywhere({id(each.original): each.wrapper for each in bindings if isinstance(each.owner, ModuleType)})


def _check_names() -> None:
    while _installation.unchecked_triggers:
        _installation.faults += releases.find_missing_names(_installation.unchecked_triggers.pop())


def _rebind_everywhere(replacements: dict[int, Any]) -> None:
    """Follow every `from module import function` that has already run, a user's script included."""
    for module in list(sys.modules.values()) if replacements else ():
        if type(module) is ModuleType:
            for name, value in list(vars(module).items()):
                if id(value) in replacements:
                    setattr(module, name, replacements[id(value)])


def renew() -> None:
    """Go around the methods that other libraries have replaced since the import, or observe if they call ours."""
    observers: dict[int, Any] = {}
    _bind_imported_functions()
    for binding in _installation.all_bindings:
        patch = binding.patch
        current = binding.current
        if not callable(current) or current is binding.wrapper or _is_ours(current):
            continue
        if type(current) is FunctionType and current in _installation.observers:
            continue
        calls_ours = patch.name in WRAPPED_UNLESS_CALLED and (
            refers_to(current, binding.wrapper)
            or any(value is binding.wrapper for value in vars(binding.owner).values())
        )
        if patch.name not in LOST_WITHOUT or (patch.name in WRAPPED_UNLESS_CALLED and not calls_ours):
            binding.original = current
            binding.wrapper = _wrap(patch, current, _positional_names(patch, binding.wrapper))
            setattr(binding.owner, binding.name, binding.wrapper)
        else:
            setattr(binding.owner, binding.name, observers.setdefault(id(current), _observe_calls(patch, current)))
    for doubt in releases.doubts():
        _warn_once(doubt)


def _bind_imported_functions() -> None:
    """Track the patched functions in those of `BINDERS` that have imported them since they were patched."""
    for bindings in _installation.bindings.values():
        bound = {(binding.owner, binding.name) for binding in bindings}
        functions = {binding.name: binding for binding in bindings if isinstance(binding.owner, ModuleType)}
        for module in filter(None, map(sys.modules.get, BINDERS)):
            names = [name for name in functions if name in vars(module) and (module, name) not in bound]
            bindings += [replace(functions[name], owner=module) for name in names]


def _observe_calls(patch: Patch, replacement: Callable[..., Any]) -> Callable[..., Any]:
    """Return a wrapper of another library's `replacement` that warns if a call of it does not reach our adapter."""

    @functools.wraps(replacement)
    def observer(*args: Any, **kwargs: Any) -> Any:
        call_count = _installation.call_counts[patch.name]
        result = _call(patch, replacement, args, kwargs)
        if _installation.is_on and is_sharded_run() and _installation.call_counts[patch.name] == call_count:
            _warn_once(
                f"{_get_library_name(replacement)} has put its own {patch.name} in the place of ours and did not call "
                f"ours, so this run goes without {LOST_WITHOUT[patch.name]}."
            )
        return result

    _installation.observers.add(observer)
    return observer


def _get_library_name(function: Any) -> str:
    """Return the module that defines `function`. `functools.wraps` overwrites its `__module__`."""
    return getattr(function, "__globals__", {}).get("__name__", "Another library")


def _warn_once(message: str) -> None:
    from ..ranks import world

    if world().leads and message not in _installation.warned:
        _installation.warned.add(message)
        logger.warning(message)


# The wrapper


def _wrap(patch: Patch, original: Callable[..., Any], names: list[str]) -> Callable[..., Any]:
    """The adapter gets every argument but `self` under upstream's name for it, however the caller passed it."""
    module, _, function = (patch.adapter or "").rpartition(".")
    home, name = releases.owner_of(patch)
    unnamed = int("." in patch.name)

    @functools.cache
    def adapter() -> Any:
        return getattr(importlib.import_module(f"{__package__}.{module}"), function)

    def by_name(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        named = dict(zip(names[unnamed:], args[unnamed:], strict=False))
        return (args, kwargs) if len(args) > len(names) or named.keys() & kwargs else (args[:unnamed], named | kwargs)

    def called_with(count: int) -> Callable[..., Any]:
        """Another library's function may have other names, so it gets as many by position as the caller gave."""

        @functools.wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = by_name(args, kwargs)
            return _call(patch, original, (*args, *(kwargs.pop(each) for each in names[len(args) : count])), kwargs)

        return call

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        _installation.call_counts[patch.name] += 1
        outermost = vars(home).get(name)
        is_renewed = unnamed and outermost is not wrapper and _is_ours(outermost)
        if _installation.is_on and not is_renewed:
            rest, named = by_name(args, kwargs)
            _check_names()
            if not _installation.faults:
                if patch.when(*rest, **named):
                    return adapter()(called_with(len(args)), *rest, **named)
            elif patch.when is not always and may_shard(*rest, **named):
                raise releases.refusal(_installation.faults)
        return _call(patch, original, args, kwargs)

    vars(wrapper)[_MARK] = wrapper
    signature = get_signature(original)
    if patch.adds and all(each.kind is each.POSITIONAL_OR_KEYWORD for each in signature.parameters.values()):
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        added = [
            inspect.Parameter(name, kind, default=value)
            for name, value in patch.adds
            if name not in signature.parameters
        ]
        vars(wrapper)["__signature__"] = signature.replace(parameters=[*signature.parameters.values(), *added])
    return staticmethod(wrapper) if isinstance(original, staticmethod) else wrapper


def _call(patch: Patch, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call `function` as its class would. A method that wrapt has wrapped learns its instance only by being bound."""
    if isinstance(function, wrapt.FunctionWrapper) and "." in patch.name and args:
        return function.__get__(args[0], type(args[0]))(*args[1:], **kwargs)
    return function(*args, **kwargs)


def _positional_names(patch: Patch, function: Any) -> list[str]:
    """None of another library's function that names its parameters otherwise."""
    parameters = get_signature(function).parameters if callable(function) else {}
    names = [name for name, each in parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD]
    return names if all(name in parameters for name in patch.parameters.split()) else []


def _is_ours(function: Any) -> bool:
    """Return whether `function` is our wrapper itself. `functools.wraps` copies the mark to one around it."""
    return function is not None and getattr(function, _MARK, None) is function
