"""Settings: `configure(...)` first, then `FSDP2_EXT_<NAME>`, then the defaults."""

import dataclasses
import datetime
import os
import re
from collections.abc import Callable, Iterable
from typing import Any

import humanfriendly

# The variable that `fsdp2-ext check` gives its command.
CHECK = "_FSDP2_EXT_CHECK"
_TRUTH = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}


@dataclasses.dataclass(frozen=True)
class Settings:
    strict: bool = True
    load_optimizer: bool = True
    load_scheduler: bool = True
    reschedule: bool = False
    load_rng: bool = True
    exact_data: bool = True
    checksums: bool = True
    verify_resume: bool = True
    async_save: bool = False
    lazy_weights: bool = True
    memory_budget: int = 256 * 2**20
    timeout: float | None = None  # the process group's own
    auto_resume: bool = False
    save_every: float | None = None
    stop_after: float | str | None = None
    keep_every: int | None = None
    remote: str | None = None
    skip_steps: tuple[range, ...] = ()


_NAMES = [field.name for field in dataclasses.fields(Settings)]
_configured: dict[str, Any] = {}


def configure(**settings: Any) -> None:
    """Change settings for this process. Give every rank the same ones.

    A setting given here wins over its environment variable, which is `FSDP2_EXT_` and the name in capitals.

    Args:
        **settings: Any of `strict`, `load_optimizer`, `load_scheduler`, `reschedule`, `load_rng`, `exact_data`,
            `checksums`, `verify_resume`, `async_save`, `lazy_weights`, `memory_budget`, `timeout`, `auto_resume`,
            `save_every`, `stop_after`, `keep_every`, `remote` and `skip_steps`, which docs/api.md describes. `None`
            hands a setting back to its environment variable or default.

    Raises:
        TypeError: If a name is unknown.
        ValueError: If a value cannot be read. Nothing has changed then.

    Example:
        >>> accelerate_fsdp2_ext.configure(async_save=True, memory_budget="1GiB")
    """
    if unknown := sorted(settings.keys() - set(_NAMES)):
        raise TypeError(f"Unknown setting {', '.join(unknown)}. The settings are: {', '.join(_NAMES)}.")
    parsed = {name: None if value is None else _parse(name, value, name) for name, value in settings.items()}
    _configured.update(parsed)


def current() -> Settings:
    values = {}
    for name in _NAMES:
        if _configured.get(name) is not None:
            values[name] = _configured[name]
        elif text := os.environ.get(_variable(name)):
            values[name] = _parse(name, text, _variable(name))
    return Settings(**values)


def disabled() -> bool:
    return _parse_flag(os.environ.get(_variable("disable")) or "0", _variable("disable"))


def how_to_turn_off(*names: str) -> str:
    """The words with which an error names its way out."""
    variables = " ".join(f"{_variable(name)}=0" for name in names)
    return f"set {variables} or call configure({', '.join(f'{name}=False' for name in names)})"


def parse_size(size: int | str, label: str) -> int:
    try:
        nbytes = humanfriendly.parse_size(str(size))
    except humanfriendly.InvalidSize as error:
        raise ValueError(f"{label} must be a size such as 5GB or 256MiB, not {size!r}.") from error
    if nbytes <= 0:
        raise ValueError(f"{label} must be above zero, not {size!r}.")
    return int(nbytes)


def _variable(name: str) -> str:
    return f"FSDP2_EXT_{name.upper()}"


def _parse(name: str, value: Any, label: str) -> Any:
    parsers: dict[str, Callable[[Any, str], Any]] = {
        "memory_budget": parse_size,
        "timeout": parse_seconds,
        "save_every": parse_seconds,
        "stop_after": lambda value, label: (
            "slurm" if str(value).strip().lower() == "slurm" else parse_seconds(value, label)
        ),
        "keep_every": _parse_count,
        "remote": _parse_remote,
        "skip_steps": _parse_steps,
    }
    return parsers.get(name, _parse_flag)(value, label)


def parse_seconds(value: Any, label: str) -> float:
    """The library reads one unit at a time."""
    try:
        if isinstance(value, datetime.timedelta | int | float) and not isinstance(value, bool):
            seconds = value.total_seconds() if isinstance(value, datetime.timedelta) else float(value)
        else:
            parts = re.split(r"(?<=[a-z])\s*(?=\d)", str(value).strip().lower())
            seconds = sum(map(humanfriendly.parse_timespan, parts))
            if len(parts) > 1 and parts[-1][-1].isdigit():  # "3h50" might mean minutes
                raise humanfriendly.InvalidTimespan(value)
    except humanfriendly.InvalidTimespan as error:
        raise ValueError(f"{label} must be a time such as 30, 10m or 3h50m, not {value!r}.") from error
    if not seconds > 0:
        raise ValueError(f"{label} must be above zero, not {value!r}.")
    return float(seconds)


def _parse_remote(value: Any, label: str) -> str:
    """The value is not quoted, since it may hold a secret."""
    if not re.match(r"(s3|gs|az)://?[\w.-]+(/|$)", text := str(value).strip(), re.IGNORECASE):
        raise ValueError(f"{label} must be a URL such as s3://bucket/run, gs://bucket/run or az://container/run.")
    return text


def _parse_count(value: Any, label: str) -> int:
    if not re.fullmatch(r"0*[1-9][0-9_]{0,18}", text := str(value).strip()):
        raise ValueError(f"{label} must be a whole number of steps above zero, not {value!r}.")
    return int(text.replace("_", ""))


def _parse_steps(value: Any, label: str) -> tuple[range, ...]:
    """Text such as "7-9, 15", a number, a `range`, or a list of any of these."""
    if isinstance(value, range) and value.step == 1:
        value = f"{value.start}-{value.stop - 1}"
    if isinstance(value, Iterable) and not isinstance(value, str):
        return tuple(steps for each in value for steps in _parse_steps(each, label))
    found = []
    for word in re.sub(r"\s*-\s*", "-", str(value)).replace(",", " ").split():
        match = re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", word)
        if match is None or not 0 < int(match[1]) <= int(match[2] or match[1]):
            raise ValueError(f"{label} must list steps from 1 up, as in 7-9 or 7-9,15, not {value!r}.")
        found.append(range(int(match[1]), int(match[2] or match[1]) + 1))
    return tuple(found)


def _parse_flag(value: Any, label: str) -> bool:
    flag = _TRUTH.get(str(value).strip().lower())
    if flag is None:
        raise ValueError(f"{label} must be true or false (1 or 0), not {value!r}.")
    return flag
