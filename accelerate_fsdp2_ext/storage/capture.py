"""A state dict as one rank sees it at the moment of a save: its catalog, and the shards that this rank must write."""

import sys
import zlib
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from .. import device
from ..compat import StridedShard, identity, local_tensor, spec_of
from ..errors import CheckpointError
from ..format import values
from ..format.manifest import Catalog, TensorInfo
from ..format.values import DTYPE_NAMES, RankBound, TensorRef
from ..tensors.checkpointable import get_global_shape, is_checkpointable
from ..tensors.chunks import (
    Dims,
    LocalChunk,
    distributed,
    is_ordinary,
    is_sharded,
    local_chunks,
    local_data,
    members_of,
    own_boxes,
    replicas,
    with_memory,
)
from ..tensors.host import SplitCopy
from ..tensors.summaries import first_non_finite


@dataclass
class CapturedState:
    catalog: Catalog
    # The offsets of each tensor's shards, and all their data in the same order.
    offsets: dict[str, list[Dims]] = field(default_factory=dict)
    data: list[Any] = field(default_factory=list)
    # Further keys of a tensor that the state holds more than once, with the first key of each.
    aliases: dict[str, str] = field(default_factory=dict)
    # The other ranks that write replicas of this rank's shards.
    borrowed: set[int] = field(default_factory=set)
    # Whether any tensor describes its own chunks, which need not add up.
    has_own_chunks: bool = False
    # The ranks of those of this rank's meshes that leave some ranks out.
    submesh_ranks: set[int] = field(default_factory=set)
    # The keys of the weights that train.
    trained: set[str] = field(default_factory=set)
    # The keys of the tensors in which infinity is intended.
    infinite_keys: set[str] = field(default_factory=set)

    def refuse_freed_tensors(self) -> None:
        """`with_memory`, for all of the data in one pass."""
        sizes = list(map(torch.UntypedStorage.nbytes, map(torch.Tensor.untyped_storage, self.data)))
        if 0 in sizes:
            with_memory(self.data[sizes.index(0)], self._keys()[sizes.index(0)])

    def _keys(self) -> list[str]:
        """That of each item of the data."""
        return [key for key, offsets in self.offsets.items() for _ in offsets]

    def nbytes(self, keys: Container[str] | None = None) -> int:
        chosen = (each for key, each in zip(self._keys(), self.data, strict=True) if keys is None or key in keys)
        return sum(each.numel() * each.dtype.itemsize for each in chosen)

    def first_non_finite(self, keys: Container[str] | None = None) -> tuple[int, str] | None:
        """Its place in the catalog and its key, going by what this rank writes."""
        pieces = [
            (key, piece)
            for key, each in zip(self._keys(), self.data, strict=True)
            if keys is None or key in keys
            for piece in (each.pieces if isinstance(each, SplitCopy) else [each])
        ]
        infinite_indices = {index for index, (key, _) in enumerate(pieces) if key in self.infinite_keys}
        if (found := first_non_finite([piece for _, piece in pieces], infinite_indices)) is None:
            return None
        return list(self.catalog.tensors).index(key := pieces[found][0]), key

    def counts(self) -> list[int]:
        """How many elements of each of the catalog's tensors this rank writes."""
        data = iter(self.data)
        counts = {key: sum(next(data).numel() for _ in offsets) for key, offsets in self.offsets.items()}
        return [counts.get(self.aliases.get(key, key), 0) for key in self.catalog.tensors]

    def chunks(self) -> tuple[dict[str, list[LocalChunk]], dict[str, list[LocalChunk]]]:
        """Those of sharded tensors, and those of plain ones, which other ranks may or may not hold alike."""
        sharded: dict[str, list[LocalChunk]] = {}
        plain: dict[str, list[LocalChunk]] = {}
        data = iter(self.data)
        for key, offsets in self.offsets.items():
            kind = plain if self.catalog.tensors[key].is_plain else sharded
            kind[key] = [LocalChunk(each, next(data)) for each in offsets]
        return sharded, plain


@dataclass(frozen=True, slots=True)
class _Sharding:
    """What follows from a DTensor's spec, which all of a parameter's moments have in common."""

    dtype: torch.dtype
    info: TensorInfo
    holders: list[int]
    is_partial: bool
    # This rank's boxes: the offsets of each, and the sizes if there is just one.
    offsets: list[Dims]
    sizes: Dims | None


def capture(
    state: dict[str, Any], rank: int, neighbours: tuple[int, ...], infinite_tensors: Iterable[torch.Tensor] = ()
) -> CapturedState:
    """Involves no other rank. A replicated shard is written by one of `neighbours`, the ranks that share our disk."""
    walk = _Walk(rank, frozenset(neighbours))
    walk.result.catalog.tree = values.encode(state, walk.store)
    walk.result.infinite_keys = set(filter(None, map(walk.get_key, infinite_tensors)))
    return walk.result


class _Walk:
    """Training waits for this once a tensor, so the common kinds take as few steps as they can."""

    def __init__(self, rank: int, neighbours: frozenset[int]) -> None:
        self.result = CapturedState(Catalog({}, None, []))
        self._rank, self._neighbours = rank, neighbours
        self._infos = self.result.catalog.tensors
        self._first_keys: dict[int, str] = {}
        self._seen: list[torch.Tensor] = []  # kept alive, so that their identities and their specs' stay their own
        self._by_spec: dict[int, _Sharding] = {}
        self._by_value: dict[Any, _Sharding] = {}

    def store(self, key: str, tensor: Any) -> TensorRef | RankBound:
        result, infos = self.result, self._infos
        if key in infos:
            raise CheckpointError(f"Cannot save {key}: two entries have that name once their keys are joined.")
        # A subclass's attributes take several times as long to read as a bare tensor's.
        local = local_tensor(tensor) if isinstance(tensor, DTensor) else tensor
        if local.is_meta or local.layout is not torch.strided:
            raise CheckpointError(f"Cannot save {key}: it is on the meta device, or is sharded and sparse.")
        self._seen.append(tensor)
        if isinstance(tensor, torch.nn.Parameter) and tensor.requires_grad:
            result.trained.add(key)
        is_simple = (type(tensor) is torch.Tensor and not is_checkpointable(tensor)) or is_ordinary(tensor)
        sharding = None if local is tensor else self._sharding(tensor, (local if is_simple else tensor).dtype)
        if (not is_simple or (sharding and sharding.is_partial)) and (parts := take_apart(tensor)):
            result.catalog.bound.append(key)
            return parts
        if not is_simple and is_sharded(local):
            result.has_own_chunks = True
        if (first := self._first_keys.setdefault(identity(tensor), key)) != key:
            result.aliases[key], infos[key] = first, infos[first]
        elif sharding is None:
            layout = "?" if not is_simple and is_sharded(tensor) else "cpu" if device.is_on_host(tensor) else "device"
            infos[key] = TensorInfo(DTYPE_NAMES[tensor.dtype], get_global_shape(tensor), layout)
            self._add_chunks(key, tensor)
        else:
            infos[key], holders = sharding.info, sharding.holders
            # Every holder makes the same choice, and different keys spread over them.
            writer = holders[zlib.crc32(key.encode()) % len(holders)] if len(holders) > 1 else self._rank
            if writer != self._rank:
                result.borrowed.add(writer)
            elif is_simple and local.shape == sharding.sizes and not local.requires_grad:
                result.offsets[key] = sharding.offsets
                result.data.append(local)
            else:
                self._add_chunks(key, tensor)
        return TensorRef(key)

    def get_key(self, tensor: torch.Tensor) -> str | None:
        """Return the key under which `tensor` is written, if the state contains it."""
        return self._first_keys.get(identity(tensor))

    def _add_chunks(self, key: str, tensor: torch.Tensor) -> None:
        offsets = self.result.offsets[key] = []
        for chunk in local_chunks(tensor, key):
            offsets.append(chunk.offsets)
            self.result.data.append(chunk.data)

    def _sharding(self, tensor: DTensor, dtype: torch.dtype) -> _Sharding:
        spec = spec_of(tensor)
        sharding = self._by_spec.get(address := identity(spec))
        if sharding is None or sharding.dtype is not dtype:
            mesh, placements, shape, _ = described = spec.mesh, spec.placements, tensor.shape, dtype
            if (sharding := self._by_value.get(described)) is None:
                is_partial = any(placement.is_partial() for placement in placements)
                info = TensorInfo(DTYPE_NAMES[dtype], tuple(shape), describe_placements(placements))
                holders = [each for each in replicas(mesh, placements) if each in self._neighbours]
                if len(members := members_of(mesh)) < len(self._neighbours):
                    self.result.submesh_ranks |= members
                _, held = own_boxes(shape, mesh, placements)
                offsets, sizes = [box.offsets for box in held], held[0].sizes if len(held) == 1 else None
                sharding = self._by_value[described] = _Sharding(dtype, info, holders, is_partial, offsets, sizes)
            self._by_spec[address] = sharding
        return sharding


# Tensors that cannot be cut into boxes: block-quantized subclasses, and DTensors with a pending reduction


def describe_placements(placements: tuple[Any, ...]) -> str:
    def describe(placement: Any) -> str:
        if isinstance(placement, StridedShard):
            return f"S{placement.dim}/{placement.split_factor}"
        if placement.is_partial():
            return f"P{placement.reduce_op}"
        return "R" if placement.is_replicate() else f"S{placement.dim}"

    return ",".join(map(describe, placements))


def parse_placements(text: str) -> list[Placement]:
    def parse(word: str) -> Placement:
        dim, _, factor = word[1:].partition("/")
        if word[0] == "S":
            return StridedShard(int(dim), split_factor=int(factor)) if factor else Shard(int(dim))
        return Partial(word[1:]) if word[0] == "P" else Replicate()

    return [parse(word) for word in text.split(",")]


def take_apart(tensor: torch.Tensor) -> RankBound | None:
    """The parts of a rank-bound tensor. None for an ordinary one."""
    local: Any = local_data(tensor)
    opaque = hasattr(local, "__tensor_flatten__") and not is_sharded(local)
    if isinstance(tensor, DTensor) and (opaque or any(placement.is_partial() for placement in tensor.placements)):
        placements = describe_placements(tensor.placements)
        return RankBound({"shape": tuple(tensor.shape), "placements": placements, "local": local})
    if not opaque:
        return None
    names, context = local.__tensor_flatten__()
    inner = {name: getattr(local, name) for name in names}
    kind = (type(local).__module__, type(local).__name__)
    return RankBound({"shape": tuple(local.shape), "class": kind, "context": context, "inner": inner})


def put_together(fields: dict[str, Any], like: torch.Tensor | None) -> torch.Tensor:
    """The inverse of `take_apart`, once the fields hold tensors again. `like` supplies the mesh."""
    shape = torch.Size(fields["shape"])
    if "local" in fields:
        if not isinstance(like, DTensor):
            raise CheckpointError("The checkpoint holds rank-bound state for a tensor that is not sharded now.")
        placements = parse_placements(fields["placements"])
        follows = shape == like.shape and not any(placement.is_partial() for placement in placements)
        if len(placements) != like.device_mesh.ndim or (follows and tuple(placements) != like.placements):
            raise CheckpointError(
                "The checkpoint holds state that cannot be resharded, for a tensor that is sharded otherwise now. "
                "Resume with the layout that saved it, or leave the optimizer out with FSDP2_EXT_LOAD_OPTIMIZER=0."
            )
        return distributed(fields["local"], shape, like.device_mesh, placements)
    # A checkpoint may name a tensor class that is already imported, and nothing else.
    module, name = fields["class"]
    kind: Any = vars(sys.modules[module]).get(name) if module in sys.modules else None
    if not (isinstance(kind, type) and issubclass(kind, torch.Tensor)):
        raise CheckpointError(f"The checkpoint holds tensors of class {module}.{name}. Import it before loading.")
    stride = torch.empty(shape, device="meta").stride()
    return kind.__tensor_unflatten__(fields["inner"], fields["context"], shape, stride)  # type: ignore[attr-defined]
