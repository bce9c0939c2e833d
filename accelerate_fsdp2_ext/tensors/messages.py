"""Pieces of tensors as point-to-point messages between CPU ranks, in bounded memory. For the main thread only.

Messages match by their order. Both ends of a pair therefore cut the same list of pieces into the same messages, and put
each into the same round. A rank posts one group for each round in which it has a message, and all ranks go through the
rounds in one order. Accelerators use `collectives.py` instead.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import torch
import torch.distributed as dist

from .. import device, settings
from ..ranks import Ranks, heartbeat
from .host import blocks, carve, is_plain_memory

_MESSAGE_BYTES = (2**16, 2**23)  # the bounds of the usual size
# From this size on, packing a piece into a shared message costs more than a message of its own.
_MIN_UNPACKED_BYTES = 2**20

# Memory to send or fill, and the dtype in which it travels.
Piece = tuple[torch.Tensor, torch.dtype]
# A sender and a receiver.
Pair = tuple[int, int]


@dataclass
class Message:
    """Each piece with its first byte in the message."""

    pieces: list[tuple[int, torch.Tensor, torch.dtype]] = field(default_factory=list)
    nbytes: int = 0

    def add(self, data: torch.Tensor, dtype: torch.dtype) -> "Message":
        start = -(-self.nbytes // dtype.itemsize) * dtype.itemsize
        self.pieces.append((start, data, dtype))
        self.nbytes = start + data.numel() * dtype.itemsize
        return self

    def own_bytes(self) -> torch.Tensor | None:
        """The memory of the one piece, if it can go on the wire as it is."""
        _, data, dtype = self.pieces[0]
        fits = len(self.pieces) == 1 and data.numel() > 1 and data.dtype == dtype and is_plain_memory(data)
        return data.view(-1).view(torch.uint8) if fits else None

    def packed(self) -> torch.Tensor:
        if (own := self.own_bytes()) is not None:
            return own
        wire = torch.empty(self.nbytes, dtype=torch.uint8, device=device.HOST)
        for start, data, dtype in self.pieces:
            carve(wire, start, dtype, data.shape).copy_(data)
        return wire

    def unpack(self, wire: torch.Tensor) -> None:
        for start, data, dtype in self.pieces:
            data.copy_(carve(wire, start, dtype, data.shape))


def _message_bytes(budget: int) -> int:
    least, most = _MESSAGE_BYTES
    return min(max(budget // 8, least), most)


def cut(pieces: Iterable[Piece], budget: int) -> Iterator[Message]:
    """A large piece is a message of its own, and small ones share one. What is left over joins the last message."""
    limit, shared = _message_bytes(budget), Message()
    ready: list[Message] = []
    for data, dtype in pieces:
        for block in blocks(data, limit // dtype.itemsize):
            if block.numel() * dtype.itemsize >= min(limit // 2, _MIN_UNPACKED_BYTES):
                ready.append(Message().add(block, dtype))
            elif shared.add(block, dtype).nbytes >= limit // 2:
                ready.append(shared)
                shared = Message()
            if len(ready) > 1:
                yield ready.pop(0)
    last = ready[0] if ready else Message()
    for _, data, dtype in shared.pieces:
        last.add(data, dtype)
    if last.pieces:
        yield last


def rounds(pairs: Mapping[Pair, Iterable[Piece]], size: int, budget: int) -> Iterator[list[tuple[Pair, Message]]]:
    """The messages of one rank's pairs, round by round.

    A message's round follows from its number within its pair and from how far the receiver is after the sender, which
    both ends know. A round spans a window of such distances, narrow enough to keep any rank within the budget.
    """
    width = max(budget // 8 // _message_bytes(budget), 1)

    def window(pair: Pair) -> int:
        sender, receiver = pair
        return (receiver - sender - 1) % size // width

    streams = {pair: cut(pairs[pair], budget) for pair in sorted(pairs, key=window)}
    while streams:
        for _, within in itertools.groupby(list(streams), window):
            messages = []
            for pair in within:
                if (message := next(streams[pair], None)) is None:
                    del streams[pair]
                else:
                    messages.append((pair, message))
            if messages:
                yield messages


class _Group:
    """One rank's messages of a round, on the wire."""

    def __init__(self, rank: int, messages: list[tuple[Pair, Message]]) -> None:
        self._arrivals = []
        operations = []
        for (sender, receiver), message in messages:
            if sender == rank:
                operations.append(dist.P2POp(dist.isend, message.packed(), receiver))
                continue
            if (wire := message.own_bytes()) is None:
                wire = torch.empty(message.nbytes, dtype=torch.uint8, device=device.HOST)
                self._arrivals.append((message, wire))
            operations.append(dist.P2POp(dist.irecv, wire, sender))
        self._operations, self._requests = operations, dist.batch_isend_irecv(operations) if operations else []

    def finish(self) -> None:
        for request in self._requests:
            request.wait()
        for message, wire in self._arrivals:
            message.unpack(wire)
        heartbeat.tick()


@torch.no_grad()
def exchange(ranks: Ranks, outgoing: Mapping[int, Iterable[Piece]], incoming: Mapping[int, Iterable[Piece]]) -> None:
    """Send and receive the pieces listed under each peer. Those under this rank itself are copied."""
    rank = ranks.rank
    budget = settings.current().memory_budget
    pairs = {(rank, peer): pieces for peer, pieces in outgoing.items() if peer != rank}
    pairs |= {(peer, rank): pieces for peer, pieces in incoming.items() if peer != rank}
    own = _own_copies(outgoing.get(rank, ()), incoming.get(rank, ()))
    # The next group is posted before the last is awaited, so that neither end waits while the other packs or unpacks.
    last = _Group(rank, [])
    remaining_bytes = 0
    for messages in rounds(pairs, ranks.size, budget):
        posted = _Group(rank, messages)
        # The local copies advance at the rate of an average peer's messages, so that they overlap with all rounds.
        remaining_bytes += sum(message.nbytes for _, message in messages) // len(pairs)
        while remaining_bytes > 0 and (nbytes := next(own, None)) is not None:
            remaining_bytes -= nbytes
        last.finish()
        last = posted
    last.finish()
    for _ in own:
        heartbeat.tick()


def _own_copies(sources: Iterable[Piece], destinations: Iterable[Piece]) -> Iterator[int]:
    """Copy one piece at each step, and yield its size in bytes."""
    for (source, _), (destination, _) in zip(sources, destinations, strict=True):
        yield destination.copy_(source).nbytes
