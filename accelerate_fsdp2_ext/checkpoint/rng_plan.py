"""Deciding whether a resume restores the saved random state, or derives new streams from it."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.distributed.device_mesh import DeviceMesh

from .. import settings
from ..errors import DamagedCheckpointError
from ..format import values
from ..format.manifest import Manifest
from ..fs import layout
from ..ranks import Ranks
from ..ranks.topology import Topology, describe, extents
from ..state import rng
from ..storage import stock
from .folder import Checkpoint


class RngPlan(NamedTuple):
    # None if stock's own code should restore its own file.
    restore: Callable[[], None] | None
    # The seed of the new streams, or None if the saved ones continue.
    entropy: int | None = None


class _Reseeding(NamedTuple):
    """The inputs of the new streams, for ranks other than those that saved."""

    seed_material: Any
    shared_generators: set[str]
    saved_mesh_description: str


class RngPlanner:
    """Plans the random state of this rank from a checkpoint of ours or of stock's."""

    def __init__(self, checkpoint: Checkpoint, mesh: DeviceMesh | None, communicator: Ranks) -> None:
        self._checkpoint = checkpoint
        self._mesh = mesh
        self._topology = Topology.of(mesh)
        self._communicator = communicator

    def create_plan(self, stock_file: str) -> RngPlan:
        """Read and validate the saved state, without changing a generator. A collective."""
        manifest = self._checkpoint.manifest
        with self._communicator.within("load the random state"):
            if manifest is not None and self._checkpoint.has_record("rng"):
                result = self._plan_from_records(manifest)
            else:
                result = self._plan_from_stock_files(stock_file)
        if isinstance(result, RngPlan):
            return result
        entropy = self._communicator.broadcast(rng.derive(result.seed_material))
        self._warn_of_mesh(
            result.saved_mesh_description, "The ranks get new random streams, derived from the saved state"
        )
        return RngPlan(lambda: rng.reseed(entropy, self._topology, result.shared_generators), entropy)

    def _plan_from_records(self, manifest: Manifest) -> RngPlan | _Reseeding:
        state, is_own = self._checkpoint.record("rng", self._topology)
        rng.check(state, self._checkpoint.folder)
        saved_mesh = manifest.records["rng"]
        if is_own and rng.is_same_device(state):
            if extents(saved_mesh) != extents(self._topology.mesh):
                self._warn_of_mesh(describe(saved_mesh), "Gradients are summed in another order")
            return RngPlan(lambda: rng.restore(state, self._mesh))
        files = [file for file in manifest.files if file.startswith(f"{layout.EXTRAS}/rng/") and file.endswith(".json")]
        return _Reseeding(
            values.encode(state),
            self._find_shared_generators(files, self._read_record_states),
            f"{describe(saved_mesh)} ({state['device_type']})",
        )

    def _plan_from_stock_files(self, stock_file: str) -> RngPlan | _Reseeding:
        view = self._checkpoint.view
        saved_size = max(self._communicator.all_gather(self._checkpoint.world_size).values())
        if saved_size == self._communicator.size:
            self._validate_stock_file(stock_file)
            return RngPlan(None)
        files = sorted(file for file in view.entries() if layout.stock_rng_rank(file) is not None)
        return _Reseeding(
            [values.encode(stock.load_file(view, file)) for file in files if layout.stock_rng_rank(file) == 0],
            self._find_shared_generators(files, self._read_stock_states),
            f"{saved_size} ranks, by stock and so with no count of the samples used,",
        )

    def _find_shared_generators(self, files: list[str], read_states: Callable[[str], rng.States]) -> set[str]:
        """Return the generators that had the same state on all ranks at the save. A collective.

        The ranks divide the `files`. If there is only one, the script's own seeding of the present ranks decides.
        """
        communicator = self._communicator
        local_states = map(read_states, sorted(files)[communicator.rank :: communicator.size])
        if len(files) < 2:
            local_states = map(rng.flatten_states, [rng.capture()])
        digests = [{name: rng.digest(state) for name, state in states.items()} for states in local_states]

        def find_equal(digests_by_rank: dict[int, list[dict[str, int]]]) -> set[str]:
            first, *others = itertools.chain(*digests_by_rank.values())
            return {name for name in first if all(other.get(name) == first[name] for other in others)}

        return communicator.consult(digests, find_equal)

    def _read_record_states(self, file: str) -> rng.States:
        return rng.flatten_states(self._checkpoint.read_record(file))

    def _read_stock_states(self, file: str) -> rng.States:
        states = stock.load_file(self._checkpoint.view, file)
        return rng.flatten_upstream_states(states, layout.stock_rng_rank(file) or 0)

    def _validate_stock_file(self, file: str) -> None:
        try:
            stock.load_file(self._checkpoint.view, file)
        except DamagedCheckpointError as error:
            remedy = settings.how_to_turn_off("load_rng")
            raise DamagedCheckpointError(f"{error} To go on without, {remedy}.") from error

    def _warn_of_mesh(self, saved_mesh_description: str, consequence: str) -> None:
        self._communicator.warn(
            f"The checkpoint was saved on {saved_mesh_description} and this run is on {describe(self._topology.mesh)}. "
            f"{consequence}, so the resume is not bitwise."
        )
