"""`save_pretrained` of a model that accelerate has sharded, with which many custom loops end."""

import os
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

from torch import nn

from .. import settings
from ..checkpoint.process import process
from ..fs.paths import PathLike, local_path
from ..pretrained import model as model_files
from ..pretrained.destination import replacing
from ..ranks import world
from ..signatures import get_signature
from ..state import base_model
from ..state.model import model_state
from .detect import is_native_run, saves_sharded_model

# With any other argument, the model is gathered for the library's own code.
_STREAMED_OPTIONS = {"is_main_process", "save_function", "max_shard_size"}


def save_model(original: Callable[..., Any], self: nn.Module, save_directory: PathLike, **options: Any) -> None:
    """Write a model without gathering it, unless the call needs the library's own code. A collective."""
    communicator = world()
    process.leave_before_a_final_model()
    call = (os.fspath(save_directory), bool(options.get("is_main_process", True)))
    operation_name = "call save_pretrained on a sharded model"
    with communicator.operation(operation_name, _select_writers, call) as writer_ranks:
        defaults = {name: parameter.default for name, parameter in get_signature(original).parameters.items()}
        defaults.setdefault("safe_serialization", True)
        changed_options = {name for name, value in options.items() if value is not defaults.get(name)}
        if options.get("state_dict") is not None:
            full_state = model_files.gather_state(options["state_dict"], writer_ranks)
            if communicator.rank in writer_ranks:
                original(self, save_directory, **options | {"state_dict": full_state, "is_main_process": True})
        elif writer_ranks == [0] and changed_options <= _STREAMED_OPTIONS and not model_files.has_custom_format(self):
            _save_streamed(self, save_directory, defaults | options)
        else:
            _save_gathered(original, self, save_directory, options, writer_ranks)


def _save_streamed(model: nn.Module, directory: PathLike, options: dict[str, Any]) -> None:
    """If every rank is a main process, as by default, each node's disk gets a copy."""
    max_bytes = settings.parse_size(options.get("max_shard_size") or sys.maxsize, "max_shard_size")
    per_node = all(world().all_gather(bool(options.get("is_main_process", True))).values())
    with replacing(directory, *model_files.claim_of(model), per_node=per_node, sets_aside=True) as destination:
        model_files.write_model(model, destination, max_bytes)


def _select_writers(calls_by_rank: dict[int, tuple[str, bool]]) -> list[int]:
    """Return the ranks that pass `is_main_process=True`. If all do, as by default, one writes to each directory."""
    main_ranks = [rank for rank, (_, is_main_process) in calls_by_rank.items() if is_main_process]
    if len(main_ranks) < len(calls_by_rank):
        return main_ranks
    return sorted({calls_by_rank[rank][0]: rank for rank in reversed(main_ranks)}.values())


def _save_gathered(
    original: Callable[..., Any],
    model: nn.Module,
    directory: PathLike,
    options: dict[str, Any],
    writer_ranks: list[int],
) -> None:
    with model_files.gather_model(model, writer_ranks) as gathered:
        if gathered is not None:
            with _complete_adapter(model, *gathered, directory, options):
                original(model, directory, **options | {"is_main_process": True})


def _complete_adapter(
    model: nn.Module, state: Mapping[str, Any], keys: list[str], directory: PathLike, options: dict[str, Any]
) -> AbstractContextManager[None]:
    is_pickled = not options.get("safe_serialization", True)
    return model_files.completing_adapter(
        model, state, keys, local_path(directory), warn=world().leads, is_pickled=is_pickled
    )


def save_adapter(original: Callable[..., Any], self: nn.Module, save_directory: PathLike, **options: Any) -> None:
    """Write a peft model's adapters, with the weights that the files of its base model do not give."""
    state = options.get("state_dict")
    if options.get("path_initial_model_for_weight_conversion"):  # peft converts the adapter to fit the base's files
        original(self, save_directory, **options)
    elif saves_sharded_model(self, state_dict=state):
        save_model(original, self, save_directory, **options)
    elif not state or is_native_run() or not options.get("is_main_process", True):
        original(self, save_directory, **options)
    else:  # the script has gathered the weights, and may be on this rank alone
        keys = model_files.select_keys_beside(self, model_state(self), base_model.list_unreproducible_keys(self))
        keys = [key for key in keys if key in state]
        with _complete_adapter(self, state, keys, save_directory, options):
            original(self, save_directory, **options)
