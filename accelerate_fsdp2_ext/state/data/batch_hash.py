"""The hash by which a loader recognizes the batch that was next at a save."""

from collections.abc import Mapping
from typing import Any

import torch
import xxhash

from ...tensors.host import host_bytes


def fingerprint(batch: Any) -> str:
    state, pending = xxhash.xxh3_64(), [batch]
    for value in pending:
        if isinstance(value, Mapping):
            pending += [value[key] for key in sorted(value, key=str)]
        elif isinstance(value, list | tuple):
            pending += value
        elif type(value) is torch.Tensor and value.layout == torch.strided and value.numel():
            for _, data in host_bytes([value.detach()]):
                state.update(data)
        elif isinstance(value, str | int | float):
            state.update(repr(value).encode())
    return state.hexdigest()
