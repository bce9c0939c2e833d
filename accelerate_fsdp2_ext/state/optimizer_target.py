"""Putting an optimizer's state back exactly as it was saved. No step is ever taken."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Replicate
from torch.optim import Optimizer

from .. import compat, device
from ..errors import CheckpointError, some
from ..format.values import DTYPES, KeyPath, TensorRef, key_of, substitute
from ..storage.capture import parse_placements
from ..storage.reader import ReadPlan, StoredState
from ..tensors import chunks
from ..tensors.checkpointable import ChunkLayout, get_global_shape, is_checkpointable
from ..tensors.chunks import Dims
from .model import KeyRenamer, named_parameters, rename_unknown_keys
from .model_target import KeyMatch, Strictness
from .optimizer import (
    LOCAL_LAYOUTS,
    edited,
    group_names,
    keeping_groups_linked,
    sections_of,
    subtree_at,
    unwrapped_optimizer,
    wrapped_by,
)

# Groups that are divided otherwise than at the save. Trainer splits its groups by each parameter's mesh.


# The lists in which schedulers keep one entry for each group.
PER_GROUP = re.compile(r".*(_lrs?|_lambdas|_momentums)")


class Regrouping(NamedTuple):
    saved_count: int
    # For each group of the live optimizer, the saved one whose settings it takes.
    sources: list[int]


def find_regrouping(
    stored: StoredState,
    saved: Sequence[Mapping[str, Any]],
    live: Sequence[Mapping[str, Any]],
    names: Sequence[Sequence[str]],
) -> Regrouping | None:
    """None unless the two differ only in how groups with equal settings are split or joined, or in the last groups."""
    home = {name: number for number, group in enumerate(saved) for name in group["params"]}
    pairs = {(home[name], number) for number, members in enumerate(names) for name in members if name in home}
    if not pairs or (len(saved) == len(live) and all(old == new for old, new in pairs)):
        return None
    if len(saved) > len(live) and all(old == new for old, new in pairs):  # groups that were added during training
        return Regrouping(len(saved), list(range(len(live))))
    before = [_settings(substitute(each, lambda ref: stored.read_whole([ref.key])[ref.key])) for each in saved]
    kinds = {(before[old], _settings(live[new])) for old, new in pairs}
    if not len(kinds) == len({old for old, _ in kinds}) == len({new for _, new in kinds}):
        return None
    source_of = {new: old for old, new in pairs}
    if any(members and number not in source_of for number, members in enumerate(names)):
        return None
    return Regrouping(len(saved), [source_of.get(number, min(source_of.values())) for number in range(len(live))])


def _settings(group: Mapping[str, Any]) -> str:
    return repr(sorted((key, value) for key, value in group.items() if key not in ("params", "param_names")))


def scheduler_state(state: Any, count: int, regrouping: Regrouping | None) -> Any:
    """A saved scheduler's state, for an optimizer that has `count` groups now."""
    if isinstance(state, list):
        return [scheduler_state(item, count, regrouping) for item in state]
    if type(state) is not dict:
        return state

    def fitted(key: Any, value: Any) -> Any:
        if not (isinstance(value, list) and value and PER_GROUP.fullmatch(str(key))):
            return scheduler_state(value, count, regrouping)
        if regrouping is not None and len(value) == regrouping.saved_count:
            return [value[source] for source in regrouping.sources]
        return value[:1] * count if len(set(map(repr, value))) == 1 and len(value) != count else value

    return {key: fitted(key, value) for key, value in state.items()}


# State that an optimizer's own `state_dict()` has numbered, as in the checkpoint of a run that was not sharded


def _names_by_number(
    saved: Sequence[Mapping[str, Any]], names: Sequence[Sequence[str]], order: Mapping[str, int]
) -> dict[int, str] | None:
    """None if the groups differ in size, unless Trainer has just split some. Those were in the model's `order`."""
    live = iter(filter(None, names))
    found: dict[int, str] = {}
    for numbers in (group["params"] for group in saved):
        pieces: list[Sequence[str]] = []
        while sum(map(len, pieces)) < len(numbers) and (piece := next(live, None)):
            pieces.append(piece)
        members = [name for piece in pieces for name in piece]
        if len(members) != len(numbers):
            return None
        if len(pieces) > 1:
            members.sort(key=lambda name: order.get(name, len(order)))
        found |= dict(zip(numbers, members, strict=True))
    return None if next(live, None) else found


# The load


# In torch's own optimizers, these have the shape of their parameter. In others, they may have any.
_MOMENTS = ("exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum")


class OptimizerPlan(NamedTuple):
    """A load of an optimizer that has been checked, and that `apply` carries out."""

    reads: ReadPlan
    apply: Callable[[], None]
    # The optimizers whose groups are divided otherwise than at the save.
    regroupings: dict[Optimizer, Regrouping]
    # The frozen parameters that have saved state and are in none of the optimizer's groups.
    dropped_parameters: list[str]


def plan_optimizer(
    optimizer: Optimizer,
    models: Sequence[nn.Module],
    stored: StoredState,
    strictness: Strictness,
    shapes: Mapping[int, Dims],
    rename_key: KeyRenamer = lambda key: key,
) -> OptimizerPlan:
    """Match the stored state to the optimizer and locate it.

    `shapes` are those that the parameters had at the save, by identity, as far as they are known.
    """
    optimizer, plan, saved = unwrapped_optimizer(optimizer), ReadPlan(stored), stored.tree.get("optimizer", {})
    owners = (sections_of(optimizer)[1] if wrapped_by(optimizer) else {}) or {(): optimizer}
    sections = {path: _Section(owner, models, stored, path, rename_key) for path, owner in owners.items()}
    matches = {path: section.match(shapes) for path, section in sections.items()}
    for match in matches.values():
        match.enforce(strictness)
    if stored.unmatched:
        raise CheckpointError(
            f"{stored.path} holds state that differs from rank to rank ({some(stored.unmatched, 3)}) and cannot be "
            "resharded. Resume on the mesh that saved it, or set FSDP2_EXT_LOAD_OPTIMIZER=0."
        )
    if absent := [key_of(path) for path in sections if path and not subtree_at(saved, path)]:
        raise CheckpointError(f"{stored.path} has no {some(absent)}: it is of another kind of optimizer.")
    for path in sections:
        saved = edited(saved, path, lambda node: {**node, "state": {}, "param_groups": []})
    loaded = plan.build(saved, stored.empty_where_saved)
    for path, section in sections.items():
        loaded = edited(loaded, path, functools.partial(section.plan, plan, matches[path].keys))
    plan.locate()

    def apply() -> None:
        """torch's `load_state_dict` casts state to the parameter's dtype and mangles strings, so it gets none of it.

        An optimizer with loading logic of its own gets everything, and those two changes are undone afterwards.
        """
        plan.run()
        if type(optimizer).load_state_dict is Optimizer.load_state_dict and not compat.has_load_hooks(optimizer):
            optimizer.load_state_dict({**loaded, "state": {}})
            optimizer.state.update(sections[()].state)
            return
        with keeping_groups_linked(optimizer):
            optimizer.load_state_dict(loaded)
        for section in sections.values():
            section.undo_casts()

    regroupings = {section.optimizer: section.regrouping for section in sections.values() if section.regrouping}
    dropped_parameters = [name for section in sections.values() for name in section.list_dropped_parameters()]
    return OptimizerPlan(plan, apply, regroupings, dropped_parameters)


class _Section:
    """One optimizer's `state` and `param_groups`."""

    def __init__(
        self,
        optimizer: Optimizer,
        models: Sequence[nn.Module],
        stored: StoredState,
        path: KeyPath,
        rename_key: KeyRenamer,
    ) -> None:
        self.optimizer, self.stored, self._prefix = optimizer, stored, key_of(("optimizer", *path, "state"))
        self.saved = subtree_at(stored.tree, ("optimizer", *path))
        self.state: dict[Any, Any] = {}
        self.names = group_names(self.optimizer, models)
        # DCP drops empty containers, so stock's checkpoint of a stateless optimizer has no `state`.
        self.saved_state = self.saved.get("state", {})
        self.saved_groups = self.saved.get("param_groups", [])
        # The number or the earlier name under which a parameter's state is stored, if not under its name.
        self._stored_names: dict[str, str] = {}
        self._is_numbered = False
        if any(type(each) is int for group in self.saved_groups for each in group["params"]):
            self._give_names({name: place for place, name in enumerate(named_parameters(models[0]))})
        self._apply_renames(rename_unknown_keys(self._list_saved_names(), named_parameters(models[0]), rename_key))
        self._frozen = {name for name, each in named_parameters(models[0]).items() if not each.requires_grad}
        self.parameters = {
            name: (parameter, group)
            for names, group in zip(self.names, self.optimizer.param_groups, strict=True)
            for name, parameter in zip(names, group["params"], strict=True)
        }
        self.regrouping = find_regrouping(stored, self.saved_groups, optimizer.param_groups, self.names)

    def _list_saved_names(self) -> list[str]:
        return [name for group in self.saved_groups for name in group["params"]]

    def list_dropped_parameters(self) -> list[str]:
        absent_names = self._frozen - self.parameters.keys()
        return [name for name in self._list_saved_names() if name in absent_names and self.saved_state.get(name)]

    def _apply_renames(self, new_names: Mapping[Any, str]) -> None:
        """Key the saved state and groups by the parameters' present names."""
        self._stored_names |= {name: str(old_name) for old_name, name in new_names.items()}
        self.saved_state = {new_names.get(key, key): value for key, value in self.saved_state.items()}
        self.saved_groups = [
            {**group, "params": [new_names.get(key, key) for key in group["params"]]} for group in self.saved_groups
        ]

    def _give_names(self, order: Mapping[str, int]) -> None:
        if (name_of := _names_by_number(self.saved_groups, self.names, order)) is None:
            raise CheckpointError(
                f"{self.stored.path} numbers its parameters, in groups of "
                f"{[len(group['params']) for group in self.saved_groups]}, and this optimizer has groups of "
                f"{list(map(len, self.names))}. Train the same parameters, or set FSDP2_EXT_LOAD_OPTIMIZER=0."
            )
        self._is_numbered = True
        self._apply_renames(name_of)

    def match(self, shapes: Mapping[int, Dims]) -> KeyMatch:
        saved = {name: number for number, group in enumerate(self.saved_groups) for name in group["params"]}
        match = KeyMatch(
            surplus=[str(name) for name in saved if name not in self.parameters and name not in self._frozen]
        )
        if len(self.saved_groups) != len(self.names) and not self.regrouping:
            match.misshapen["param_groups"] = f"{len(self.saved_groups)} parameter groups there, {len(self.names)} here"
        for number, names in enumerate(self.names):
            for name in names:
                if name not in saved:
                    match.missing.append(name)
                    continue
                if saved[name] != number and not self.regrouping:
                    match.misshapen[name] = f"{name} is in group {saved[name]} there and in group {number} here"
                needed = get_global_shape(self.parameters[name][0])
                if match.compare(name, self._saved_shape(name, shapes, needed), needed):
                    match.keys.append(name)
        return match

    def _saved_shape(self, name: str, shapes: Mapping[int, Dims], needed: Dims) -> Dims:
        """That of the parameter whose state this is. A number does not prove that it was the one of this name."""
        state, parameter = self.saved_state.get(name), compat.identity(self.parameters[name][0])
        if state and parameter in shapes and not (self._is_numbered and shapes[parameter] == needed):
            return shapes[parameter]
        is_torchs = isinstance(state, dict) and type(self.optimizer).step.__module__.startswith("torch.")
        moments = (state.get(key) for key in _MOMENTS) if is_torchs else ()
        infos = (self.stored.tensors[moment.key] for moment in moments if isinstance(moment, TensorRef))
        found = [info.shape for info in infos if not info.is_plain]
        return found[0] if found and needed not in found else needed

    def plan(self, plan: ReadPlan, keys: Sequence[str], others: dict[str, Any]) -> dict[str, Any]:
        """What `load_state_dict` takes, once `plan` has filled in the state of the parameters in `keys`."""
        stored = self.stored
        numbers = {name: number for number, name in enumerate(self.parameters)}
        groups = [dict(group) for group in self.optimizer.param_groups]
        if self.regrouping is not None:
            taken = (
                plan.build(self.saved_groups[source], stored.empty_where_saved) for source in self.regrouping.sources
            )
            groups = [
                {**group, **{key: value for key, value in saved.items() if key != "param_names"}}
                for group, saved in zip(groups, taken, strict=True)
            ]
        elif len(self.saved_groups) == len(groups):
            groups = plan.build(self.saved_groups, stored.empty_where_saved)
        groups = [
            {**group, "params": [numbers[name] for name in names]}
            for group, names in zip(groups, self.names, strict=True)
        ]
        flags = {name: group for group, names in zip(groups, self.names, strict=True) for name in names}

        named = {name for group in self.saved_groups for name in group["params"]}
        state = {
            key: plan.build(value, stored.empty_where_saved)
            for key, value in self.saved_state.items()
            if key not in named
        }
        for name in keys:
            if name in self.saved_state:
                make = functools.partial(self._destination, name, flags[name])
                state[numbers[name]] = plan.build(self.saved_state[name], make, self.parameters[name][0])
        parameters = [parameter for parameter, _ in self.parameters.values()]
        self.state = {parameters[key] if type(key) is int else key: value for key, value in state.items()}
        others = {key: value for key, value in others.items() if key != LOCAL_LAYOUTS}
        return {**others, "state": state, "param_groups": groups}

    def _destination(self, name: str, group: dict[str, Any], key: str) -> torch.Tensor:
        parameter, info = self.parameters[name][0], self.stored.tensors[key]
        dtype, entry = DTYPES[info.dtype], key.removeprefix(f"{self._prefix}.{self._stored_names.get(name, name)}.")
        local_layout = self.saved.get(LOCAL_LAYOUTS, {}).get(f"{name}.{entry}")
        if local_layout is not None and self.stored.is_same_mesh:
            local_shape, *attributes = local_layout
            return ChunkLayout(*attributes).attach_to(torch.zeros(local_shape, dtype=dtype, device=parameter.device))
        live = self.optimizer.state.get(parameter, {}).get(entry)
        for template in () if info.is_plain else (live, parameter):
            if is_checkpointable(template) and get_global_shape(template) == info.shape:
                return chunks.empty_like(template, dtype)
        was_whole = name in self.stored.unsharded and bool(info.shape)
        if isinstance(parameter, DTensor) and (was_whole or (not info.is_plain and (info.shape or info.layout != "?"))):
            mesh, placements = parameter.device_mesh, parameter.placements
            follows_parameter = info.shape == parameter.shape and (
                was_whole or "S" in info.layout or info.layout == "?"
            )
            if follows_parameter:
                # Reusing the memory of a live tensor spares a second copy of the state.
                fits = isinstance(live, DTensor) and (live.dtype, live.shape) == (dtype, info.shape)
                if fits and live.placements == placements and type(compat.local_tensor(live)) is torch.Tensor:
                    return live
                return chunks.empty_like(parameter, dtype)
            if info.layout == "?" and self._was_cut_like(key, parameter):
                return chunks.empty_distributed(info.shape, dtype, parameter.device, mesh, placements)
            # State that is made from a sharded gradient is a DTensor, and a replicated one goes with any other.
            if info.layout != "?" or self._is_numbered:
                saved = [] if info.is_plain or info.layout == "?" else parse_placements(info.layout)
                placements = saved if len(saved) == mesh.ndim else [Replicate()] * mesh.ndim  # type: ignore[assignment]
                return chunks.empty_distributed(info.shape, dtype, parameter.device, mesh, placements)
        on_host = not info.shape and info.layout != "device"
        if entry == "step" and (group.get("fused") or group.get("capturable")):
            on_host = False
        return self.stored.empty(key, device.HOST if on_host else parameter.device)

    def _was_cut_like(self, key: str, parameter: DTensor) -> bool:
        """Stock's files do not say how a tensor was sharded, but a DCP folder's chunks show the dimensions."""
        stored = next(iter(self.stored.tables())).get(key, ())
        cut = {dim for chunk in stored for dim, offset in enumerate(chunk.offsets) if offset}
        return bool(cut) and cut == {each.dim for each in parameter.placements if hasattr(each, "dim")}

    def undo_casts(self) -> None:
        optimizer = self.optimizer
        for owner, entries in self.state.items():
            for key, value in entries.items() if isinstance(entries, dict) else ():
                now = optimizer.state[owner].get(key)
                was_cast = torch.is_tensor(value) and torch.is_tensor(now) and now.dtype != value.dtype
                if was_cast or (isinstance(value, str) and isinstance(now, str)):
                    optimizer.state[owner][key] = value
