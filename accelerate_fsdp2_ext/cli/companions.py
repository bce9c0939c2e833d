"""The small files that go with a model's weights: its configs, and its tokenizer or processor.

They lie among the user's own files, so each is taken by its exact name, or because one of the others names it.
"""

import inspect
import json
import re
from pathlib import Path
from typing import Any

import transformers

from ..checkpoint.folder import Checkpoint
from ..errors import DamagedCheckpointError
from ..format.manifest import MAX_JSON_BYTES
from ..format.values import DTYPE_NAMES
from ..fs import layout, paths
from ..fs.store import write_file
from ..fs.view import FolderView
from ..log import logger
from ..pretrained.files import ADAPTER_CONFIG, CONFIG
from ..signatures import get_signature

_GENERATION, _TOKENIZER, _TEMPLATES = "generation_config.json", "tokenizer_config.json", "additional_chat_templates"
_PROCESSORS = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
# What loads with any tokenizer or processor.
_COMMON = (
    "tokenizer.json tokenizer.model tiktoken.model tekken.json special_tokens_map.json added_tokens.json "
    "chat_template.jinja chat_template.json audio_tokenizer_config.json"
).split()
# For a tokenizer whose class cannot be asked.
_VOCABULARIES = (
    "vocab.json vocab.txt merges.txt bpe.codes normalizer.json spiece.model spm.model spm_char.model "
    "sentencepiece.model sentencepiece.bpe.model source.spm target.spm target_vocab.json prophetnet.tokenizer"
).split()


def config_folder(checkpoint: Checkpoint, name: str = CONFIG) -> Path | None:
    """Stock's sharded checkpoints have no config, but the run's folder may."""
    local = checkpoint.view.local
    places = [local / layout.MODEL_CONFIG] if checkpoint.view.entries(layout.MODEL_CONFIG) else [local, local.parent]
    return next((each for each in places if paths.is_file(each / name)), None)


def named_base(checkpoint: Checkpoint) -> str | None:
    folder = config_folder(checkpoint, ADAPTER_CONFIG)
    return None if folder is None else _read_json(FolderView(folder), ADAPTER_CONFIG).get("base_model_name_or_path")


def copy_configs(checkpoint: Checkpoint, name: str, destination: Path, dtype: Any) -> None:
    """`name` is that of a whole model's config, or of an adapter's."""
    if (folder := config_folder(checkpoint, name)) is None:
        logger.warning(f"The checkpoint has no config, nor has the run's folder. Copy {name} into the output.")
        return
    source = FolderView(folder)
    described = _read_json(source, name)
    copy_files(checkpoint.view, [_GENERATION], destination)
    copy_files(source, [name, _GENERATION, *_code_of(source, "", [described])], destination)
    if name == CONFIG:
        described["architectures"] = [each.removeprefix("FSDP") for each in described.get("architectures") or ()]
        described |= {"dtype": DTYPE_NAMES[dtype]} if dtype else {}
        write_file(destination / name, (json.dumps(described, indent=2) + "\n").encode())


def tokenizer_of(checkpoint: Checkpoint) -> tuple[FolderView, list[str]]:
    """A checkpoint that has none may be of a run that ended by saving its model."""
    view = checkpoint.view
    if not tokenizer_files(view) and checkpoint.folder.name.startswith(layout.TRAINER_PREFIX):
        view = FolderView(view.local.parent)
    return view, tokenizer_files(view)


def tokenizer_files(view: FolderView, prefix: str = "") -> list[str]:
    """Those of the tokenizer or processor that `save_pretrained` has written into a folder."""
    configs = {name: _read_json(view, prefix + name) for name in (_TOKENIZER, *_PROCESSORS) if view.has(prefix + name)}
    if not configs and not view.has(f"{prefix}tekken.json"):
        return []
    code = _code_of(view, prefix, list(configs.values()))
    text = b"".join(view.read(prefix + name) for name in code).decode(errors="replace")
    # Code of the model's own says nowhere else which files it reads.
    quoted = [name for name in re.findall(r"""["']([\w.-]+)["']""", text) if not _is_of_the_model(name)]
    names = [*configs, *_COMMON, *code, *quoted]
    if (tokenizer := configs.get(_TOKENIZER)) is not None:
        vocabularies = inspect.getattr_static(_class(tokenizer, "tokenizer_class"), "vocab_files_names", None)
        names += vocabularies.values() if vocabularies else _VOCABULARIES
        names += tokenizer.get("fast_tokenizer_files", ())
    names += [f"{_TEMPLATES}/{name}" for name in view.entries(prefix + _TEMPLATES) if name.endswith(".jinja")]
    found = [prefix + name for name in dict.fromkeys(names) if paths.stays_inside(name) and view.has(prefix + name)]
    # A processor keeps each further tokenizer in a folder, under the name of its argument.
    kinds = filter(None, (_class(config, "processor_class") for config in configs.values()))
    arguments = {name for kind in kinds for name in get_signature(kind.__init__).parameters} - {"tokenizer"}
    for name, is_folder in view.entries(prefix.rstrip("/")).items():
        if is_folder and "tokenizer" in name and (name in arguments or re.search(rf"self\.{re.escape(name)}\b", text)):
            found += tokenizer_files(view, f"{prefix}{name}/")
    return found


def _is_of_the_model(name: str) -> bool:
    return layout.is_saved_name(name) or name in (CONFIG, ADAPTER_CONFIG, _GENERATION, layout.TRAINING_ARGUMENTS)


def _class(config: dict[str, Any], key: str) -> Any:
    return getattr(transformers, str(config.get(key)), None)


def _code_of(view: FolderView, prefix: str, configs: list[dict[str, Any]]) -> list[str]:
    """The modules that the configs' `auto_map` names, and those that these import. None of them is run."""
    parts = [part for config in configs for part in (config, *config.values()) if isinstance(part, dict)]
    modules = re.findall(r'(\w+)\.\w+"', json.dumps([part.get("auto_map") for part in parts]))
    found = []
    for module in modules:
        if (name := f"{module}.py") not in found and view.has(prefix + name):
            found.append(name)
            source = view.read(prefix + name).decode(errors="replace")
            modules += re.findall(r"^\s*from\s+\.(\w+)\s+import", source, re.MULTILINE)
            modules += re.findall(r"\w+", " ".join(re.findall(r"^\s*from\s+\.\s+import(.*)", source, re.MULTILINE)))
    return found


def _read_json(view: FolderView, name: str) -> dict[str, Any]:
    """By Python's own parser, since transformers writes `Infinity`."""
    try:
        return dict(json.loads(view.read(name, MAX_JSON_BYTES)))
    except (ValueError, TypeError, RecursionError) as error:
        raise DamagedCheckpointError(f"{view.path / name} is not a JSON object: {error}.") from error


def copy_files(source: FolderView, names: list[str], destination: Path) -> None:
    for name in filter(source.has, names):
        write_file(destination / name, source.read(name))
