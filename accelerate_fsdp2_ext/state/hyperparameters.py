"""The settings of optimizers and schedulers across a resume.

A checkpoint holds them as training had left them, and also a record of what its script had asked for. Whatever today's
script asks for differently applies from the next step. All else comes from the checkpoint.
"""

import copy
import functools
import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch.optim.lr_scheduler import LambdaLR

from .. import compat, settings
from ..credentials import digest
from ..ranks import world
from ..signatures import get_signature
from ..swaps import swapped
from .optimizer import unwrapped_optimizer, wrapped_by
from .optimizer_target import PER_GROUP, Regrouping, scheduler_state

# What torch's schedulers keep in a parameter group.
_SCHEDULED = ("lr", "initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum")
# In a scheduler's state, these say where it stands and not how it was set up.
_POSITION = ("last_epoch", "_step_count", "_last_lr", "base_lrs")
# The state that one of torch's optimizers expects once an option is on.
_STATE_FOR = {"amsgrad": "max_exp_avg_sq", "centered": "grad_avg", "momentum": "momentum_buffer"}
_LONGEST_VALUE = 200

Record = dict[str, Any]
# By name, the earlier value and today's.
Changes = dict[str, tuple[Any, Any]]


class Hyperparameters:
    """What one script has asked for. A gradient scaler counts as a scheduler that has no optimizer."""

    def __init__(self) -> None:
        self._groups: WeakKeyDictionary[Any, list[dict[str, Any]]] = WeakKeyDictionary()
        self._schedulers: WeakKeyDictionary[Any, Record] = WeakKeyDictionary()
        self._scheduled: WeakSet[Any] = WeakSet()

    def note(self, optimizers: Sequence[Any], schedulers: Sequence[Any], *, has_trained: bool) -> None:
        """Call this as they are handed over, before a step or a load changes them. A first scheduler sets rates too."""
        new = [each for each in map(unwrapped, schedulers) if each not in self._schedulers]
        self._schedulers.update({each: _scheduler_record(each) for each in new})
        scheduled = set(_holders([each.optimizer for each in new if getattr(each, "optimizer", None)]))
        for optimizer in _holders(optimizers):
            if optimizer not in self._groups or (optimizer in scheduled - set(self._scheduled) and not has_trained):
                self._groups[optimizer] = list(map(_asked_of, optimizer.param_groups))
        self._scheduled |= scheduled

    def record(self, optimizers: Sequence[Any], schedulers: Sequence[Any]) -> Record:
        return {
            "groups": [[_plain_items(group) for group in self._groups.get(each, ())] for each in _holders(optimizers)],
            "schedulers": [self._schedulers.get(each, {}) for each in map(unwrapped, schedulers)],
        }

    @contextmanager
    def resuming(
        self,
        optimizers: Sequence[Any],
        schedulers: Sequence[Any],
        saved: Record,
        regrouped: Mapping[Any, Regrouping],
        step: int,
    ) -> Iterator[Changes]:
        """Around the load of the optimizers and schedulers. A collective, in which rank 0's script counts."""
        options, holders, schedulers = settings.current(), _holders(optimizers), list(map(unwrapped, schedulers))
        now = self.record(optimizers, schedulers)
        of_groups, of_schedulers = world().broadcast(_compare(saved, now, list(map(regrouped.get, holders))))
        rates = {each: [_scheduled(group) for group in each.param_groups] for each in holders}
        rerated = {each for each, groups in zip(holders, of_groups, strict=True) if _touch(groups, _SCHEDULED)}
        schedules = [
            _Schedule(each, changes, regrouped, step, rerated)
            for each, changes in zip(schedulers, of_schedulers, strict=True)
        ]
        with ExitStack() as stack:
            for schedule in schedules:
                stack.enter_context(swapped(schedule.scheduler, load_state_dict=schedule.load))
            yield _named("optimizer", itertools.chain(*of_groups)) | _named("scheduler", of_schedulers)
        replayed = set(_holders([each.optimizer for each in schedules if each.is_replayed]))
        scheduled = set(_holders([each.optimizer for each in schedules if each.optimizer is not None]))
        updates = [
            (holder, group, _updates(group, asked, changes, is_scheduled=holder in scheduled))
            for holder, its_changes in zip(holders, of_groups, strict=True)
            for group, asked, changes in zip(
                holder.param_groups, self._groups.get(holder, ()), its_changes, strict=False
            )
            if options.load_optimizer
        ]
        for holder, group, values in updates:  # only now, since a wrapper shares its groups with what it wraps
            group.update(values)
            _fit_state(holder, group, values)
        for holder in holders if options.reschedule else replayed:
            for group, its_rates in zip(holder.param_groups, rates[holder], strict=False):
                for key in _SCHEDULED:
                    group.pop(key, None)
                group.update(its_rates)
        for schedule in schedules:
            schedule.finish()


class _Schedule:
    """One scheduler in one load. If its rates or its set-up have changed, it is stepped to its place and not loaded."""

    def __init__(
        self, scheduler: Any, changes: Changes, regrouped: Mapping[Any, Regrouping], step: int, rerated: set[Any]
    ) -> None:
        self.scheduler, self._changes, self._position = scheduler, changes, step
        self._load: Callable[[Any], Any] = scheduler.load_state_dict
        self.optimizer: Any = getattr(scheduler, "optimizer", None) and unwrapped_optimizer(scheduler.optimizer)
        self._regrouping, options = regrouped.get(self.optimizer), settings.current()
        self._is_rerated = self.optimizer is not None and not rerated.isdisjoint(_holders([self.optimizer]))
        # The steps of some are metrics, which are gone.
        self._can_step = self.optimizer is not None and all(
            each.default is not each.empty or each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
            for each in get_signature(scheduler.step).parameters.values()
        )
        has_changed = "class" in changes or (self._can_step and bool(changes or self._is_rerated))
        self.is_replayed = self.optimizer is not None and (
            options.reschedule or (options.load_scheduler and has_changed)
        )

    def load(self, state: Any) -> None:
        if self.is_replayed:
            # It need not have been stepped once for each step of the optimizer.
            counts = (each["last_epoch"] for each in (state, *state.get("_schedulers", ())) if "last_epoch" in each)
            self._position = next(counts, self._position)
            return
        if self.optimizer is not None:
            state = scheduler_state(state, len(self.optimizer.param_groups), self._regrouping)
        asked = self.scheduler.state_dict() if self._changes else {}
        self._load({**state, **{key: asked[key] for key in self._changes if key in asked}} if asked else state)

    def finish(self) -> None:
        options = settings.current()
        if self.is_replayed and self._can_step:
            self._replay()
        if self.is_replayed or self.optimizer is None:
            return
        if options.load_optimizer != options.load_scheduler:
            self._set_rates(compat.last_rates(self.scheduler))
        elif self._is_rerated:
            compat.set_last_rates(self.scheduler, [group["lr"] for group in self.optimizer.param_groups])
        if options.load_scheduler:
            self._follow_the_curve()

    def _replay(self) -> None:
        """Many schedulers derive each rate from the one before."""
        steps = self._position
        if getattr(self.scheduler, "last_epoch", 0) > 0:
            self.scheduler.last_epoch, steps = -1, steps + 1
            self._set_rates([group["initial_lr"] for group in self.optimizer.param_groups])
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r".*`optimizer\.step\(\)`")  # torch takes this for a mistake in the loop
            for _ in range(steps):
                self.scheduler.step()

    def _follow_the_curve(self) -> None:
        """A LambdaLR's curve is code, which no checkpoint holds. The saved rate may lie on an old one."""
        scheduler = self.scheduler
        # Any other kind of callable may count its calls.
        kinds = FunctionType | functools.partial
        if type(scheduler) is LambdaLR and all(isinstance(each, kinds) for each in scheduler.lr_lambdas):
            pairs = zip(scheduler.base_lrs, scheduler.lr_lambdas, strict=True)
            rates = [base * curve(scheduler.last_epoch) for base, curve in pairs]
            if list(map(float, rates)) != list(map(float, scheduler.get_last_lr())):
                self._set_rates(rates)
                compat.set_last_rates(scheduler, rates)

    def _set_rates(self, rates: Sequence[Any]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates, strict=False):
            group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], torch.Tensor) else rate


def unwrapped(scheduler: Any) -> Any:
    return scheduler.scheduler if type(scheduler).__module__.startswith("accelerate.") else scheduler


def _holders(optimizers: Sequence[Any]) -> list[Any]:
    """The optimizers, and those that they wrap."""
    return [each for outer in map(unwrapped_optimizer, optimizers) for each in (outer, *wrapped_by(outer))]


# The record


def _scheduled(group: Mapping[str, Any]) -> dict[str, Any]:
    return copy.deepcopy({key: group[key] for key in _SCHEDULED if key in group})


def _asked_of(group: Mapping[str, Any]) -> dict[str, Any]:
    """With the rate as it was before a scheduler's warm-up lowered it."""
    asked = {key: value for key, value in group.items() if key not in ("params", "param_names")} | _scheduled(group)
    asked["lr"] = asked.pop("initial_lr", asked.get("lr"))
    return asked


def _scheduler_record(scheduler: Any) -> Record:
    return {**_plain_items(scheduler.state_dict()), "class": type(scheduler).__name__}


def _plain_items(values: Any) -> Record:
    plain = _plain(values) if isinstance(values, Mapping) else {}
    return {key: digest(repr(each)) if len(repr(each)) > _LONGEST_VALUE else each for key, each in plain.items()}


def _plain(value: Any, key: str = "") -> Any:
    """As JSON holds it. Text is hashed, and objects, which have no value to compare, are None."""
    if isinstance(value, Mapping):
        return {str(name): _plain(item, str(name)) for name, item in value.items() if name not in _POSITION}
    if isinstance(value, list | tuple):
        items = list(map(_plain, value))
        # Another mesh divides the same parameters into other groups.
        return list({repr(item): item for item in items}.values()) if PER_GROUP.fullmatch(key) else items
    if hasattr(value, "item") and math.prod(value.shape) == 1:
        value = value.item()
    if isinstance(value, int | float):
        return value if math.isfinite(value) else str(value)
    return digest(str(value)) if isinstance(value, str | torch.dtype) else None


def _compare(
    saved: Record, now: Record, regroupings: Sequence[Regrouping | None]
) -> tuple[list[list[Changes]], list[Changes]]:
    """The changes to each group of each optimizer, and to each scheduler."""

    def at(records: Sequence[Any], number: int) -> Any:
        return records[number] if number < len(records) else {}

    def changes(then: Record, today: Record) -> Changes:
        return {key: (then[key], value) for key, value in today.items() if then.get(key, value) != value}

    def of_groups(then: Any, today: list[Record], regrouping: Regrouping | None) -> list[Changes]:
        sources = regrouping.sources if regrouping else range(len(today))
        return [changes(at(then, source), group) for source, group in zip(sources, today, strict=False)]

    return (
        [
            of_groups(at(saved.get("groups", ()), number), groups, regroupings[number])
            for number, groups in enumerate(now["groups"])
        ],
        [changes(at(saved.get("schedulers", ()), number), each) for number, each in enumerate(now["schedulers"])],
    )


def _touch(changes: Sequence[Changes], keys: Sequence[str]) -> bool:
    return any(key in each for each in changes for key in keys)


def _named(owner: str, changes: Iterable[Changes]) -> Changes:
    named: Changes = {}
    for key, (then, now) in (item for each in changes for item in each.items()):
        if key == "betas" and len(then) == len(now):
            named |= {f"the {owner}'s betas[{n}]": pair for n, pair in enumerate(zip(then, now, strict=True))}
        else:
            named[f"the {owner}'s {key}"] = then, now
    return {name: (then, now) for name, (then, now) in named.items() if then != now}


# Applying a change to a loaded group


def _updates(
    loaded: Mapping[str, Any], asked: Mapping[str, Any], changes: Changes, *, is_scheduled: bool
) -> dict[str, Any]:
    values = {key: asked[key] for key in changes if key in asked}
    if "betas" in values and len(changes["betas"][0]) == len(values["betas"]):  # a scheduler may drive one of them
        choices = zip(*changes["betas"], loaded["betas"], asked["betas"], strict=True)
        values["betas"] = tuple(kept if then == now else new for then, now, kept, new in choices)
    if "lr" in values:
        values["lr"], then = copy.deepcopy(values["lr"]), changes["lr"][0]
        if "initial_lr" in loaded:
            values["initial_lr"] = copy.deepcopy(values["lr"])
        if (is_scheduled or "initial_lr" in loaded) and isinstance(then, int | float) and then:
            values["lr"] *= float(loaded["lr"]) / then  # the schedule keeps its place
    return values


def _fit_state(optimizer: Any, group: Mapping[str, Any], changed: Mapping[str, Any]) -> None:
    """torch makes a parameter's state once, for the options of that moment."""
    if not type(optimizer).__module__.startswith("torch."):
        return
    for parameter in group["params"]:
        if state := optimizer.state.get(parameter):
            for name in (name for option, name in _STATE_FOR.items() if changed.get(option) and name not in state):
                state[name] = torch.zeros_like(parameter)
            if (changed.get("fused") or changed.get("capturable")) and "step" in state:
                state["step"] = state["step"].to(parameter.device)


def has_other_evaluation_weights(optimizer: Any) -> bool:
    """Schedule-free optimizers train at one point and evaluate at another, to which their `eval()` moves the model."""
    return any(group.get("train_mode") for group in getattr(optimizer, "param_groups", ()))
