"""The names of a checkpoint's files. Those outside `EXTRAS` are the ones that stock accelerate and Trainer use."""

import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import cast

from .paths import Location

MANIFEST = "fsdp2_ext_manifest.json"
EXTRAS = "fsdp2_ext"
MODEL_CONFIG = f"{EXTRAS}/config"
PROMPTS = "prompts"  # within MODEL_CONFIG
DCP_METADATA = ".metadata"
TRAINER_STATE = "trainer_state.json"
STOCK_SENTINEL = "checkpoint-is-incomplete.txt"  # of a save on SIGTERM
TRAINING_ARGUMENTS = "training_args.bin"
STOCK_RNG_FILES = ("rng_state_0.pth", "random_states_0.pkl")
TRAINER_PREFIX = "checkpoint-"
ACCELERATOR_PREFIX = "checkpoint_"
# What a run keeps outside its checkpoints. Trainer pushes no such name to the Hub.
RECORD = "_run_record"


_STEMS = {"model": "pytorch_model_fsdp", "optimizer": "optimizer"}
_PART = re.compile(r"(pytorch_model_fsdp|optimizer)(?:_(\d+))?(?:(?:_rank\d+)?\.bin)?")
_DCP_FILE = r"(__\d+_\d+\.distcp|\.metadata)"
_WEIGHTS = re.compile(r"(adapter_)?model((-\d{5}-of-\d{5})?\.safetensors|\.safetensors\.index\.json)")
# What else Trainer writes into a checkpoint, under any kind of parallelism: weights, configs and the tokenizer.
_TRAINERS = re.compile(
    r"(adapter_|pytorch_)model(-\d{5}-of-\d{5})?\.bin(\.index\.json)?|optimizer\.pt|training_args\.bin"
    r"|(adapter_|generation_|tokenizer_|(video_)?(pre)?processor_)?config\.json|chat_template\.jinja|merges\.txt"
    r"|(added_tokens|special_tokens_map|tokenizer|vocab)\.json|tokenizer\.model|vocab\.txt"
)
_ROLES = {
    "model": rf"pytorch_model_fsdp(_\d+)?((_rank\d+)?\.bin|/{_DCP_FILE})|{EXTRAS}/pytorch_model_fsdp_\d+/.*",
    "optimizer": rf"optimizer(_\d+)?((_rank\d+)?\.bin|/{_DCP_FILE})|{EXTRAS}/optimizer_\d+/.*|scaler\.pt",
    "scheduler": r"scheduler(\.pt|(_\d+)?\.bin)",
    "rng": rf"rng_state(_\d+)?\.pth|random_states_\d+\.pkl|{EXTRAS}/rng/.*",
    "progress": rf"(sampler|dl_state_dict)(_\d+)?\.bin|{EXTRAS}/progress/.*",
    "other": rf"custom_checkpoint_\d+\.pkl|checkpoint-is-incomplete\.txt|{_DCP_FILE}|{EXTRAS}/.*",
}
_RANK_IN_NAME = re.compile(r"(^rng_state_|^random_states_|_rank|(?:^|/)__)\d+(?=(\.pth|\.pkl|\.bin|_\d+\.distcp)$)")
_ROLE = re.compile("|".join(f"(?P<{role}>{pattern})" for role, pattern in _ROLES.items()))


@dataclass(frozen=True, order=True)
class PartName:
    """One state dict of a checkpoint: a model, an optimizer, the `state` of `save_checkpoint`, or the `objects`.

    The last holds what was given to `register_for_checkpointing`. Stock does not know it, so it lies in `EXTRAS`.
    """

    kind: str
    index: int = 0

    @classmethod
    def parse(cls, name: str) -> "PartName | None":
        """The part that a file or folder at the top of a checkpoint belongs to."""
        if name == "state" or re.fullmatch(_DCP_FILE, name):
            return cls("state")
        match = _PART.fullmatch(name)
        return cls("optimizer" if match[1] == "optimizer" else "model", int(match[2] or 0)) if match else None

    def __str__(self) -> str:
        return f"{_STEMS[self.kind]}_{self.index}" if self.kind in _STEMS else self.kind

    def dcp_file(self, name: str) -> str:
        if self.kind == "objects":
            return f"{EXTRAS}/{self}/{name}"
        return f"{self}/{name}" if self.kind in _STEMS else name

    @property
    def full_file(self) -> str:
        return f"{_STEMS[self.kind]}.bin" if self.index == 0 and self.kind in _STEMS else f"{self}.bin"

    def rank_file(self, rank: int | str) -> str:
        return f"{self}_rank{rank}.bin"

    def index_file(self, rank: int) -> str:
        return f"{EXTRAS}/{self}/rank{rank}.json"

    def own_file(self, rank: int) -> str:
        return f"{EXTRAS}/{self}/rank{rank}.bin"

    def values_file(self, rank: int | None) -> str:
        return f"{EXTRAS}/{self}/values{'' if rank is None else rank}.bin"

    def owns(self, name: str) -> bool:
        if name.startswith(f"{EXTRAS}/"):
            return name.startswith(f"{EXTRAS}/{self}/")
        return role(name) is not None and PartName.parse(name.partition("/")[0]) == self


OBJECTS = PartName("objects")


def role(name: str) -> str | None:
    """What a file holds. None for a file that checkpointing does not know, such as a user's own."""
    match = _ROLE.fullmatch(name)
    return match.lastgroup if match else None


def is_weights(name: str) -> bool:
    """Whether this is a file of the weights as `save_pretrained` writes them."""
    return _WEIGHTS.fullmatch(name) is not None


def is_saved_name(name: str) -> bool:
    """Whether a file of this name describes one particular save, and would mislead if it stayed beside the next."""
    return role(name) is not None or is_weights(name) or name in (MANIFEST, TRAINER_STATE)


def is_trainers(name: str) -> bool:
    """Whether a file of this name, in a Trainer's checkpoint, is that checkpoint's."""
    return is_saved_name(name) or _TRAINERS.fullmatch(name) is not None


def record_folder[LocationT: Location](parent: LocationT, name: str) -> LocationT:
    """For the checkpoints in `parent` with such a name. Stock takes all in a project's `checkpoints` for one."""
    is_projects = isinstance(parent, Path) and parent.name == "checkpoints" and name.startswith(ACCELERATOR_PREFIX)
    return cast(LocationT, (parent.parent if is_projects else parent) / RECORD)


def is_own_folder(name: str) -> bool:
    return name.partition("/")[0] == EXTRAS or (name != "state" and PartName.parse(name) is not None)


def of_other_disk(disk: int, name: str) -> str:
    """Where a bucket has a file of a later disk, if an earlier one has another of that name."""
    return f"{EXTRAS}/disks/{disk}/{name}"


def on_its_own_disk(name: str) -> str:
    return re.sub(rf"^{EXTRAS}/disks/\d+/", "", name)


def record_file(kind: str, coordinate: str) -> str:
    return f"{EXTRAS}/{kind}/{coordinate}.json"


def trainer_rng_file(rank: int, world_size: int) -> str:
    return f"rng_state_{rank}.pth" if world_size > 1 else "rng_state.pth"


def stock_rng_rank(name: str) -> int | None:
    match = re.fullmatch(r"rng_state(?:_(\d+))?\.pth|random_states_(\d+)\.pkl", name)
    return int(match[1] or match[2] or 0) if match else None


def for_rank(name: str, rank: int) -> str:
    """If every rank has a file like this one of stock's, the name of this rank's. Otherwise the same name."""
    return _RANK_IN_NAME.sub(lambda match: f"{match[1]}{rank}", name)


def is_editable(name: str) -> bool:
    """Text that people edit by hand or add to. It is not checksummed."""
    return role(name) is None and PurePosixPath(name).suffix in (".json", ".jsonl", ".md", ".txt", ".log", ".jinja")
