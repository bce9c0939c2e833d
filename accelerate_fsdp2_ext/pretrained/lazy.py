"""Placeholders: tensors that stand for pretrained weights, and read them as soon as their values are asked for.

A placeholder is an expanded NaN. Its recipe is kept on that NaN's storage, so every alias has it, even one that torch
has made without asking `__torch_function__`.
"""

import functools
import os
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from .. import compat, device, settings
from ..errors import CheckpointError, some
from ..log import logger
from ..tensors.chunks import is_strided, local_data
from . import reading
from .reading import LazyWeight

_RECIPE, _GUARD = "_fsdp2_ext_recipe", "_fsdp2_ext_guard"
# One NaN in each dtype. No arithmetic gives its payload, and a cast to a wider dtype keeps it.
_NAN_BITS = {
    torch.float16: (torch.int16, 0x7EB0),
    torch.bfloat16: (torch.int16, 0x7FD6),
    torch.float32: (torch.int32, 0x7FD6 << 16),
    torch.float64: (torch.int64, 0x7FFAC << 44),
}
DTYPES = _NAN_BITS.keys()

# The uses that need no values.
_METADATA = frozenset(
    "shape size ndim dim ndimension numel nelement __len__ dtype element_size itemsize nbytes is_floating_point device "
    "get_device is_cpu is_cuda is_xpu is_mps is_xla is_meta is_pinned layout is_sparse is_quantized is_nested names "
    "is_inference requires_grad requires_grad_ is_leaf grad grad_fn grad_dtype retains_grad register_hook __dir__ "
    "is_complex register_post_accumulate_grad_hook _has_compatible_shallow_copy_type "
    "empty_like zeros_like ones_like full_like rand_like randn_like new_empty new_zeros new_ones new_full".split()
)
_LAYOUT = frozenset("stride storage_offset is_contiguous".split())
_CASTS = frozenset("to type type_as float double half bfloat16 cpu".split())


@dataclass(eq=False)
class Origin:
    """The weights that one call of `from_pretrained` has left in their files."""

    folder: str
    weights: Mapping[str, LazyWeight] = field(default_factory=dict)
    # Equal on ranks whose calls would give the same values.
    identity: str = ""
    # Why this rank cannot read them.
    damage: CheckpointError | None = None
    used: set[str] = field(default_factory=set)
    used_bytes: int = 0

    def weight(self, key: str, casts: Iterable[torch.dtype]) -> LazyWeight:
        if self.damage is not None:
            raise self.damage
        return functools.reduce(LazyWeight.to, casts, self.weights[key])

    def note_use(self, key: str) -> None:
        if key in self.used:
            return
        self.used.add(key)
        before, self.used_bytes = self.used_bytes, self.used_bytes + self.weights[key].nbytes
        if before <= self._nbytes / 2 < self.used_bytes and is_first_rank():
            logger.info(
                f"Over half of {self.folder} has been read whole into this process, because its weights were used "
                f"before they were sharded, most recently {key}. Those that nothing uses before prepare() take no "
                "memory."
            )

    @functools.cached_property
    def _nbytes(self) -> int:
        return sum(weight.nbytes for weight in self.weights.values())


def is_first_rank() -> bool:
    """Also before there is a process group."""
    return os.environ.get("RANK", "0") == "0"


@dataclass(eq=False)
class Recipe:
    """How to get the values that some aliases share."""

    origin: Origin
    key: str
    shape: torch.Size
    casts: tuple[torch.dtype, ...]
    value: torch.Tensor | None = None
    aliases: list[weakref.ref[torch.Tensor]] = field(default_factory=list)

    @property
    def strides(self) -> tuple[int, ...]:
        """A square has a row of NaN, so that it can be told from its transpose."""
        return (0,) * (len(self.shape) - 1) + (int(self.shape[-1] in self.shape[:-1]),)

    def placeholder(self) -> "Placeholder":
        return self.adopt(self.blank())

    def blank(self) -> torch.Tensor:
        with _plainly():
            memory = torch.empty(self.shape[-1] if self.strides[-1] else 1, dtype=self.casts[-1])
            weakref.finalize(self, memory.zero_)  # or our NaN would turn up in later tensors that are uninitialized
            row = fill_with_our_nan(torch.from_dlpack(memory))  # a second storage, which `memory` does not keep alive
            setattr(row.untyped_storage(), _RECIPE, self)
            return row.as_strided(self.shape, self.strides).detach()

    def after(self, *casts: torch.dtype) -> "Recipe":
        """Of a copy, which later changes to these values do not reach."""
        return Recipe(self.origin, self.key, self.shape, (*self.casts, *casts))

    def adopt(self, tensor: Any) -> Any:
        """Make a placeholder, in place, of a tensor that has this recipe's storage."""
        self.forget(tensor)
        self.aliases.append(weakref.ref(tensor))
        compat.mark_as_parameter(tensor, isinstance(tensor, nn.Parameter))
        tensor.__class__ = Placeholder
        return tensor

    def forget(self, tensor: torch.Tensor) -> None:
        self.aliases = [alias for alias in self.aliases if alias() is not None and alias() is not tensor]


class Placeholder(torch.Tensor):
    """It counts as a `Parameter` where torch has marked it as one, as with any subclass of `Tensor`."""

    def __new__(cls, data: torch.Tensor, requires_grad: bool = True, **attributes: Any) -> Any:
        """For code that makes a parameter of the same class as another."""
        return nn.Parameter(data, requires_grad)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, _name_of(func)
        with compat.without_torch_function():
            if not args or type(args[0]) is not cls:
                if name in _CASTS:  # to a placeholder's dtype and device
                    return func(*args, **kwargs)
            elif (result := _without_reading(name, func, args, kwargs)) is not NotImplemented:
                return result
        make_real(compat.tree_leaves((args, kwargs)))
        return func(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        twin = _recipe_of(self).after().placeholder().requires_grad_(self.requires_grad)
        compat.mark_as_parameter(twin, isinstance(self, nn.Parameter))
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        make_real([self])
        return self.__reduce_ex__(protocol)

    def as_subclass(self, cls: Any) -> Any:
        make_real([self])
        return self.as_subclass(cls)


def _name_of(func: Any) -> str:
    """That of the method, the attribute or the operator."""
    name = getattr(func, "__name__", "")
    return getattr(func.__self__, "__name__", "") if name in ("__get__", "__set__") else name.partition(".")[0]


def needs_values(func: Any) -> bool:
    """The method `is_complex` has to count: torch 2.11's `broadcast` asks nothing else before it writes."""
    name = _name_of(func)
    return func is torch.Tensor.is_complex or not (name in _METADATA or name in _LAYOUT)


def _without_reading(name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """What a call on a placeholder gives, or `NotImplemented` if that takes its values."""
    tensor, *rest = args
    if not hasattr(tensor.untyped_storage(), _RECIPE):  # other code has given this class to a tensor of its own
        return NotImplemented
    if not needs_values(func):
        return func(torch.empty(tensor.shape, device="meta") if name in _LAYOUT else tensor, *rest, **kwargs)
    if name == "data" and rest:
        old = _recipe_of(tensor)
        func(*args)
        old.forget(tensor)
        return _recover(tensor)
    if name in ("data", "detach"):
        return _recipe_of(tensor).adopt(func(tensor))
    if name == "equal" and rest and type(rest[0]) is Placeholder:  # transformers asks before it ties two weights
        return _equal(*map(_recipe_of, args))
    if name in _CASTS and "memory_format" not in kwargs:
        probe = tensor.new_empty(0)
        return _cast(tensor, probe, func(probe, *rest, **kwargs))
    return NotImplemented


def _cast(tensor: torch.Tensor, probe: torch.Tensor, result: Any) -> Any:
    """`result` is what the call has made of an empty `probe`."""
    if result is probe or not torch.is_tensor(result):
        return tensor if result is probe else result
    if result.is_meta:
        needs_grad = tensor.requires_grad and torch.is_grad_enabled() and result.is_floating_point()
        return result.new_empty(tensor.shape, requires_grad=needs_grad)
    if not device.is_on_host(result) or result.dtype not in DTYPES:
        return NotImplemented
    recipe = _recipe_of(tensor).after(result.dtype)
    return recipe.adopt(_Cast.apply(tensor, recipe))


class _Cast(torch.autograd.Function):
    """Keeps a cast placeholder in the graph. Autograd itself gives a gradient the dtype of its input."""

    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, recipe: Recipe) -> torch.Tensor:
        return recipe.blank()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None


@contextmanager
def _plainly() -> Iterator[None]:
    """A weight is the same, whichever modes the code that first uses it has turned on."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.HOST.type, enabled=False), device.HOST:
        yield


def _recipe_of(tensor: torch.Tensor) -> Any:
    """None for a tensor with values of its own."""
    with compat.without_torch_function():
        recipe = getattr(tensor.untyped_storage(), _RECIPE, None)
        if recipe is None:
            return None
        is_whole = (tensor.shape, tensor.stride(), tensor.dtype) == (recipe.shape, recipe.strides, recipe.casts[-1])
        if not (is_whole and tensor.detach()[(0,) * (tensor.ndim - 1)].isnan().all()):
            raise _bypassed(f"{recipe.key} has been changed or viewed through another tensor")
        return recipe


def is_unread(value: Any) -> bool:
    """Whether this is a placeholder, or a wrapper around one."""
    return is_strided(value) and type(local_data(value)) is Placeholder


def recipes_in(values: Mapping[str, Any]) -> dict[str, Recipe]:
    return {key: _recipe_of(local_data(value)) for key, value in values.items() if is_unread(value)}


def make_real(values: Iterable[Any]) -> None:
    """Read the placeholders among these. They and their aliases become plain tensors, in place."""
    placeholders = [each for each in values if type(each) is Placeholder]
    recipes = [each for each in dict.fromkeys(map(_recipe_of, placeholders)) if each is not None]
    targets = {}
    with _plainly():
        for number, recipe in enumerate(recipes):
            weight = recipe.origin.weight(recipe.key, recipe.casts)
            targets[f"{recipe.key} ({number})"] = weight, torch.empty(weight.shape, dtype=weight.dtype)
            recipe.origin.note_use(recipe.key)
        if targets:
            reading.fill(targets)
    for recipe, (_, value) in zip(recipes, targets.values(), strict=True):
        recipe.value, aliases, recipe.aliases = value, recipe.aliases, []
        placeholders += (tensor for alias in aliases if (tensor := alias()) is not None)
    for tensor in placeholders:
        _recover(tensor)


def _recover(tensor: Any) -> None:
    """Give a tensor the class and the values that its storage calls for."""
    recipe = _recipe_of(tensor)
    if recipe is not None and recipe.value is None:
        if type(tensor) in (Placeholder, nn.Parameter, torch.Tensor):
            recipe.adopt(tensor)
            return
        make_real([recipe.placeholder()])  # any other class must stay
    with compat.without_torch_function():
        if recipe is not None:
            tensor.data = recipe.value
        if type(tensor) is Placeholder:
            plain: Any = nn.Parameter if isinstance(tensor, nn.Parameter) else torch.Tensor
            tensor.__class__ = plain
            compat.mark_as_parameter(tensor, False)


def _equal(first: Recipe, second: Recipe) -> bool:
    """Compare two weights, a few rows at a time."""
    weights = [each.origin.weight(each.key, each.casts) for each in (first, second)]
    rows, *others = first.shape
    step = max(1, rows * settings.current().memory_budget // (4 * weights[0].nbytes))
    boxes = (([start] + [0] * len(others), [min(step, rows - start), *others]) for start in range(0, rows, step))
    with _plainly():
        return first.shape == second.shape and all(torch.equal(*(each.read(*box) for each in weights)) for box in boxes)


# The uses that torch does not report: `other.data = p.data`, `Tensor._make_subclass` and `torch.tensor(p)`.
# The first two give aliases, which are put right. The last gives a copy of the NaN, which is refused.


def fill_with_our_nan(tensor: torch.Tensor) -> torch.Tensor:
    kind, bits = _NAN_BITS[tensor.dtype]
    tensor.detach().view(kind).fill_(bits)
    return tensor


def holds_our_nan(tensor: torch.Tensor, *, is_likely: bool) -> bool:
    """Packed and uninitialized tensors hold NaN of all kinds, here and there. A copy has filled a row or a column.

    Where one `is_likely`, it may also be a smaller part, or have lost the payload in a cast to a narrower dtype.
    """
    if tensor.dtype not in DTYPES or tensor.is_meta or not tensor.untyped_storage().nbytes():
        return False
    if not (tensor := tensor.detach()).sum().isnan():
        return False
    kind, bits = _NAN_BITS[tensor.dtype]
    ours, nans = tensor.view(kind) == bits, tensor.isnan()
    if is_likely and ours.any() and torch.equal(ours, nans):
        return True
    # A packed weight is one column, in which a single word would fill a row.
    dims = [dim for dim in (0, -1) if tensor.numel() == 1 or tensor.shape[dim] > 1]
    return any((nans if is_likely else ours).all(dim).any() for dim in dims)


def _bypassed(problem: str) -> CheckpointError:
    return CheckpointError(
        f"{problem} before it was read from the pretrained files. torch.tensor(weight) and `other.data = weight.data` "
        f"do not read a weight. Use weight.detach().clone(), which does, or {settings.how_to_turn_off('lazy_weights')}."
    )


def check(model: nn.Module, *, is_lazy: bool) -> None:
    """Afterwards, each of the model's tensors has true values or is a placeholder."""
    copies = []
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if not is_strided(tensor) or hasattr(local := local_data(tensor), "__tensor_flatten__"):
            continue
        _recover(local)
        is_likely = is_lazy and isinstance(tensor, nn.Parameter) and "quant_state" not in vars(tensor)
        if type(local) is not Placeholder and holds_our_nan(local, is_likely=is_likely):
            copies.append(name)
    if copies:
        raise _bypassed(f"{some(copies)} took NaN from a weight")


def guard(model: nn.Module) -> None:
    """Check a model if it is used or saved without having been prepared."""
    hooks = model.register_forward_pre_hook(_before_forward), model.register_state_dict_pre_hook(_before_save)
    vars(model)[_GUARD] = hooks


def unguard(model: nn.Module) -> bool:
    """Returns whether any of its modules was guarded."""
    hooks = [hook for module in model.modules() for hook in vars(module).pop(_GUARD, ())]
    for hook in hooks:
        hook.remove()
    return bool(hooks)


@torch.compiler.disable
def _before_forward(model: nn.Module, inputs: Any) -> None:
    """Compiled code and the kernels of other libraries would not ask for the weights."""
    check(model, is_lazy=True)
    make_real((*model.parameters(), *model.buffers()))
    unguard(model)


def _before_save(model: nn.Module, prefix: str, keep_vars: bool) -> None:
    check(model, is_lazy=True)
