"""`fsdp2_load_full_state_dict`: filling each rank's shards from rank 0's state dict, in bounded memory."""

import pickle
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from .. import compat, device
from ..errors import CheckpointError, some
from ..ranks import Ranks, world
from ..storage.reader import Form
from ..tensors import transfer
from ..tensors.checkpointable import get_global_shape
from ..tensors.chunks import (
    Destinations,
    LocalChunk,
    chunks_to_send,
    is_sharded,
    is_strided,
    local_chunks,
    local_data,
    narrow,
    with_memory,
)
from ..tensors.transfer import Gathering
from .model import canonical, materialize, transient_buffers
from .model_target import ModelTarget, Strictness

_WHAT = "load the full state dict"


def fsdp2_load_full_state_dict(
    accelerator: Any,
    model: nn.Module,
    full_sd: Mapping[str, Any] | None,
    cpu_offload: bool = False,
    strict: bool = True,
) -> nn.Module:
    """Load a state dict that rank 0 holds whole into a sharded model, in place. Every rank must call this.

    It also replaces accelerate's function of this name. Tied weights stay tied, and an optimizer keeps its parameters.

    Args:
        accelerator: Not used. It is here for accelerate's signature.
        model: The sharded model. Tensors on the meta device get their memory here.
        full_sd: The state dict, on rank 0. Where it holds DTensors, every rank passes its own; otherwise the other
            ranks may pass anything.
        cpu_offload: Create the shards that are still on the meta device on the CPU.
        strict: If false, load what matches and log the rest.

    Returns:
        `model`.

    Raises:
        CheckpointError: On every rank, with no weight changed, if keys or shapes do not match or rank 0 has no data.

    Example:
        >>> state = torch.load("weights.pt") if accelerator.is_main_process else {}
        >>> accelerate_fsdp2_ext.fsdp2_load_full_state_dict(accelerator, model, state)
    """
    return load_from_leader(model, full_sd, distribute, cpu_offload=cpu_offload, strict=strict)


@torch.no_grad()
def load_from_leader(
    model: nn.Module, full_sd: Mapping[str, Any] | None, fill: Callable[..., None], *, cpu_offload: bool, strict: bool
) -> nn.Module:
    """`fill` does what `distribute` does."""
    everyone = world()
    with everyone.operation(_WHAT):
        source = {canonical(key): value for key, value in (full_sd or {}).items()}
        target = ModelTarget(model)
        offered = everyone.broadcast({key: _form(value) for key, value in source.items() if everyone.leads})
        target.match(offered, Strictness("The state dict does not fit the model", "pass strict=False", strict))
        others = {}
        if everyone.leads:
            tensors = {key: source[key] for key in target.tensor_keys}
            _refuse_unreadable(tensors)
            others = {key: _pickle_entry(key, source[key]) for key in target.keys if key not in tensors}
        others = {key: pickle.loads(data) for key, data in everyone.broadcast(others).items()}
        destinations = target.destinations(cpu_offload=cpu_offload)
        fill(everyone, source, destinations)
        target.finish({**destinations, **others})
    return model


@torch.no_grad()
def share_transient_buffers(model: nn.Module) -> None:
    """Give every rank rank 0's non-persistent buffers."""
    everyone = world()
    with everyone.operation("share the non-persistent buffers"):
        buffers = transient_buffers(model)
        real = {key: (each.shape, each.dtype) for key, each in buffers.items() if is_strided(each) and not each.is_meta}
        forms = everyone.broadcast(real)
        for prefix, module in model.named_modules():
            for name in compat.non_persistent_names(module):
                key = canonical(f"{prefix}.{name}".lstrip("."))
                if key in forms and (key not in buffers or (buffers[key].shape, buffers[key].dtype) != forms[key]):
                    shape, dtype = forms[key]
                    buffers[key] = compat.own_buffers(module)[name] = torch.empty(shape, dtype=dtype, device="meta")
        shared = {key: buffers[key] for key in forms if key in buffers}
        materialize(model.modules(), shared.values())
        distribute(everyone, shared, shared, use_broadcast=True)


def distribute(
    everyone: Ranks, source: Mapping[str, Any], tensors: Mapping[str, torch.Tensor], *, use_broadcast: bool = False
) -> None:
    """Fill `tensors` on every rank from the leader's `source`, which has their shapes. A collective.

    With `use_broadcast`, CPU ranks also receive whole tensors, which suits small or replicated ones.
    """
    spread = everyone.broadcast(
        {key: get_global_shape(source[key]) for key in tensors if everyone.leads and is_sharded(source[key])}
    )
    destinations = Destinations()
    wanted = {key: destinations.chunks_of(tensor, key) for key, tensor in tensors.items()}
    spread_wanted = {key: wanted.pop(key, []) for key in spread}
    copies = {key: _local_copies(_readable_chunks(source.get(key), key), spread_wanted[key]) for key in spread}
    wholes = {key: with_memory(local_data(source[key]), key) for key in wanted if everyone.leads}
    lacking = everyone.sum([copies[key] is None for key in spread]) if spread else []
    remote = {key: shape for (key, shape), count in zip(spread.items(), lacking, strict=True) if count}
    if remote:
        held = {key: chunks_to_send(source[key], key, everyone.rank) for key in remote if _is_readable(source.get(key))}
        gathering = Gathering(everyone, {0: remote}, held, remote)

    send = transfer.broadcast if use_broadcast else transfer.scatter
    send(everyone, wholes, wanted)
    for key, shape in spread.items():
        if key in remote:
            # A source that is sharded another way is put together in the leader's host memory, a tensor at a time.
            whole = {key: torch.empty(shape, dtype=source[key].dtype, device=device.HOST)} if everyone.leads else {}
            gathering.fill_whole({key: shape}, whole)
            transfer.scatter(everyone, whole, {key: spread_wanted[key]})
        else:
            for destination, data in copies[key] or ():
                destination.copy_(data)
    destinations.finish()


def _form(value: Any) -> Form | None:
    return Form(get_global_shape(value), value.dtype, is_plain=False) if is_strided(value) else None


def _refuse_unreadable(tensors: Mapping[str, torch.Tensor]) -> None:
    if empty := [key for key, tensor in tensors.items() if tensor.is_meta and tensor.numel()]:
        raise CheckpointError(f"Rank 0's state dict has no data for {some(empty)}: they are on the meta device.")


def _is_readable(tensor: Any) -> bool:
    return torch.is_tensor(tensor) and not tensor.is_meta and is_sharded(tensor)


def _readable_chunks(tensor: Any, key: str) -> list[LocalChunk]:
    if not _is_readable(tensor):
        return []
    if any(placement.is_partial() for placement in getattr(tensor, "placements", ())):
        raise CheckpointError(f"{key} is a DTensor with a pending reduction. Redistribute it first.")
    return local_chunks(tensor, key)


def _local_copies(held: list[LocalChunk], wanted: list[LocalChunk]) -> list[tuple[torch.Tensor, torch.Tensor]] | None:
    """Destination and source of each wanted chunk, if this rank already holds them all."""
    copies = []
    for offsets, destination in wanted:
        for origin, data in held:
            inside = [offset - start for offset, start in zip(offsets, origin, strict=True)]
            if all(
                0 <= at <= room - size for at, size, room in zip(inside, destination.shape, data.shape, strict=True)
            ):
                copies.append((destination, narrow(data, inside, destination.shape)))
                break
        else:
            return None
    return copies


def _pickle_entry(key: str, value: Any) -> bytes:
    """Unpickled as they are, rank 0's device tensors would land on rank 0's device in every process."""
    try:
        return pickle.dumps(compat.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device.HOST), value))
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise CheckpointError(
            f"{key} cannot be pickled for the other ranks: {error}. Store it as tensors and plain values."
        ) from error
