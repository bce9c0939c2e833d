"""A Trainer's arguments: what a checkpoint records of them, and which of them can change a run."""

import copy
import dataclasses
import functools
import re
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import msgspec
from transformers import TrainingArguments

from ... import settings
from ...credentials import remove_credentials, scrubbed
from ...format.values import substitute
from ...swaps import swapped

# Trainer keeps these in its state, where the saved values would win.
INTERVALS = ("eval_steps", "logging_steps", "save_steps")
_COMPARED = (
    """
    accelerator_config adam_beta1 adam_beta2 adam_epsilon average_tokens_across_devices bf16 data_seed
    dataloader_drop_last dataloader_persistent_workers eval_strategy fp16 full_determinism gradient_accumulation_steps
    greater_is_better ignore_data_skip label_smoothing_factor learning_rate lr_scheduler_kwargs lr_scheduler_type
    max_grad_norm max_steps metric_for_best_model neftune_noise_alpha num_train_epochs optim optim_args
    per_device_train_batch_size seed tf32 torch_compile train_sampling_strategy use_liger_kernel warmup_steps
    weight_decay
""".split()
    + list(INTERVALS)
)
_STANDARD = {each.name for each in dataclasses.fields(TrainingArguments)} | {"fsdp_plugin_args", "mixed_precision"}
# Subclasses such as `SFTConfig` add arguments of their own. Those named like this only say where things go.
_INERT = re.compile(
    r"(log|logging|report|save|resume|push|hub|wandb|swanlab|trackio)_.*|.*_(dir|num_proc|host|port|url|timeout|to_print)"
)


def recorded_arguments(args: Any) -> dict[str, Any]:
    """As JSON gives them back."""
    readable = substitute(args.to_dict(), lambda text: text.encode(errors="replace").decode(), str)
    plain = msgspec.json.decode(msgspec.json.encode(readable, enc_hook=lambda value: type(value).__name__))
    return without_secrets(plain, type(args))


def without_secrets(arguments: Mapping[str, Any], arguments_class: type) -> dict[str, Any]:
    """Return `arguments` for a manifest, which only compares them: text is hashed, unless its meaning is known."""
    readable_names = _list_readable_names(arguments_class)
    return {
        name: scrubbed(value, name, is_hashed=not (name in _COMPARED or (name in readable_names and _is_text(value))))
        for name, value in arguments.items()
    }


def _is_text(value: object) -> bool:
    return all(isinstance(item, str) for item in (value if isinstance(value, list) else [value]))


@functools.cache
def _list_readable_names(arguments_class: Any) -> set[str]:
    """Return the arguments that TRL declares, and those that are limited to `choices`."""
    trl_classes = [base for base in arguments_class.__mro__ if base.__module__.startswith("trl.")]
    trl_names = {field.name for base in trl_classes for field in dataclasses.fields(base)} - _STANDARD
    return trl_names | {field.name for field in dataclasses.fields(arguments_class) if "choices" in field.metadata}


def pickled_without_secrets(args: Any) -> AbstractContextManager[None]:
    """For the training_args.bin that Trainer writes within the block. All other code still sees the real values."""
    clean = copy.copy(args)
    vars(clean).pop("__reduce_ex__", None)
    vars(clean).update(remove_credentials(vars(clean)))
    return swapped(args, __reduce_ex__=clean.__reduce_ex__)


def arguments_that_matter(args: Any) -> dict[str, Any]:
    """Those known to affect the run, and all that a subclass such as `SFTConfig` adds."""
    return {
        name: value
        for name, value in recorded_arguments(args).items()
        if name in _COMPARED or not (name in _STANDARD or _INERT.fullmatch(name))
    }


def restored_arguments() -> set[str]:
    """Those whose effect a resume takes from the checkpoint, even if the script has changed them."""
    options = settings.current()
    return {"seed", "data_seed"} if options.load_rng and options.exact_data else set()


def earlier_group(group: Mapping[str, Any], saved: Mapping[str, Any], args: Any) -> dict[str, Any]:
    """A parameter group as the saved arguments made it, for checkpoints that record only those."""

    def then(value: Any, name: str) -> Any:
        return saved.get(name, value) if value == getattr(args, name) else value

    names = {"lr": "learning_rate", "eps": "adam_epsilon", "weight_decay": "weight_decay"}
    earlier = {key: then(group[key], name) for key, name in names.items() if key in group}
    if len(betas := group.get("betas", ())) == 2:
        earlier["betas"] = [then(betas[0], "adam_beta1"), then(betas[1], "adam_beta2")]
    return earlier
