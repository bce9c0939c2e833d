"""`Trainer.save_model`: the folder that `from_pretrained` opens, by itself or within a checkpoint."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from ... import settings
from ...checkpoint.process import process
from ...checkpoint.save import Save
from ...errors import CheckpointError
from ...fs import layout
from ...fs.paths import Url, local_path
from ...fs.store import store
from ...fs.view import FolderView
from ...pretrained import files, schedule_free
from ...pretrained.conversion import write_generation_config
from ...pretrained.destination import replacing, set_aside
from ...pretrained.model import claim_of, completing_adapter, gather_model, has_custom_format, write_model
from ...pretrained.writing import DEFAULT_SHARD_SIZE
from ...ranks import world
from ...signatures import get_signature
from ...state import adapter
from ...state.model import unwrap
from .. import native
from ..accelerate import parts
from ..detect import is_foreign, is_native_run


@native.as_fsdp2
def save_model(original: Any, self: Any, output_dir: Any = None, _internal_call: bool = False) -> None:
    output_dir = os.path.expanduser(self.args.output_dir if output_dir is None else output_dir)
    is_full, periodic = parts.is_full(self.accelerator.state.fsdp_plugin), Save.filling(output_dir)
    schedule_free.note_optimizers(self.model, [self.optimizer])
    if periodic and self.args.save_only_model:
        periodic.details[parts.ONLY_MODEL] = True
    if periodic and not checkpoints_hold_the_model(self):
        if periodic.disks.leads:
            _write_companions(self, periodic.folder)
        return
    process.wait_for_commit()
    if not (
        is_foreign(self._save) or _saves_itself(unwrap(self.model), is_gathered_on_stock=is_full or is_native_run())
    ):
        _stream(self, output_dir, is_full=is_full)
    elif Url.parse(output_dir) is not None:
        raise CheckpointError(
            f"This Trainer or model saves in a way of its own, which needs a folder and not {output_dir}."
        )
    elif is_native_run():
        with _clearing_up(self, output_dir), schedule_free.at_evaluation_weights(self.model):
            self._save(output_dir)  # on every rank, since transformers gathers such a model within it
    else:
        _gather_and_save(self, output_dir, periodic)
    if self.args.push_to_hub and not _internal_call:
        self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)


def checkpoints_hold_the_model(trainer: Any) -> bool:
    """Whether they are folders that `from_pretrained` opens, as stock's of a native model are."""
    return parts.is_full(trainer.accelerator.state.fsdp_plugin) or (is_native_run() and trainer.args.save_only_model)


def before_loading_the_best(trainer: Any) -> None:
    """That checkpoint followed an evaluation, so a schedule-free optimizer must not take its weights for others."""
    schedule_free.note_optimizers(trainer.model, [trainer.optimizer])
    for optimizer in schedule_free.in_training_mode(trainer.model):
        optimizer.eval()


def _saves_itself(model: Any, *, is_gathered_on_stock: bool) -> bool:
    """Return whether the model's `save_pretrained` does more than write the state dict.

    Trainer calls that method only on the models of transformers and peft. Those of other libraries are streamed in
    their own format, unless stock writes a file for them.
    """
    is_method_used = is_gathered_on_stock or isinstance(model, PreTrainedModel) or adapter.is_peft(model)
    return has_custom_format(model) or (is_method_used and is_foreign(getattr(model, "save_pretrained", None)))


def _stream(trainer: Any, output_dir: str, *, is_full: bool) -> None:
    """Under FULL_STATE_DICT, the files are cut as stock cuts them."""
    model, size = trainer.model, DEFAULT_SHARD_SIZE
    is_plain_module = is_full and not isinstance(unwrap(model), PreTrainedModel)
    if is_full:
        size = get_signature(PreTrainedModel.save_pretrained).parameters["max_shard_size"].default
    max_bytes = sys.maxsize if is_plain_module else settings.parse_size(size, "max_shard_size")
    with replacing(
        output_dir, *claim_of(model), per_node=trainer.args.save_on_each_node, sets_aside=True
    ) as destination:
        write_model(model, destination, max_bytes, repeats_tied=is_plain_module)
        if destination.leads:
            _write_companions(trainer, destination.folder)
            torch.save(trainer.args, destination.folder / layout.TRAINING_ARGUMENTS)


def _gather_and_save(trainer: Any, output_dir: str, periodic: Save | None) -> None:
    """The gather is ours, so that a failure on one rank does not leave the others in an all-gather.

    An override may ignore the state dict that it is given, and ask the model, so that holds the whole tensors too.
    """
    model = trainer.model
    with gather_model(model, periodic.disks.leaders if periodic else _savers(trainer)) as gathered:
        if gathered is not None and trainer.args.should_save:
            full_state, beside = gathered
            folder = local_path(output_dir)
            with (
                _clearing_up(trainer, output_dir),
                completing_adapter(model, full_state, beside, folder, warn=world().leads and not periodic),
            ):
                trainer._save(output_dir, state_dict=full_state)
            if adapter.has_adapter(model):
                write_generation_config(model, folder)


@contextmanager
def _clearing_up(trainer: Any, output_dir: str) -> Iterator[None]:
    """Around other code's save, which may write a whole model or an adapter, and leaves an earlier one's files."""
    if not trainer.args.should_save or Save.filling(output_dir):
        yield
        return
    before = _stamps(folder := local_path(output_dir))
    yield
    after, view = _stamps(folder), FolderView(folder)
    new = {name for name, stamp in after.items() if before.get(name) != stamp}
    forms = {"model.safetensors", files.index_name("model")}
    for name in (forms & after.keys()) - new if forms & new else ():
        store.delete(folder / name)
    wrote_adapter, wrote_model = files.ADAPTER_CONFIG in new, bool(new - {files.CONFIG, files.ADAPTER_CONFIG})
    if wrote_adapter and not wrote_model:
        base = json.loads(view.read(files.ADAPTER_CONFIG)).get("base_model_name_or_path")
        set_aside(folder, [name for name in files.other_model_in(view, base) if name not in new])
    elif wrote_model and not wrote_adapter:
        set_aside(folder, files.adapter_in(view))


def _stamps(folder: Path) -> dict[str, Any]:
    """Of the files by which `from_pretrained` tells what a folder holds."""
    names = (files.CONFIG, files.ADAPTER_CONFIG, "model.safetensors", files.index_name("model"), "pytorch_model.bin")
    stamps = {}
    for name in filter(FolderView(folder).has, names):
        with store.open(folder / name) as reader:
            stamps[name] = reader.stamp
    return stamps


def _savers(trainer: Any) -> list[int]:
    return [rank for rank, saves in world().all_gather(trainer.args.should_save).items() if saves]


def processor_of(trainer: Any) -> Any:
    processor = trainer.processing_class
    return getattr(trainer.data_collator, "tokenizer", None) if processor is None else processor


def _write_companions(trainer: Any, folder: Path) -> None:
    """What serving the weights takes: the tokenizer or processor with its chat template, and the generation config."""
    if (processor := processor_of(trainer)) is not None:
        processor.save_pretrained(folder)
    write_generation_config(trainer.model, folder)
