"""Bitwise comparison of nested state, by torch's own gathering rather than the package's."""

from collections.abc import Mapping

import torch
from torch.distributed.tensor import DTensor


def frozen(value):
    """A copy that compares by type and bits. Gathers DTensors, so every rank must call it."""
    if isinstance(value, DTensor):
        if hasattr(value._local_tensor, "__tensor_flatten__"):
            return frozen(value._local_tensor)
        return ("DTensor", *frozen(value.detach().to(value.device_mesh.device_type).full_tensor())[1:])
    if hasattr(value, "__tensor_flatten__"):
        return {name: frozen(getattr(value, name)) for name in value.__tensor_flatten__()[0]}
    if isinstance(value, torch.Tensor):
        flat = value.detach().cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
        return (
            "Tensor",
            str(value.dtype),
            tuple(value.shape),
            flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b"",
        )
    if isinstance(value, Mapping):
        return {key: frozen(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return {"type": type(value).__name__, **{index: frozen(item) for index, item in enumerate(value)}}
    return (type(value).__name__, repr(value))


def bits(state):
    """Like `frozen` for a flat dict of tensors, whether they are sharded or not."""
    return {key: frozen(value)[1:] for key, value in state.items()}


def differences(first, second, path=""):
    if isinstance(first, list) and isinstance(second, list):
        first, second = dict(enumerate(first)), dict(enumerate(second))
    if isinstance(first, dict) and isinstance(second, dict):
        only = [f"{path}/{key} on one side only" for key in first.keys() ^ second.keys()]
        return only + [
            line for key in first if key in second for line in differences(first[key], second[key], f"{path}/{key}")
        ]
    return [] if first == second else [f"{path}: {str(first)[:70]} != {str(second)[:70]}"]


def assert_same(first, second):
    found = differences(first, second)
    assert not found, f"{len(found)} differences:\n" + "\n".join(found[:10])


def plain_names(state):
    return {
        key.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", ""): value for key, value in state.items()
    }


def run_state(model, *optimizers):
    return {
        "model": frozen(plain_names(model.state_dict())),
        "optimizers": [frozen(optimizer.state_dict()) for optimizer in optimizers],
    }
