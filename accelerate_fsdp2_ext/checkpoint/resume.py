"""One load. Everything is verified, matched and located first, and nothing changes until a planned step is run."""

import re
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import humanfriendly
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

from .. import ranks, settings
from ..compat import identity
from ..errors import CheckpointError, DamagedCheckpointError, some
from ..format.manifest import get_library_versions
from ..format.trusted_classes import trust_classes_in
from ..fs import layout, locations
from ..fs.layout import PartName
from ..fs.paths import PathLike, Url
from ..log import logger
from ..ranks.topology import Topology
from ..state import adapter, objects
from ..state.model import KeyRenamer, canonical, rename_unknown_keys
from ..state.model_target import ModelTarget, Strictness
from ..state.optimizer_target import Regrouping, plan_optimizer
from ..storage.reader import ReadPlan, StoredState
from ..tensors.chunks import Dims
from . import unsharded
from .folder import SETTING_FOR, Checkpoint
from .process import under_way
from .rng_plan import RngPlanner

_WAY_OUT = settings.how_to_turn_off("strict")


class Resume:
    """`plan_*` what is to be loaded, `run` each step, and `finish`."""

    def __init__(self, checkpoint: Checkpoint, mesh: DeviceMesh | None, started: float) -> None:
        self.checkpoint, self.mesh, self.topology = checkpoint, mesh, Topology.of(mesh)
        self.everyone, self.strict = ranks.world(), settings.current().strict
        self.step = (checkpoint.manifest and checkpoint.manifest.step) or 0
        # The position in the data, and whatever else the loop that saved it kept there.
        self.progress: dict[str, Any] | None = None
        # None where stock's own code should restore its own file.
        self.restore_rng: Callable[[], None] | None = lambda: None
        # Set when the ranks get new random streams.
        self.entropy: int | None = None
        self.regrouped: dict[Optimizer, Regrouping] = {}
        self.rename_key: KeyRenamer = lambda key: key
        # The frozen parameters whose optimizer state the checkpoint has, and the live optimizers have no group for.
        self.dropped_parameters: list[str] = []
        self._steps: dict[PartName, Callable[[], Any]] = {}
        self._objects: dict[str, Any] = {}
        # By identity, the shape that each tensor of the planned models had at the save.
        self._shapes: dict[int, Dims] = {}
        self._started, self._nbytes = started, 0

    @classmethod
    def reading(cls, folder: PathLike | Url) -> "Resume | None":
        """The load from this folder within which upstream's code has been called."""
        return next((each for each in under_way(cls) if each.checkpoint.view.local == locations.location(folder)), None)

    def read_objects(self) -> dict[str, Any]:
        """The states that `plan_objects` has found, by name. The first call reads them, and is a collective."""
        if self.is_planned(layout.OBJECTS):
            self._objects = self.run(layout.OBJECTS)
        return self._objects

    def plan_run(self, present: dict[str, dict[str, bool]], stock_rng_file: str) -> None:
        """Make sure that all of a run is there, and read its small records. `present` is keyed by role, then name."""
        checkpoint, options = self.checkpoint, settings.current()
        has_rng = checkpoint.has_record("rng") or any(layout.role(name) == "rng" for name in checkpoint.view.entries())
        with checkpoint.view.reading():
            _require(checkpoint, present | {"rng": {"random state": has_rng}})
            if options.exact_data and checkpoint.has_record("progress"):
                self.progress, _ = checkpoint.record("progress", self.topology)
        if options.load_rng:
            self.restore_rng = self.plan_rng(stock_rng_file)

    def is_planned(self, name: PartName) -> bool:
        return name in self._steps

    def run(self, name: PartName) -> Any:
        """No rank changes anything before all have planned. The step may use the training group."""
        with self.everyone.within(f"load {name}"):
            self.everyone.check_in()
            return self._steps.pop(name)()

    def finish(self, *, is_read_later: bool = False) -> None:
        """After the last read, by us or by upstream. Otherwise the caller drops the view's downloads."""
        with self.everyone.within("finish the load"):
            self.checkpoint.view.check_unchanged()
            (nbytes,) = self.everyone.sum([self._nbytes])
        if not is_read_later:
            self.checkpoint.view.drop_downloads()
        if self.everyone.leads:
            size, seconds = humanfriendly.format_size(nbytes, binary=True), time.perf_counter() - self._started
            logger.info(f"loaded {self.checkpoint.folder}: {size} in {seconds:.2f} s, stall {seconds:.2f} s")

    def has_part(self, name: PartName) -> bool:
        checkpoint = self.checkpoint
        is_unsharded = checkpoint.manifest is None and unsharded.file_of(checkpoint.view, name) is not None
        return is_unsharded or name in checkpoint.part_names()

    def open_part(self, name: PartName) -> StoredState:
        stored = self.checkpoint.part(name, self.everyone.rank, self.topology.mesh)
        if stored is None and self.has_part(name):
            stored = unsharded.open_part(self.checkpoint.view, name)
        if stored is None:
            raise DamagedCheckpointError(f"{self.checkpoint.folder} has no {name}.{_hint(self.checkpoint)}")
        return stored

    def add(self, name: PartName, plan: ReadPlan, apply: Callable[[], Any]) -> None:
        self._steps[name] = apply
        self._nbytes += plan.nbytes

    def plan_model(
        self, name: PartName, model: nn.Module, *, adapter_only: bool, stored: StoredState | None = None
    ) -> None:
        with self.everyone.within(f"load {name}"):
            # Only the files of `save_pretrained`, which are passed as `stored`, lack an injected adapter's base model.
            may_lack_base = adapter.has_adapter(model) if stored is not None else adapter.is_peft(model)
            stored, target = stored or self.open_part(name), ModelTarget(model)
            saved = {canonical(key): value for key, value in stored.tree.get("model", stored.tree).items()}
            required = None
            known_keys = set(target.entries)
            if adapter.is_peft(model):
                known_keys.update(adapter.peft_names(model, target.entries, embeddings=False).values())
            new_keys = rename_unknown_keys(saved, known_keys, self.rename_key)
            saved = {new_keys.get(key, key): value for key, value in saved.items()}
            if adapter.is_peft(model):
                saved = adapter.under_model_names(
                    model, target.entries, saved, self.checkpoint.details.get("active_adapter")
                )
            if adapter_only and may_lack_base:
                required = adapter.required_keys(model, target.entries)
            strictness = Strictness(
                f"{stored.path} does not fit the model{_describe_upgrade(self.checkpoint)}", _WAY_OUT, self.strict
            )
            forms = {key: stored.form_of(value) for key, value in saved.items()}
            target.match(forms, strictness, required)
            self._shapes |= {
                identity(live): form.shape for key, live in target.entries.items() if (form := forms.get(key))
            }
            if stored.unmatched:
                self.everyone.warn(
                    f"{some(stored.unmatched, 3)} differed between the ranks that saved them. On this mesh every rank "
                    "gets rank 0's."
                )
            self.add(name, *target.plan(stored, saved))

    def plan_optimizer(
        self, name: PartName, optimizer: Optimizer, models: Sequence[nn.Module], stored: StoredState | None = None
    ) -> None:
        with self.everyone.within(f"load {name}"):
            trust_classes_in(optimizer.param_groups)
            stored = stored or self.open_part(name)
            strictness = Strictness(f"{stored.path} does not fit the optimizer", _WAY_OUT, self.strict)
            plan = plan_optimizer(optimizer, models, stored, strictness, self._shapes, self.rename_key)
            self.add(name, plan.reads, plan.apply)
            self.regrouped |= plan.regroupings
            self.dropped_parameters += plan.dropped_parameters
            if plan.dropped_parameters:
                self.everyone.warn(
                    f"{stored.path} has optimizer state for {some(plan.dropped_parameters)}, which this run has "
                    "frozen, so that state is dropped. If the script thaws them later, the resume is not bitwise: thaw "
                    "them and add them to the optimizer before the checkpoint is loaded."
                )

    def plan_objects(self, owners: Mapping[str, Any], models: Sequence[nn.Module]) -> None:
        """The step returns the states of those `owners` that the checkpoint has, by name."""
        with self.everyone.within("load the registered objects"):
            self.add(layout.OBJECTS, *objects.plan(self.open_part(layout.OBJECTS), owners, models))

    def plan_rng(self, stock_file: str = "") -> Callable[[], None] | None:
        """Return what restores the random state, or None if stock should read its own `stock_file`. A collective."""
        plan = RngPlanner(self.checkpoint, self.mesh, self.everyone).create_plan(stock_file)
        self.entropy = plan.entropy
        return plan.restore


def _describe_upgrade(checkpoint: Checkpoint) -> str:
    """Return a clause for a mismatch of keys, if another release of transformers has saved the checkpoint."""
    saved_version = checkpoint.manifest.versions.get("transformers") if checkpoint.manifest else None
    if saved_version is None or saved_version == get_library_versions()["transformers"]:
        return ""
    return f" (if an upgrade has changed its layers, install transformers {saved_version}, which saved it)"


def _require(checkpoint: Checkpoint, present: dict[str, dict[str, bool]]) -> None:
    """Raise once for all that a resume needs and the checkpoint lacks."""
    options = settings.current()
    needed = {
        role: found for role, found in present.items() if role not in SETTING_FOR or getattr(options, SETTING_FOR[role])
    }
    lacking = {role: [name for name, is_there in found.items() if not is_there] for role, found in needed.items()}
    lacking = {role: names for role, names in lacking.items() if names}
    if "model" in lacking:
        raise DamagedCheckpointError(f"{checkpoint.folder} has no {some(lacking['model'])}.{_hint(checkpoint)}")
    if lacking:
        names = some(name for names in lacking.values() for name in names)
        way_out = settings.how_to_turn_off(*(SETTING_FOR[role] for role in lacking))
        if "optimizer" in lacking and checkpoint.view.has("zero_to_fp32.py"):
            raise CheckpointError(
                f"DeepSpeed saved {checkpoint.folder}, and only it reads that optimizer. To go on without, {way_out}."
            )
        raise DamagedCheckpointError(f"{checkpoint.folder} has no {names}. To go on without, {way_out}.")


def _hint(checkpoint: Checkpoint) -> str:
    folder = checkpoint.folder
    if layout.PartName.parse(folder.name):
        return f" Did you mean {folder.parent}?"
    inside = [
        parent / name
        for parent in (folder, folder / "checkpoints")
        for name in locations.folders_in(parent)
        if re.fullmatch(r"checkpoint[-_]\d+", name)
    ]
    newest = max(inside, key=lambda path: (len(path.name), path.name), default=None)
    return f" Did you mean {newest}?" if newest else ""
