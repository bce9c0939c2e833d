"""Every private name of torch that this package uses. Importing this module checks that they are all still there."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, TypeGuard

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Placement, Shard

from .errors import CheckpointError, some
from .swaps import swapped


def _unsupported(problem: object) -> CheckpointError:
    return CheckpointError(
        f"accelerate-fsdp2-ext does not work with torch {torch.__version__}: {problem}. Upgrade accelerate-fsdp2-ext, "
        "install an earlier torch, or set FSDP2_EXT_DISABLE=1."
    )


try:
    from torch._C import DisableTorchFunctionSubclass as without_torch_function
    from torch.distributed._functional_collectives import AsyncCollectiveTensor
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointWrapper
    from torch.distributed.checkpoint._nested_dict import unflatten_state_dict
    from torch.distributed.checkpoint.filesystem import _StorageInfo as StorageInfo
    from torch.distributed.checkpoint.metadata import _MEM_FORMAT_ENCODING as MemoryFormatCode
    from torch.distributed.distributed_c10d import _get_default_store as job_store
    from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
    from torch.distributed.tensor import _random
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
    from torch.distributed.tensor._utils import _compute_local_shape_and_global_offset as local_shape_and_offset
    from torch.distributed.tensor.placement_types import _StridedShard as StridedShard
    from torch.nn.modules.module import _IncompatibleKeys as IncompatibleKeys
    from torch.serialization import _get_layout as layout_named
    from torch.utils._pytree import tree_leaves, tree_map_only
except ImportError as error:
    raise _unsupported(error) from error

__all__ = [
    "AsyncCollectiveTensor",
    "CheckpointWrapper",
    "IncompatibleKeys",
    "MemoryFormatCode",
    "StorageInfo",
    "StridedShard",
    "job_store",
    "layout_named",
    "local_shape_and_offset",
    "tree_leaves",
    "tree_map_only",
    "unflatten_state_dict",
    "without_torch_function",
]

ATTRIBUTES: list[tuple[Any, str]] = [
    (torch._C, "_storage_Use_Count"),
    (torch.Tensor, "_make_subclass"),
    (torch.UntypedStorage, "_cdata"),
    (DTensor, "_local_tensor _spec"),
    (Shard, "_split_tensor"),
    (_random, "_rng_tracker OffsetBasedRNGTracker"),
    (FSDPModule, "_get_fsdp_state"),
    (FSDPParam, "reset_sharded_param"),
    (dist.ProcessGroup, "_device_types _get_backend"),
    (nn.Module(), "_modules _parameters _buffers _non_persistent_buffers_set _load_from_state_dict"),
    (nn.Module(), "_load_state_dict_pre_hooks _load_state_dict_post_hooks"),
]
if _gone := [name for owner, names in ATTRIBUTES for name in names.split() if not hasattr(owner, name)]:
    raise _unsupported(f"it no longer has {some(_gone)}")

# Like `id`, this differs for any two live objects. `id` raises an audit event, so it takes ten times as long once a
# library has added an audit hook, as filelock does. That tells in a loop over all tensors.
identity: Callable[[object], int] = object.__hash__
# These are called once for each tensor or module, so they add no Python frame.
local_tensor: Callable[[Any], torch.Tensor] = attrgetter("_local_tensor")
spec_of: Callable[[Any], DTensorSpec] = attrgetter("_spec")
own_modules: Callable[[nn.Module], dict[str, nn.Module | None]] = attrgetter("_modules")
own_parameters: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
own_buffers: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")
non_persistent_names: Callable[[nn.Module], set[str]] = attrgetter("_non_persistent_buffers_set")


def make_spec(
    mesh: DeviceMesh, placements: tuple[Placement, ...], shape: Sequence[int], dtype: torch.dtype
) -> DTensorSpec:
    stride = torch.empty(shape, device="meta").stride()
    return DTensorSpec(mesh, placements, TensorMeta(torch.Size(shape), stride, dtype))


def split(placement: Any, tensor: torch.Tensor, parts: int) -> list[torch.Tensor]:
    """The pieces into which a sharding placement cuts a tensor."""
    return placement._split_tensor(tensor, parts, with_padding=False)[0]


def as_subclass(tensor: torch.Tensor, kind: type) -> torch.Tensor:
    return torch.Tensor._make_subclass(kind, tensor)


def mark_as_parameter(tensor: Any, is_parameter: bool) -> None:
    """Whether an instance of another subclass of `Tensor` passes for a `Parameter`."""
    if is_parameter:
        tensor._is_param = True
    else:
        vars(tensor).pop("_is_param", None)


def untyped(storage: Any) -> torch.UntypedStorage:
    """Without the deprecation warning of `TypedStorage.untyped`."""
    return getattr(storage, "_untyped_storage", storage)


def has_aliases(tensor: torch.Tensor) -> bool:
    """Return whether anything else refers to the storage of `tensor`, or to the local tensor of a DTensor."""
    if isinstance(tensor, DTensor):
        return _count_local_references(tensor) != _UNALIASED_COUNTS
    return _count_storage_references(tensor) != _UNALIASED_COUNTS[1:]


def _count_storage_references(tensor: torch.Tensor) -> tuple[int, int]:
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata), sys.getrefcount(storage)


def _count_local_references(owner: Any) -> tuple[int, int, int]:
    local = local_tensor(owner)
    return sys.getrefcount(local), *_count_storage_references(local)


# The counts depend on the releases of Python and torch.
_UNALIASED_COUNTS = _count_local_references(SimpleNamespace(_local_tensor=torch.empty(1, device="meta")))


def uncompiled(model: nn.Module) -> Any:
    return getattr(model, "_orig_mod", model)


def holding(module: nn.Module, parameters: dict[str, Any], buffers: dict[str, Any]) -> AbstractContextManager[None]:
    """Within the block, these are the module's own parameters and buffers."""
    return swapped(module, _parameters=parameters, _buffers=buffers)


def load_logic(module: Any) -> list[Callable[..., Any]]:
    """The functions through which a module's entries of a state dict pass before they are copied."""
    hooks = (getattr(wrapper, "hook", wrapper) for wrapper in module._load_state_dict_pre_hooks.values())
    return [module._load_from_state_dict, *hooks]


def hooks_after_load(module: nn.Module) -> Iterable[Callable[..., Any]]:
    return module._load_state_dict_post_hooks.values()


def like_state_dict(entries: dict[str, Any], model_state: Any) -> dict[str, Any]:
    """`entries`, with the modules' version numbers that torch attached to `model_state`."""
    state = type(model_state)(entries)
    if hasattr(model_state, "_metadata"):
        state._metadata = model_state._metadata
    return state


def has_load_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(optimizer._optimizer_load_state_dict_pre_hooks or optimizer._optimizer_load_state_dict_post_hooks)


def last_rates(scheduler: Any) -> Sequence[Any]:
    return getattr(scheduler, "_last_lr", ())


def set_last_rates(scheduler: Any, rates: list[Any]) -> None:
    scheduler._last_lr = rates


def _fsdp_groups(modules: Iterable[nn.Module]) -> Iterator[Any]:
    for module in modules:
        if isinstance(module, FSDPModule):
            state: Any = module._get_fsdp_state()
            groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
            yield from filter(None, groups)


def fsdp_records(modules: Iterable[nn.Module]) -> dict[int, tuple[FSDPParam, bool]]:
    """By the id of each sharded parameter: FSDP's record of it, and whether it has been through a forward pass."""
    return {
        id(record.sharded_param): (record, group._reset_sharded_params)
        for group in _fsdp_groups(modules)
        for record in group.fsdp_params
    }


def _is_fsdp_root(module: nn.Module) -> TypeGuard[FSDPModule]:
    """Return whether `module` is an FSDP root. FSDP determines the root during the first forward pass."""
    return isinstance(module, FSDPModule) and bool(module._get_fsdp_state()._is_root)


def drop_unreduced_gradients(model: nn.Module) -> None:
    """While gradients are accumulated without syncing, FSDP keeps them where `zero_grad` does not look."""
    for module in model.modules():
        if hasattr(FSDPModule, "reset_iter_state") and _is_fsdp_root(module):
            module.reset_iter_state()
    # torch 2.11 has no `reset_iter_state`.
    for group in _fsdp_groups(model.modules()):
        group._partial_reduce_output = None
        for record in group.fsdp_params:
            if "unsharded_accumulated_grad" in vars(record):  # a read-only alias of the gradient below in torch 2.16
                record.unsharded_accumulated_grad = None
            if hasattr(record, "_unsharded_param"):
                record._unsharded_param.grad = None


def has_dtensor_rng_tracker() -> bool:
    return _random._rng_tracker is not None


def start_dtensor_rng_tracker(mesh: DeviceMesh) -> None:
    """The tracker's state is the device generator's. Left to start by itself, it would copy rank 0's over ours."""
    _random._rng_tracker = _random.OffsetBasedRNGTracker(mesh, run_state_sync=False)


def job_timeout() -> float:
    """The seconds after which the default process group gives up on a rank."""
    group: Any = dist.group.WORLD
    seconds = []
    for device in group._device_types:
        with suppress(AttributeError, RuntimeError):  # other vendors' backends need not have options
            seconds.append(group._get_backend(device).options._timeout.total_seconds())
    store: Any = job_store()
    return max(seconds, default=store.timeout.total_seconds())
