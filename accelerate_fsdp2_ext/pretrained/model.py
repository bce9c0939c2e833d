"""A live sharded model to and from a folder that `from_pretrained` opens, or for a peft model, that peft opens."""

import functools
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import PreTrainedModel

from .. import compat, device, ranks, settings
from ..checkpoint.checkpointer import public_checkpointer
from ..checkpoint.process import process
from ..compat import IncompatibleKeys
from ..errors import CheckpointError, some
from ..fs import locations, paths
from ..fs.layout import PartName
from ..fs.paths import PathLike
from ..fs.store import give_usual_mode
from ..fs.view import FolderView
from ..log import logger
from ..state import adapter, base_model, rng
from ..state.model import canonical, holding_whole, model_state, rebuild_transient_buffers, unwrap
from ..state.model_target import ModelTarget, Strictness
from ..storage.capture import take_apart
from ..storage.reader import Form, StoredState
from ..tensors.checkpointable import get_global_shape
from ..tensors.chunks import is_sharded, is_strided
from . import conversion, files, libraries, optimizer, reading, schedule_free
from .destination import Destination, Rivals, replacing
from .reading import LazyWeight
from .writing import DEFAULT_SHARD_SIZE, gather, live, stand_in, write_set

_MODEL = PartName("model")
ADAPTER_FILE = "adapter_model.safetensors"
_PICKLED_ADAPTER_FILE = "adapter_model.bin"
# A peft model's attribute within `completing_adapter`, which its patched `save_pretrained` enters again.
_IS_COMPLETING = "_fsdp2_ext_is_completing"


def save_sharded_model(
    model: nn.Module, folder: PathLike, max_shard_size: int | str = DEFAULT_SHARD_SIZE, dtype: torch.dtype | None = None
) -> None:
    """Write a sharded model as `save_pretrained` would, without gathering it. Every rank makes this call.

    The files are spread over the ranks that see the folder. For a model with adapters, rank 0 writes those. Under a
    schedule-free optimizer that accelerate has prepared, the weights are those at which it evaluates.

    Args:
        model: The model, sharded or not.
        folder: Where to write. Earlier weights there stay whole until the new ones are, and other files stay.
        max_shard_size: The most that one file holds, in bytes or as text such as "5GB". A larger tensor gets its own.
        dtype: The dtype to which floating-point tensors are cast. By default, each keeps its own.

    Raises:
        CheckpointError: On every rank, if a tensor cannot be written or a write fails. Also if the folder holds an
            adapter and this is a whole model, or the reverse, since `from_pretrained` would mix the two.

    Example:
        >>> accelerate_fsdp2_ext.save_sharded_model(model, "final", dtype=torch.bfloat16)
    """
    process.leave_before_a_final_model()
    with replacing(folder, *claim_of(model)) as destination:
        write_model(model, destination, settings.parse_size(max_shard_size, "max_shard_size"), dtype)


def stem_of(model: nn.Module) -> str:
    return "adapter_model" if adapter.has_adapter(model) else libraries.stem_of(model)


def claim_of(model: nn.Module) -> tuple[list[str], Rivals]:
    """The sets that a save of this model replaces in its folder, and the files that must not stay beside it."""
    if not adapter.has_adapter(model):
        return sorted({stem_of(model), "model"}), files.adapter_in
    top_level_name = "default" if adapter.is_peft(model) else adapter.get_active_adapter(model)
    if (config := unwrap(model).peft_config.get(top_level_name)) is None:  # peft gives any other adapter a subfolder
        return [], lambda view: []
    return ["adapter_model"], functools.partial(files.other_model_in, base=config.base_model_name_or_path)


def write_model(
    model: nn.Module,
    destination: Destination,
    max_bytes: int,
    dtype: torch.dtype | None = None,
    *,
    repeats_tied: bool = False,
) -> None:
    """With `repeats_tied`, a tensor that has several names is written under each."""
    inner, everyone, has_adapter = unwrap(model), destination.everyone, adapter.has_adapter(model)
    with everyone.within("save the model"), schedule_free.at_evaluation_weights(model):
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise CheckpointError(f"dtype must be a floating-point torch.dtype, not {dtype!r}.")
        entries = model_state(model)
        beside = keys_beside(model, entries)
        if has_adapter:
            keys = _adapter_keys(model, entries, beside)
        else:
            keys = list(entries) if repeats_tied else conversion.keys_to_write(inner, entries)
        if others := [key for key in keys if not is_strided(entries[key])]:
            everyone.warn(f"Leaving out {some(others)}: safetensors holds only dense tensors.")
        keys = [key for key in keys if key not in others]
        unfit = [key for key in keys if entries[key].is_meta or take_apart(entries[key])]
        if unfit and everyone.leads:
            raise CheckpointError(f"Cannot write {some(unfit)}: they are on the meta device, or block-quantized.")
        metas = {key: stand_in(get_global_shape(entries[key]), entries[key].dtype, dtype) for key in keys}
        if has_adapter:
            gathered = gather(entries, metas, everyone, [able[0] for able in destination.disks])
            if destination.leads:
                with completing_adapter(model, gathered, beside, destination.folder, warn=destination.warns):
                    _write_adapters(model, entries, gathered, destination.folder)
            return
        if isinstance(inner, PreTrainedModel) and everyone.leads:
            warn_of_injected_layers(keys)
        metadata = {"total_parameters": sum(parameter.numel() for parameter in model.parameters())}
        source = live(entries, everyone)
        write_set(destination, stem_of(model), metas, source, max_bytes, conversion.to_disk(inner), metadata)
        if destination.leads:
            conversion.write_config(model, destination.folder, dtype)
            libraries.write_config(model, destination.folder)


def _write_adapters(
    model: nn.Module, entries: dict[str, Any], gathered: dict[str, torch.Tensor], directory: Path
) -> None:
    """Write the files of `save_pretrained`. That of transformers refuses a tensor that peft gives two names."""
    if adapter.is_peft(model):
        unwrap(model).save_pretrained(str(directory), state_dict=gathered)
        return
    active_names = adapter.list_active_adapters(model)
    if len(active_names) > 1:
        raise CheckpointError(
            f"An adapter's file holds one of {some(active_names)}. Call set_adapter before each save."
        )
    tensors = {name: gathered[key] for key, name in adapter.peft_names(model, entries).items()}
    save_file(tensors, directory / ADAPTER_FILE, {"format": "pt"})
    give_usual_mode(directory / ADAPTER_FILE)
    conversion.write_adapter_config(model, directory)
    conversion.write_generation_config(model, directory)


def load_sharded_model(model: nn.Module, folder: PathLike, strict: bool | None = None) -> IncompatibleKeys:
    """Fill a sharded model from safetensors files or from a checkpoint. Every rank makes this call.

    Each rank reads only its own slices. Block-scaled FP8 and FP4 weights are dequantized as `from_pretrained` would.

    Args:
        model: The model. It may be on the meta device.
        folder: A folder as `save_pretrained` writes it, its index file, the id of a model on the Hub, or a training
            checkpoint, of which only the weights are read.
        strict: Whether a missing, surplus or misshapen entry is an error. By default, the setting of that name.

    Returns:
        The `missing_keys` and `unexpected_keys`, as `load_state_dict` gives them.

    Raises:
        CheckpointError: On every rank, and before a weight changes, if the files are damaged or do not fit.

    Example:
        >>> with accelerate.init_empty_weights():
        ...     model = AutoModelForCausalLM.from_config(config)
        >>> model = accelerator.prepare(model)
        >>> accelerate_fsdp2_ext.load_sharded_model(model, "final")
    """
    process.wait_for_commit()
    everyone = ranks.world()
    with everyone.operation("load a sharded model", lambda _: _is_checkpoint(folder, stem_of(model))) as is_checkpoint:
        if is_checkpoint:
            return _load_from_checkpoint(model, folder, strict)
        is_adapter = adapter.is_peft(model) or (adapter.has_injected_adapter(model) and _holds_adapter(folder))
        stem = "adapter_model" if is_adapter else libraries.stem_of(model)
        target, weights = ModelTarget(model), files.locate(_folder_of_adapter(model, folder), stem)
        with weights.view.reading():
            quantization = _quantization_of(unwrap(model), weights)
            saved = conversion.weights_for(unwrap(model), target.entries, files.open_set(weights), quantization)
            required = conversion.required_keys(unwrap(model), target.entries)
            if is_adapter:
                saved = adapter.under_model_names(model, target.entries, saved)
                base_model.note_loaded(model, saved)
                required = list(adapter.peft_names(model, target.entries, embeddings=False))
            strictness = Strictness(f"{weights.path} does not fit the model", "pass strict=False", strict)
            forms = {key: Form(tuple(each.shape), each.dtype, is_plain=False) for key, each in saved.items()}
            target.match(forms, strictness, required)
            everyone.check_in()
            loaded = _destinations(target)
            fill = reading.plan_fill({key: (saved[key], tensor) for key, tensor in loaded.items()})
            resume_training = optimizer.plan_training_weights_beside(model, weights.view)
            everyone.check_in()
            fill()
            result = target.finish({key: loaded[key] if key in loaded else saved[key].read() for key in target.keys})
            resume_training()
            if reading.dequantizer_for(quantization):
                conversion.forget_quantization(unwrap(model))
            return result


def _quantization_of(model: nn.Module, weights: files.WeightSet) -> Any:
    """The files' `quantization_config`. A model that is quantized itself takes them as they are."""
    if getattr(model, "is_quantized", False) or not isinstance(model, PreTrainedModel):
        return None
    config = files.config_beside(weights) or model.config.to_dict()
    parts = [config, *(each for each in config.values() if isinstance(each, dict))]
    return next(filter(None, (part.get("quantization_config") for part in parts)), None)


def _destinations(target: ModelTarget) -> dict[str, torch.Tensor]:
    filled = target.entries if target.has_logic else target.tensor_keys
    if any(getattr(target.entries[key], "is_meta", False) for key in filled):
        rebuild_transient_buffers(target.model)
    return target.destinations()


def _folder_of_adapter(model: nn.Module, folder: PathLike) -> PathLike:
    if not adapter.is_peft(model) or unwrap(model).active_adapter == "default":
        return folder
    own = locations.location(folder) / unwrap(model).active_adapter
    return str(own) if locations.is_folder(own) else folder


def _holds_adapter(source: PathLike) -> bool:
    location = locations.location(source)
    return locations.is_folder(location) and files.holds_set(locations.newest_view(location), "adapter_model")


def _is_checkpoint(source: PathLike, stem: str) -> bool:
    """Whether the weights are there only as a checkpoint has them."""
    if not locations.is_folder(folder := locations.location(source)):
        return False
    view = locations.newest_view(folder)
    return not files.holds_set(view, stem) and any(PartName.parse(name) == _MODEL for name in view.entries())


def _load_from_checkpoint(model: nn.Module, folder: PathLike, strict: bool | None) -> IncompatibleKeys:
    resume, stored = public_checkpointer.open(folder, _MODEL.owns), None
    if schedule_free.holds_training_weights(resume.checkpoint):
        resume.checkpoint.view.drop_downloads()
        resume = public_checkpointer.open(folder, lambda file: _MODEL.owns(file) or schedule_free.OPTIMIZER.owns(file))
        stored = schedule_free.evaluated(resume.checkpoint, resume.open_part(_MODEL))
    resume.strict = resume.strict if strict is None else strict
    resume.plan_model(_MODEL, model, adapter_only=True, stored=stored)
    base_model.note_loaded(model, resume.checkpoint.details.get("trained_beside", ()))
    result: IncompatibleKeys = resume.run(_MODEL)
    resume.finish()
    return result


def open_weights(model: nn.Module, entries: dict[str, Any], weights: files.WeightSet) -> StoredState:
    return conversion.from_disk(unwrap(model), entries, files.open_set(weights))


def open_adapters(model: nn.Module, view: FolderView, directories: Collection[str]) -> StoredState:
    """Return the adapters that peft has saved into `directories` of `view`, as one state dict with the model's keys.

    peft saves the adapter "default" at the top. The active adapter takes that one, unless it has a directory itself.
    """
    inner = unwrap(model)
    entries = model_state(model)
    directories_by_adapter = {name: name for name in inner.peft_config if name in directories}
    if "" in directories:
        active_name = adapter.get_active_adapter(model)
        is_top_default = adapter.is_peft(model) and ("default" in inner.peft_config or active_name in directories)
        directories_by_adapter.setdefault("default" if is_top_default else active_name, "")
    weights: dict[str, LazyWeight] = {}
    for name, directory in directories_by_adapter.items():
        if name in inner.peft_config:
            located = files.locate_in(FolderView(view.local / directory) if directory else view, "adapter_model")
            weights |= adapter.under_model_names(model, entries, reading.as_stored(files.open_set(located)), name)
    return conversion.to_stored_state(weights, view.path)


@contextmanager
def gather_model(model: nn.Module, writer_ranks: Sequence[int]) -> Iterator[tuple[dict[str, Any], list[str]] | None]:
    """Within the block, `model` is an ordinary model on each of `writer_ranks`, for code that saves it. A collective.

    Those ranks get its full state dict and its `keys_beside`, and the others get None.
    """
    communicator = ranks.world()
    with communicator.within("save the model"), schedule_free.at_evaluation_weights(model):
        entries = model_state(model)
        beside = keys_beside(model, entries)
        full_state = gather_state(entries, writer_ranks)
        if communicator.rank not in writer_ranks:
            yield None
            return
        with holding_whole(model, entries, full_state):
            yield full_state, beside


def gather_state(entries: Mapping[str, Any], writer_ranks: Sequence[int]) -> dict[str, Any]:
    """Return `entries`, with full tensors in host memory on each of `writer_ranks`. A collective."""
    sharded = {
        key: stand_in(get_global_shape(value), value.dtype) for key, value in entries.items() if is_sharded(value)
    }
    unsharded = {
        key: value.detach().to(device.HOST, copy=True)
        for key, value in entries.items()
        if is_strided(value) and key not in sharded
    }
    return {**entries, **unsharded, **gather(entries, sharded, ranks.world(), writer_ranks)}


def has_custom_format(model: nn.Module) -> bool:
    """Return whether transformers saves more or less than the state dict of `model`, which is then not streamed."""
    if adapter.has_injected_adapter(model):  # Granite Speech writes its base model too
        subclasses = itertools.takewhile(lambda base: base is not PreTrainedModel, type(unwrap(model)).__mro__)
        return any("save_pretrained" in vars(subclass) for subclass in subclasses)
    return getattr(model, "hf_quantizer", None) is not None and not adapter.is_peft(model)


def _adapter_keys(model: nn.Module, entries: dict[str, Any], beside: list[str]) -> list[str]:
    chosen = {key for name in unwrap(model).peft_config for key in adapter.peft_names(model, entries, adapter=name)}
    return [key for key in entries if key in chosen or key in beside]


def keys_beside(model: nn.Module, entries: dict[str, Any]) -> list[str]:
    """The base model's entries that join a peft model's adapter. A collective."""
    return (
        select_keys_beside(model, entries, base_model.list_modified_keys(model)) if adapter.has_adapter(model) else []
    )


def select_keys_beside(model: nn.Module, entries: dict[str, Any], modified_keys: Collection[str]) -> list[str]:
    """Return the base model's entries that are trainable or modified, and that the adapter's predictions depend on."""
    keys = adapter.saved_beside(model, entries, modified_keys, embeddings=False)
    return [key for key in keys if not adapter.is_shadowed_key(key)]


@contextmanager
def completing_adapter(
    model: nn.Module,
    wholes: Mapping[str, torch.Tensor],
    beside: list[str],
    folder: Path,
    *,
    warn: bool,
    is_pickled: bool = False,
) -> Iterator[None]:
    """Around peft's `save_pretrained` into `folder`, on the rank that has the whole tensors.

    peft runs a prompt encoder to get what it saves, so the encoder holds them for the while. Afterwards, what is saved
    `beside` the adapters joins the active one's file, from which peft loads it into the base model. That file
    `is_pickled` with `safe_serialization=False`.
    """
    inner = unwrap(model)
    if not adapter.has_adapter(model) or _IS_COMPLETING in vars(inner):
        yield
        return
    with ExitStack() as stack:
        vars(inner)[_IS_COMPLETING] = True
        stack.callback(vars(inner).pop, _IS_COMPLETING)
        encoders = inner.prompt_encoder.named_modules(prefix="prompt_encoder") if adapter.learns_prompts(model) else ()
        for prefix, module in encoders:
            own = {name: wholes.get(canonical(f"{prefix}.{name}")) for name in compat.own_parameters(module)}
            stack.enter_context(compat.holding(module, own, compat.own_buffers(module)))
        stack.enter_context(rng.preserved())
        yield
    has_subdirectory = adapter.is_peft(model) and inner.active_adapter != "default"
    directory = folder / inner.active_adapter if has_subdirectory else folder
    path = directory / (_PICKLED_ADAPTER_FILE if is_pickled else ADAPTER_FILE)
    if beside and paths.is_file(path):
        added_keys = _add_tensors(path, {adapter.get_name_prefix(model) + key: wholes[key] for key in beside})
        if added_keys and warn:
            warn_of_additions(added_keys)


def _add_tensors(path: Path, tensors: Mapping[str, torch.Tensor]) -> list[str]:
    """Add those `tensors` that an adapter's file lacks, and return their keys. peft may have saved the embeddings."""
    is_pickled = path.name == _PICKLED_ADAPTER_FILE
    saved = torch.load(path, weights_only=True) if is_pickled else load_file(path)
    added = {key: tensor.contiguous() for key, tensor in tensors.items() if key not in saved}
    if not added:
        return []
    combined = {key: tensor.clone() for key, tensor in saved.items()} | added
    if is_pickled:
        torch.save(combined, path)
    else:
        save_file(combined, path, {"format": "pt"})
        give_usual_mode(path)
    return list(added)


def warn_of_injected_layers(keys: Collection[str]) -> None:
    """Warn if `keys` show peft's layers inside a model that is written whole."""
    wrapped_keys = [key for key in keys if ".base_layer." in key]
    if wrapped_keys:
        logger.warning(
            f"The files hold peft's layers under their own keys, such as {wrapped_keys[0]}, which from_pretrained does "
            "not load. Add the same adapter to the model and load the state dict."
        )


def warn_of_additions(keys: Sequence[str]) -> None:
    logger.warning(
        f"The adapter's file also holds {some(keys, 4)} of the base model, which its files do not give. peft loads "
        "them. For a server that takes only LoRA weights, use `fsdp2-ext export --merge`."
    )
