"""The four functions that save and load a model or an optimizer, by themselves or within a whole checkpoint."""

import sys
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import nn

from ... import compat, settings
from ...checkpoint.checkpointer import Checkpointer, Target, public_checkpointer
from ...checkpoint.folder import Checkpoint, wanted_by_settings
from ...checkpoint.resume import Resume
from ...checkpoint.save import Save
from ...errors import CheckpointError, some
from ...format.trusted_classes import trust_classes_in, trust_classes_to_save
from ...fs import layout
from ...fs.layout import PartName
from ...fs.locations import location
from ...fs.paths import PathLike, Url
from ...fs.view import FolderView
from ...pretrained import files, schedule_free
from ...pretrained.conversion import get_key_renamer, write_config
from ...pretrained.destination import Destination
from ...pretrained.model import ADAPTER_FILE, open_adapters, open_weights, write_model
from ...ranks import world
from ...state import adapter, base_model
from ...state.hyperparameters import has_other_evaluation_weights
from ...state.model import canonical, list_extra_states, model_state
from ...state.optimizer import iterate_builtin_state_tensors, optimizer_state, unsharded_names
from ...storage import stock as stock_files
from ...storage.reader import StoredState
from ...tensors import chunks
from ..detect import is_foreign
from ..native import mesh_of
from .steps import get_initial_infinities

# The detail that marks a save with no optimizer to follow.
ONLY_MODEL = "only_model"


def is_full(fsdp_plugin: Any) -> bool:
    return "FULL_STATE_DICT" in str(fsdp_plugin.state_dict_type)


def models_of(accelerator: Any, model: nn.Module) -> list[nn.Module]:
    """Upstream pairs optimizer i with model i, which need not be its own."""
    prepared = list(getattr(accelerator, "_models", ()))
    return prepared if any(each is model for each in prepared) else [model, *prepared]


def _save_part(name: PartName, accelerator: Any, folder: PathLike, fill: Callable[[Save], None]) -> None:
    per_node = getattr(getattr(accelerator, "project_configuration", None), "save_on_each_node", False)
    target = Target(folder, mesh=mesh_of(accelerator), per_node=per_node, supersedes=name.owns)

    def fill_by_name(save: Save) -> None:
        with world().within(f"save {name}"):
            fill(save)

    public_checkpointer.save(target, fill_by_name)


def _add(
    save: Save,
    name: PartName,
    state: dict[str, Any],
    fsdp_plugin: Any,
    use_dcp: bool,
    optimizer_tensors: Iterable[torch.Tensor] = (),
    infinite_tensors: Iterable[torch.Tensor] = (),
) -> None:
    if use_dcp or is_full(fsdp_plugin):
        tensors = {"optimizer_tensors": optimizer_tensors, "infinite_tensors": infinite_tensors}
        save.add_part(name, {name.kind: state}, full=is_full(fsdp_plugin), **tensors)
        return
    file = name.rank_file(world().rank)
    torch.save(compat.tree_map_only(torch.Tensor, torch.Tensor.detach, state), save.folder / file)
    save.own_files.append(file)


def save_model(
    original: Any,
    fsdp_plugin: Any,
    accelerator: Any,
    model: nn.Module,
    output_dir: PathLike,
    model_index: int = 0,
    adapter_only: bool = False,
    use_dcp: bool = True,
) -> None:
    name = PartName("model", model_index)

    def fill(save: Save) -> None:
        moved = base_model.list_modified_keys(model)
        entries, details = entries_to_save(model, fsdp_plugin, moved, adapter_only=adapter_only)
        infinite_ids = set(map(id, get_initial_infinities(accelerator).list_tensors(models_of(accelerator, model))))
        infinite_keys = [key for key, value in entries.items() if id(value) in infinite_ids]
        if save.details.get(ONLY_MODEL) and schedule_free.in_training_mode(model):
            entries = _evaluated_copies(model, entries)
        if model_index == 0:
            if adapter.has_adapter(model):
                details |= _describe_base_model(model, details["trained_beside"], adapter_only=adapter_only)
            save.details |= details
            _describe(save, model)
        _add(save, name, entries, fsdp_plugin, use_dcp, infinite_tensors=map(entries.__getitem__, infinite_keys))

    _save_part(name, accelerator, output_dir, fill)


def _describe_base_model(model: nn.Module, beside: list[str], *, adapter_only: bool) -> dict[str, Any]:
    """Return the manifest's details on the weights that a load must take from the base model's files. A collective."""
    quantized_keys = base_model.get_quantized_keys(model)
    hashes = base_model.frozen_hashes(model, adapter.kept_keys(model, beside))
    if not (adapter_only and adapter.is_peft(model)):  # a whole model still lacks the quantization state
        hashes = {name: hashes[name] for name in quantized_keys}
    return {
        base_model.HASHES_DETAIL: hashes,
        base_model.QUANTIZED_DETAIL: quantized_keys,
        base_model.QUANTIZED_DTYPE_DETAIL: base_model.get_quantized_dtype(model),
    }


def _evaluated_copies(model: nn.Module, entries: dict[str, Any]) -> dict[str, Any]:
    """A part is written at the commit, by when the model is back at its training weights."""
    trained = schedule_free.training_weights(model, schedule_free.in_training_mode(model)).values()
    copies = {id(each): chunks.empty_like(each) for each in trained}
    with schedule_free.at_evaluation_weights(model):
        for each in trained:
            chunks.local_data(copies[id(each)]).copy_(chunks.local_data(each).detach())
    return {key: copies.get(id(value), value) for key, value in entries.items()}


def entries_to_save(
    model: nn.Module, fsdp_plugin: Any, moved: Collection[str] = (), *, adapter_only: bool
) -> tuple[dict[str, Any], dict[str, Any]]:
    """With what an export needs to know of them."""
    entries = model_state(model)
    trust_classes_to_save(entries)
    if not adapter.has_adapter(model):
        return entries, {}
    adapter_only = adapter_only and adapter.is_peft(model)  # stock saves a model with an injected adapter whole
    # Stock reads peft's names from a sharded adapter checkpoint, and the model's from any other.
    rename = adapter_only and not is_full(fsdp_plugin)
    names = adapter.peft_names(model, entries)
    beside = adapter.saved_beside(model, entries, moved)
    details = {
        "adapter": {each if rename else key: each for key, each in names.items()},
        "active_adapter": adapter.get_active_adapter(model),
        "active_adapter_count": len(adapter.list_active_adapters(model)),
        "name_prefix": adapter.get_name_prefix(model),
        "trained_beside": beside,
        "compared_with_base": True,
    }
    return adapter.adapter_state(model, entries, beside, rename=rename) if adapter_only else entries, details


def _describe(save: Save, model: nn.Module) -> None:
    """What an export cannot work out from the tensors."""
    folder = save.folder / layout.MODEL_CONFIG
    if adapter.is_peft(model) and adapter.has_computed_entries(model, model_state(model)):
        write_model(model, Destination(world(), folder / layout.PROMPTS, save.disks.members()), sys.maxsize)
        world().check_in()
    if save.disks.leads:
        write_config(model, folder)


def save_optimizer(
    original: Any,
    fsdp_plugin: Any,
    accelerator: Any,
    optimizer: Any,
    model: nn.Module,
    output_dir: PathLike,
    optimizer_index: int = 0,
    use_dcp: bool = True,
) -> None:
    name = PartName("optimizer", optimizer_index)

    def fill(save: Save) -> None:
        if has_other_evaluation_weights(optimizer):
            save.details[schedule_free.DETAIL] = True
        models = models_of(accelerator, model)
        if unsharded := unsharded_names(optimizer, models):
            save.details[f"unsharded in {name}"] = unsharded
        _add(
            save,
            name,
            optimizer_state(optimizer, models),
            fsdp_plugin,
            use_dcp,
            iterate_builtin_state_tensors(optimizer),
            get_initial_infinities(accelerator).list_tensors(models, optimizer),
        )

    _save_part(name, accelerator, output_dir, fill)


def open_run(
    checkpointer: Checkpointer,
    path: PathLike | Url,
    accelerator: Any,
    *,
    models: int,
    optimizers: int,
    schedulers: Iterable[str],
    stock_rng_file: str,
    runs_foreign_code: bool,
) -> Resume:
    """Verify a checkpoint, make sure that it has all that this run needs, and read its small records."""
    resume = checkpointer.open(path, wanted_by_settings(runs_foreign_code=runs_foreign_code), mesh_of(accelerator))
    checkpoint = resume.checkpoint
    with world().within(f"open {path}"):
        with checkpoint.view.reading():
            model_names = [PartName("model", index) for index in range(models)]
            optimizer_names = [PartName("optimizer", index) for index in range(optimizers)]
            present = {
                "model": {str(name): _has_model(resume, name) for name in model_names},
                "optimizer": {str(name): resume.has_part(name) for name in optimizer_names},
                "scheduler": {file: checkpoint.view.has(file) for file in schedulers},
            }
            if accelerator.scaler is not None:
                present["optimizer"]["scaler.pt"] = checkpoint.view.has("scaler.pt")
        resume.plan_run(present, stock_rng_file)
    return resume


def _has_model(resume: Resume, name: PartName) -> bool:
    return resume.has_part(name) or bool(_weight_sets(resume.checkpoint.view, name))


def _weight_sets(view: FolderView, name: PartName) -> list[tuple[str, str]]:
    """The subfolder and stem of each set of safetensors that may be this model's.

    `save_state` numbers the later models, and in a Trainer's checkpoint each adapter that has a name has a subfolder.
    """
    stems = [f"model_{name.index}"] if name.index else ["model", "adapter_model"]
    found = [("", stem) for stem in stems if files.holds_set(view, stem)]
    folders = [each for each, is_folder in view.entries().items() if is_folder and view.has(layout.TRAINER_STATE)]
    return found + [(each, "adapter_model") for each in folders if view.has(f"{each}/{ADAPTER_FILE}")]


def _open_safetensors(view: FolderView, name: PartName, model: nn.Module) -> StoredState:
    """Trainer writes a peft model's adapters, and `save_state` writes it whole."""
    directories = [directory for directory, stem in _weight_sets(view, name) if stem == "adapter_model"]
    if adapter.has_adapter(model) and directories:
        return open_adapters(model, view, directories)
    weights = files.locate_in(view, f"model_{name.index}" if name.index else "model")
    return open_weights(model, model_state(model), weights)


def _is_left_to_other_library(resume: Resume, name: PartName) -> bool:
    """Return whether another library has saved this part without calling us, and has replaced its load function too."""
    manifest = resume.checkpoint.manifest
    if manifest is None or str(name) in manifest.parts:
        return False
    return is_foreign(getattr(sys.modules["accelerate.accelerator"], f"load_fsdp_{name.kind}"))


def plan_model(resume: Resume, name: PartName, model: nn.Module, *, adapter_only: bool) -> None:
    """Plan the load of a model as a part of a whole checkpoint."""
    if not _is_left_to_other_library(resume, name):
        _plan_model(resume, name, model, adapter_only=adapter_only)


def plan_optimizer(resume: Resume, name: PartName, optimizer: Any, models: list[nn.Module]) -> None:
    """Plan the load of an optimizer as a part of a whole checkpoint."""
    if not _is_left_to_other_library(resume, name):
        resume.plan_optimizer(name, optimizer, models)


def _plan_model(resume: Resume, name: PartName, model: nn.Module, *, adapter_only: bool) -> None:
    """A run that was not sharded has its weights only as safetensors, as has FULL_STATE_DICT with `save_only_model`."""
    checkpoint = resume.checkpoint
    stored = None
    resume.rename_key = get_key_renamer(model)
    with world().within(f"load {name}"):
        trust_classes_in(list_extra_states(model))
        if name not in checkpoint.part_names() and _weight_sets(checkpoint.view, name):
            stored = _open_safetensors(checkpoint.view, name, model)
        if adapter.is_peft(model):
            stored = stored or resume.open_part(name)
            _follow_the_base(checkpoint, model, stored)
            _require_the_same_base(resume, model)
        elif adapter.has_injected_adapter(model):
            base_model.note_loaded(model, checkpoint.details.get("trained_beside", ()))
    resume.plan_model(name, model, adapter_only=adapter_only, stored=stored)


def _follow_the_base(checkpoint: Checkpoint, model: nn.Module, stored: StoredState) -> None:
    details = checkpoint.details
    saved = set(map(canonical, stored.tree.get("model", stored.tree)))
    if later := sorted(base_model.moved_from_base(model) - saved):
        world().warn(
            f"{checkpoint.folder} does not hold {some(later)}, which this process has changed since it loaded the base "
            "model. They keep their present values. To get the base model's, load the checkpoint into a fresh model."
        )
    base_model.remember_base(model)
    base_model.note_loaded(model, details.get("trained_beside", ()))


def _require_the_same_base(resume: Resume, model: nn.Module) -> None:
    recorded = resume.checkpoint.details.get(base_model.HASHES_DETAIL)
    if not recorded or not (names := base_model.differing_from_base(model, recorded, resume.rename_key)):
        return
    problem = f"{resume.checkpoint.folder} was trained on another base model: {some(names, 3)} differ from this one's."
    if resume.strict:
        raise CheckpointError(f"{problem} Load that base model, or to go on, {settings.how_to_turn_off('strict')}.")
    world().warn(problem)


def _load(name: PartName, accelerator: Any, input_dir: PathLike, plan: Callable[[Resume, Any], None]) -> Any:
    folder = location(input_dir)
    if (resume := Resume.reading(folder)) is not None and resume.is_planned(name):
        result = resume.run(name)
        world().check_in()  # a user's hook may come next
        return result
    folder = folder.parent if folder.name == str(name) else folder

    def wanted(file: str) -> bool:
        return name.owns(file) or (name.kind == "model" and file.endswith(".safetensors"))

    resume = public_checkpointer.open(folder, wanted, mesh_of(accelerator))
    with world().operation(f"load {name}"):
        # One part's DCP folder, moved out of its checkpoint and renamed.
        view = resume.checkpoint.view
        is_bare = resume.checkpoint.manifest is None and view.has(layout.DCP_METADATA)
        plan(resume, stock_files.open_dcp(view, "") if is_bare else None)
    result = resume.run(name)
    resume.finish()
    return result


def load_model(
    original: Any,
    fsdp_plugin: Any,
    accelerator: Any,
    model: nn.Module,
    input_dir: PathLike,
    model_index: int = 0,
    adapter_only: bool = False,
    use_dcp: bool = True,
) -> Any:
    name = PartName("model", model_index)

    def plan(resume: Resume, stored: Any) -> None:
        if stored is None:
            _plan_model(resume, name, model, adapter_only=adapter_only)
        else:
            resume.plan_model(name, model, adapter_only=adapter_only, stored=stored)

    return _load(name, accelerator, input_dir, plan)


def load_optimizer(
    original: Any,
    fsdp_plugin: Any,
    accelerator: Any,
    optimizer: Any,
    model: nn.Module,
    input_dir: PathLike,
    optimizer_index: int = 0,
    adapter_only: bool = False,
    use_dcp: bool = True,
) -> None:
    name, models = PartName("optimizer", optimizer_index), models_of(accelerator, model)
    _load(name, accelerator, input_dir, lambda resume, stored: resume.plan_optimizer(name, optimizer, models, stored))
