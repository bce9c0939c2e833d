"""Moving chunks between ranks: scattering whole tensors from the leader, and gathering regions on some ranks."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import xxhash
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from .. import device
from ..errors import CheckpointError, some
from ..ranks import Ranks
from . import collectives
from .chunks import (
    Chunks,
    ChunkSpec,
    Dims,
    LocalChunk,
    Region,
    boxes,
    chunks_to_send,
    is_sharded,
    local_data,
    members_of,
    narrow,
    overlap,
    part_of,
    specs_of,
)
from .collective_gather import CollectiveGather
from .host import SplitCopy
from .messages import Piece, exchange

# A chunk on some rank: that rank, and the chunk's offsets and sizes.
_RemoteChunk = tuple[int, Dims, Dims]


def _uses_collectives() -> bool:
    """Return whether the process group is an accelerator's, where point-to-point connections would keep memory."""
    return not device.is_host(device.training_device())


# Scatter


class Route(NamedTuple):
    """How some of a rank's chunks, given by their numbers, reach it, and to whom it passes them on at which step."""

    numbers: list[int]
    step: int
    source: int
    onward: dict[int, int]


def broadcast(ranks: Ranks, full_tensors: Mapping[str, torch.Tensor], destinations: Chunks) -> None:
    """Fill every rank's `destinations` from rank 0's `full_tensors`, with no point-to-point message. A collective."""

    def list_regions(requests: dict[int, list[tuple[str, torch.dtype]]]) -> list[collectives.TypedRegion]:
        distinct_requests = {id(request): request for request in requests.values()}
        requested = dict.fromkeys(itertools.chain(*distinct_requests.values()))
        return [(Region.whole(key, tuple(full_tensors[key].shape)), dtype) for key, dtype in requested]

    request = [(key, chunks[0].data.dtype) for key, chunks in destinations.items() if chunks]
    regions = ranks.consult(request, list_regions)
    sources = {key: [LocalChunk((0,) * tensor.ndim, tensor)] for key, tensor in full_tensors.items() if ranks.leads}
    collectives.broadcast_regions(ranks, regions, sources, destinations)


def scatter(ranks: Ranks, wholes: Mapping[str, torch.Tensor], wanted: Chunks) -> None:
    """Fill every rank's `wanted` chunks from the leader's `wholes`. The leader casts, and sends each chunk once."""
    if _uses_collectives():
        broadcast(ranks, wholes, wanted)
        return
    specs: dict[int, list[ChunkSpec]] = {}
    everyones: dict[int, list[Route]] = {}

    def plan(found: dict[int, list[ChunkSpec]]) -> dict[int, list[Route]]:
        specs.update(found)
        everyones.update(routes(found))
        return everyones

    own = ranks.consult_privately(specs_of(wanted), plan)
    pieces = [(chunk.data, chunk.data.dtype) for chunks in wanted.values() for chunk in chunks]

    def from_wholes(rank: int) -> Iterator[Piece]:
        # Cut as they are sent: all at once would be a view for every rank and tensor.
        numbers = (number for route in everyones[rank] if route.step == 0 for number in route.numbers)
        for key, offsets, sizes, dtype in map(specs[rank].__getitem__, numbers):
            yield narrow(wholes[key], offsets, sizes), dtype

    for step in sorted({0, *(step for route in own for step in (route.step, *route.onward))}):
        outgoing: dict[int, list[Piece]] = {}
        incoming: dict[int, list[Piece]] = {}
        for route in own:
            if route.step == step:
                incoming.setdefault(route.source, []).extend(pieces[number] for number in route.numbers)
            elif step in route.onward:
                outgoing.setdefault(route.onward[step], []).extend(pieces[number] for number in route.numbers)
        exchange(ranks, {rank: from_wholes(rank) for rank in everyones} if ranks.leads else outgoing, incoming)


def routes(specs: Mapping[int, list[ChunkSpec]]) -> dict[int, list[Route]]:
    """The leader sends a chunk to the first other rank that wants it. At each further step, its holders double."""
    alike: dict[int, list[int]] = {}
    for rank, listed in specs.items():
        alike.setdefault(id(listed), []).append(rank)
    receivers: dict[ChunkSpec, dict[int, list[int]]] = {}
    for first, *_ in alike.values():
        for number, chunk in enumerate(specs[first]):
            receivers.setdefault(chunk, {}).setdefault(first, []).append(number)
    shared: dict[tuple[int, ...], dict[int, list[int]]] = {}
    for numbers in receivers.values():
        group = shared.setdefault(tuple(numbers), {first: [] for first in numbers})
        for first, (number,) in numbers.items():
            group[first].append(number)

    found: dict[int, list[Route]] = {rank: [] for rank in specs}
    for group in shared.values():
        holders = {rank: numbers for first, numbers in group.items() for rank in alike[id(specs[first])]}
        if 0 in holders:
            found[0].append(Route(holders.pop(0), 0, 0, {}))
        chain = sorted(holders)
        for place, rank in enumerate(chain):
            step = place.bit_length()
            source = chain[place - (1 << (step - 1))] if place else 0
            later = range(step, (len(chain) - place - 1).bit_length())
            onward = {each + 1: chain[place + (1 << each)] for each in later}
            found[rank].append(Route(holders[rank], step, source, onward))
    return found


# Gather. The ranks that receive are the roots.


class DifferentTensorsError(CheckpointError):
    """Every rank raises this, before anything is sent."""


class Gathering:
    """Making one is a collective. After that, no rank may fail or fall out of step until the last `fill`."""

    def __init__(
        self,
        ranks: Ranks,
        wanted: Mapping[int, Collection[str]],
        held: Chunks,
        shapes: Mapping[str, Dims],
        private: Iterable[str] = (),
        regular: Mapping[str, DTensor] | None = None,
        plan: object = None,
    ) -> None:
        """`wanted` has the keys that each root will ask for. It takes those in `private` from itself alone.

        The ranks tell a root which chunks they hold, except those of `regular` tensors, which it works out. They
        make sure that they have the same `plan`.
        """
        self._ranks, self._roots, self._held, self._private = ranks, list(wanted), held, set(private)
        self._regular = regular or {}
        irregular = {key: chunks for key, chunks in held.items() if key not in self._regular}
        # Only a root that receives point-to-point messages must know where the chunks are.
        requests = {} if _uses_collectives() else wanted
        for_roots = {
            root: specs_of({key: irregular[key] for key in keys if key in irregular and self._goes_to(root, key)})
            for root, keys in requests.items()
        }
        counts = [sum(chunk.data.numel() for chunk in held.get(key, ())) for key in shapes]
        forms = [(key, each.dtype, each.placements, each.device_mesh.shape) for key, each in self._regular.items()]
        everyones, received = ranks.exchange(
            (counts, xxhash.xxh3_64_hexdigest(repr((shapes, forms, plan)).encode())),
            {root: each for root, each in for_roots.items() if each},
        )
        _require_whole(shapes, everyones)
        self._remote: dict[str, list[_RemoteChunk]] = {}
        self._dtypes = {(rank, key): dtype for rank, specs in received.items() for key, _, _, dtype in specs}
        for rank, specs in received.items():
            for key, offsets, sizes, _ in specs:
                self._remote.setdefault(key, []).append((rank, offsets, sizes))
        self._collective_gather: CollectiveGather | None = None
        if _uses_collectives():
            irregular_chunks = {key: irregular[key] for key in shapes if key in irregular}
            regular_dtypes = {key: tensor.dtype for key, tensor in self._regular.items()}
            self._collective_gather = CollectiveGather(ranks, irregular_chunks, regular_dtypes, shapes, self._private)

    @classmethod
    def of(
        cls,
        ranks: Ranks,
        wanted: Mapping[int, Collection[str]],
        tensors: Mapping[str, Any],
        shapes: Mapping[str, Dims],
        plan: object = None,
    ) -> "Gathering":
        """Where several ranks or meshes have a copy of a tensor, rank 0's counts."""
        shapes = {key: shapes[key] for key in itertools.chain(*wanted.values())}
        held = {
            key: chunks_to_send(tensors[key], key, ranks.rank) for key in shapes if _counts(tensors.get(key), ranks)
        }
        regular = {key: tensors[key] for key in shapes if _is_regular(tensors.get(key), ranks.size)}
        return cls(ranks, wanted, held, shapes, regular=regular, plan=plan)

    def fill(self, regions: Mapping[int, Sequence[Region]], into: Sequence[torch.Tensor]) -> None:
        """Every rank names the same `regions` for each root. A root has a tensor for each of its own."""
        if self._collective_gather is not None:
            self._collective_gather.fill(regions, self._get_source_chunks(regions), into)
        else:
            exchange(self._ranks, self.outgoing(regions), self.incoming(regions.get(self._ranks.rank, ()), into))

    def fill_whole(self, shapes: Mapping[str, Dims], wholes: Mapping[str, torch.Tensor]) -> None:
        """The same tensors on every root."""
        regions = [Region.whole(key, shape) for key, shape in shapes.items()]
        self.fill(dict.fromkeys(self._roots, regions), [wholes[key] for key in shapes if key in wholes])

    def incoming(self, regions: Sequence[Region], into: Sequence[torch.Tensor]) -> dict[int, list[Piece]]:
        pieces: dict[int, list[Piece]] = {}
        for (key, at, extent), tensor in zip(regions, into, strict=True):
            regular = self._regular.get(key)
            for rank, offsets, sizes in self._remote.get(key, ()) if regular is None else _chunks_of(regular):
                if common := overlap(offsets, sizes, at, extent):
                    dtype = self._dtypes[rank, key] if regular is None else regular.dtype
                    pieces.setdefault(rank, []).append((part_of(tensor, at, *common), dtype))
        return pieces

    def outgoing(self, regions: Mapping[int, Sequence[Region]]) -> dict[int, list[Piece]]:
        held = self._get_source_chunks(regions)
        return {
            root: [
                (part_of(data, offsets, *common), data.dtype)
                for key, at, extent in its_regions
                if self._goes_to(root, key)
                for offsets, data in held[key]
                if (common := overlap(offsets, tuple(data.shape), at, extent))
            ]
            for root, its_regions in regions.items()
        }

    def _get_source_chunks(self, regions: Mapping[int, Sequence[Region]]) -> Chunks:
        """Return this rank's chunks of the keys in `regions`. A `SplitCopy` cannot be sliced, so it is joined."""
        return {
            key: [
                LocalChunk(offsets, data.joined() if isinstance(data, SplitCopy) else data)
                for offsets, data in self._held.get(key, ())
            ]
            for key in {region.key for root_regions in regions.values() for region in root_regions}
        }

    def _goes_to(self, root: int, key: str) -> bool:
        return root == self._ranks.rank or key not in self._private


def _require_whole(shapes: Mapping[str, Dims], everyones: Mapping[int, tuple[list[int], str]]) -> None:
    rows = {id(row): row for row in everyones.values()}  # most ranks have equal counts, and share one object
    repeats = Counter(map(id, everyones.values()))
    if len({(len(counts), forms) for counts, forms in rows.values()}) > 1:
        raise DifferentTensorsError("The ranks disagree about which tensors there are, or about how they are sharded.")
    totals = (sum(repeats[each] * row[0][number] for each, row in rows.items()) for number in range(len(shapes)))
    if short := [key for key, total in zip(shapes, totals, strict=True) if total < math.prod(shapes[key])]:
        raise CheckpointError(
            f"The ranks' shards do not add up to {some(short)}. Where rank 0 has DTensors, every rank must pass "
            "its own, and none may be on the meta device."
        )


def _counts(tensor: Any, ranks: Ranks) -> bool:
    if tensor is None or tensor.is_meta:
        return False
    return 0 in members_of(tensor.device_mesh) if isinstance(tensor, DTensor) else ranks.leads or is_sharded(tensor)


def _is_regular(tensor: Any, size: int) -> bool:
    return isinstance(tensor, DTensor) and tensor.device_mesh.size() == size and not is_sharded(local_data(tensor))


def _chunks_of(tensor: DTensor) -> list[_RemoteChunk]:
    return _first_holders(tuple(tensor.shape), tensor.device_mesh, tensor.placements)


@functools.lru_cache(maxsize=256)
def _first_holders(shape: Dims, mesh: DeviceMesh, placements: tuple[Placement, ...]) -> list[_RemoteChunk]:
    extents, members = mesh.shape, mesh.mesh.numpy()
    along = [range(1 if each.is_replicate() else size) for each, size in zip(placements, extents, strict=True)]
    return [
        (int(members[coordinate]), box.offsets, box.sizes)
        for coordinate in itertools.product(*along)
        for box in boxes(shape, extents, coordinate, placements)[1]
    ]
