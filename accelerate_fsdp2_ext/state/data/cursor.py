"""Where a loader stands: which pass, how it was shuffled, and how many of its batches training has received."""

import copy
import itertools
import time
from collections import deque
from collections.abc import Iterator, Sized
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from ... import ranks
from ...errors import CheckpointError
from ...format import values
from ...log import logger
from .. import rng
from ..held_generators import HeldGenerators
from ..rng import RngScope, States, StreamScope, shared_generators
from . import sampling
from .batch_hash import fingerprint
from .epoch_boundary import EpochBoundary
from .fetching import Bookmark, Fetcher, PassRequest, PassRng, has_state
from .stateful import StatefulFetcher

_OTHER_DATA = (
    "Either the data changed, or the dataset, sampler or collator depends on a counter, or on a generator that it does "
    "not hold. Store that generator in a module-level variable and pass it to accelerate_fsdp2_ext.register_generator."
)
_OTHER_SEEDS = "The release that saved it seeded a stream for each batch. Its generators now run on, as on stock."


@dataclass
class BatchSplit:
    """How a loader's batches are divided among the ranks."""

    data_rank: int
    data_size: int
    workers: int
    samples_per_step: int  # over all ranks, for one batch handed to training
    fetches_per_step: int  # by this rank; 0 if another rank fetches for it
    is_dispatched: bool
    reads_whole_stream: bool

    @property
    def divides_stream(self) -> bool:
        """Whether each rank reads a part of a stream that the dataset has picked for it."""
        return self.data_size > 1 and not (self.is_dispatched or self.reads_whole_stream)


@dataclass
class Pass:
    """All that is needed to go through a pass again, and how far it got."""

    epoch: int
    worker_seed: int
    seed: int
    host: dict[str, Any]
    shuffle: dict[str, Any]
    feed: dict[Any, Any]
    samples_per_step: int
    consumed: int = 0
    # The samples used, less those that `consumed` batches of the present size would be.
    shift: int = 0
    is_open: bool = True
    exhausted: bool = False
    mark: Bookmark = None
    upcoming: str | None = None  # fingerprint of the next batch
    padding: Any = None  # what a dispatching loader fills its last batch with
    # Saved beside the other fields, where releases that do not know of it do not look.
    rng: PassRng = field(default_factory=PassRng)
    # What has been fetched and not yet handed to training: number, batch, mark, and the generators before it.
    ahead: deque[tuple[int, Any, Bookmark, States]] = field(default_factory=deque)


def if_storable(state: Any) -> Any:
    """A stream whose state cannot be saved is replayed, which is slower and just as exact."""
    try:
        values.encode(state, key="dataset state")
    except CheckpointError as error:
        logger.warning(f"{error} A resume will replay the stream instead.")
        return None
    return state


class Cursor:
    def __init__(self, loader: DataLoader[Any], split: BatchSplit, *, heeds_worker_init: bool) -> None:
        self.loader, self.split = loader, split
        self.is_stateful, self.is_stream = has_state(loader), isinstance(loader.dataset, IterableDataset)
        self._held = HeldGenerators(dataset=loader.dataset, collator=loader.collate_fn)
        self._held_at_save: States = {}
        self._fetcher = (StatefulFetcher if self.is_stateful else Fetcher)(self._held, heeds_worker_init)
        self._scopes: dict[int, StreamScope] = {}  # by the id of an open pass
        self._passes: list[Pass] = []
        # It stands for the present one until any begins. If it was open at the save, nothing here would close it.
        self._loaded: Pass | None = None
        self._count = 0
        self._worker_seed: int | None = None
        self._worker_rng: torch.Tensor | None = None
        self._seed_is_fresh = False
        # Set once the ranks' global generators no longer agree, to keep their shuffles the same.
        self.order_seed: int | None = None
        self.interrupted: Pass | None = None
        # Off where the record of steps compares that batch, and says more.
        self.checks_first_batch = True
        self._made_at, self._closed_at = time.monotonic_ns(), 0
        # The host generators in which all ranks agreed when the loaded pass of a stream began.
        self.alike: list[str] = []
        self.epoch_boundary = EpochBoundary()

    def __reduce__(self) -> Any:
        """A copy of the loader starts without a position."""
        return type(None), ()

    @property
    def current(self) -> Pass | None:
        return self._passes[-1] if self._passes else None

    def draw_worker_seed(self) -> None:
        """The draw that torch makes for each new iterator. Making it too keeps dropout as it is on stock."""
        if self.is_stream and self.loader.num_workers:
            self._worker_rng = (self.loader.generator or torch.default_generator).get_state()
        self._worker_seed = int(torch.empty((), dtype=torch.int64).random_(generator=self.loader.generator))
        self._seed_is_fresh = True

    def resumption(self, epoch: int, skip: int, *, is_skipping: bool) -> tuple[Pass | None, int]:
        """The loaded pass, if the coming iteration goes on with it, and how many steps to skip."""
        saved, self.interrupted = self.interrupted, None
        if saved is None:
            return None, skip
        is_resized = saved.samples_per_step != self.split.samples_per_step
        if saved.exhausted and skip:
            skip = max(skip, saved.consumed) if is_resized else skip
            return (saved if epoch == saved.epoch or skip >= saved.consumed else None), skip
        if saved.exhausted or saved.epoch != epoch:
            return None, skip
        if self.is_stateful and not skip:
            skip = saved.consumed
        elif not skip and not saved.is_open:
            return None, skip
        elif not skip and saved.consumed and not (is_skipping and is_resized):
            self._move(saved, 0, 0)
        if saved.samples_per_step != self.split.samples_per_step:
            seen = saved.shift + saved.consumed * saved.samples_per_step
            self._move(saved, skip, self.nearest_place(seen, self.split.samples_per_step))
        return saved, skip

    def begin(self, epoch: int, skip: int, saved: Pass | None) -> tuple[Pass, Iterator[Any]]:
        """Start a pass, or go on with `saved`. Only a new one draws from the global generators.

        A stream that cannot seek starts with `consumed` short of `skip`. The caller drops the difference.
        """
        loader, split = self.loader, self.split
        # Before the shuffle is rewound, since the collator may share the sampler's generator.
        held_states = {} if saved is None else self._held.capture()
        if saved is None:
            this, mark, expected = self._new_pass(epoch), None, None
        else:
            this, is_same_place = saved, (saved.consumed, saved.samples_per_step) == (skip, split.samples_per_step)
            mark, expected = (saved.mark, saved.upcoming) if is_same_place else (None, None)
            sampling.set_shuffle_state(loader, this.shuffle)
            self._fetcher.load_state_dict(this.feed)
        whole, odd = divmod(this.shift, split.samples_per_step)
        start = -whole if mark is None and self.is_stream else max(skip, -whole)
        if saved is not None and self.is_stream and split.is_dispatched:
            start = ranks.world().broadcast(start)  # only the fetching rank has marks
        this.consumed, this.mark, this.samples_per_step = start, mark, split.samples_per_step
        this.is_open, this.exhausted = True, False
        others = [each for each in self._passes if each.is_open and each is not this and each is not self._loaded]
        self._passes, self._loaded = [*others, this], None
        stock_would_shuffle = bool(split.fetches_per_step or loader.num_workers)
        may_draw_globally = [saved is None and self.order_seed is None and stock_would_shuffle]

        @contextmanager
        def first_draw() -> Iterator[None]:
            scope = nullcontext() if may_draw_globally[0] else sampling.rewound(loader, this.shuffle, this.host)
            may_draw_globally[0] = False
            with scope, sampling.without_first(loader, odd):
                yield

        def indices(skipped: int) -> Iterator[Any]:
            return sampling.indices(sampling.index_sampler(loader), first_draw(), this.seed, skipped)

        own_seed, read_seed = rng.derive(this.seed, split.data_rank), None
        if self.is_stream and not this.rng.start:  # saved by a release that seeded streams: it shuffles as it did there
            read_seed = this.seed if split.reads_whole_stream else own_seed
        fetched = (start + whole) * split.fetches_per_step
        request = PassRequest(
            indices,
            this.worker_seed,
            read_seed,
            own_seed,
            fetched,
            mark,
            this.rng,
            epoch,
            odd,
            split.reads_whole_stream,
        )
        scope: AbstractContextManager[None] = nullcontext()
        if self.is_stream and not loader.num_workers:
            states = this.rng.start or self._held.capture(shared_generators(with_device=True))
            scope = self._scopes[id(this)] = StreamScope(states, this.rng.forks)
        rewinds = {} if saved is None or loader.num_workers else self._rewind(this, fetched, held_states)
        is_forking_again = saved is not None and loader.num_workers and this.rng.start
        with scope, self._held.rewound(this.rng.start) if is_forking_again else nullcontext():
            batches = self._fetcher.batches(loader, request)

        def tracked() -> Iterator[Any]:
            for number in itertools.count(fetched):
                if number in rewinds:
                    self._held.restore(rewinds[number])
                before = {} if loader.num_workers else self._held.capture()
                with scope:
                    result = next(batches, None)
                if result is None:
                    return
                batch, here = result
                is_first_new = number == (skip + whole) * split.fetches_per_step
                if is_first_new and self.checks_first_batch and expected and expected != fingerprint(batch):
                    logger.warning(
                        f"Rank {ranks.world().rank}: the first batch after the resume is not the one that was next at "
                        f"the save, so the resume is not bitwise. {_OTHER_DATA if read_seed is None else _OTHER_SEEDS}"
                    )
                this.ahead.append((number, batch, here, before))
                yield batch

        return this, tracked()

    def _rewind(self, this: Pass, fetched: int, held_states: States) -> dict[int, States]:
        """Put the held generators where fetching begins. Returns the states to set before later batches, by number."""
        # Since the load, `set_epoch` may have seeded the dataset's, and another loader drawn from the collator's.
        now = {path: each for path, each in held_states.items() if path.startswith("collator/")}
        rewinds, this.rng.ahead = this.rng.ahead, {}
        if self.is_stream or not fetched:
            self._held.restore({path: each for path, each in this.rng.start.items() if "/" in path})
        return rewinds | {max(rewinds) + 1: self._held_at_save | now} if rewinds else {}

    def _new_pass(self, epoch: int) -> Pass:
        if not self._seed_is_fresh and not (self.loader.persistent_workers and self._worker_seed is not None):
            self.draw_worker_seed()
        assert self._worker_seed is not None
        self._seed_is_fresh = False
        self._count += 1
        if self.order_seed is None:
            seed, host = rng.derive(self._worker_seed, self._count), rng.states_of(rng.host_generators())
        else:
            seed = rng.derive(self.order_seed, self._count)
            host = RngScope.seeded(rng.derive(seed, "shuffle")).states
        shuffle, feed = sampling.shuffle_state(self.loader), self._fetcher.state_dict()
        self._held.expect_changes()
        draws = PassRng(self._held.capture(shared_generators(with_device=self.is_stream)), self._worker_rng)
        return Pass(epoch, self._worker_seed, seed, host, shuffle, feed, self.split.samples_per_step, rng=draws)

    def advance(self, this: Pass, *, last: bool) -> None:
        """Training has received one more batch. The loader itself is further on."""
        this.consumed, this.exhausted = this.consumed + 1, last
        for _ in range(min(self.split.fetches_per_step, len(this.ahead))):
            _, _, this.mark, _ = this.ahead.popleft()
        if last and id(this) in self._scopes:
            self._scopes[id(this)].hand_back()

    def close(self, this: Pass) -> None:
        this.is_open, self._closed_at = False, time.monotonic_ns()
        this.ahead.clear()
        self._scopes.pop(id(this), None)
        self._passes = [each for each in self._passes if each.is_open] or [this]

    def replaces(self, other: "Cursor", passes: int = 1) -> bool:
        """Whether this loader was made once the other had finished that many passes."""
        return other._count == passes and 0 < other._closed_at < self._made_at and self.length() == other.length()

    def state_dict(self) -> dict[str, Any]:
        if not self.loader.in_order and self.loader.num_workers > 1:
            ranks.world().warn("A loader has in_order=False, so a resume may repeat or skip some of its batches.")
        self._held.expect_changes()
        latest = draws = None
        if (this := self.current) is not None:
            latest = {name: value for name, value in vars(this).items() if name not in ("ahead", "rng")}
            draws = vars(this.rng) | {"forks": dict(this.rng.forks), "loader_start": if_storable(this.rng.loader_start)}
            if this is not self.interrupted:
                latest["upcoming"] = fingerprint(this.ahead[0][1]) if this.ahead else None
                draws["ahead"] = {number: before for number, _, _, before in this.ahead}
            latest["mark"], latest["feed"] = if_storable(this.mark), if_storable(this.feed) or {}
            latest["padding"] = if_storable(this.padding) if ranks.world().leads else None
        return {
            "length": self.length(),
            "split": [self.split.data_size, self.split.workers],
            "count": self._count,
            "draws_between_passes": self.epoch_boundary.has_draws,
            "worker_seed": self._worker_seed,
            "seed_is_fresh": self._seed_is_fresh,
            "order_seed": self.order_seed,
            "shuffle": sampling.shuffle_state(self.loader),
            "feed": if_storable(self._fetcher.state_dict()) or {},
            "pass": latest,
            "rng": {
                "pass": draws,
                "workers": self._worker_rng,
                "held": self._held.capture(),
                "alike": self._agreeing(),
            },
        }

    def _agreeing(self) -> list[str]:
        """A collective. On another mesh, every rank loads the first one's record."""
        if not self.is_stream or self.split.is_dispatched:
            return []
        this = self.current
        own = {name: this and rng.digest((this.rng.start or this.host)[name]) for name in rng.host_generators()}
        return ranks.world().consult(
            own, lambda rows: [name for name in own if all(row[name] == own[name] for row in rows.values())]
        )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._count, self._worker_seed = state["count"], state["worker_seed"]
        self.epoch_boundary = EpochBoundary()
        self.epoch_boundary.has_draws = state.get("draws_between_passes")
        self._seed_is_fresh, self.order_seed = state["seed_is_fresh"], state["order_seed"]
        sampling.set_shuffle_state(self.loader, state["shuffle"])
        self.interrupted = self._loaded = saved = Pass(**state["pass"]) if state["pass"] else None
        self._passes = [saved] if saved else []
        draws = state.get("rng", {})
        self._worker_rng, self._held_at_save = draws.get("workers"), draws.get("held", {})
        self._held.restore(self._held_at_save)
        if saved:
            saved.rng = PassRng(**copy.deepcopy(draws.get("pass", {})))
            if saved.samples_per_step != self.split.samples_per_step:
                saved.rng.ahead = {}
            self.alike = draws.get("alike", list(saved.host) if self.is_stream and not self.split.is_dispatched else [])
            if (
                self.is_stream
                and self.split.data_rank
                and saved.rng.start
                and state["split"][0] != self.split.data_size
            ):
                # This is the first rank's record. What differed between the ranks must differ again.
                own = RngScope.seeded(seed := rng.derive(saved.seed, self.split.data_rank)).states
                saved.rng.start |= {name: own[name] for name in own if name not in self.alike}
                if "torch" not in self.alike:
                    saved.worker_seed = self._worker_seed = seed
                    saved.rng.workers = self._worker_rng = None
        is_same_split = state["split"] == [self.split.data_size, self.split.workers]
        self._fetcher.load_state_dict(state["feed"] if is_same_split else {})
        if saved and not is_same_split:
            saved.mark, saved.upcoming, saved.padding, saved.feed = None, None, None, {}
            saved.rng.ahead, saved.rng.loader_start = {}, None
            if self.is_stream and not saved.exhausted:
                ranks.world().warn(
                    "The number of ranks or workers has changed, so the stream is replayed up to the same number of "
                    "samples. If it divides itself among ranks or workers, those are not the same samples."
                )

    def nearest_place(self, seen: int, step: int) -> int:
        """The sample to go on from. Data that cannot begin at any goes back to a multiple of `step`, with a warning."""
        if self.is_stream:
            grain = (
                1 if self.loader.num_workers < 2 and not self.is_stateful and not self.split.divides_stream else None
            )
        else:
            grain = sampling.smallest_shift(self.loader)
        if repeated := seen % (grain or step):
            ranks.world().warn(
                f"The global batch size has changed, and this loader can only begin at a whole batch: {repeated} "
                f"samples will repeat ({seen} of this epoch had been used, and it goes on after {seen - repeated})."
            )
        return seen - repeated

    def batches_after(self, samples: int, prepared: Sized) -> int:
        whole, odd = divmod(samples, self.split.samples_per_step)
        if not self.is_stream:
            with sampling.without_first(self.loader, odd):
                return len(prepared) - whole
        dataset: Any = self.loader.dataset
        left = len(dataset.dataset if self.split.reads_whole_stream else dataset) - samples
        return (left + (0 if self.loader.drop_last else self.split.samples_per_step - 1)) // self.split.samples_per_step

    def rebase(self, batches: int, samples: int) -> None:
        """Count the loaded pass as `batches` in, with `samples` of it used."""
        if self.interrupted is not None:
            self._move(self.interrupted, batches, samples)

    def _move(self, saved: Pass, batches: int, samples: int) -> None:
        size = self.split.samples_per_step
        if (saved.consumed, saved.samples_per_step, saved.shift) != (
            place := (batches, size, samples - batches * size)
        ):
            (saved.consumed, saved.samples_per_step, saved.shift), saved.mark, saved.upcoming = place, None, None

    def length(self) -> int | None:
        dataset: Any = self.loader.dataset
        return len(dataset) if hasattr(dataset, "__len__") and not self.is_stream else None
