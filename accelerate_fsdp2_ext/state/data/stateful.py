"""Fetching through torchdata's stateful loader, which stays what `state_dict()` reports."""

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import wrapt
from torch.utils.data import IterableDataset

from ...swaps import swapped
from ..held_generators import HeldGenerators, has_read_alike
from ..rng import States, derive, seed_shared, seeded
from .epochs import ignore_states_of_other_epochs
from .fetching import Bookmark, Fetcher, PassRequest, Worker, drops_samples_on_load, has_state
from .processes import manage_workers
from .sampling import SwappableSampler


@dataclass
class _Report:
    worker: int
    seed: int  # for its next batch
    generators: States
    has_drawn: bool  # while reading a stream


class _StatefulWorker(Worker):
    """Stands in for the collator. There are no tickets, so each batch comes back with what the next starts from."""

    seeds: dict[int, int]
    generators: dict[int, States]
    is_seeded: bool
    has_drawn = False
    # Which of our states torchdata is about to load. With None, any that it loads is the script's or accelerate's.
    pending_state: Literal["initial", "mark"] | None = None

    def start(self, worker: int) -> None:
        super().start(worker)
        self.epoch_guard = self.guard_epoch()  # torchdata loads the state after this call
        self.resume()

    def guard_epoch(self) -> AbstractContextManager[Any]:
        """Keep a stale part of the pending state from undoing `set_epoch`, from now until the result is closed."""
        if not self.is_stream or self.pending_state is None:
            return nullcontext()
        return ignore_states_of_other_epochs(self.dataset, is_initial_state=self.pending_state == "initial")

    def resume(self) -> None:
        if self.is_seeded:
            seed_shared(self.seeds[self.id], spared=() if self.is_stream else self.running)
        if self.generators.get(self.id):
            self.held.restore(self.generators[self.id])
        self.generators[self.id] = self.capture()

    def __call__(self, samples: Any) -> tuple[Any, _Report]:
        if self.is_stream and not self.has_drawn:
            self.has_drawn = not has_read_alike(self.generators[self.id], self.capture())
        batch = self.collate(samples)
        self.seeds[self.id], self.generators[self.id] = derive(self.seeds[self.id]), self.capture()
        if not self.is_stream:
            seed_shared(self.seeds[self.id], spared=self.running)
        return batch, _Report(self.id, self.seeds[self.id], self.generators[self.id], self.has_drawn)


class _PersistentStream(wrapt.ObjectProxy):
    """Begins each pass with the generators that its worker last reported, since a resume knows no later ones."""

    def __init__(self, stream: Any, worker: _StatefulWorker) -> None:
        super().__init__(stream)
        self._self_worker = worker

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _PersistentStream, (self.__wrapped__, self._self_worker)

    def __iter__(self) -> Iterator[Any]:
        self._self_worker.held.restore(self._self_worker.generators[self._self_worker.id])
        return iter(self.__wrapped__)


class StatefulFetcher(Fetcher):
    """Fetches through torchdata's loader, which keeps the position. `_carried` holds the workers' next seeds."""

    def __init__(self, held: HeldGenerators, heeds_init: bool) -> None:
        super().__init__(held, heeds_init)
        self._sampler, self._must_restart = SwappableSampler(), True

    def batches(self, loader: Any, request: PassRequest) -> Iterator[tuple[Any, Bookmark]]:
        is_stream, mark = isinstance(loader.dataset, IterableDataset), request.mark
        states = dict(mark.get("generators", {}) if mark else self._generators)
        worker = _StatefulWorker(loader, self.held, self.heeds_init)
        if mark is not None:
            worker.pending_state = "mark"
            loader.load_state_dict(copy.deepcopy(mark["loader"]))
            self._carried = dict(mark["seeds"])
        else:
            if self._is_loaded or self._must_restart:
                worker.pending_state = "initial" if request.rng.loader_start else None
                loader.load_state_dict(copy.deepcopy(request.rng.loader_start or {}))
            if not (loader.persistent_workers and len(self._carried) == loader.num_workers):
                seed = request.read_seed or request.batch_seed
                self._carried = {each: derive(seed, each) for each in range(max(loader.num_workers, 1))}
        self._is_loaded = self._must_restart = False

        # torchdata counts from where its sampler starts, so a skip made here must be remembered with its state.
        skipped, seeds = mark["skipped"] if mark else request.skip, self._carried
        worker.seeds, worker.generators = dict(seeds), dict(states)
        worker.is_seeded = not is_stream or request.read_seed is not None
        dataset, sampler, batch_sampler = loader.dataset, loader.sampler, loader.batch_sampler
        if not is_stream:
            primed = [request.order(skipped)]
            self._sampler.source = lambda: primed.pop() if primed else request.order(skipped)
            sampler, batch_sampler = (self._sampler, None) if batch_sampler is None else (sampler, self._sampler)
        elif loader.persistent_workers:
            dataset = _PersistentStream(dataset, worker)
        elif not loader.num_workers:
            worker.resume()

        def seeding() -> AbstractContextManager[None]:
            return nullcontext() if is_stream or loader.num_workers else seeded(seeds[0])

        with (
            manage_workers(loader),
            nullcontext() if loader.num_workers else worker.guard_epoch(),
            swapped(loader, collate_fn=worker, worker_init_fn=worker.start, generator=request.worker_generator()),
            swapped(loader, dataset=dataset, sampler=sampler, batch_sampler=batch_sampler),
            seeding(),
        ):
            results = iter(loader)
        # Any other stream is replayed by the cursor. torchdata would do it with the generators of the position.
        can_seek = not is_stream or (has_state(loader.dataset) and not drops_samples_on_load(loader.dataset))
        if is_stream and can_seek and mark is None:
            request.rng.loader_start = copy.deepcopy(loader.state_dict())

        def marked(can_seek: bool) -> Iterator[tuple[Any, Bookmark]]:
            while True:
                with seeding():
                    result = next(results, None)
                if result is None:
                    self._must_restart = False
                    return
                batch, report = result
                seeds[report.worker], states[report.worker] = report.seed, report.generators
                if loader.persistent_workers:
                    # If the pass is broken off, the workers will have drawn further than they have reported.
                    self._generators, self._must_restart = dict(states), bool(report.generators)
                here, can_seek = None, can_seek and not report.has_drawn
                if can_seek:
                    here = copy.deepcopy({"loader": loader.state_dict(), "seeds": seeds, "skipped": skipped})
                    here["generators"] = dict(states)
                yield batch, here

        return marked(can_seek)
