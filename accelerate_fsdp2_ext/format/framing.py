"""The bytes that `torch.save` and safetensors put around tensor data.

In `torch.save`'s zip form, each storage lies raw between bytes that depend only on the object's structure. With those
in hand a tensor's memory goes straight to the file, `torch.load` reads the result, and our reader needs only an offset.
"""

import functools
import io
import json
import math
import mmap
import pickle
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .. import compat, device
from ..errors import CheckpointError, some
from ..tensors.host import as_bytes


class _Recorder:
    """A file that keeps what is written to it, cut wherever the writer skips a storage."""

    def __init__(self) -> None:
        self.frames = [bytearray()]
        self.gaps: list[int] = []

    def write(self, data: Any) -> int:
        self.frames[-1] += data
        return len(data)

    def seek(self, offset: int, whence: int) -> None:
        if offset:
            self.gaps.append(offset)
            self.frames.append(bytearray())

    def flush(self) -> None:
        """`torch.save` asks for this method."""


def placeholder(dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
    """Never touched, so it takes address space but no memory."""
    if not (nbytes := math.prod(shape) * dtype.itemsize):
        return torch.empty(shape, dtype=dtype, device=device.HOST)
    return torch.frombuffer(mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE), dtype=dtype).view(tuple(shape))


def frames(skeleton: Any, placeholders: Sequence[torch.Tensor]) -> list[bytes]:
    """What goes before, between and after the data of `placeholders`, the skeleton's non-empty stand-ins in order."""
    recorder: Any = _Recorder()
    with torch.serialization.skip_data():
        torch.save(skeleton, recorder)
    if recorder.gaps == [tensor.nbytes for tensor in placeholders]:
        return [bytes(frame) for frame in recorder.frames]
    # Sparse tensors and other objects have storages too. Those hold real data, which becomes part of the frames.
    storages, addresses = _storages_in(skeleton), [tensor.data_ptr() for tensor in placeholders]
    standing_in, joined = set(addresses), [bytes(recorder.frames[0])]
    in_order = [storage.data_ptr() for storage in storages if storage.data_ptr() in standing_in]
    if recorder.gaps != [storage.nbytes() for storage in storages] or in_order != addresses:
        raise CheckpointError(f"torch {torch.__version__} lays this state out unexpectedly. Use SHARDED_STATE_DICT.")
    for storage, frame in zip(storages, recorder.frames[1:], strict=True):
        if storage.data_ptr() in standing_in:
            joined.append(bytes(frame))
        else:
            data = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).to(device.HOST)
            joined[-1] += bytes(as_bytes(data)) + frame
    return joined


def _storages_in(skeleton: Any) -> list[torch.UntypedStorage]:
    """The non-empty ones, in the order in which `torch.save` writes them."""
    found: dict[int, torch.UntypedStorage] = {}

    class Finder(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            if not isinstance(value, torch.TypedStorage | torch.UntypedStorage):
                return None
            storage = compat.untyped(value)
            found.setdefault(storage.data_ptr(), storage)
            return 0

    Finder(io.BytesIO(), protocol=2).dump(skeleton)
    return [storage for storage in found.values() if storage.nbytes()]


@functools.lru_cache(maxsize=4096)
def tensor_frames(dtype: torch.dtype, shape: tuple[int, ...]) -> tuple[bytes, bytes]:
    tensor = placeholder(dtype, shape)
    prefix, suffix = frames(tensor, [tensor])
    return prefix, suffix


# The start of a safetensors file, so that its tensors can follow in pieces. The library needs them all at once.


# The format's word for each dtype, in the order in which the library puts tensors into a file.
DTYPES = {
    "U64": torch.uint64,
    "I64": torch.int64,
    "F64": torch.float64,
    "C64": torch.complex64,
    "F32": torch.float32,
    "U32": torch.uint32,
    "I32": torch.int32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "U16": torch.uint16,
    "I16": torch.int16,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I8": torch.int8,
    "U8": torch.uint8,
    "F4": torch.float4_e2m1fn_x2,
    "BOOL": torch.bool,
}

# A tensor's dtype and shape.
Signature = tuple[torch.dtype, tuple[int, ...]]


def header(tensors: Mapping[str, Signature]) -> tuple[bytes, list[str]]:
    """The bytes that the library would begin the file with, and the order in which the tensors must follow."""
    words = {dtype: word for word, dtype in DTYPES.items()}
    if unfit := [f"{name} ({dtype})" for name, (dtype, _) in tensors.items() if dtype not in words]:
        raise CheckpointError(f"safetensors has no dtype for {some(unfit)}.")
    places = {dtype: place for place, dtype in enumerate(words)}
    order, position = sorted(tensors, key=lambda name: (places[tensors[name][0]], name)), 0
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    for name in order:
        dtype, shape = tensors[name]
        start, position = position, position + math.prod(shape) * dtype.itemsize
        if words[dtype] == "F4" and shape:  # the file counts values, and torch counts pairs of them
            shape = (*shape[:-1], shape[-1] * 2)
        entries[name] = {"dtype": words[dtype], "shape": shape, "data_offsets": (start, position)}
    text = json.dumps(entries, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, order
