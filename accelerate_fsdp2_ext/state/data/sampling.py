"""The order in which a pass visits its samples, in a form that can be gone through again, from any sample on."""

import collections
import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
import wrapt
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from ...swaps import swapped
from .. import rng
from ..held_generators import HeldGenerators
from ..rng import RngScope


class SwappableSampler:
    """A sampler that a loader keeps for good, while what it yields is set anew for each pass."""

    def __init__(self) -> None:
        self.source: Callable[[], Iterator[Any]] = lambda: iter(())

    def __iter__(self) -> Iterator[Any]:
        yield from self.source()


def index_sampler(loader: DataLoader[Any]) -> Any:
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def _holders(loader: Any) -> dict[str, Any]:
    """The objects whose `generator` decides the order, by role, so that the names hold at any world size."""
    holders = {"loader": loader}
    is_stream = isinstance(loader.dataset, IterableDataset)
    role, attributes = ("dataset", ["dataset"]) if is_stream else ("sampler", ["batch_sampler", "sampler"])
    chain, seen = [loader], {id(loader)}
    for outer in chain:
        inner = next((getattr(outer, name) for name in attributes if getattr(outer, name, None) is not None), None)
        if inner is not None and id(inner) not in seen:
            chain.append(inner)
            seen.add(id(inner))
    drawing = [each for each in chain[1:] if isinstance(getattr(each, "generator", ...), rng.Generator | None)]
    return holders | {f"{role}{depth}": each for depth, each in enumerate(reversed(drawing))}


def _held_by_sampler(loader: Any) -> HeldGenerators:
    sampler = index_sampler(loader)
    return HeldGenerators(
        without=loader.dataset, sampler=sampler.batch_sampler if hasattr(sampler, "process_index") else sampler
    )


def shuffle_state(loader: Any) -> dict[str, Any]:
    held = {path: each for path, each in _held_by_sampler(loader).capture().items() if not path.endswith("/generator")}
    return {"held": held} | {
        role: {
            "generator": None if holder.generator is None else rng.state_of(holder.generator),
            # accelerate's seedable sampler takes this from the process that built it.
            "initial_seed": vars(holder).get("initial_seed"),
        }
        for role, holder in _holders(loader).items()
    }


def set_shuffle_state(loader: Any, state: dict[str, Any]) -> None:
    _held_by_sampler(loader).restore(state.get("held", {}))
    for role, holder in _holders(loader).items():
        saved = state.get(role, {})
        if saved.get("initial_seed") is not None and "initial_seed" in vars(holder):
            holder.initial_seed = saved["initial_seed"]
        if holder.generator is None and isinstance(saved.get("generator"), torch.Tensor):
            holder.generator = torch.Generator()
        if holder.generator is not None and saved.get("generator") is not None:
            rng.set_state(holder.generator, saved["generator"])


@contextmanager
def rewound(loader: Any, state: dict[str, Any], host: dict[str, Any]) -> Iterator[None]:
    """Draw as the start of a pass did, leaving the global generators as they are."""
    set_shuffle_state(loader, state)
    with ExitStack() as stack:
        for role, holder in _holders(loader).items():
            if role in state and state[role]["generator"] is None and holder.generator is not None:
                stack.enter_context(swapped(holder, generator=None))
        stack.enter_context(RngScope(host))
        yield


def indices(sampler: Any, first_draw: AbstractContextManager[Any], seed: int, skip: int) -> Iterator[Any]:
    """The sampler's items from `skip` on.

    The first is drawn now. That is when samplers shuffle, and on a new pass they do it with the same generators as on
    stock. Later draws come from a stream of their own, since they would interleave with the model's.
    """
    with first_draw:
        iterator = iter(sampler)
        items = itertools.chain(list(itertools.islice(iterator, 1)), iterator)
    later = RngScope.seeded(seed)
    with later:
        collections.deque(itertools.islice(items, skip), maxlen=0)

    def draw() -> Any:
        with later:
            return next(items, later)

    return _until(draw, later)


def _until(draw: Callable[[], Any], end: object) -> Iterator[Any]:
    """`iter(draw, end)` compares with `==`, which an array of indices does not answer."""
    while (item := draw()) is not end:
        yield item


class _Rest(wrapt.ObjectProxy):
    """A sampler or a stream without its first items."""

    def __init__(self, whole: Any, count: int) -> None:
        super().__init__(whole)
        self._self_count = count

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self.__wrapped__, self._self_count, None)

    def __len__(self) -> int:
        return len(self.__wrapped__) - self._self_count


def _batching(loader: DataLoader[Any]) -> tuple[Any, Any]:
    """accelerate's wrapper that deals the batches out to the ranks, if there is one, and the sampler of batches."""
    outer = index_sampler(loader)
    return (outer, outer.batch_sampler) if hasattr(outer, "process_index") else (None, outer)


def smallest_shift(loader: DataLoader[Any]) -> int | None:
    """The samples that can be left out at a time. None if the order itself depends on the size of the batches."""
    dealer, batches = _batching(loader)
    if type(batches).__iter__ is BatchSampler.__iter__:
        return None if hasattr(batches.sampler, "batch_size") else 1
    return None if dealer is None or dealer.split_batches else dealer.batch_size or 1


def without_first(loader: DataLoader[Any], samples: int) -> AbstractContextManager[None]:
    """For map-style data. An iteration that begins in the block stays so."""
    if not samples:
        return nullcontext()
    dealer, batches = _batching(loader)
    if type(batches).__iter__ is BatchSampler.__iter__:
        return swapped(batches, sampler=_Rest(batches.sampler, samples))
    return swapped(dealer, batch_sampler=_Rest(batches, samples // (dealer.batch_size or 1)))


def stream_without_first(shard: Any, samples: int) -> AbstractContextManager[None]:
    """The same for accelerate's wrapper that takes one rank's share of a stream."""
    return swapped(shard, dataset=_Rest(shard.dataset, samples)) if samples else nullcontext()
