"""Every random generator that a rank draws from: saving and deriving their states, and lending them to loaders."""

import random
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import xxhash
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.data import get_worker_info

from .. import device
from ..errors import CheckpointError, some

if TYPE_CHECKING:
    from ..ranks.topology import Topology

Generator = torch.Generator | random.Random | np.random.Generator | np.random.RandomState
GENERATOR_TYPES = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)

registered: dict[str, Generator] = {}

# Our name for each key of the host's random state in the files of Trainer and of `save_state`.
_UPSTREAM_NAMES = {
    **dict.fromkeys(("python", "random_state"), "python"),
    **dict.fromkeys(("numpy", "numpy_random_seed"), "numpy"),
    **dict.fromkeys((device.HOST.type, "torch_manual_seed"), "torch"),
}


def register_generator(name: str, generator: Generator) -> None:
    """Save and restore a random generator of your own with every checkpoint. Register it before loading.

    A prepared loader treats it as it does the global ones: it is seeded for each batch of map-style data, and runs on
    through a stream. That also holds in its workers, under every start method.

    Args:
        name: The name under which checkpoints hold it. A resumed run must register the same names.
        generator: A `torch.Generator`, `random.Random`, `numpy.random.Generator` or `numpy.random.RandomState`.

    Raises:
        TypeError: If `generator` is anything else.

    Example:
        >>> noise = torch.Generator().manual_seed(0)
        >>> accelerate_fsdp2_ext.register_generator("noise", noise)
    """
    if not isinstance(generator, GENERATOR_TYPES):
        raise TypeError(f"{name} is a {type(generator).__name__}, not a torch, NumPy or Python random generator.")
    registered[name] = generator


def derive(*ingredients: object) -> int:
    """A seed that depends on the ingredients and on nothing else."""
    return xxhash.xxh3_64_intdigest(repr(ingredients).encode()) >> 1


def digest(state: Any) -> int:
    """A seed that depends on a generator's state and on nothing else."""
    if isinstance(state, dict):
        return derive(*map(digest, state.values()))
    if isinstance(state, torch.Tensor | np.ndarray):
        return xxhash.xxh3_64_intdigest(np.asarray(state).tobytes()) >> 1
    return derive(state)


class DeviceGenerator:
    """The default generator of this rank's device, with the methods of NumPy's."""

    def get_state(self, legacy: bool) -> Any:
        return device.rng_state()

    def set_state(self, state: Any) -> None:
        device.set_rng_state(state)

    def seed(self, value: int) -> None:
        device.seed_rng(value)


def generator_for(state: Any) -> Generator:
    """A new generator of the kind that takes this state."""
    if isinstance(state, dict):
        bits = {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}[state["bit_generator"]]()
        return np.random.RandomState(bits) if "has_gauss" in state else np.random.Generator(bits)
    return random.Random() if isinstance(state, tuple) else torch.Generator()


def state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if generator is random or isinstance(generator, random.Random):
        return generator.getstate()
    return generator.get_state(legacy=False)


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif generator is random or isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(torch.from_numpy(state) if isinstance(state, np.ndarray) else state)


def seed(generator: Any, value: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(value)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(value).state
    else:
        generator.seed(value % 2**32)


def host_generators() -> dict[str, Any]:
    return {"python": random, "numpy": np.random, "torch": torch.default_generator}


def states_of(generators: dict[str, Any]) -> dict[str, Any]:
    return {name: state_of(generator) for name, generator in generators.items()}


def set_states(generators: dict[str, Any], states: dict[str, Any]) -> None:
    for name, generator in generators.items():
        set_state(generator, states[name])


def seed_all(generators: dict[str, Any], value: int) -> None:
    for name, generator in generators.items():
        seed(generator, derive(value, name))


def capture() -> dict[str, Any]:
    from .. import compat  # which imports FSDP, and loader workers import this module

    return {
        "host": states_of(host_generators()),
        "registered": states_of(registered),
        "device_type": device.accelerator_type(),
        "device": device.rng_state(),
        "dtensor_tracker": compat.has_dtensor_rng_tracker(),
    }


def check(state: dict[str, Any], source: object) -> None:
    """Raise, with nothing changed, if `state` cannot be restored here."""
    if differing := state["registered"].keys() ^ registered.keys():
        raise CheckpointError(
            f"{source} and this run have different registered generators ({some(sorted(differing))}). Call "
            "register_generator with the same names before loading, or set FSDP2_EXT_LOAD_RNG=0."
        )
    with preserved():
        set_states(host_generators(), state["host"])
        set_states(registered, state["registered"])


def is_same_device(state: dict[str, Any]) -> bool:
    return bool(state["device_type"] == device.accelerator_type())


def restore(state: dict[str, Any], mesh: DeviceMesh | None = None) -> None:
    from .. import compat

    set_states(host_generators(), state["host"])
    set_states(registered, state["registered"])
    device.set_rng_state(state["device"])
    if state["dtensor_tracker"] and not compat.has_dtensor_rng_tracker():
        everyone = list(range(torch.distributed.get_world_size()))
        compat.start_dtensor_rng_tracker(mesh or DeviceMesh(device.accelerator_type(), everyone))


def flatten_states(state: dict[str, Any]) -> "States":
    """Return the result of `capture` as one state for each generator, under the names that `reseed` takes."""
    registered_states = {f"registered {name}": value for name, value in state["registered"].items()}
    return state["host"] | registered_states | {"device": state["device"]}


def flatten_upstream_states(state: dict[str, Any], rank: int) -> "States":
    """Return the same for the random state that Trainer or `save_state` has written without this package."""
    states = {_UPSTREAM_NAMES[key]: value for key, value in state.items() if key in _UPSTREAM_NAMES}
    # The remaining entry has the state of each device of the node.
    for key, value in state.items():
        if key not in _UPSTREAM_NAMES and key != "step":
            states["device"] = value[rank % len(value)] if isinstance(value, list | tuple) else value
    return states


def reseed(entropy: int, topology: "Topology", shared_names: Collection[str]) -> None:
    """Start new streams, which ranks share if they work on the same samples in the same pipeline stage.

    All ranks share those of `shared_names`. LayerDrop, for one, relies on every rank skipping the same layers.
    """
    local_seed = derive(entropy, topology.coordinate["pp"], topology.coordinate["dp"])
    generators = host_generators() | {f"registered {name}": generator for name, generator in registered.items()}
    for name, generator in generators.items():
        seed(generator, derive(entropy if name in shared_names else local_seed, name))
    device.seed_rng(derive(entropy if "device" in shared_names else local_seed, "device"))


@contextmanager
def preserved() -> Iterator[None]:
    """Whatever the block draws is drawn again afterwards."""
    state = {**capture(), "dtensor_tracker": False}
    try:
        yield
    finally:
        restore(state)


States = dict[str, Any]


def get_registered_host_generators() -> dict[str, Generator]:
    return {
        name: generator
        for name, generator in registered.items()
        if not isinstance(generator, torch.Generator) or device.is_host(generator.device)
    }


def shared_generators(*, with_device: bool = False) -> dict[str, Any]:
    """The global and the registered ones. Those on a device are out of a worker's reach."""
    with_device = with_device and get_worker_info() is None
    found = host_generators()
    for name, generator in (registered if with_device else get_registered_host_generators()).items():
        found[f"registered {name}"] = generator
    return found | ({"device": DeviceGenerator()} if with_device and device.rng_state() is not None else {})


def seed_shared(value: int, spared: Collection[str] = ()) -> None:
    seed_all({name: each for name, each in shared_generators().items() if name not in spared}, value)


@contextmanager
def seeded(value: int, spared: Collection[str] = ()) -> Iterator[None]:
    generators = {name: each for name, each in shared_generators().items() if name not in spared}
    outside = states_of(generators)
    seed_all(generators, value)
    try:
        yield
    finally:
        set_states(generators, outside)


class RngScope:
    """Takes the place of the shared generators in each `with` block, and goes on where the last block left it."""

    def __init__(self, states: States) -> None:
        shared = shared_generators(with_device=True)
        self.generators = {name: each for name, each in shared.items() if name in states}
        self.states = states

    @classmethod
    def seeded(cls, value: int) -> "RngScope":
        with seeded(value):
            return cls(states_of(host_generators()))

    def __enter__(self) -> None:
        self._swap()

    def __exit__(self, *exception: object) -> None:
        self._swap()

    def _swap(self) -> None:
        entering, self.states = self.states, states_of(self.generators)
        set_states(self.generators, entering)


class StreamScope(RngScope):
    """For a stream that is read without workers: it takes the generators over as they stand when its pass begins.

    Once it uses one, the script's own is seeded anew, or both would draw the same numbers. `forks` notes those.
    """

    def __init__(self, states: States, forks: dict[str, int]) -> None:
        super().__init__(states)
        self._forks, self._first = forks, {name: digest(states[name]) for name in self.generators}

    def __exit__(self, *exception: object) -> None:
        self._swap()
        for name, generator in self.generators.items():
            if name not in self._forks and digest(self.states[name]) != self._first[name]:
                seed(generator, digest(state_of(generator)))
                self._forks[name] = digest(state_of(generator))

    def hand_back(self) -> None:
        """A generator that only the stream has used goes on from where the stream left it, as on stock."""
        for name, generator in self.generators.items():
            if self._forks.get(name) == digest(state_of(generator)):
                set_state(generator, self.states[name])
