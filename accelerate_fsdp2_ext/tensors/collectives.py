"""Transfers of tensor regions through ring collectives on the default process group. For the main thread only.

NCCL keeps device buffers for every pair of ranks that has exchanged a point-to-point message, until the communicator is
destroyed. Its `scatter`, `gather` and `all_to_all` are point-to-point too. `broadcast` and `reduce` use only the
group's ring, which stock's collectives connect too.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from .. import device, settings
from ..ranks import Ranks, heartbeat
from .chunks import Chunks, Region, bands, overlap, part_of
from .host import aligned, carve

_MIN_BATCH_BYTES = 2**16
_MAX_BATCH_BYTES = 2**26

# A region, and the dtype in which it is transferred.
TypedRegion = tuple[Region, torch.dtype]
# A view of the transfer buffer, and the view of a local chunk that has the same elements.
_ViewPair = tuple[torch.Tensor, torch.Tensor]


class Slot(NamedTuple):
    """The position of a region in the transfer buffer."""

    region: Region
    dtype: torch.dtype
    byte_offset: int

    @property
    def end_offset(self) -> int:
        return self.byte_offset + math.prod(self.region.sizes) * self.dtype.itemsize


def split_into_batches(regions: Iterable[TypedRegion], memory_budget: int) -> Iterator[list[Slot]]:
    """Pack `regions` into batches, each of which is one collective's payload. Large regions span several batches.

    A batch is no larger than the largest region, which stock would have on the device too.
    """
    regions = list(regions)
    largest_bytes = max((math.prod(region.sizes) * dtype.itemsize for region, dtype in regions), default=0)
    max_bytes = max(min(memory_budget // 8, largest_bytes, _MAX_BATCH_BYTES), _MIN_BATCH_BYTES)
    batch: list[Slot] = []
    for region, dtype in regions:
        if 0 in region.sizes:
            continue
        for band in bands(region, max_bytes // dtype.itemsize):
            slot = Slot(band, dtype, aligned(batch[-1].end_offset) if batch else 0)
            if slot.end_offset > max_bytes:
                yield batch
                batch = []
                slot = Slot(band, dtype, 0)
            batch.append(slot)
    if batch:
        yield batch


@torch.no_grad()
def broadcast_regions(ranks: Ranks, regions: Iterable[TypedRegion], sources: Chunks, destinations: Chunks) -> None:
    """Copy `regions` from rank 0's `sources` into every rank's `destinations`. A collective.

    Every rank passes the same `regions`. A key may occur with several dtypes; a destination receives only its own.
    """
    batches = list(split_into_batches(regions, settings.current().memory_budget))
    buffer = _TransferBuffer(batches)
    for batch in batches:
        payload = buffer.get_payload(batch)
        buffer.pack(buffer.match_chunks(batch, sources))
        if ranks.size > 1:
            dist.broadcast(payload, src=0)
        buffer.unpack(
            [(view, data) for view, data in buffer.match_chunks(batch, destinations) if view.dtype == data.dtype]
        )
    buffer.flush()


@torch.no_grad()
def gather_regions(
    ranks: Ranks, regions: Mapping[tuple[int, ...], Iterable[TypedRegion]], sources: Chunks, destinations: Chunks
) -> None:
    """Assemble regions from all ranks' `sources` in the `destinations` of the root ranks. A collective.

    Every rank passes the same `regions`, keyed by the roots that receive them. Each element must be in the `sources` of
    exactly one rank: the other ranks contribute zero bytes, so that a bytewise sum reproduces it bit for bit.
    """
    memory_budget = settings.current().memory_budget
    batches = {roots: list(split_into_batches(request, memory_budget)) for roots, request in regions.items()}
    buffer = _TransferBuffer(itertools.chain(*batches.values()))
    # Round-robin order lets the roots copy out of pinned memory concurrently.
    for round_batches in itertools.zip_longest(*batches.values()):
        for roots, batch in zip(batches, round_batches, strict=True):
            if batch is None:
                continue
            payload = buffer.get_payload(batch).zero_()
            buffer.pack(buffer.match_chunks(batch, sources))
            if ranks.size > 1:
                dist.reduce(payload, dst=roots[0])
            if len(roots) > 1:
                dist.broadcast(payload, src=roots[0])
            buffer.unpack(buffer.match_chunks(batch, destinations) if ranks.rank in roots else [])
    buffer.flush()


@torch.no_grad()
def copy_regions(regions: Iterable[TypedRegion], sources: Chunks, destinations: Chunks) -> None:
    """Copy `regions` within this rank, through bounded pinned memory."""
    gather_regions(Ranks(), {(0,): regions}, sources, destinations)


class _QueuedBatch(NamedTuple):
    """A batch whose device work is complete at `event`, and whose `downloads` are then in pinned memory."""

    event: torch.Event
    downloads: list[_ViewPair]


class _TransferBuffer:
    """The buffer on the training device that every batch passes through, with pinned staging for host tensors.

    Device work is queued on the current stream. The host packs the next batch while the previous one is in flight, and
    waits only for that batch's event, never for other streams.
    """

    def __init__(self, batches: Iterable[Sequence[Slot]]) -> None:
        nbytes = max((batch[-1].end_offset for batch in batches), default=0)
        self._memory = torch.empty(nbytes, dtype=torch.uint8, device=device.training_device())
        self._is_on_host = device.is_on_host(self._memory)
        self._has_uploads = False
        self._in_flight: _QueuedBatch | None = None

    def get_payload(self, batch: Sequence[Slot]) -> torch.Tensor:
        return self._memory[: batch[-1].end_offset]

    def match_chunks(self, batch: Sequence[Slot], chunks: Chunks) -> list[_ViewPair]:
        """Return a pair of views for each intersection of a slot with one of `chunks`."""
        pairs = []
        for (key, slot_offsets, slot_sizes), dtype, byte_offset in batch:
            for chunk_offsets, data in chunks.get(key, ()):
                common = overlap(chunk_offsets, data.shape, slot_offsets, slot_sizes)
                if common is not None:
                    view = carve(self._memory, byte_offset, dtype, torch.Size(slot_sizes))
                    pairs.append((part_of(view, slot_offsets, *common), part_of(data, chunk_offsets, *common)))
        return pairs

    def pack(self, pairs: Sequence[_ViewPair]) -> None:
        """Queue the copies from local chunks into the buffer."""
        for (view, source), staging in zip(pairs, self._allocate_staging(pairs), strict=True):
            if staging is None:
                view.copy_(source)
            else:
                device.queue_copy(view, staging.copy_(source))
                self._has_uploads = True

    def unpack(self, pairs: Sequence[_ViewPair]) -> None:
        """Queue the copies from the buffer into local chunks, and complete the previous batch."""
        downloads = []
        for (view, destination), staging in zip(pairs, self._allocate_staging(pairs), strict=True):
            if staging is None:
                destination.copy_(view)
            else:
                downloads.append((device.queue_copy(staging, view), destination))
        # A rank that only contributes device tensors pins nothing, so its host may run ahead until `flush`.
        if pairs or self._has_uploads:
            self._advance(downloads)
        heartbeat.tick()

    def flush(self) -> None:
        """Wait until every batch has reached its destinations."""
        self._advance([])
        self._complete(self._in_flight)

    def _advance(self, downloads: list[_ViewPair]) -> None:
        if not self._is_on_host:
            previous = self._in_flight
            self._in_flight = _QueuedBatch(device.event_after_copies(self._memory.device), downloads)
            self._has_uploads = False
            self._complete(previous)

    @staticmethod
    def _complete(batch: _QueuedBatch | None) -> None:
        if batch is not None:
            device.wait_for_event(batch.event)
            for staging, destination in batch.downloads:
                destination.copy_(staging)

    def _allocate_staging(self, pairs: Sequence[_ViewPair]) -> list[torch.Tensor | None]:
        """Return a pinned tensor for each pair that crosses between host and device, and None for the others."""
        byte_offsets: list[int | None] = []
        nbytes = 0
        for view, data in pairs:
            if self._is_on_host or not device.is_on_host(data):
                byte_offsets.append(None)
            else:
                byte_offset = -(-nbytes // view.itemsize) * view.itemsize
                byte_offsets.append(byte_offset)
                nbytes = byte_offset + view.nbytes
        if not nbytes:
            return [None] * len(pairs)
        pinned = device.pinned_bytes(nbytes)
        return [
            None if byte_offset is None else carve(pinned, byte_offset, view.dtype, view.shape)
            for byte_offset, (view, _) in zip(byte_offsets, pairs, strict=True)
        ]
