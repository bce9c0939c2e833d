"""One agreement: reports go up a tree to rank 0, whose result all ranks read.

An agreement is log8(ranks) + 1 steps deep. Whoever finds a rank dead or silent posts that as the result, and the first
result stands.

A job that `torchrun` restarts gets the same store again, with whatever a killed attempt left in it. So all keys start
with a name that rank 0 makes up. It announces the name, and withdraws the announcement before its first result: a
rank that reads a stale name therefore finds no result under it, and starts over when the name changes.
"""

import os
import pickle
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

import torch.distributed as dist

from ..errors import LostRankCheckpointError, some
from .heartbeat import Watch, last_tick, own_process, processes_on_this_machine, progress_of, seconds_between_beats

_ABSENT = b"\0"
_PAGE_BYTES = 4 * 2**20  # the server takes 8 MiB in one value


class Heartbeat:
    """A value that changes whenever one thread has made progress. Short operations end before its first beat."""

    def __init__(self, key: Callable[[], str], seconds: float) -> None:
        self.key, self.seconds, self.thread = key, seconds, threading.current_thread()
        self.due = time.monotonic() + seconds
        self.posted: dict[str, str] = {}


class StoreClient:
    """The job's `torch.distributed` store. Every rank is connected to it already, so it needs no new socket.

    No call here waits on the server, since that would block the connection for other threads. A helper thread makes the
    calls, since they have no timeout of their own and the machine that serves the store can go silent too.
    """

    def __init__(self, store: Any) -> None:
        self._store = dist.PrefixStore("fsdp2_ext", store)
        self._calls: SimpleQueue[tuple[Callable[[], Any], SimpleQueue[Any]]] = SimpleQueue()
        self._heartbeats: list[Heartbeat] = []
        self._is_open = True
        threading.Thread(target=self._serve, name="fsdp2-ext-store", daemon=True).start()

    def close(self) -> None:
        self._is_open = False
        self._send(lambda: None)

    def post(self, key: str, value: bytes, seconds: float, *, unless_taken: bool = False) -> bool:
        """Returns whether this value is the one that stands. `seconds`, here and below, is how long to wait."""
        pages = [value[start : start + _PAGE_BYTES] for start in range(0, len(value) or 1, _PAGE_BYTES)]
        head = len(pages).to_bytes(4, "little") + pages[0]
        for number, page in enumerate(pages[1:], 1):
            self._ask(seconds, self._store.set, f"{key}/{number}", page)
        if unless_taken:
            return self.swap(key, b"", head, seconds) == head
        self._ask(seconds, self._store.set, key, head)
        return True

    def read(self, key: str, seconds: float, *, remove: bool = False) -> bytes | None:
        head = self.swap(key, _ABSENT, _ABSENT, seconds)
        if head == _ABSENT:
            return None
        others = [f"{key}/{number}" for number in range(1, int.from_bytes(head[:4], "little"))]
        value = b"".join([head[4:], *(self._ask(seconds, self._store.get, page) for page in others)])
        if remove:
            self._ask(seconds, lambda: [self._store.delete_key(each) for each in (key, *others)])
        return value

    def swap(self, key: str, expected: bytes, value: bytes, seconds: float) -> bytes:
        """Set a key if it holds `expected`, where empty means absent. Returns what it holds afterwards."""
        return bytes(self._ask(seconds, self._store.compare_set, key, expected, value))

    def put(self, key: str, value: bytes, seconds: float) -> None:
        """Set a key for `swap`, and return once that has taken effect."""
        self._ask(seconds, self._store.set, key, value)
        self._ask(seconds, self._store.check, [key])

    def count(self, key: str, amount: int, seconds: float) -> int:
        return int(self._ask(seconds, self._store.add, key, amount))

    def remove(self, key: str, seconds: float) -> None:
        self._ask(seconds, self._store.delete_key, key)

    def remove_all_but(self, prefix: str, seconds: float) -> None:
        def sweep() -> None:
            for key in self._store.list_keys():
                if not key.startswith(prefix):
                    self._store.delete_key(key)

        self._ask(seconds, sweep)

    def start(self, heartbeat: Heartbeat) -> None:
        self._send(lambda: self._heartbeats.append(heartbeat))

    def stop(self, heartbeat: Heartbeat) -> None:
        def forget() -> None:
            self._heartbeats.remove(heartbeat)
            for key in heartbeat.posted:
                self._store.delete_key(key)

        reply = self._send(forget)
        with suppress(Empty):  # the process may be about to exit, and should not do so in the middle of a call
            reply.get(timeout=min(heartbeat.seconds, 1.0))

    def beat_of(self, key: str, seconds: float) -> bytes:
        return self.swap(key, _ABSENT, _ABSENT, seconds)

    def _send(self, call: Callable[[], Any]) -> SimpleQueue[Any]:
        reply: SimpleQueue[Any] = SimpleQueue()  # these queues are safe in a signal handler too
        self._calls.put((call, reply))
        return reply

    def _ask[T](self, seconds: float, function: Callable[..., T], *arguments: Any) -> T:
        host = "The job's store, which rank 0 or its launcher serves,"
        try:
            answer = self._send(lambda: function(*arguments)).get(timeout=seconds)
        except Empty:
            raise LostRankCheckpointError(f"{host} has been silent for {seconds:g} s.") from None
        if isinstance(answer, Exception):
            raise LostRankCheckpointError(f"{host} is gone, so another rank has died. {answer}") from answer
        return answer

    def _serve(self) -> None:
        while self._is_open:
            due = min((heartbeat.due for heartbeat in self._heartbeats), default=None)
            with suppress(Empty):
                call, reply = self._calls.get(timeout=None if due is None else max(due - time.monotonic(), 0))
                try:
                    reply.put(call())
                except Exception as error:
                    reply.put(error)
            for heartbeat in self._heartbeats:
                self._beat(heartbeat)

    def _beat(self, heartbeat: Heartbeat) -> None:
        if time.monotonic() < heartbeat.due:
            return
        heartbeat.due, key, reading = (
            time.monotonic() + heartbeat.seconds,
            heartbeat.key(),
            progress_of(heartbeat.thread),
        )
        if heartbeat.posted.get(key) != reading:
            heartbeat.posted[key] = reading
            with suppress(RuntimeError):  # the thread's own next call meets the same trouble, and raises it
                self._store.set(key, reading)


# The agreement


FAN_IN = 8
_ANNOUNCEMENT = "name"
_LONGEST_DEPARTURE_SECONDS = 30.0
# A rank announces a barrier once it has waited this long in it, so that a short one costs no request to the store.
_BARRIER_NOTICE_SECONDS = 5.0
# A rank that has just left a barrier withdraws its announcement well within this time.
_BARRIER_GRACE_SECONDS = 10.0


def children_of(rank: int, size: int) -> range:
    return range(FAN_IN * rank + 1, min(FAN_IN * (rank + 1) + 1, size))


class Missing(NamedTuple):
    """The result that some ranks did not report."""

    ranks: list[int]
    have_died: bool
    seconds: float
    are_in_barrier: bool = False

    def __str__(self) -> str:
        names = f"rank{'s' * (len(self.ranks) > 1)} {some(self.ranks)}"
        if self.are_in_barrier:
            return f"{names} called wait_for_everyone instead"
        return f"another rank has died ({names})" if self.have_died else f"no word from {names} for {self.seconds:g} s"


class _Renamed(Exception):
    """The name was a stale one."""


class Channel:
    """A numbered sequence of agreements, made by one thread of each rank."""

    def __init__(self, store: StoreClient, rank: int, size: int) -> None:
        self.store, self.rank, self.size = store, rank, size
        self.name: str | None = None if rank else uuid.uuid4().hex[:12]
        self.has_met = False
        self._processes: dict[int, Any] = {}
        self._number, self._seconds = 0, 0.0
        self._heartbeat: Heartbeat | None = None
        self._results_to_remove: list[str] = []

    def sibling(self, suffix: str) -> "Channel":
        """A channel for another thread, once the ranks have met on this one."""
        other = Channel(self.store, self.rank, self.size)
        other.name, other.has_met, other._processes = f"{self.name}.{suffix}", True, self._processes
        return other

    @contextmanager
    def attending(self, timeout: float) -> Iterator[None]:
        """Within the block, the other ranks can see whether this thread makes progress."""
        if self._heartbeat is not None:
            yield
            return
        self._heartbeat = Heartbeat(lambda: self._beat_key(self.rank), seconds_between_beats(timeout))
        self.store.start(self._heartbeat)
        try:
            yield
        finally:
            self.store.stop(self._heartbeat)
            self._heartbeat = None

    @contextmanager
    def announce_barrier(self) -> Iterator[None]:
        """Tell the other ranks that this one blocks in a barrier of the training group for the length of the block."""
        announcement = Heartbeat(lambda: self._get_barrier_key(self.rank), _BARRIER_NOTICE_SECONDS)
        self.store.start(announcement)
        try:
            yield
        finally:
            self.store.stop(announcement)

    def agree(
        self,
        report: Any,
        merge: Callable[[list[Any]], Any],
        conclude: Callable[[Any], tuple[Any, dict[int, Any]]],
        timeout: float,
        *,
        is_first: bool,
        is_last: Callable[[Any], bool],
        is_late: bool = False,
    ) -> tuple[Any, Any]:
        """The result, which may be a `Missing`, and the private message that came with it.

        Rank 0 turns the merged reports into a result and messages with `conclude`. An agreement `is_first` if no
        operation is under way. If `is_last(result)`, rank 0 stays until all have read it, since it may be the one that
        serves the store. A rank `is_late` if it comes from a failed wait of its own, which counts toward this one.
        """
        self._seconds = timeout
        since = last_tick() if is_late else time.monotonic()
        with self.attending(timeout):
            if not self.has_met and not self.rank:
                self.store.post(_ANNOUNCEMENT, str(self.name).encode(), timeout)
            while True:
                with suppress(_Renamed):
                    result, message = self._run(report, merge, conclude, since, is_first=is_first)
                    break
            if not isinstance(result, Missing) and is_last(result):
                self._depart()
        return result, message

    def _run(self, report: Any, merge: Any, conclude: Any, since: float, *, is_first: bool) -> tuple[Any, Any]:
        self._number += 1
        # The others may have given up on an operation that this rank never came to.
        while is_first and self.name is not None and self._read("result") is not None:
            self._number += 1
        waiting = Watch(self._beat_of, self._processes, self._seconds, since)
        # At the first meeting, each rank learns which processes its children and rank 0 are.
        reports, identity, children = [report], None if self.has_met else own_process(), {}
        awaited, has_reported = set(children_of(self.rank, self.size)), False
        while True:
            # A rank may report and then exit, so look for the dead before looking for their reports.
            dead = waiting.dead(awaited | {0})
            self._check_the_name()
            for child in sorted(awaited) if self.name else ():
                if (found := self._read(f"from/{child}", remove=True)) is not None:
                    awaited.remove(child)
                    reports.append(found[0])
                    children[child] = found[1]
            if not awaited and not has_reported and self.name:
                has_reported = True
                if self.rank:
                    self._post(f"from/{self.rank}", (merge(reports), identity))
                elif answer := self._publish(conclude(merge(reports)), identity, children):
                    return answer
            if self.name and (found := self._read("result")) is not None:
                result, has_messages, leader = found
                return self._receive(result, has_messages, leader, children)
            watched = sorted((awaited if self.name else set()) | ({0} if self.rank else set()))
            dead = [rank for rank in dead if rank in watched]
            blocked = self._list_ranks_in_barrier(watched, since) if is_first and not dead else []
            if missing := dead or blocked or waiting.silent(watched):
                result = Missing(missing, bool(dead), self._seconds, bool(blocked))
                if self.name is None or self._post("result", (result, False, None), unless_taken=True):
                    return self._receive(result, False, None, children)
            waiting.pause(FAN_IN * (self.rank + 1) if awaited else self.size)

    def _list_ranks_in_barrier(self, ranks: list[int], since: float) -> list[int]:
        """Return those of `ranks` that can never report, since their barrier cannot end while this rank waits here."""
        if not self.has_met or time.monotonic() - since < _BARRIER_GRACE_SECONDS:
            return []
        return [rank for rank in ranks if self.store.beat_of(self._get_barrier_key(rank), self._seconds) != _ABSENT]

    def _check_the_name(self) -> None:
        if not self.has_met and self.rank:
            announced = self.store.read(_ANNOUNCEMENT, self._seconds)
            if announced is not None and announced.decode() != self.name:
                self.name, self._number = announced.decode(), 0
                raise _Renamed

    def _publish(
        self, conclusion: tuple[Any, dict[int, Any]], identity: Any, children: dict[int, Any]
    ) -> tuple[Any, Any] | None:
        """None if another rank has given up meanwhile."""
        result, messages = conclusion
        self._remove_results()  # every rank has reported again, so it has read them
        if not self.has_met:
            self.store.remove(_ANNOUNCEMENT, self._seconds)
            if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
                self.store.remove_all_but(str(self.name), self._seconds)
        for rank in messages.keys() - {0}:
            self._post(f"to/{rank}", messages[rank])
        if not self._post("result", (result, bool(messages.keys() - {0}), identity), unless_taken=True):
            return None
        return self._receive(result, False, identity, children)[0], messages.get(0)

    def _receive(self, result: Any, has_messages: bool, leader: Any, children: dict[int, Any]) -> tuple[Any, Any]:
        if leader is not None:
            self._processes |= processes_on_this_machine(children | ({0: leader} if self.rank else {}))
            self.has_met = True
        if isinstance(result, Missing):
            self.store.remove(self._key(f"from/{self.rank}"), self._seconds)
        if not self.rank:
            self._results_to_remove.append(self._key("result"))
        return result, self._read(f"to/{self.rank}", remove=True) if has_messages else None

    def _depart(self) -> None:
        """The result stands whatever happens here."""
        key, seconds = self._key("read"), min(self._seconds, _LONGEST_DEPARTURE_SECONDS)
        with suppress(LostRankCheckpointError):
            if self.rank:
                self.store.count(key, 1, seconds)
                return
            waiting, deadline = Watch(self._beat_of, self._processes, seconds, 0), time.monotonic() + seconds
            while self.store.count(key, 0, seconds) < self.size - 1:
                # Ranks exit as they please once they have counted themselves, so a dead one only shortens the wait.
                deadline = min(deadline, time.monotonic() + 1) if waiting.dead(self._processes) else deadline
                if time.monotonic() > deadline:
                    self._results_to_remove.append(key)
                    return
                waiting.pause()
            self.store.remove(key, seconds)
            self._remove_results()

    def _remove_results(self) -> None:
        while self._results_to_remove:
            key = self._results_to_remove.pop()
            if key.endswith("result"):
                self.store.read(key, self._seconds, remove=True)
            else:
                self.store.remove(key, self._seconds)

    def _key(self, name: str) -> str:
        return f"{self.name}/{self._number}/{name}"

    def _beat_key(self, rank: int) -> str:
        return f"{self.name}/beat/{rank}"

    def _get_barrier_key(self, rank: int) -> str:
        return f"{self.name}/in_barrier/{rank}"

    def _beat_of(self, rank: int) -> bytes:
        return self.store.beat_of(self._beat_key(rank), self._seconds)

    def _post(self, name: str, value: Any, *, unless_taken: bool = False) -> bool:
        return self.store.post(self._key(name), pickle.dumps(value), self._seconds, unless_taken=unless_taken)

    def _read(self, name: str, *, remove: bool = False) -> Any:
        value = self.store.read(self._key(name), self._seconds, remove=remove)
        return None if value is None else pickle.loads(value)
