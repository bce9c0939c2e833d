"""Whether the installed releases of the libraries have what the table counts on."""

import importlib
import inspect
import sys
from typing import Any

from packaging.version import Version

from ..errors import CheckpointError, some
from ..signatures import get_signature
from .table import PATCHES, READS, SWAPS, Names, Patch

# The first and last minor release that the tests have run on.
TESTED = {"accelerate": ((1, 11), (1, 16)), "transformers": ((5, 6), (5, 27)), "torch": ((2, 11), (2, 16))}


def _imported(*libraries: str) -> dict[str, str]:
    return {library: str(sys.modules[library].__version__) for library in libraries if library in sys.modules}


def imported() -> dict[str, str]:
    return _imported(*TESTED, "peft", "trl", "datasets")


def _describe_tested() -> str:
    return ", ".join(f"{name} {low[0]}.{low[1]} to {high[0]}.{high[1]}" for name, (low, high) in TESTED.items())


def doubts() -> list[str]:
    return [
        f"{library} {version} is newer than accelerate-fsdp2-ext has been tested with ({_describe_tested()})."
        for library, version in _imported(*TESTED).items()
        if Version(version).release[:2] > TESTED[library][1]
    ]


def refusal(faults: list[str]) -> CheckpointError:
    releases = ", ".join(map(" ".join, imported().items()))
    return CheckpointError(
        f"accelerate-fsdp2-ext cannot checkpoint a sharded run on {releases}: {some(faults)}. Install "
        f"{_describe_tested()}, upgrade accelerate-fsdp2-ext, or set FSDP2_EXT_DISABLE=1."
    )


def faults(trigger: str) -> list[str]:
    """Of the rows that are due once the module `trigger` has been imported."""
    return [fault for patch in PATCHES.get(trigger, ()) if (fault := _fault(patch))]


def find_missing_names(trigger: str) -> list[str]:
    """Return the faults of the swapped and read names of the module `trigger`. This imports FSDP."""
    found = []
    for row in (*SWAPS.get(trigger, ()), *READS.get(trigger, ())):
        found += [f"{row.module}{'.' * bool(row.owner)}{row.owner} has no {name}" for name in _gone(row)]
    if trigger == "accelerate":
        try:
            importlib.import_module("..compat", __package__)
        except CheckpointError as error:
            found.append(str(error))
    return found


def owner_of(patch: Patch) -> tuple[Any, str]:
    class_name, _, name = patch.name.rpartition(".")
    module = sys.modules.get(patch.module)
    return getattr(module, class_name, None) if class_name else module, name


def _is_due(row: Names) -> bool:
    library = row.module.partition(".")[0]
    is_new_enough = not row.since or Version(sys.modules[library].__version__).release >= Version(row.since).release
    return is_new_enough and not row.optional


def _gone(row: Names) -> list[str]:
    """An instance's attribute counts as there if the code of its class uses that name."""
    if not _is_due(row):
        return []
    try:
        owner: Any = importlib.import_module(row.module)
    except ImportError:
        return row.names.split()
    owner = getattr(owner, row.owner, None) if row.owner else owner
    members = (each for kind in getattr(owner, "__mro__", ()) for each in vars(kind).values())
    methods = [inspect.unwrap(each) for each in members if inspect.isfunction(each)]
    codes = [method.__code__ for method in methods if inspect.isfunction(method)]
    used = {name for code in codes for name in (*code.co_names, *code.co_consts) if isinstance(name, str)}
    return [name for name in row.names.split() if not hasattr(owner, name) and name not in used]


def _fault(patch: Patch) -> str | None:
    owner, name = owner_of(patch)
    function = None if owner is None else vars(owner).get(name)
    if not callable(function):
        return None if patch.optional else f"{patch.module}.{patch.name} is gone"
    parameters = get_signature(function).parameters
    passes_on = any(each.kind is inspect.Parameter.VAR_KEYWORD for each in parameters.values())
    is_upstreams = function.__module__.partition(".")[0] == patch.module.partition(".")[0]
    expected = patch.parameters.split()
    if is_upstreams:
        is_intact = [each for each in parameters if each in expected] == expected
    else:  # another library's replacement, which may name its parameters as it likes
        is_intact = passes_on or len(parameters) >= len(expected) or "args" in parameters
    return None if is_intact else f"{patch.module}.{patch.name} no longer takes ({', '.join(expected)})"
