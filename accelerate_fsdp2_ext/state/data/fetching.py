"""Fetching a loader's batches from any position, through a private DataLoader whose workers get a ticket for each."""

import copy
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from ...signatures import get_signature
from .. import rng
from ..held_generators import HeldGenerators, has_read_alike
from ..rng import States, derive, seed_shared, seeded, shared_generators
from .epochs import ignore_states_of_other_epochs
from .processes import manage_workers
from .sampling import SwappableSampler, stream_without_first

# What a fetcher needs in order to go on after a batch without reading the earlier ones again. None if it needs nothing.
Bookmark = dict[str, Any] | None


@dataclass
class PassRng:
    """What a pass needs in order to draw the same numbers again."""

    start: States = field(default_factory=dict)
    # The state from which torch draws the seed of a stream's workers.
    workers: torch.Tensor | None = None
    forks: dict[str, int] = field(default_factory=dict)
    # Without workers, other loaders may draw from the same objects. So these are the states before the batches that
    # had been fetched ahead of a save, by number.
    ahead: dict[int, States] = field(default_factory=dict)
    loader_start: Any = None  # a stateful loader's


class PassRequest(NamedTuple):
    """What a pass asks of a fetcher."""

    order: Callable[[int], Iterator[Any]]  # the sampler's items, given how many to skip
    worker_seed: int
    read_seed: int | None  # only for a stream whose pass was saved without its generators
    batch_seed: int
    skip: int  # for map-style data; a stream starts at its mark, or at its beginning
    mark: Bookmark
    rng: PassRng
    epoch: int
    # The samples that a stream leaves out at its beginning, and whether that is within accelerate's wrapper.
    left_out: int = 0
    is_wrapped: bool = False

    def worker_generator(self) -> torch.Generator:
        generator = torch.Generator().manual_seed(self.worker_seed)
        return generator if self.rng.workers is None else generator.set_state(self.rng.workers)


def has_state(value: Any) -> bool:
    """Some streaming libraries have methods of these names that need more arguments."""
    if not (hasattr(value, "state_dict") and hasattr(value, "load_state_dict")):
        return False
    parameters = get_signature(value.state_dict).parameters.values()
    return all(
        each.default is not each.empty or each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in parameters
    )


def drops_samples_on_load(dataset: Any) -> bool:
    """A `datasets` stream does not save its shuffle buffer."""
    stages = [getattr(dataset, "_ex_iterable", None)]
    for stage in stages:
        if hasattr(stage, "buffer_size"):
            return True
        if stage is not None:
            stages += [getattr(stage, "ex_iterable", None), *getattr(stage, "ex_iterables", ())]
    return False


@dataclass
class _Position:
    """Where one worker stands after a batch."""

    count: int = 0
    ended: bool = False
    dataset_state: Any = None
    iterator_state: Any = None
    generators: States | None = None


@dataclass
class _Ticket:
    seed: int
    indices: Any
    generators: States | None  # on a worker's first ticket


@dataclass
class _StreamStart:
    """A worker's first ticket for a stream: where its pass began, and where it stood after its last two batches."""

    first: _Position
    previous: _Position | None
    last: _Position | None
    seed: int | None
    left_out: int
    is_wrapped: bool
    epoch: int


class Worker:
    """What runs where batches are made. A class, so that spawned workers can be sent it."""

    def __init__(self, loader: DataLoader[Any], held: HeldGenerators, heeds_init: bool) -> None:
        self.dataset: Any = loader.dataset
        self.collate, self.user_init, self.held, self.heeds_init = (
            loader.collate_fn,
            loader.worker_init_fn,
            held,
            heeds_init,
        )
        self.is_stream = isinstance(loader.dataset, IterableDataset)
        self.batched, self.batch_size = loader.batch_sampler is not None, loader.batch_size or 1
        self.drop_last, self.id = loader.drop_last, 0
        # The shared generators that run on from batch to batch. The others are seeded for each.
        self.running = list(shared_generators(with_device=True)) if self.is_stream else []

    def start(self, worker: int) -> None:
        self.id, generators = worker, shared_generators()
        object.__setattr__(get_worker_info(), "dataset", self.dataset)
        self.held.expect_changes()
        if self.user_init is None:
            return
        # Passing torch's seed for the worker on, as its docs advise, asks for no particular numbers.
        unseeded = rng.states_of(generators)
        for generator in generators.values():
            rng.seed(generator, torch.initial_seed())
        passed_on = rng.states_of(generators)
        rng.set_states(generators, unseeded)
        self.user_init(worker)
        if self.heeds_init and not self.is_stream:
            for name, state in rng.states_of(generators).items():
                if rng.digest(state) not in (rng.digest(unseeded[name]), rng.digest(passed_on[name])):
                    self.running.append(name)

    def capture(self) -> States:
        """Map-style data that is read without workers leaves its generators to the cursor."""
        return self.held.capture(self.running) if self.is_stream or get_worker_info() else {}


class _MapWorker(Worker, Dataset[Any]):
    def __getitem__(self, ticket: Any) -> Any:
        """A list of one batch or none, the worker, and its position after that."""
        if ticket is None:
            return [], self.id, None
        if ticket.generators:
            self.held.restore(ticket.generators)
        with seeded(ticket.seed, spared=self.running):
            if not self.batched:
                samples = self.dataset[ticket.indices]
            elif read_many := getattr(self.dataset, "__getitems__", None):
                samples = read_many(ticket.indices)
            else:
                samples = [self.dataset[index] for index in ticket.indices]
            return [self.collate(samples)], self.id, _Position(generators=self.capture())


class _StreamWorker(Worker, Dataset[Any]):
    def __getitem__(self, ticket: Any) -> Any:
        if isinstance(ticket, _StreamStart):
            self._seek(ticket)
        if ticket is not True:
            return [], self.id, None
        return [] if self.position.ended else self._fetch(), self.id, copy.copy(self.position)

    def _seek(self, start: _StreamStart) -> None:
        self.left_out, self.is_wrapped, first, previous, last = (
            start.left_out,
            start.is_wrapped,
            start.first,
            start.previous,
            start.last,
        )
        self.epoch = start.epoch
        self.keeps_state = has_state(self.dataset) and not drops_samples_on_load(self.dataset)
        if start.seed is not None:
            seed_shared(derive(start.seed, self.id, last.count if last and last.generators is None else 0))
        if last is None or not (last.count or last.ended):
            self._open(first)
            return
        first = replace(first, generators=first.generators or self.capture())
        if last.ended or previous is None or has_read_alike(first.generators or {}, last.generators or {}):
            self._open(last)
            return
        # An iteration may begin by seeding or shuffling, which a stream's state does not undo. Reading the last batch
        # again tells: if the generators do not end up where they were, only a replay is exact.
        if self.keeps_state and first.dataset_state is None:
            first.dataset_state = copy.deepcopy(self.dataset.state_dict())
        for position in (previous, first) if previous.count else (first,):
            self._open(position)
            for _ in range(last.count - position.count):
                self._fetch()
            if has_read_alike(self.capture(), last.generators or {}):
                break
        self.held.restore(last.generators or {})

    def _open(self, position: _Position) -> None:
        self.position = copy.copy(position)
        self.held.expect_changes()
        if position.generators:
            self.held.restore(position.generators)
        if position.ended:
            return
        if position.dataset_state is not None and position.count:
            self.dataset.load_state_dict(copy.deepcopy(position.dataset_state))
        elif position.dataset_state is not None:
            self._load_initial_state(position.dataset_state)
        self.iterator = iter(self.dataset)
        if position.iterator_state is not None:
            self.iterator.load_state_dict(copy.deepcopy(position.iterator_state))

    def _load_initial_state(self, state: Any) -> None:
        """Load the state with which a pass begins. The loader has called `set_epoch` since that state was taken."""
        with ignore_states_of_other_epochs(self.dataset, is_initial_state=True):
            self.dataset.load_state_dict(copy.deepcopy(state))
        # That call does not reach the dataset of a persistent worker, and other workers carry no state over.
        if get_worker_info() is None and hasattr(self.dataset, "set_epoch"):
            with self.held.rewound(self.capture()):
                self.dataset.set_epoch(self.epoch)

    def _fetch(self) -> list[Any]:
        position, dataset, samples = self.position, self.dataset, self._read()
        if not samples and position.count == 0 and position.dataset_state is not None:
            # To this dataset, the state at the end of a pass means that it is still there.
            self.iterator = iter(dataset)
            samples = self._read()
        if self.keeps_state:
            position.dataset_state = copy.deepcopy(dataset.state_dict())
        if self.iterator is not dataset and has_state(self.iterator):
            position.iterator_state = copy.deepcopy(self.iterator.state_dict())
        position.ended = len(samples) < self.batch_size
        is_batch = samples and not (position.ended and self.drop_last)
        batches = [self.collate(samples if self.batched else samples[0])] if is_batch else []
        position.count, position.generators = position.count + len(batches), self.capture()
        return batches

    def _read(self) -> list[Any]:
        left_out = 0 if self.position.count else self.left_out
        within, here = (left_out, 0) if self.is_wrapped else (0, left_out)
        with stream_without_first(self.dataset, within):
            return list(itertools.islice(self.iterator, here, here + self.batch_size))


def _unchanged(value: Any) -> Any:
    return value


class Fetcher:
    def __init__(self, held: HeldGenerators, heeds_init: bool) -> None:
        self.held, self.heeds_init = held, heeds_init
        self._kept: tuple[DataLoader[Any], SwappableSampler] | None = None
        # By worker, the states of its stream and its generators, where the next pass starts from those.
        self._carried: dict[int, Any] = {}
        self._generators: dict[int, States] = {}
        self._is_loaded = False

    def state_dict(self) -> dict[Any, Any]:
        return {**self._carried, "generators": dict(self._generators)}

    def load_state_dict(self, state: dict[Any, Any]) -> None:
        self._carried, self._is_loaded = {key: each for key, each in state.items() if key != "generators"}, True
        self._generators = dict(state.get("generators", {}))

    def batches(self, loader: DataLoader[Any], request: PassRequest) -> Iterator[tuple[Any, Bookmark]]:
        """The workers start now, as they do on `iter(loader)`."""
        if isinstance(loader.dataset, IterableDataset):
            return self._stream(loader, request)
        workers, mark = max(loader.num_workers, 1), request.mark or {"generators": self._generators, "next": 0}
        states, first = dict(mark["generators"]), mark["next"]
        starts = itertools.chain(
            [states.get((first + turn) % workers) for turn in range(workers)], itertools.repeat(None)
        )
        tickets = (
            _Ticket(derive(request.batch_seed, number), indices, next(starts))
            for number, indices in enumerate(request.order(request.skip), request.skip)
        )
        results = self._start(loader, _MapWorker, itertools.chain([None] * first, tickets), request, loader.in_order)

        def marked() -> Iterator[tuple[Any, Bookmark]]:
            for batches, worker, position in results:
                for batch in batches:
                    states[worker] = position.generators
                    self._generators = dict(states) if loader.persistent_workers else {}
                    yield batch, {"generators": dict(states), "next": (worker + 1) % workers}

        return marked()

    def _start(
        self,
        loader: DataLoader[Any],
        worker_type: type[_MapWorker | _StreamWorker],
        tickets: Iterator[Any],
        request: PassRequest,
        in_order: bool,
    ) -> Iterator[Any]:
        """Ticket n goes to worker n % workers. Blank ones pass the turn to the worker whose batch is next."""
        if self._kept is None:
            worker, sampler = worker_type(loader, self.held, self.heeds_init), SwappableSampler()
            shared = ("num_workers", "pin_memory", "timeout", "multiprocessing_context", "prefetch_factor")
            private = DataLoader(
                worker,
                batch_size=None,
                sampler=sampler,
                collate_fn=_unchanged,
                worker_init_fn=worker.start,
                generator=request.worker_generator(),
                persistent_workers=loader.persistent_workers,
                in_order=in_order,
                **{name: getattr(loader, name) for name in shared},
            )
            self._kept = (private, sampler) if loader.persistent_workers else None
        else:
            private, sampler = self._kept
        sampler.source = lambda: tickets
        with manage_workers(private, loader):
            return iter(private)

    def _stream(self, loader: DataLoader[Any], request: PassRequest) -> Iterator[tuple[Any, Bookmark]]:
        workers, mark = range(max(loader.num_workers, 1)), request.mark
        carried, self._is_loaded = self._carried if self._is_loaded else {}, False
        first = [_Position(dataset_state=carried.get(each), generators=self._generators.get(each)) for each in workers]
        last: list[_Position] = list(first)
        previous: list[_Position | None] = [None for _ in workers]
        if mark is not None:
            states = mark.get("generators", previous)
            last = [_Position(**mark["lanes"][each], generators=states[each]) for each in workers]
            previous = [each and _Position(**each) for each in mark.get("previous", previous)]
        options = request.read_seed, request.left_out, request.is_wrapped, request.epoch
        starts = [_StreamStart(first[each], previous[each], last[each] if mark else None, *options) for each in workers]
        tickets = itertools.chain(starts, [None] * (mark["next"] if mark else 0), itertools.repeat(True))
        results = self._start(loader, _StreamWorker, tickets, request, True)
        if not loader.num_workers:
            next(results)

        def marked() -> Iterator[tuple[Any, Bookmark]]:
            for batches, worker, position in results:
                if position is None:
                    continue
                previous[worker], last[worker] = last[worker], position
                if loader.persistent_workers:
                    self._generators = {each: last[each].generators or {} for each in workers}
                if (finished := all(each.ended for each in last)) and (
                    loader.persistent_workers or not loader.num_workers
                ):
                    self._carried = {each: last[each].dataset_state for each in workers}
                can_seek = position.dataset_state is not None or position.iterator_state is not None
                for batch in batches:
                    lanes = [dict(vars(each)) for each in last]
                    here = {
                        "generators": [each.pop("generators") for each in lanes],
                        "lanes": lanes,
                        "previous": [each and dict(vars(each)) for each in previous],
                        "next": (worker + 1) % len(workers),
                    }
                    yield batch, here if can_seek else None
                if finished:
                    return

        return marked()
