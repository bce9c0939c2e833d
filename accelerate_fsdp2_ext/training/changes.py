"""Telling the user how the script differs from the one that saved a checkpoint, and which of the two wins."""

import json
import tempfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from ..checkpoint.folder import Checkpoint
from ..credentials import digest, scrubbed
from ..errors import some
from ..format.values import substitute
from ..fs import layout
from ..fs.view import FolderView
from ..pretrained.conversion import BASE_CONFIG, write_config
from ..ranks import world
from ..state.hyperparameters import Changes

_CONFIGS = {"config.json": "model", "adapter_config.json": "adapter", BASE_CONFIG: "model"}
_BOOKKEEPING = {"architectures", "auto_map", "auto_mapping", "peft_version", "transformers_version", "_name_or_path"}


def warn_of_changes(
    checkpoint: Checkpoint, changes: Changes, models: Sequence[nn.Module], restored: Collection[str] = ()
) -> None:
    """`restored` are the arguments whose effect the checkpoint holds, so that the script's value does nothing."""
    if checkpoint.manifest is None or not world().leads:
        return
    changes = changes | {name: pair for model in models for name, pair in _config_changes(checkpoint, model).items()}
    texts = {name: f"{name}: {then} -> {now}" for name, (then, now) in changes.items()}
    sides = {
        "The checkpoint's value wins for": [text for name, text in texts.items() if name in restored],
        "The script's value wins for": [text for name, text in texts.items() if name not in restored],
    }
    if changes:
        verdicts = " ".join(f"{side} {some(texts, 20)}." for side, texts in sides.items() if texts)
        world().warn(f"Arguments that affect the result have changed since the save. {verdicts}")


def differences(saved: Mapping[str, Any], now: Mapping[str, Any], prefix: str = "") -> Changes:
    found: Changes = {}
    for name in (name for name in now if name in saved and name not in _BOOKKEEPING):
        then, today = saved[name], now[name]
        if isinstance(then, dict) and isinstance(today, dict) and then.keys() == today.keys():
            found |= differences(then, today, f"{prefix}{name}.")
        elif substitute(then, digest, str) != substitute(today, digest, str):  # one side may be hashed
            found[prefix + name] = then, today
    return found


def _config_changes(checkpoint: Checkpoint, model: nn.Module) -> Changes:
    found: Changes = {}
    with tempfile.TemporaryDirectory() as scratch:
        write_config(model, Path(scratch))
        live = FolderView(Path(scratch))
        for file, owner in _CONFIGS.items():
            if not (live.has(file) and checkpoint.view.has(name := f"{layout.MODEL_CONFIG}/{file}")):
                continue
            try:
                saved, now = [_settled(json.loads(text)) for text in (checkpoint.view.read(name), live.read(file))]
            except (ValueError, AttributeError) as error:
                world().warn(f"{checkpoint.folder / name} cannot be read, so it is not compared: {error}")
                continue
            found |= differences(scrubbed(saved), scrubbed(now), f"the {owner}'s ")
    return found


def _settled(config: dict[str, Any]) -> dict[str, Any]:
    """peft writes its sets of module names in any order."""
    return {
        name: sorted(value) if name.endswith("_modules") and isinstance(value, list) else value
        for name, value in config.items()
    }
