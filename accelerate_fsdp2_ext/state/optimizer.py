"""Optimizer state keyed by parameter name."""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from operator import methodcaller
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from ..compat import identity, spec_of
from ..errors import CheckpointError, some
from ..format.trusted_classes import trust_classes_in, trust_classes_to_save
from ..format.values import KeyPath, key_of
from ..tensors.checkpointable import ChunkLayout, is_checkpointable
from .model import parameters_by_identity

# The key of the saved state under which a rank records the layouts of its `CheckpointableTensor`s. A new optimizer has
# no state yet from which a load could take them.
LOCAL_LAYOUTS = "local_layouts"

_is_replicate = methodcaller("is_replicate")


def group_names(optimizer: Optimizer, models: Sequence[nn.Module]) -> list[list[str]]:
    """The names in each parameter group. Only the first model that has any of them goes without a prefix."""
    groups = [list(map(identity, group["params"])) for group in optimizer.param_groups]
    wanted = set().union(*groups)
    names: dict[int, str] = {}
    for number, model in enumerate(models):
        prefix = f"model_{number}." if names else ""
        found = parameters_by_identity(model)
        names = {each: prefix + name for each, (name, _) in found.items() if each in wanted} | names
        if len(names) == len(wanted):
            break
    if len(names) == len(wanted):
        return [list(map(names.__getitem__, group)) for group in groups]
    strays = [
        f"parameter {position} of group {number}"
        for number, group in enumerate(groups)
        for position, each in enumerate(group)
        if each not in names
    ]
    raise CheckpointError(
        f"{type(optimizer).__name__} holds tensors that are no parameter of the model ({some(strays)}), so its "
        "state has no name to go by. Pass the optimizer to `prepare` with its model, or build it afterwards."
    )


def unsharded_names(optimizer: Optimizer, models: Sequence[nn.Module]) -> list[str]:
    """The parameters that every rank holds whole. On another mesh they may be sharded, and their state with them."""
    whole = {
        identity(each)
        for group in getattr(optimizer, "param_groups", ())
        for each in group["params"]
        if not isinstance(each, DTensor) or all(map(_is_replicate, spec_of(each).placements))
    }
    found = (parameters_by_identity(model) for model in (models if whole else ()))
    return [name for names in found for each, (name, _) in names.items() if each in whole]


def optimizer_state(optimizer: Optimizer, models: Sequence[nn.Module]) -> Any:
    """`optimizer.state_dict()` with names in place of numbers, as DCP lays it out."""
    optimizer = unwrapped_optimizer(optimizer)
    state, sections = sections_of(optimizer)
    if not sections:
        raise _unknown_layout(optimizer)
    trust_classes_in(optimizer.param_groups)
    trust_classes_to_save(state)
    for path, owner in sections.items():
        state = edited(state, path, functools.partial(_by_name, owner, models))
    return state


def is_builtin_optimizer(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.optim.")


def iterate_builtin_state_tensors(optimizer: Optimizer) -> Iterator[Tensor]:
    """Yield the state tensors of one of torch's own optimizers, which changes them only through torch's operators.

    Another optimizer may keep pointers for its own kernels, and a capturable one may be replayed from a CUDA graph.
    """
    optimizer = unwrapped_optimizer(optimizer)
    if is_builtin_optimizer(optimizer) and not any(group.get("capturable") for group in optimizer.param_groups):
        for state in optimizer.state.values():
            yield from (value for value in state.values() if isinstance(value, Tensor))


def _unknown_layout(optimizer: Optimizer) -> CheckpointError:
    return CheckpointError(
        f"Cannot save {type(optimizer).__name__}: its state_dict() neither has the `state` and `param_groups` of a "
        "torch optimizer, nor holds the state dicts of optimizers that are its attributes. Make it do either."
    )


def _by_name(optimizer: Optimizer, models: Sequence[nn.Module], state: dict[str, Any]) -> dict[str, Any]:
    names, groups = group_names(optimizer, models), state["param_groups"]
    if [len(group["params"]) for group in groups] != [len(group) for group in names]:
        raise _unknown_layout(optimizer)
    name_of = {
        number: name
        for group, its_names in zip(groups, names, strict=True)
        for number, name in zip(group["params"], its_names, strict=True)
    }
    named_state = {name_of.get(key, key): value for key, value in state["state"].items()}
    local_layouts = dict(_find_local_layouts(named_state, ()))
    return {
        **state,
        "state": named_state,
        "param_groups": [{**group, "params": its_names} for group, its_names in zip(groups, names, strict=True)],
        **({LOCAL_LAYOUTS: local_layouts} if local_layouts else {}),
    }


def _find_local_layouts(container: Any, path: KeyPath) -> Iterator[tuple[str, tuple[Any, ...]]]:
    """Yield the key of each `CheckpointableTensor` in `container`, with its local shape and its `ChunkLayout`."""
    for name, value in container.items() if isinstance(container, dict) else enumerate(container):
        if isinstance(value, (dict, list, tuple)):
            yield from _find_local_layouts(value, (*path, name))
        elif is_checkpointable(value):
            yield key_of((*path, name)), (tuple(value.shape), *ChunkLayout.from_tensor(value))


# Optimizers that wrap others, such as Muon and AdamW in one, and whose `state_dict()` nests theirs


def unwrapped_optimizer(optimizer: Any) -> Optimizer:
    """Past accelerate's wrapper, which forwards everything that matters here."""
    while type(optimizer).__module__.startswith("accelerate."):
        optimizer = optimizer.optimizer
    return optimizer


def wrapped_by(optimizer: Any) -> list[Optimizer]:
    """The optimizers that do the work of this one. Empty for an ordinary optimizer."""
    found: dict[int, Optimizer] = {}
    for name, value in vars(optimizer).items():
        members = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
        for member in members if name != "state" else ():
            if isinstance(member, Optimizer) and member is not optimizer:
                found |= {id(each): each for each in wrapped_by(member) or [member]}
    return list(found.values())


def sections_of(optimizer: Optimizer) -> tuple[Any, dict[KeyPath, Optimizer]]:
    """The `state_dict()`, and the place in it of each dict that has some optimizer's `state` and `param_groups`."""
    makers: dict[int, tuple[Optimizer, Any]] = {}
    with ExitStack() as stack:
        for inner in wrapped_by(optimizer):
            hook = inner.register_state_dict_post_hook(
                lambda maker, made: makers.update({id(made["param_groups"]): (maker, made)})
            )
            stack.callback(hook.remove)
        state = optimizer.state_dict()

    def search(node: Any, path: KeyPath) -> Iterator[tuple[KeyPath, Optimizer]]:
        is_section = isinstance(node, dict) and "state" in node and "param_groups" in node
        if is_section and not path:
            yield path, optimizer
        elif is_section and id(node["param_groups"]) in makers:
            yield path, makers[id(node["param_groups"])][0]
        children = node.items() if isinstance(node, dict) else enumerate(node) if type(node) in (list, tuple) else ()
        for key, child in children:
            if not (is_section and key in ("state", "param_groups")):
                yield from search(child, (*path, key))

    return state, dict(search(state, ()))


def subtree_at(tree: Any, path: KeyPath) -> Any:
    """An empty dict if there is nothing at that place."""
    try:
        for key in path:
            tree = tree[key]
    except (LookupError, TypeError):
        return {}
    return tree


def edited(tree: Any, path: KeyPath, edit: Callable[[Any], Any]) -> Any:
    """A copy of the containers along the path, with `edit` applied at its end."""
    if not path:
        return edit(tree)
    items: Any = list(tree) if isinstance(tree, tuple) else copy.copy(tree)
    items[path[0]] = edited(tree[path[0]], path[1:], edit)
    return tuple(items) if isinstance(tree, tuple) else items


@contextmanager
def keeping_groups_linked(wrapper: Optimizer) -> Iterator[None]:
    """`load_state_dict` gives an optimizer new groups. A wrapper that still holds the old ones would steer nothing."""
    before = [(inner, list(inner.param_groups)) for inner in wrapped_by(wrapper)]
    yield
    held = {id(group) for group in wrapper.param_groups}
    for inner, old_groups in before:
        for number, (old, new) in enumerate(zip(old_groups, inner.param_groups, strict=True)):
            if old is not new and id(old) in held:
                old.clear()
                old.update(new)
                inner.param_groups[number] = old
