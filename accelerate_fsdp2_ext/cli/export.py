"""`fsdp2-ext export`."""

import dataclasses
import sys
import tempfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from .. import settings
from ..checkpoint.folder import Checkpoint, Wanted
from ..errors import CheckpointError, some
from ..format import values
from ..format.manifest import Catalog
from ..format.values import DTYPES, RankBound, TensorRef
from ..fs import layout, locations
from ..fs.layout import PartName
from ..fs.view import FolderView
from ..log import logger
from ..pretrained import conversion, files, schedule_free
from ..pretrained.conversion import BASE_CONFIG, skeleton_of, write_config
from ..pretrained.destination import Destination, replacing
from ..pretrained.model import ADAPTER_FILE, warn_of_additions, warn_of_injected_layers
from ..pretrained.optimizer import TRAINING_WEIGHTS, write_optimizer
from ..pretrained.writing import Source, live, stand_in, write_set
from ..state.adapter import PEFT_PREFIX, is_shadowed_key
from ..state.model import canonical, model_state
from ..storage.reader import FileRange, StoredState
from ..tensors.chunks import Region
from . import companions
from .common import choose_checkpoint, despite_rotation, progress, refuse_damage
from .merge import merge_into_base

_MODEL, _OPTIMIZER = PartName("model"), PartName("optimizer")
_CACHED_BYTES = 8 * 2**20  # stay in the CPU's cache between the read and the write


def export(path: str, **options: Any) -> bool:
    return despite_rotation(path, lambda: _export(path, **options))


def _export(
    path: str,
    out: str,
    max_shard_size: str,
    dtype: str | None,
    optimizer: bool,
    best: bool = False,
    merge: bool = False,
    base: str | None = None,
) -> bool:
    max_bytes = settings.parse_size(max_shard_size, "--max-shard-size")
    cast = DTYPES[dtype] if dtype else None
    if base is not None and not merge:
        raise CheckpointError("--base says what to merge into, so it needs --merge.")

    def exported_files(checkpoint: Checkpoint) -> Wanted:
        names = [_MODEL, *[_OPTIMIZER] * bool(optimizer or _detail(checkpoint, schedule_free.DETAIL))]
        tokenizer, configs = set(companions.tokenizer_files(checkpoint.view)), f"{layout.MODEL_CONFIG}/"
        return lambda file: any(name.owns(file) for name in names) or file in tokenizer or file.startswith(configs)

    checkpoint = choose_checkpoint(path, exported_files, best=best)
    if locations.is_same(locations.location(out), checkpoint.folder):
        raise CheckpointError("OUT is the checkpoint's own folder. Name another.")
    if checkpoint.folder != locations.location(path):
        print(f"Exporting {checkpoint.folder}.")
    stored = _part(checkpoint, _MODEL)
    if optimizer:
        _part(checkpoint, _OPTIMIZER)  # so that a lack of it is found before the model is written
    if schedule_free.holds_training_weights(checkpoint):
        if checkpoint.manifest is None:
            refuse_damage(checkpoint, _OPTIMIZER.owns)
        stored = schedule_free.evaluated(checkpoint, stored)
    adapter = adapter_names(checkpoint, stored)
    if merge and not adapter:
        raise CheckpointError(f"{checkpoint.folder} holds a whole model, so there is nothing to merge. Drop --merge.")
    stems = ["adapter_model" if adapter and not merge else "model", *["optimizer"] * optimizer]
    source, tokenizer = companions.tokenizer_of(checkpoint)

    def rivals(view: FolderView) -> list[str]:
        stale = [name for name in companions.tokenizer_files(view) if name not in tokenizer] if tokenizer else []
        if adapter and not merge:
            return files.other_model_in(view, companions.named_base(checkpoint)) + stale
        return files.adapter_in(view) + stale

    with replacing(out, stems, rivals) as destination, checkpoint.view.reading():
        if merge:
            _write_merged(checkpoint, stored, adapter, destination, max_bytes, cast, base)
        elif adapter:
            _write_adapter(checkpoint, stored, adapter, destination, cast)
            if beside := _keys_beside(checkpoint, stored):
                warn_of_additions(beside)
        else:
            _write_model(checkpoint, stored, destination, max_bytes, cast)
        companions.copy_files(source, tokenizer, destination.folder)
        has_config = any(map(FolderView(destination.folder).has, (files.CONFIG, files.ADAPTER_CONFIG)))
        if has_config and not tokenizer:
            logger.warning(
                "The checkpoint has no tokenizer, so the export has none. Save the run's own into it before serving "
                "it: AutoTokenizer may otherwise build an empty one."
            )
        if optimizer:
            _write_optimizer(checkpoint, destination, max_bytes)
        checkpoint.view.check_unchanged()  # a config or tokenizer that went meanwhile was taken for absent
    print(f"Wrote {locations.location(out)}.")
    return True


def _detail(checkpoint: Checkpoint, name: str) -> Any:
    return checkpoint.manifest.details.get(name) if checkpoint.manifest else None


def _part(checkpoint: Checkpoint, name: PartName) -> StoredState:
    stored = checkpoint.part(name)
    if stored is None:
        is_ready = name == _MODEL and files.holds_set(checkpoint.view, "model")
        raise CheckpointError(f"{checkpoint.folder} has no {name}.{' from_pretrained opens it as it is.' * is_ready}")
    if stored.unmatched and name == _OPTIMIZER:
        raise CheckpointError(f"{name} differs from rank to rank ({some(stored.unmatched, 3)}) and cannot be merged.")
    return stored


def adapter_names(checkpoint: Checkpoint, stored: StoredState) -> dict[str, str]:
    """The saved keys that go into a peft adapter's file, with the name of each there."""
    if checkpoint.manifest is not None:
        names = _detail(checkpoint, "adapter")
        if not names:
            return {}
        # Release 0.5 stored a resized embedding in `modules_to_save` only under a name by which peft does not load it.
        loadable_names = {key: name.replace(".modules_to_save.", ".") for key, name in names.items()}
        prefix = _detail(checkpoint, "name_prefix") or ""
        return {key: prefix + key for key in _keys_beside(checkpoint, stored)} | loadable_names
    if files.holds_set(checkpoint.view, "adapter_model"):
        raise CheckpointError(f"{checkpoint.folder} already holds an adapter that peft opens as it is.")
    # Stock's adapter-only checkpoints already have peft's names, and none of the layers that the adapter wraps.
    keys = list(stored.tree["model"])
    is_adapter = all(key.startswith("base_model.") and ".base_layer." not in key for key in keys)
    return {key: key for key in keys} if is_adapter else {}


def _tensor_keys(stored: StoredState, needed: Collection[str] | None = None) -> dict[str, str]:
    """Where each of the model's tensors is stored. By default all are `needed`."""
    saved = {canonical(key): leaf for key, leaf in stored.tree["model"].items()}
    quantized = [key for key, leaf in saved.items() if isinstance(leaf, RankBound)]
    if quantized := [key for key in quantized if needed is None or key in needed]:
        raise CheckpointError(f"Cannot export {some(quantized)}: they are block-quantized, each on its own rank.")
    if others := [key for key, leaf in saved.items() if not isinstance(leaf, TensorRef | RankBound)]:
        logger.warning(f"Leaving out {some(others)}: safetensors holds only ordinary tensors.")
    return {name: leaf.key for name, leaf in saved.items() if isinstance(leaf, TensorRef)}


def _write_model(
    checkpoint: Checkpoint, stored: StoredState, destination: Destination, max_bytes: int, dtype: Any
) -> None:
    keys, model = _tensor_keys(stored), skeleton_of(companions.config_folder(checkpoint))
    if model is not None:
        dropped = conversion.unwritten_keys(model)
        keys = {name: key for name, key in keys.items() if name not in dropped}
        warn_of_injected_layers(keys)
    _write_tensors(stored, keys, destination, "model", max_bytes, dtype, model)
    companions.copy_configs(checkpoint, files.CONFIG, destination.folder, dtype)


def _write_adapter(
    checkpoint: Checkpoint, stored: StoredState, adapter: dict[str, str], destination: Destination, dtype: Any
) -> dict[str, str]:
    """Returns the tensors that are no part of the adapter."""
    keys, prompts = _tensor_keys(stored, adapter), f"{layout.MODEL_CONFIG}/{layout.PROMPTS}"
    if (active := _detail(checkpoint, "active_adapter") or "default") != "default":
        prompts += f"/{active}"
    if checkpoint.view.has(f"{prompts}/{ADAPTER_FILE}"):
        stored = files.open_set(files.WeightSet(FolderView(checkpoint.view.local / prompts), ADAPTER_FILE))
        chosen = {key: key for key in stored.tensors}
    else:
        chosen = {adapter[name]: key for name, key in keys.items() if name in adapter}
    _write_tensors(stored, chosen, destination, "adapter_model", sys.maxsize, dtype, None)  # peft reads one file
    companions.copy_configs(checkpoint, files.ADAPTER_CONFIG, destination.folder, dtype)
    return {name: key for name, key in keys.items() if name not in adapter}


def _keys_beside(checkpoint: Checkpoint, stored: StoredState) -> list[str]:
    """Releases up to 0.3.2 did not record which of the base model's buffers had moved, so all of theirs are taken."""
    beside = [key for key in _detail(checkpoint, "trained_beside") or () if not is_shadowed_key(key)]
    if checkpoint.manifest is None or _detail(checkpoint, "compared_with_base"):
        return beside
    own, saved = _detail(checkpoint, "adapter"), stored.tree["model"]
    others = [key for key, leaf in saved.items() if isinstance(leaf, TensorRef) and key not in (*own, *beside)]
    if others and (base := skeleton_of((checkpoint.view.local / layout.MODEL_CONFIG / BASE_CONFIG).parent)):
        buffers = {PEFT_PREFIX + name for name, _ in base.named_buffers()}
        others = [key for key in others if key.replace(".base_layer.", ".") in buffers]
    elif any(".base_layer.weight" in key for key in others):  # the whole model, with nothing to tell its buffers by
        others = [key for key in others if not key.endswith((".weight", ".bias"))]
    return beside + others


def _write_merged(
    checkpoint: Checkpoint,
    stored: StoredState,
    adapter: dict[str, str],
    destination: Destination,
    max_bytes: int,
    dtype: Any,
    base: str | None,
) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        beside = set(_keys_beside(checkpoint, stored))
        adapter = {key: name for key, name in adapter.items() if key not in beside}
        rest = _write_adapter(checkpoint, stored, adapter, Destination(destination.everyone, folder, [[0]]), None)
        model = merge_into_base(checkpoint, folder, base, stored, rest, adapter.keys(), dtype)
        entries = model_state(model)
        keys = conversion.keys_to_write(model, entries)
        metas = {key: stand_in(entries[key].shape, entries[key].dtype, dtype) for key in keys}
        write_set(
            destination,
            "model",
            metas,
            live(entries, destination.everyone),
            max_bytes,
            conversion.to_disk(model),
            {"total_parameters": model.num_parameters()},
        )
        write_config(model, destination.folder, dtype)


def _write_tensors(
    stored: StoredState,
    keys: Mapping[str, str],
    destination: Destination,
    stem: str,
    max_bytes: int,
    dtype: Any,
    model: Any,
) -> None:
    metas = {
        name: stand_in(stored.tensors[key].shape, DTYPES[stored.tensors[key].dtype], dtype)
        for name, key in keys.items()
    }
    metadata = {} if model is None else {"total_parameters": model.num_parameters()}
    with progress("model", sum(meta.nbytes for meta in metas.values())) as bar:
        write_set(destination, stem, metas, _reading(stored, keys, bar), max_bytes, conversion.to_disk(model), metadata)


def _write_optimizer(checkpoint: Checkpoint, destination: Destination, max_bytes: int) -> None:
    state = files.one_table(_part(checkpoint, _OPTIMIZER))
    if schedule_free.holds_training_weights(checkpoint):
        model = files.one_table(_part(checkpoint, _MODEL))
        keys = schedule_free.trained_keys(checkpoint, model, state)
        table = {key: chunks for each in (model, state) for found in each.tables() for key, chunks in found.items()}
        state = dataclasses.replace(
            state,
            tree={**state.tree, TRAINING_WEIGHTS: {name: TensorRef(key) for name, key in keys.items()}},
            tensors=state.tensors | {key: model.tensors[key] for key in keys.values()},
            tables=lambda: [table],
        )
    with progress("optimizer", sum(info.nbytes for info in state.tensors.values())) as bar:
        source = _reading(state, {key: key for key in state.tensors}, bar)
        catalog = Catalog(state.tensors, values.encode(state.tree))
        write_optimizer(destination, catalog, state.unsharded, source, max_bytes)


def _reading(stored: StoredState, keys: Mapping[str, str], bar: Any) -> Source:
    stored = files.one_table(stored)

    def fill(regions: Mapping[int, Sequence[Region]], tensors: Sequence[torch.Tensor]) -> None:
        files.read_regions(stored, [region._replace(key=keys[region.key]) for region in regions[0]], tensors)
        bar.update(sum(tensor.nbytes for tensor in tensors))

    # Stock's chunks can only be read whole, so cutting them finely would read each many times.
    (table,) = stored.tables()
    is_raw = all(isinstance(chunk.source, FileRange) for chunks in table.values() for chunk in chunks)
    budget = settings.current().memory_budget
    return Source(lambda *plan: fill, min(budget // 4, _CACHED_BYTES) if is_raw else budget)
