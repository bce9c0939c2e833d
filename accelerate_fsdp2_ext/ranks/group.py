"""What the ranks ask of each other. Each method of `Ranks` that involves the others is one agreement.

Every agreement also carries failures. A rank that raises inside an `operation` goes straight to the next agreement and
reports its error there, so the others raise it too, whichever agreement they have reached. A check-in of its own is
needed only before something that cannot be taken back, or before a call on the training group.
"""

import gc
import itertools
import os
import pickle
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch.distributed as dist

from .. import compat, settings
from ..errors import CheckpointError, DamagedCheckpointError, LostRankCheckpointError, some
from ..log import logger
from .channel import Channel, Missing, StoreClient


class Failure(NamedTuple):
    rank: int
    is_damage: bool
    message: str

    @classmethod
    def of(cls, rank: int, what: str, error: Exception) -> "Failure":
        is_ours = isinstance(error, CheckpointError)
        message = str(error) if is_ours else f"Could not {what}: {type(error).__name__}: {error}"
        return cls(rank, isinstance(error, DamagedCheckpointError), message)


@dataclass
class Report:
    """What some ranks have to say. Nearly always they say the same, so each pickled value travels once."""

    purposes: dict[str, int]
    failures: list[Failure]
    values: dict[bytes, list[int]] = field(default_factory=dict)

    @staticmethod
    def merge(reports: list["Report"]) -> "Report":
        merged = Report({}, sorted(failure for report in reports for failure in report.failures)[:1])
        for report in reports:
            merged.purposes = report.purposes | merged.purposes
            for value, ranks in report.values.items():
                merged.values.setdefault(value, []).extend(ranks)
        return merged


def require_same(first_ranks: Mapping[Any, int], subject: str) -> None:
    if len(first_ranks) > 1:
        views = some(sorted(f"rank {rank}: {value}" for value, rank in first_ranks.items()))
        raise CheckpointError(f"The ranks disagree about {subject} ({views}).")


def raise_everywhere(failure: Failure, own: Exception | None) -> None:
    where = f" (rank {failure.rank})" if failure.rank else ""
    agreed = (DamagedCheckpointError if failure.is_damage else CheckpointError)(failure.message + where)
    agreed.on_every_rank = True
    if isinstance(own, CheckpointError):
        raise agreed.with_traceback(own.__traceback__) from own.__cause__
    raise agreed from own


_SECONDS_BEFORE_WARNING = 15.0
_ADVICE = "Every rank must make this call: do not put it under `if accelerator.is_main_process`."

# From every rank's value to the result for all, and to private messages for some.
_Conclusion = Callable[[dict[int, Any]], tuple[Any, dict[int, Any]]]
_Opening = Callable[[dict[int, Any]], Any]


def runs[T](values: Iterable[T], key: Callable[[T], Any] | None = None) -> list[tuple[T, int]]:
    """Each value with the number of times that it comes in a row."""
    return [(next(run), 1 + sum(1 for _ in run)) for _, run in itertools.groupby(values, key)]


def expanded[T](counted: Iterable[tuple[T, int]]) -> Iterator[T]:
    return (value for value, count in counted for _ in range(count))


def _in_runs[T](values: dict[int, T]) -> list[tuple[T, int]]:
    """Every rank reads a result, so one with an entry for each rank would cost the square of their number."""
    return runs(values.values(), id)


class Ranks:
    """All ranks of the job, as one thread of this rank talks to them. Rank 0 is the leader."""

    def __init__(self, channel: Channel | None = None) -> None:
        self.channel = channel
        self.rank, self.size = (channel.rank, channel.size) if channel else (0, 1)
        self.leads = self.rank == 0
        self._doing: list[str] = []

    @contextmanager
    def operation(
        self, what: str, opening: _Opening = lambda values: None, value: Any = None, *, gathers: bool = True
    ) -> Iterator[Any]:
        """Raise on every rank if the block raises on any. No rank leaves the block before all have finished it.

        It first `gathers` the ranks, to make sure that all came here, and for the same purpose. The leader then calls
        `opening` with their values, and every rank's block gets the result.
        """
        with self._attending():
            if not gathers:
                opened = None
            elif self._doing:
                opened, _ = self._agree(what, value, lambda values: (opening(values), {}), what=what)
            else:
                opened = self._gather_all(what, opening, value)
            with _collector_paused() if gathers else nullcontext():
                with self._sharing_errors(what):
                    yield opened
                self._agree("check in", what=what)

    def within(self, what: str) -> AbstractContextManager[Any]:
        """An `operation`, or at no cost, a part of the one that is under way."""
        return self._sharing_errors(what) if self._doing else self.operation(what)

    @contextmanager
    def _sharing_errors(self, what: str) -> Iterator[None]:
        """If the block raises, the other ranks raise at their next agreement."""
        self._doing.append(what)
        try:
            yield
        except Exception as error:
            if isinstance(error, CheckpointError) and error.on_every_rank:
                raise
            self._agree("fail", error=error)
        finally:
            self._doing.pop()

    def check_in(self) -> None:
        self._agree("check in")

    def consult[T, R](self, value: T, conclude: Callable[[dict[int, T]], R]) -> R:
        """What the leader concludes from every rank's value. Ranks with equal values share one object there."""
        return self._agree("consult", value, lambda values: (conclude(values), {}))[0]

    def consult_privately[T, R](self, value: T, conclude: Callable[[dict[int, T]], dict[int, R]]) -> R:
        """Like `consult`, with an answer for each rank. The commonest is posted once, for all that get it."""

        def answer(values: dict[int, T]) -> tuple[bytes, dict[int, bytes]]:
            found = conclude(values)
            distinct = {id(each): each for each in map(found.get, values)}
            pickled = {key: pickle.dumps(each) for key, each in distinct.items()}
            answers = {rank: pickled[id(found.get(rank))] for rank in values}
            ((usual, _),) = Counter(answers.values()).most_common(1)
            return usual, {rank: each for rank, each in answers.items() if each != usual}

        usual, own = self._agree("consult privately", value, answer)
        return pickle.loads(own or usual)

    def broadcast[T](self, value: T) -> T:
        """The leader's value."""
        return self.consult(None, lambda _: value)

    def all_gather[T](self, value: T) -> dict[int, T]:
        """For values that few ranks differ in. Otherwise, `consult`."""
        return dict(enumerate(expanded(self.consult(value, _in_runs))))

    def sum(self, numbers: Sequence[int]) -> list[int]:
        return self.consult(numbers, lambda rows: [sum(column) for column in zip(*rows.values(), strict=True)])

    def exchange[T, R](self, value: T, messages: Mapping[int, R]) -> tuple[dict[int, T], dict[int, R]]:
        """`all_gather`, with messages to single ranks. Returns the values, and this rank's messages by sender."""
        values, received = self.consult_and_send(value, _in_runs, messages)
        return dict(enumerate(expanded(values))), received

    def consult_and_send[T, R](
        self, value: T, conclude: Callable[[dict[int, T]], Any], messages: Mapping[int, R]
    ) -> tuple[Any, dict[int, R]]:
        """`consult`, with messages as in `exchange`."""

        def deliver(posts: dict[int, tuple[bytes, dict[int, R]]]) -> tuple[Any, dict[int, Any]]:
            values = {data: pickle.loads(data) for data in {data for data, _ in posts.values()}}
            inboxes: dict[int, dict[int, R]] = {}
            for sender, (_, outbox) in posts.items():
                for rank, message in outbox.items():
                    inboxes.setdefault(rank, {})[sender] = message
            return conclude({rank: values[data] for rank, (data, _) in posts.items()}), inboxes

        to_others = {rank: message for rank, message in messages.items() if rank != self.rank}
        result, inbox = self._agree("exchange", (pickle.dumps(value), to_others), deliver)
        received = {**(inbox or {}), **({self.rank: messages[self.rank]} if self.rank in messages else {})}
        return result, dict(sorted(received.items()))

    def warn(self, message: str) -> None:
        """Log a warning that holds for all ranks, once."""
        if self.leads:
            logger.warning(message)

    def _attending(self) -> Any:
        if self.channel is None:
            return nullcontext()
        return self.channel.attending(min(compat.job_timeout(), settings.current().timeout or float("inf")))

    def _gather_all(self, what: str, opening: _Opening, value: Any) -> Any:
        options = settings.current()
        warning = f"Rank {self.rank} is waiting for the other ranks to {what}. {_ADVICE}"
        timer = threading.Timer(_SECONDS_BEFORE_WARNING, logger.warning, [warning])

        def conclude(found: dict[int, Any]) -> tuple[Any, dict[int, Any]]:
            timer.cancel()
            require_same({each: rank for rank, (each, _) in reversed(found.items())}, "their settings")
            return opening({rank: each for rank, (_, each) in found.items()}), {}

        timer.start()
        try:
            return self._agree(what, (options, value), conclude, what=what, is_opening=True)[0]
        finally:
            timer.cancel()

    def _agree(
        self,
        purpose: str,
        value: Any = None,
        conclude: _Conclusion = lambda values: (None, {}),
        *,
        error: Exception | None = None,
        what: str | None = None,
        is_opening: bool = False,
    ) -> tuple[Any, Any]:
        what = what or (self._doing[-1] if self._doing else "agree with the other ranks")
        failures = [Failure.of(self.rank, what, error)] if error else []
        report = Report({purpose: self.rank}, failures, {pickle.dumps(value): [self.rank]})

        def judge(merged: Report) -> tuple[Any, dict[int, Any]]:
            nonlocal error
            if merged.failures:
                return merged.failures[0], {}
            try:
                require_same(merged.purposes, "what to do")
                values = [(pickle.loads(data), ranks) for data, ranks in merged.values.items()]
                return conclude(dict(sorted((rank, each) for each, ranks in values for rank in ranks)))
            except Exception as raised:
                error = raised
                return Failure.of(self.rank, what, raised), {}

        if self.channel is None:
            result, messages = judge(report)
            message = messages.get(0)
        else:
            is_inside = bool(self._doing)
            result, message = self.channel.agree(
                report,
                Report.merge,
                judge,
                (is_opening and settings.current().timeout) or compat.job_timeout(),
                is_first=is_opening,
                is_last=lambda result: isinstance(result, Failure) or not (is_inside or is_opening),
                is_late=isinstance(error, RuntimeError) and not isinstance(error, CheckpointError),
            )
        if isinstance(result, Missing):
            raise LostRankCheckpointError(_describe_loss(result, what, is_opening=is_opening)) from error
        if isinstance(result, Failure):
            raise_everywhere(result, error)
        return result, message


def _describe_loss(missing: Missing, what: str, *, is_opening: bool) -> str:
    if is_opening and not missing.have_died:
        timeout_advice = "" if missing.are_in_barrier else " If they are just slow, raise FSDP2_EXT_TIMEOUT."
        return f"Only some ranks came to {what}: {missing}. {_ADVICE}{timeout_advice}"
    exit_advice = f" If that rank has only reached the end of the script: {_ADVICE}" if is_opening else ""
    return f"Could not {what}: {missing}. The last committed checkpoint is safe.{exit_advice}"


@contextmanager
def _collector_paused() -> Iterator[None]:
    """An operation makes several objects a tensor, enough to set off full collections that every rank waits for."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _Job:
    """This process's place in the default process group, which a script may destroy and make again."""

    def __init__(self) -> None:
        self._identity: tuple[Any, int] | None = None
        self._by_thread: dict[str, Ranks] = {}
        self._count = itertools.count()

    def world(self, *, thread: str = "") -> Ranks:
        """All ranks, for the main thread or for another one, which starts only after an operation."""
        if self._identity != (dist.group.WORLD, os.getpid()):
            if self._by_thread and (old := self._by_thread[""].channel):
                old.store.close()
            self._identity, channel = (dist.group.WORLD, os.getpid()), None
            if dist.is_initialized() and dist.get_world_size() > 1:
                channel = Channel(StoreClient(compat.job_store()), dist.get_rank(), dist.get_world_size())
            self._by_thread, self._count = {"": Ranks(channel)}, itertools.count()
        if thread not in self._by_thread:
            main = self._by_thread[""].channel
            self._by_thread[thread] = Ranks(main and main.sibling(thread))
        return self._by_thread[thread]

    def announce_barrier(self) -> AbstractContextManager[None]:
        """Let a rank that opens an operation instead of this barrier raise at once. It never creates a channel."""
        channel = self._by_thread[""].channel if self._identity == (dist.group.WORLD, os.getpid()) else None
        return channel.announce_barrier() if channel is not None and channel.has_met else nullcontext()

    def world_for_a_new_thread(self) -> Ranks:
        """Every rank makes these calls in the same order."""
        main = self.world().channel
        return Ranks(main and main.sibling(str(next(self._count))))


_job = _Job()
world, world_for_a_new_thread = _job.world, _job.world_for_a_new_thread
announce_barrier = _job.announce_barrier


class StepBarrier:
    """Calls all ranks to one step boundary, without any rank waiting for another at the boundaries before it.

    One key of the job's store holds either `go N`, meaning that some rank has gone on past boundary N, or `meet N`. A
    rank at boundary N changes `go N-1` to `go N`, and a rank that wants the barrier changes `go N` to `meet N+1`. Both
    are atomic, so all ranks meet at the first boundary that none of them had passed. Making one is a collective.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self.everyone, self._boundary, self._is_called = world(), 0, False
        self._channel: Any = self.everyone.channel
        self.everyone.consult(None, lambda _: self._reopen())

    def call(self, seconds: float | None = None) -> None:
        """Safe in a signal handler."""
        self._is_called = True
        word, number = b"go", self._boundary
        while self._channel is not None and word == b"go":
            word, number = self._swap(b"go %d" % number, b"meet %d" % (number + 1), seconds)

    def reach_boundary(self) -> bool:
        """Whether the ranks must `meet` here."""
        self._boundary += 1
        if self._channel is None:
            return self._is_called
        word, number = self._swap(b"go %d" % (self._boundary - 1), b"go %d" % self._boundary)
        return word == b"meet" and number <= self._boundary

    def meet[T, R](self, value: T, conclude: Callable[[dict[int, T]], R]) -> R:
        def conclude_and_reopen(values: dict[int, T]) -> R:
            self._reopen()
            return conclude(values)

        return self.everyone.consult(value, conclude_and_reopen)

    def _reopen(self) -> None:
        self._is_called = False
        if self._channel is not None:
            self._channel.store.put(self._key(), b"go %d" % self._boundary, compat.job_timeout())

    def _swap(self, expected: bytes, value: bytes, seconds: float | None = None) -> tuple[bytes, int]:
        word, number = self._channel.store.swap(self._key(), expected, value, seconds or compat.job_timeout()).split()
        return word, int(number)

    def _key(self) -> str:
        return f"{self._channel.name}/barrier/{self._name}"
