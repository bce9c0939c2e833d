"""What is learnt from all of a tensor's values, where they lie."""

import itertools
import math
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from typing import Any

import torch

from .. import device
from ..ranks import Ranks
from .chunks import Dims, local_chunks, local_data
from .host import blocks, is_dense

# Elements to a block. The host wants them in its cache, and a device wants few kernels.
_HOST_BLOCK, _BLOCK = 2**16, 2**22
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ROW_BYTES = 2**14


def first_non_finite(tensors: Sequence[torch.Tensor], infinite_indices: Container[int] = ()) -> int | None:
    """Return the index of the first tensor with a NaN or an infinity. It waits for each device once.

    The tensors at `infinite_indices` may contain infinity.
    """

    def is_valid(index: int, extreme: float) -> bool:
        return not math.isnan(extreme) if index in infinite_indices else math.isfinite(extreme)

    found: list[int] = []
    queued: dict[tuple[int, int], torch.Tensor] = {}
    for number, tensor in enumerate(tensors):
        extremes = _extremes(tensor)
        if not device.is_on_host(tensor):
            queued |= {(number, place): each for place, each in enumerate(extremes)}
        elif not all(is_valid(number, float(extreme)) for extreme in extremes):
            found.append(number)
            break
    found += [number for (number, _), extreme in to_numbers(queued).items() if not is_valid(number, extreme)]
    return min(found, default=None)


def detect_infinity(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return a flag on the device of `tensor` that says if it contains infinity, or None if it has no float values."""
    has_values = not is_opaque(tensor) and not tensor.is_meta and tensor.untyped_storage().nbytes()
    extremes = _extremes(tensor.detach()) if has_values else ()
    return torch.stack(list(extremes)).isinf().any() if extremes else None


def _extremes(tensor: torch.Tensor) -> Sequence[torch.Tensor]:
    """Any NaN comes through to them. Unlike `isfinite` they take no memory, and unlike a sum they never overflow."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if not (tensor.is_floating_point() and tensor.numel()) or tensor.dtype == torch.float4_e2m1fn_x2:
        return ()
    if tensor.dtype.itemsize > 1:
        return tensor.aminmax()
    return [each for block in blocks(tensor, _BLOCK) for each in block.float().aminmax()]


class Fingerprinter:
    """Sums a tensor's elements, each as bits, times a random number for its place in the whole tensor.

    So the fingerprints of the shards add up to the same 64 bits however it is sharded, and on whichever device.
    """

    def __init__(self) -> None:
        self._factors: dict[tuple[torch.device, int], torch.Tensor] = {}

    def __call__(self, tensor: Any, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Of this rank's part, cast to `dtype`. It stays on the device."""
        local: Any = local_data(tensor)
        total = torch.zeros((), dtype=torch.int64, device=local.device)
        if is_opaque(local):
            parts = [getattr(local, name) for name in local.__tensor_flatten__()[0]]
            return sum((self(part).to(local.device) for part in parts), total)
        if not local.untyped_storage().nbytes():
            return total
        is_partial = any(each.is_partial() for each in getattr(tensor, "placements", ()))
        for offsets, data in local_chunks(local if is_partial else tensor, ""):
            total += self.of_box(data, offsets, dtype or data.dtype)
        return total

    def of_box(self, data: torch.Tensor, offsets: Dims, dtype: torch.dtype) -> Any:
        most = _HOST_BLOCK if device.is_on_host(data) else _BLOCK
        if data.numel() > most:
            dim = next(dim for dim, size in enumerate(data.shape) if size > 1)
            rows = max(most * data.shape[dim] // data.numel(), 1)
            starts = ((*offsets[:dim], offsets[dim] + row, *offsets[dim + 1 :]) for row in itertools.count(0, rows))
            return sum(self.of_box(piece, at, dtype) for piece, at in zip(data.split(rows, dim), starts, strict=False))
        values = torch.view_as_real(data.resolve_conj()) if data.is_complex() else data.to(dtype)
        words = values.view(_WORDS[values.dtype.itemsize])
        for dim, start in reversed(list(enumerate((*offsets, 0)[: words.ndim]))):
            words = (words * self._factors_of(words.device, dim, start, words.shape[dim])).sum(-1)
        return words

    def fingerprint_bytes(self, tensor: torch.Tensor) -> torch.Tensor:
        """Reduce all bytes of a non-empty, non-sharded tensor to one int64 on its device, whatever its strides are.

        It reads rows of 32-bit words, so its speed depends on neither the dtype nor the last dimension. With 64-bit
        words, two flipped sign bits would cancel.
        """
        word_bytes = torch.int32.itemsize
        factors = self._factors_of(tensor.device, 1, 0, _ROW_BYTES // word_bytes)
        row_sums = []
        for block in blocks(tensor, _BLOCK * word_bytes // tensor.itemsize):
            dense_block = block if is_dense(block) else block.clone(memory_format=torch.contiguous_format)
            data = dense_block.as_strided((block.numel(),), (1,)).view(torch.uint8)
            padding = -data.numel() % _ROW_BYTES
            if padding or data.storage_offset() % word_bytes:
                data = torch.nn.functional.pad(data, (0, padding))
            row_sums.append((data.view(-1, _ROW_BYTES).view(torch.int32) * factors).sum(-1))
        return self.of_box(torch.cat(row_sums), (0,), torch.int64)

    def _factors_of(self, place: torch.device, dim: int, start: int, count: int) -> torch.Tensor:
        """Worked out where they are used, and from no generator: splitmix64 of each index."""
        if (known := self._factors.get((place, dim))) is not None and len(known) >= start + count:
            return known[start : start + count]
        first = 0 if start + count <= _BLOCK else start
        mixed = (torch.arange(first, start + count, device=place) + (1 + (dim << 48))) * -0x61C8864680B583EB
        mixed = (mixed ^ (mixed >> 30)) * -0x40A7B892E31B1A47
        mixed = (mixed ^ (mixed >> 27)) * -0x6B2FB644ECCEEE15
        factors = (mixed ^ (mixed >> 31)) | 1
        if not first:
            self._factors[place, dim] = factors
        return factors[start - first :]


def is_opaque(tensor: Any) -> bool:
    """Whether it is a quantized weight, whose parts do not say where they lie in the whole."""
    return hasattr(local_data(tensor), "__tensor_flatten__")


def to_numbers[K](scalars: Mapping[K, torch.Tensor]) -> dict[K, Any]:
    """With one wait for each device."""
    numbers: dict[K, Any] = {}
    for place in {each.device for each in scalars.values()}:
        keys = [key for key, each in scalars.items() if each.device == place]
        numbers.update(zip(keys, torch.stack([scalars[key] for key in keys]).to(device.HOST).tolist(), strict=True))
    return numbers


def add_up[K](everyone: Ranks, fingerprints: Mapping[K, torch.Tensor]) -> dict[K, str]:
    """The sums of what the ranks have under each key. A collective."""

    def conclude(found: dict[int, dict[K, int]]) -> dict[K, str]:
        totals: Counter[K] = Counter()
        for numbers in found.values():
            totals.update(numbers)
        return {key: f"{total % 2**64:016x}" for key, total in totals.items()}

    numbers = to_numbers(fingerprints)
    return everyone.consult({key: numbers[key] for key in fingerprints}, conclude)
