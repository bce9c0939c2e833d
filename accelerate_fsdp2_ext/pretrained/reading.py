"""Reading pretrained weights: any slice of any weight, with the bits that `from_pretrained` would give it."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from transformers import PreTrainedModel
from transformers import core_model_loading as core
from transformers.quantizers import AutoHfQuantizer

from ..errors import CheckpointError
from ..log import logger
from ..storage.reader import FileRange, StoredState
from ..tensors.checkpointable import get_global_shape
from ..tensors.chunks import Destinations
from .converters import Group, dequantizes, frozen
from .sources import Reader, Stored, Unsliced, pieces_of, source_of
from .tracing import Piece, View

_BLOCK_SCALED = ("fp8", "mxfp8", "mxfp4")
_SECONDS_BETWEEN_REPORTS = 10.0


@dataclass(frozen=True, eq=False)
class LazyWeight:
    """A weight that is still in its files. Every read is local."""

    view: View
    # The stored tensors that are converted together to give it.
    sources: frozenset[str]

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.view.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.view.node.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.view.shape) * self.dtype.itemsize

    def to(self, dtype: torch.dtype) -> "LazyWeight":
        return LazyWeight(self.view.to(dtype), self.sources)

    @torch.no_grad()
    def read(self, offsets: Sequence[int] | None = None, sizes: Sequence[int] | None = None) -> torch.Tensor:
        """A box of it, or by default the whole, on the host."""
        if offsets is None or sizes is None:
            offsets, sizes = (0,) * len(self.shape), self.shape
        if not all(0 <= at <= at + size <= whole for at, size, whole in zip(offsets, sizes, self.shape, strict=True)):
            raise IndexError(f"{list(sizes)} from {list(offsets)} on is not within {list(self.shape)}.")
        with Reader() as reader:
            return reader.read(self.view.box(offsets, sizes))

    def can_be_sliced(self) -> bool:
        return not any(isinstance(node, Unsliced) for node in self.view.node.inputs())

    def file_range(self) -> FileRange | None:
        """Where it lies, if it needs no conversion."""
        node = self.view.node
        return node.where if isinstance(node, Stored) and self.view == node.whole() else None

    def __deepcopy__(self, memo: Any) -> "LazyWeight":
        return self


def fill(targets: Mapping[str, tuple[LazyWeight, torch.Tensor]]) -> None:
    """Read this rank's chunks of each tensor, in the order of the files and within the memory budget. Local."""
    plan_fill(targets)()


def plan_fill(targets: Mapping[str, tuple[LazyWeight, torch.Tensor]]) -> Callable[[], None]:
    """No tensor changes before the returned function is called."""
    destinations = Destinations()
    copies: list[tuple[Piece, torch.Tensor]] = []
    for name, (weight, tensor) in targets.items():
        shape = get_global_shape(tensor)
        if weight.shape != shape:
            raise CheckpointError(f"{name} is {list(weight.shape)} in the files and {list(shape)} here.")
        for offsets, data in destinations.chunks_of(tensor, name):
            copies += ((piece, data) for piece in pieces_of(weight.view.box(offsets, data.shape), data))
    copies.sort(key=lambda copy: source_of(copy[0]).position)

    @torch.no_grad()
    def run() -> None:
        progress = _Progress(sum(math.prod(piece.sizes) * data.itemsize for piece, data in copies))
        with Reader() as reader:
            for piece, data in copies:
                reader.copy(piece, data, progress.advance)
        destinations.finish()

    return run


class _Progress:
    """Lines in the log, since a bar does not show in a cluster's."""

    def __init__(self, total: int) -> None:
        self._total, self._done = total, 0
        self._began = self._reported = time.monotonic()

    def advance(self, nbytes: int) -> None:
        self._done += nbytes
        if (now := time.monotonic()) - self._reported < _SECONDS_BETWEEN_REPORTS:
            return
        self._reported = now
        if not dist.is_initialized() or dist.get_rank() == 0:
            share, left = self._done / self._total, (now - self._began) * (self._total / self._done - 1)
            logger.info(
                f"Reading pretrained weights: {share:.0%} of this rank's {self._total / 1e9:.1f} GB, "
                f"about {left:.0f} s left."
            )


# From stored tensors to a model's weights


class Found(NamedTuple):
    weights: dict[str, LazyWeight]
    # The stored tensors that the model has no use for, each with the name that it would have there.
    unused: dict[str, tuple[str, LazyWeight]]
    # The same, as transformers reports them.
    unexpected: set[str]


def can_dequantize(quantizer: Any) -> bool:
    config = quantizer.quantization_config
    return quantizer.pre_quantized and config.quant_method in _BLOCK_SCALED and config.dequantize


def dequantizer_for(quantization: Mapping[str, Any] | None) -> Any:
    """transformers' quantizer for a `quantization_config`, set to dequantize. None unless it is block-scaled."""
    if not quantization or quantization.get("quant_method") not in _BLOCK_SCALED:
        return None
    return AutoHfQuantizer.from_config({**quantization, "dequantize": True}, pre_quantized=True)


def lazy_weights(model: PreTrainedModel, stored: StoredState, load_config: Any) -> Found:
    """The weights that one call of `from_pretrained` would set. `load_config` is that call's."""
    casts = Casts(load_config.hf_quantizer, load_config.dtype_plan or {})
    return find_weights(model, model.state_dict(), stored, load_config.weight_mapping or [], casts)


class Casts:
    """The dtype to which transformers casts a stored tensor before it converts it."""

    def __init__(self, quantizer: Any, plan: Mapping[str, torch.dtype]) -> None:
        self._quantizer, self._plan = quantizer if quantizer and quantizer.pre_quantized else None, plan
        self._planned, self._globs, _ = core.build_glob_alternation(list(plan))

    def __call__(self, key: str, name: str, converter: Any, stored: torch.dtype, entry: Any) -> torch.dtype:
        match = self._planned.search(name) if self._plan else None
        dtype = self._plan[self._globs[match.lastgroup]] if match else entry.dtype
        if self._quantizer is None:
            return dtype
        if hasattr(self._quantizer, "get_new_dtype"):
            like = torch.empty(0, dtype=stored, device="meta")
            return self._quantizer.get_new_dtype(converter, like, dtype) or stored
        return dtype if key == name and stored.is_floating_point else stored


def _only_to_dequantize(key: str, name: str, converter: Any, stored: torch.dtype, entry: Any) -> torch.dtype:
    """Where values are merely moved, a cast afterwards gives the same. A model's own dequantizer gets them cast."""
    is_own = converter and any(dequantizes(each) and not hasattr(each, "hf_quantizer") for each in converter.operations)
    return entry.dtype if is_own else stored


def find_weights(
    model: PreTrainedModel,
    entries: Mapping[str, Any],
    stored: StoredState,
    transforms: list[Any],
    cast: Callable[..., torch.dtype] = _only_to_dequantize,
) -> Found:
    """Rename, group and convert the stored tensors as transformers does. `entries` is the model's state dict."""
    renamings = [each for each in transforms if isinstance(each, core.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, core.WeightConverter)]
    converter_of = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    twin, tensors, found = frozen(model) if converters else model, as_stored(stored), Found({}, {}, set())
    groups: dict[str, Group] = {}
    for key in sorted(tensors, key=core.dot_natural_key):
        name, pattern = core.rename_source_key(key, renamings, converters, model.base_model_prefix, entries)
        if name not in entries and key in entries:
            name, pattern = core.rename_source_key(key, [], [], model.base_model_prefix, entries)
        converter = converter_of.get(pattern)
        if name not in entries:
            targets = converter.target_patterns if converter else [""]
            found.unexpected.update(name.replace(targets[0], target) for target in targets)
            found.unused[key] = name, tensors[key]
            continue
        weight = tensors[key].to(cast(key, name, converter, tensors[key].dtype, entries[name]))
        if converter is None:
            found.weights.setdefault(name, weight)
            continue
        if name not in groups:
            groups[name] = Group(name, converter, twin)
        groups[name].add(key, pattern, weight.view)
    for group in groups.values():
        keys = frozenset(group.keys)
        found.weights.update({name: LazyWeight(view, keys) for name, view in group.results().items()})
    return found


def as_stored(stored: StoredState) -> dict[str, LazyWeight]:
    """Each tensor of a set of safetensors files."""
    (table,) = stored.tables()
    return {
        key: LazyWeight(Stored(sizes, where).whole(), frozenset([key]))
        for key, ((_, sizes, where),) in table.items()
        if isinstance(where, FileRange)
    }
