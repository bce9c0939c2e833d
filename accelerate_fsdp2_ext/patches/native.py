"""Models that transformers shards as it loads them, which the code here calls native.

accelerate takes such a run for plain data parallelism. For the length of a save or a load, it is presented to
accelerate and Trainer as an FSDP2 run with SHARDED_STATE_DICT, so that it takes the same path and gets the same files.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist
from torch.distributed.fsdp import StateDictType
from torch.distributed.tensor import DTensor

from ..compat import StridedShard
from ..device import lacks_accelerator
from ..errors import CheckpointError
from ..ranks import world
from ..state.model import named_parameters
from ..swaps import swapped
from ..tensors.chunks import local_data
from .detect import NATIVE, is_fsdp2_run, is_native, is_native_run

_PLUGIN = SimpleNamespace(fsdp_version=2, state_dict_type=StateDictType.SHARDED_STATE_DICT)
_DIMENSIONS = ("pp", "dp_replicate", "fsdp", "tp")
_HOOK = "_fsdp2_ext_averaging"
_SIZES = ("dp_replicate_size", "fsdp_size", "tp_size", "ep_size")


def adopt(accelerator: Any, objects: Iterable[Any]) -> None:
    """Make this a native run if any of the objects is such a model."""
    model = next(filter(is_native, objects), None)
    if model is None or is_fsdp2_run() or (config := model.config.distributed_config).pp_size > 1:
        return
    vars(accelerator.state)[NATIVE] = SimpleNamespace(
        mesh=_dense_mesh(model),
        layout=", ".join(f"{name}={size}" for name in _SIZES if (size := getattr(config, name, 1)) > 1),
    )


def _dense_mesh(model: Any) -> Any:
    """The first releases that shard a model have no replicas."""
    has_replicas = hasattr(model.config.distributed_config, "dp_replicate_size")
    return model._mesh_manager.get_mesh(tuple(name for name in _DIMENSIONS if has_replicas or name != "dp_replicate"))


def keep_copies_alike(accelerator: Any, model: Any) -> None:
    """Average the gradients of the parameters that only tensor parallelism shards, such as half of a LoRA's.

    They came after `fully_shard`, and Trainer takes every DTensor for FSDP's, so each data rank would train its own.
    """
    mesh = _dense_mesh(model)
    groups = [mesh.get_group(name) for name in mesh.mesh_dim_names if name in ("dp_replicate", "fsdp")]
    groups = [group for group in groups if group.size() > 1]

    def average(parameter: Any) -> None:
        for group in groups if accelerator.sync_gradients else ():
            dist.all_reduce(gradient := local_data(parameter.grad), group=group)
            gradient.div_(group.size())

    for parameter in named_parameters(model).values() if groups else ():
        names = set(parameter.device_mesh.mesh_dim_names or ()) if isinstance(parameter, DTensor) else set()
        if "tp" not in names or names & {"dp_replicate", "fsdp"} or not parameter.requires_grad:
            continue
        if (earlier := vars(parameter).get(_HOOK)) is not None:
            earlier.remove()
        for group in groups:
            dist.broadcast(local_data(parameter).detach(), group=group, group_src=0)
        vars(parameter)[_HOOK] = parameter.register_post_accumulate_grad_hook(average)


def mesh_of(accelerator: Any) -> Any:
    native = vars(accelerator.state).get(NATIVE) if hasattr(accelerator, "state") else None
    return native.mesh if native else getattr(accelerator, "torch_device_mesh", None)


def layout_of(accelerator: Any) -> dict[str, str]:
    """As one of the arguments that affect a run's result."""
    return {"sharding": getattr(vars(accelerator.state).get(NATIVE), "layout", "accelerate's FSDP2")}


@contextmanager
def presented_as_fsdp2(owner: Any) -> Iterator[None]:
    """`owner` is a Trainer or an Accelerator."""
    from accelerate import DistributedType

    accelerator = getattr(owner, "accelerator", owner)
    adopt(accelerator, [getattr(owner, "model", None)])
    with ExitStack() as stack:
        if is_native_run():
            if accelerator.num_processes != world().size:
                raise CheckpointError(
                    f"The model is sharded over {world().size} ranks, and the Accelerator knows of "
                    f"{accelerator.num_processes}. On a machine without a GPU, build it with cpu=True."
                )
            vars(accelerator.state).setdefault("fsdp_plugin", None)
            stack.enter_context(swapped(accelerator.state, distributed_type=DistributedType.FSDP, fsdp_plugin=_PLUGIN))
            if owner is not accelerator:
                stack.enter_context(swapped(owner, is_fsdp_enabled=True))
        yield


def as_fsdp2(adapter: Callable[..., Any]) -> Callable[..., Any]:
    """Makes the adapter of a Trainer's or an Accelerator's method serve native runs too."""

    @functools.wraps(adapter)
    def presented(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        with presented_as_fsdp2(self):
            return adapter(original, self, *args, **kwargs)

    return presented


def build_trainer(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
    """Stock refuses to save an optimizer between these two calls, by which time `model_init` has run."""
    from transformers.trainer_callback import CallbackHandler

    with ExitStack() as refusal:

        def validate_args(call: Any = self._validate_args) -> None:
            call()
            if is_native(self.model) and self.args.save_strategy != "no" and not self.args.save_only_model:
                _refuse_unsupported(self.model)
                refusal.enter_context(swapped(self.args, save_only_model=True))
            adopt(self.accelerator, [self.model])

        def on_init_end(*event: Any, call: Any = CallbackHandler.on_init_end, **details: Any) -> Any:
            refusal.close()
            return call(*event, **details)

        with swapped(self, _validate_args=validate_args), swapped(CallbackHandler, on_init_end=on_init_end):
            original(self, *args, **kwargs)


def _refuse_unsupported(model: Any) -> None:
    if (stages := model.config.distributed_config.pp_size) > 1:
        raise CheckpointError(
            f"A model with pp_size={stages} cannot be checkpointed: each stage has an optimizer and a schedule of its "
            "own, and Trainer saves one. Shard it with fsdp_size, tp_size or ep_size, or pass save_strategy='no'."
        )
    for name, parameter in model.named_parameters():
        dims = [each.dim for each in getattr(parameter, "placements", ()) if isinstance(each, StridedShard)]
        if len(set(dims)) < len(dims):
            raise CheckpointError(
                f"{name} cannot be checkpointed: FSDP shards the dimension that the tp_plan packs, and its placements "
                "then do not say which rows a rank holds. Give it another plan, or use only one of the two."
            )


def meet_on_the_host(trainer: Any) -> None:
    """Without an accelerator or `use_cpu`, each rank would take itself for the only one, and read all the data."""
    if is_native(trainer.model) and lacks_accelerator() and not trainer.args.use_cpu:
        trainer.args.use_cpu = True
        vars(trainer.args).pop("_setup_devices", None)
        _ = trainer.args.device  # which sets the devices up again
