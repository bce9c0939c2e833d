"""The base model of a peft model: which of its weights a checkpoint must contain, and hashes of all others."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from .. import device
from ..format.values import DTYPE_NAMES
from ..ranks import world
from ..tensors.chunks import is_strided, replicas
from ..tensors.summaries import Fingerprinter, add_up, is_opaque, to_numbers
from .adapter import agree_on_embeddings, has_adapter, is_adapter_key, is_peft, is_shadowed_key
from .model import KeyRenamer, canonical, model_state, named_parameters, rename_unknown_keys, unwrap
from .quantization import list_quantization_state_keys

_KEY = "_fsdp2_ext_base"
FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

# The manifest's details with the results of `frozen_hashes`, `get_quantized_keys` and `get_quantized_dtype`.
HASHES_DETAIL = "frozen"
QUANTIZED_DETAIL = "quantized"
QUANTIZED_DTYPE_DETAIL = "quantized_dtype"

# A weight's hash for each dtype to which it could be cast, its own first.
Hashes = dict[str, str]


@dataclass
class Provenance:
    """How a base model differs from its pretrained files when training begins. Names are those of `get_base_name`."""

    # Where the files and their config are on this machine, if `from_pretrained` has loaded the whole base model.
    directory: str | None = None
    # The tensors that the files do not give, such as a new head, resized embeddings or PiSSA's residuals.
    unreproducible_names: set[str] = field(default_factory=set)
    # For each 4-bit weight that was made from the files, its key in the base model and the hashes of its source.
    quantized_keys: dict[str, str] = field(default_factory=dict)
    source_hashes: dict[str, Hashes] = field(default_factory=dict)
    # The dtype to which `from_pretrained` had cast those sources when it quantized them.
    quantized_dtype: torch.dtype | None = None


@dataclass
class _Base:
    """What this rank knows of the base model as it was before training. It is kept on the tuned module."""

    # Those of each tensor's shard, in every dtype to which a cast of the model may take it. They are on the host.
    fingerprints: dict[tuple[str, torch.dtype], torch.Tensor] = field(default_factory=dict)
    # The same before any adapter was merged into them, and once they have been added up over the ranks.
    original: dict[tuple[str, torch.dtype], torch.Tensor] = field(default_factory=dict)
    hashes: dict[str, Hashes] | None = None
    # The sharded ones. At times the modules show gathered copies in their place.
    parameters: dict[str, nn.Parameter] = field(default_factory=dict)
    # What had already moved when they were taken.
    loaded: set[str] = field(default_factory=set)
    provenance: Provenance = field(default_factory=Provenance)


def needs_baseline(model: nn.Module) -> bool:
    """Return whether `model` has an adapter and all its weights, and `remember_base` has not yet seen them."""
    if not has_adapter(model) or _get_base(model).fingerprints:
        return False
    return not any(parameter.is_meta for parameter in model.parameters())


def remember_base(model: nn.Module, provenance: Provenance | None = None) -> None:
    """Take a sharded model's present weights as its base model's, the first time that it has any.

    Without `provenance`, the script has loaded them after `prepare`, so they all count as coming from files.
    """
    if not needs_baseline(model):
        return
    base = _get_base(model)
    fingerprint = Fingerprinter()
    base.provenance = provenance or Provenance()
    base.parameters = {get_base_name(name): parameter for name, parameter in named_parameters(model).items()}
    fingerprints = {
        (get_base_name(key), dtype): fingerprint(tensor, dtype)
        for key, tensor in get_base_tensors(model).items()
        for dtype in list_cast_dtypes(tensor)
    }
    numbers = to_numbers(fingerprints)
    base.fingerprints = {key: torch.tensor(numbers[key], device=device.HOST) for key in fingerprints}
    base.original = dict(base.fingerprints)


def list_cast_dtypes(tensor: torch.Tensor) -> list[torch.dtype]:
    """Return the dtype of `tensor`, followed by those to which a cast of its model may take it."""
    return list(dict.fromkeys((tensor.dtype, *FLOAT_DTYPES))) if tensor.dtype in FLOAT_DTYPES else [tensor.dtype]


def sum_fingerprints(fingerprints: Mapping[tuple[str, str], torch.Tensor]) -> dict[str, Hashes]:
    """Return the hashes by name, given this rank's fingerprints by name and dtype. A collective."""
    hashes: dict[str, Hashes] = {}
    for (name, dtype_name), total in add_up(world(), fingerprints).items():
        hashes.setdefault(name, {})[dtype_name.removeprefix("torch.")] = total
    return hashes


def frozen_hashes(model: nn.Module, saved: Collection[str]) -> dict[str, Hashes]:
    """Return the hashes of the base model's weights that are not `saved`, which hold on any mesh. A collective."""
    base = _get_base(model)
    communicator = world()
    if base.hashes is None and base.original:
        local_fingerprints = {}
        for name, weight in base.parameters.items():
            first_rank = replicas(weight.device_mesh, weight.placements)[0] if isinstance(weight, DTensor) else 0
            for dtype in list_cast_dtypes(weight):
                if (name, dtype) in base.original:
                    dtype_name = f"{dtype} on {communicator.size} ranks" if is_opaque(weight) else str(dtype)
                    local_fingerprints[name, dtype_name] = base.original[name, dtype] * (
                        first_rank == communicator.rank
                    )
        base.hashes = sum_fingerprints(local_fingerprints)
    saved_names = set(map(get_base_name, saved))
    hashes = {name: hashes for name, hashes in (base.hashes or {}).items() if name not in saved_names}
    return hashes | base.provenance.source_hashes


def get_quantized_keys(model: nn.Module) -> dict[str, str]:
    """Return the base model's key for each 4-bit weight whose hashes are those of its source in the files."""
    return _get_base(model).provenance.quantized_keys


def get_quantized_dtype(model: nn.Module) -> str | None:
    """Return the name of the dtype from which the 4-bit weights were quantized, or None if there are none."""
    dtype = _get_base(model).provenance.quantized_dtype
    return None if dtype is None else DTYPE_NAMES[dtype]


def differing_from_base(model: nn.Module, recorded: dict[str, Hashes], rename_key: KeyRenamer) -> list[str]:
    """Return the weights for which this model's base has other `frozen_hashes`, or none. A collective."""

    def is_same(saved: Hashes, current: Hashes) -> bool:
        """One side may have been loaded in fewer bits, so either's own dtype will do."""
        dtypes = [dtype for dtype in (*list(saved)[:1], *list(current)[:1]) if dtype in saved and dtype in current]
        return any(saved[dtype] == current[dtype] for dtype in dtypes) if dtypes else bool(current)

    hashes = frozen_hashes(model, ())
    new_names = rename_unknown_keys(recorded, hashes, rename_key)
    recorded = {new_names.get(name, name): value for name, value in recorded.items()}
    # Release 0.5 also hashed the random original of a new head.
    unused_names = {get_base_name(key) for key in list_unreproducible_keys(model) if is_shadowed_key(key)}
    names = [name for name in recorded if hashes and name not in unused_names]
    return [name for name in names if not is_same(recorded[name], hashes.get(name, {}))]


def note_loaded(model: nn.Module, keys: Iterable[str]) -> None:
    """These are about to be filled from an adapter's file or a checkpoint. Once the base is remembered, that shows."""
    if has_adapter(model) and not _get_base(model).fingerprints:
        _get_base(model).loaded.update(map(get_base_name, keys))


def list_unreproducible_keys(model: nn.Module) -> set[str]:
    """Return the base model's entries that differed from its pretrained files before training began."""
    names = _get_base(model).provenance.unreproducible_names if has_adapter(model) else ()
    return {key for key in get_base_tensors(model) if get_base_name(key) in names} if names else set()


def list_modified_keys(model: nn.Module) -> set[str]:
    """Return the base model's entries that its pretrained files cannot give again. A collective."""
    if not has_adapter(model):
        return set()
    agree_on_embeddings(model, _get_base(model).provenance.directory)
    return moved_from_base(model) | list_unreproducible_keys(model)


def moved_from_base(model: nn.Module) -> set[str]:
    """The base model's entries that are no longer what they were, on any rank. A collective.

    It reads every shard where it lies, and waits for the device once. Nothing less sees a write through `.data`.
    """
    base = _get_base(model)
    fingerprint = Fingerprinter()
    moved = set()
    comparisons = {}
    for key, tensor in get_base_tensors(model).items():
        if is_adapter_key(model, key):
            continue
        before = base.fingerprints.get((get_base_name(key), tensor.dtype))
        if get_base_name(key) in base.loaded or (before is None and base.fingerprints):
            moved.add(key)
        elif before is not None:
            comparisons[key] = fingerprint(tensor) != int(before)
    moved.update(key for key, differs in to_numbers(comparisons).items() if differs)
    return set(world().consult(sorted(moved), lambda keys_by_rank: sorted(set().union(*keys_by_rank.values()))))


@contextmanager
def merging(tuner: nn.Module) -> Iterator[None]:
    """peft adds an adapter to the base weights or takes it off again, as for generation. That is no move of theirs."""
    base = vars(tuner).get(_KEY, _Base())
    fingerprint = Fingerprinter()
    wrapped = {get_base_name(key) for key, _ in tuner.named_parameters("base_model") if ".base_layer." in key}

    def shift(sign: int) -> None:
        now = to_numbers({name: fingerprint(base.parameters[name]) for name in wrapped & base.parameters.keys()})
        for name in now:
            weight = base.parameters[name]
            if (before := base.fingerprints.get((name, weight.dtype))) is not None:
                base.fingerprints[name, weight.dtype] = before + sign * torch.tensor(now[name], device=device.HOST)

    shift(-1)
    try:
        yield
    finally:
        shift(1)


def _get_base(model: nn.Module) -> _Base:
    return vars(_get_tuned_module(model)).setdefault(_KEY, _Base())


def _get_tuned_module(model: nn.Module) -> nn.Module:
    """Return `model` without the `PeftModel` around it, which may own a prompt encoder."""
    return unwrap(model).base_model if is_peft(model) else unwrap(model)


def get_base_name(key: str) -> str:
    """Return `key` without the parts that peft's wrappers add, since a later adapter may wrap more layers."""
    return re.sub(r"\.(base_layer|original_module)(?=\.)", "", canonical(key))


def get_base_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """Return the tensors of the tuned module that have data, under the keys of `model`."""
    entries = model_state(_get_tuned_module(model))
    prefix = "base_model." if is_peft(model) else ""
    quantization_keys = list_quantization_state_keys(entries)
    return {
        prefix + key: value
        for key, value in entries.items()
        if is_strided(value) and not value.is_meta and key not in quantization_keys
    }
