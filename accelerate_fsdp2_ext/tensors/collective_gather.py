"""Planning a gather over collectives, in which exactly one rank must contribute each element."""

import functools
import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

import torch

from ..errors import CheckpointError, some
from ..ranks import Ranks
from . import collectives
from .chunks import Chunks, ChunkSpec, Dims, LocalChunk, Region, specs_of

# The dtype of every key, and the key and offsets of each chunk that one rank must not contribute.
type _Assignment = tuple[dict[str, torch.dtype], set[tuple[str, Dims]]]


class CollectiveGather:
    """The transport of a `Gathering` on accelerators. Creating one is a collective."""

    def __init__(
        self,
        ranks: Ranks,
        irregular_chunks: Chunks,
        regular_dtypes: Mapping[str, torch.dtype],
        shapes: Mapping[str, Dims],
        private_keys: Collection[str],
    ) -> None:
        self._ranks = ranks
        self._private_keys = private_keys
        shared_chunks = {key: chunks for key, chunks in irregular_chunks.items() if key not in private_keys}
        assign_sources = functools.partial(_assign_sources, shapes)
        irregular_dtypes, self._duplicates = ranks.consult_privately(specs_of(shared_chunks), assign_sources)
        self._dtypes = {**regular_dtypes, **irregular_dtypes}

    def fill(self, regions: Mapping[int, Sequence[Region]], local_chunks: Chunks, into: Sequence[torch.Tensor]) -> None:
        """Assemble each root's `regions` in its tensors `into`. A collective."""
        sources = {
            key: [chunk for chunk in chunks if (key, chunk.offsets) not in self._duplicates]
            for key, chunks in local_chunks.items()
        }
        destinations: dict[str, list[LocalChunk]] = {}
        private_regions = []
        for region, tensor in zip(regions.get(self._ranks.rank, ()), into, strict=True):
            destinations.setdefault(region.key, []).append(LocalChunk(region.offsets, tensor))
            if region.key in self._private_keys:
                private_regions.append((region, tensor.dtype))
        roots_by_request: dict[tuple[Region, ...], list[int]] = {}
        for root in sorted(regions):
            request = tuple(
                region for region in regions[root] if region.key not in self._private_keys and 0 not in region.sizes
            )
            roots_by_request.setdefault(request, []).append(root)
        shared_regions = {
            tuple(roots): [(region, self._dtypes[region.key]) for region in request]
            for request, roots in roots_by_request.items()
        }
        collectives.gather_regions(self._ranks, shared_regions, sources, destinations)
        if private_regions:
            collectives.copy_regions(private_regions, sources, destinations)


def _assign_sources(shapes: Mapping[str, Dims], specs: Mapping[int, list[ChunkSpec]]) -> dict[int, _Assignment]:
    """Return for each rank the dtype of every key, and the key and offsets of its chunks that a lower rank holds too.

    Replicas on separate disks are such duplicates. Their values may differ, so only one may contribute to a sum.
    """
    dtypes: dict[str, torch.dtype] = {}
    seen: set[tuple[str, Dims, Dims]] = set()
    element_counts: Counter[str] = Counter()
    duplicates: dict[int, set[tuple[str, Dims]]] = {}
    for rank, rank_specs in specs.items():
        for key, offsets, sizes, dtype in rank_specs:
            dtypes.setdefault(key, dtype)
            if (key, offsets, sizes) in seen:
                duplicates.setdefault(rank, set()).add((key, offsets))
            else:
                seen.add((key, offsets, sizes))
                element_counts[key] += math.prod(sizes)
    invalid_keys = [key for key, count in element_counts.items() if count != math.prod(shapes[key])]
    if invalid_keys:
        raise CheckpointError(
            f"The ranks' shards of {some(invalid_keys)} overlap or leave gaps. Shard every replica in the same way."
        )
    default_result: _Assignment = (dtypes, set())
    return {rank: (dtypes, duplicates[rank]) if rank in duplicates else default_result for rank in specs}
