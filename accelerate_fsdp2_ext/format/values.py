"""Nested state as JSON that keeps its types, so that reading it back unpickles nothing.

JSON's own types stand for themselves. Anything else is an object with one key that starts with `$`.
"""

import base64
import copy
import io
import math
import pickle
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import torch

from .. import device
from ..errors import CheckpointError
from ..tensors.chunks import is_strided
from ..tensors.host import as_bytes
from .trusted_classes import allow_trusted_classes

MAX_DEPTH = 64

Json = Any
KeyPath = tuple[str | int, ...]

DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

_PLAIN = frozenset({type(None), bool, int, str})
_FACTORIES = {"list": list, "dict": dict, "set": set, "int": int, "float": float, "None": None}


class TensorRef(msgspec.Struct, frozen=True, gc=False):
    """Stands for a tensor whose bytes are stored elsewhere."""

    key: str


@dataclass(frozen=True, slots=True)
class RankBound:
    """Stands for a tensor that has meaning only on its own rank, taken apart into plain tensors and values."""

    fields: dict[str, Any]


TensorSink = Callable[[str, torch.Tensor], TensorRef | RankBound]


def key_of(path: KeyPath) -> str:
    return ".".join(map(str, path))


def is_json_object(value: Any) -> bool:
    """Whether this is a dict that is encoded as it is, key for key."""
    return type(value) is dict and all(type(name) is str and name[:1] != "$" for name in value)


def encode(value: Any, store: TensorSink | None = None, key: str | None = None, depth: int = 0) -> Json:
    """Tensors are handed to `store` with their keys. Without one they are written inline, which suits small ones."""
    kind = type(value)
    if kind in _PLAIN or (kind is float and math.isfinite(value)):
        return value
    if depth >= MAX_DEPTH:
        raise CheckpointError(f"Cannot save {key!s:.60}...: it is nested more than {MAX_DEPTH} levels deep.")
    if isinstance(value, torch.Tensor):
        if not is_strided(value):
            return _encode_leaf(value.detach().to(device.HOST), key or "")
        if store is None:
            data = as_bytes(value.detach().to(device.HOST).resolve_conj().resolve_neg().contiguous())
            return {"$tensor": [DTYPE_NAMES[value.dtype], list(value.shape), bytes(data)]}
        value = store(key or "", value)
        kind = type(value)
    if kind is TensorRef:
        return {"$ref": value.key}
    if kind is RankBound:
        return {"$bound": encode(value.fields, store, key, depth)}
    if kind is list and _PLAIN.issuperset(map(type, value)):
        return list(value)
    prefix, below = "" if key is None else f"{key}.", depth + 1
    if is_json_object(value):
        return {name: encode(item, store, prefix + name, below) for name, item in value.items()}
    if kind in (dict, OrderedDict) or (kind is defaultdict and value.default_factory in _FACTORIES.values()):
        pairs = [
            [encode(name, None, key, depth), encode(item, store, prefix + str(name), below)]
            for name, item in value.items()
        ]
        if kind is defaultdict:
            return {"$defaultdict": [getattr(value.default_factory, "__name__", "None"), pairs]}
        return {f"${kind.__name__}": pairs}
    if kind in (list, tuple, deque, set, frozenset):
        ordered = sorted(value, key=repr) if kind in (set, frozenset) else value
        items = [encode(item, store, f"{prefix}{index}", below) for index, item in enumerate(ordered)]
        if kind is deque:
            return {"$deque": [value.maxlen, items]}
        return items if kind is list else {f"${kind.__name__}": items}
    return _encode_leaf(value, key or "")


def _encode_leaf(value: Any, key: str) -> Json:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSU" and value.dtype.itemsize:
        shape = list(value.shape) if isinstance(value, np.ndarray) else None
        return {"$numpy": [value.dtype.str, shape, value.tobytes()]}
    kind = type(value)
    if kind in (float, complex):
        return {f"${kind.__name__}": repr(value)}
    if kind is bytes:
        return {"$bytes": value}
    if kind is io.BytesIO:
        return {"$BytesIO": value.getvalue()}
    if kind is torch.dtype:
        return {"$dtype": DTYPE_NAMES[value]}
    if kind is torch.device:
        return {"$device": str(value)}
    if kind is torch.Size:
        return {"$Size": list(value)}
    # What is left must pass torch's allow-list, now rather than at the resume.
    buffer = io.BytesIO()
    try:
        torch.save(value, buffer)
        _load_allowed(buffer.getvalue())
    except (pickle.PickleError, TypeError, AttributeError, CheckpointError) as error:
        raise CheckpointError(
            f"Cannot save {key}: a {kind.__qualname__} is neither a tensor nor a plain value. Store it as "
            "tensors, numbers, strings and containers, or allow its class with torch.serialization.add_safe_globals."
        ) from error
    return {"$allowed": buffer.getvalue()}


def decode(node: Json, depth: int = 0) -> Any:
    """The inverse of `encode`, with stand-ins for the tensors that were stored. Raises ValueError on nonsense."""
    try:
        return _decode(node, depth)
    except (TypeError, KeyError, OverflowError, RuntimeError) as error:
        if isinstance(error, CheckpointError):
            raise
        raise ValueError(f"malformed value: {error!r}") from error


def _decode(node: Json, depth: int) -> Any:
    kind = type(node)
    if kind is not dict and kind is not list:
        return node
    if depth > MAX_DEPTH:
        raise ValueError(f"values are nested more than {MAX_DEPTH} levels deep")
    if kind is list:
        return [_decode(item, depth + 1) for item in node]
    tag = next(iter(node), "")
    if tag == "$ref":
        return TensorRef(str(node[tag]))
    if tag[:1] != "$":
        return {key: _decode(item, depth + 1) for key, item in node.items()}
    return _decode_tagged(tag, node[tag], depth)


def _decode_tagged(tag: str, body: Json, depth: int) -> Any:
    def pairs(items: Json) -> Iterator[tuple[Any, Any]]:
        return ((_decode(key, depth + 1), _decode(item, depth + 1)) for key, item in items)

    match tag:
        case "$bound":
            return RankBound(dict(_decode(body, depth + 1)))
        case "$dict":
            return dict(pairs(body))
        case "$OrderedDict":
            return OrderedDict(pairs(body))
        case "$defaultdict":
            factory, items = body
            return defaultdict(_FACTORIES[factory], pairs(items))
        case "$deque":
            maxlen, items = body
            return deque(_decode(list(items), depth), maxlen)
        case "$tuple" | "$set" | "$frozenset":
            return {"$tuple": tuple, "$set": set, "$frozenset": frozenset}[tag](_decode(list(body), depth))
    return _LEAVES[tag](body)


def _decode_tensor(body: Json) -> torch.Tensor:
    dtype, shape, text = body
    data = bytearray(_to_bytes(text))
    flat = (
        torch.frombuffer(data, dtype=DTYPES[dtype]) if data else torch.empty(0, dtype=DTYPES[dtype], device=device.HOST)
    )
    return flat.reshape(shape)


def _decode_numpy(body: Json) -> Any:
    dtype, shape, text = body
    flat = np.frombuffer(_to_bytes(text), dtype=str(dtype))
    return flat.reshape(())[()] if shape is None else flat.reshape(shape).copy()


def _load_allowed(data: bytes) -> Any:
    try:
        with allow_trusted_classes():
            return torch.load(io.BytesIO(data), weights_only=True)
    except pickle.UnpicklingError as error:
        raise CheckpointError(
            "The checkpoint holds an object whose class is not allowed in this process. If you trust it, pass the "
            f"class to torch.serialization.add_safe_globals. {error}"
        ) from error


def _to_bytes(data: str | bytes) -> bytes:
    """JSON has bytes in base64."""
    return data if isinstance(data, bytes) else base64.b64decode(data)


_LEAVES: dict[str, Callable[[Json], Any]] = {
    "$tensor": _decode_tensor,
    "$numpy": _decode_numpy,
    "$int": int,
    "$float": float,
    "$complex": complex,
    "$bytes": _to_bytes,
    "$BytesIO": lambda text: io.BytesIO(_to_bytes(text)),
    "$dtype": DTYPES.__getitem__,
    "$device": torch.device,
    "$Size": torch.Size,
    "$allowed": lambda text: _load_allowed(_to_bytes(text)),
}


# Walking nested state in which `TensorRef` and `RankBound` stand for the tensors


_SEQUENCES = (list, tuple, deque)
_TENSORS = (TensorRef, RankBound)
_STRUCTURES = (*_TENSORS, dict)


def leaves(tree: Any) -> list[tuple[KeyPath, Any]]:
    """The items as DCP counts them: a sequence of plain values is one item."""
    found: list[tuple[KeyPath, Any]] = []
    _add_leaves(found, tree, ())
    return found


def _add_leaves(found: list[tuple[KeyPath, Any]], tree: Any, path: KeyPath) -> None:
    if isinstance(tree, RankBound):
        tree = tree.fields
    if isinstance(tree, dict):
        for key, item in tree.items():
            if type(item) is TensorRef:  # as nearly all are
                found.append(((*path, str(key)), item))
            else:
                _add_leaves(found, item, (*path, str(key)))
    elif type(tree) in _SEQUENCES and _has_structure(tree):
        for index, item in enumerate(tree):
            _add_leaves(found, item, (*path, index))
    else:
        found.append((path, tree))


def _has_structure(items: Any) -> bool:
    return any(isinstance(item, _STRUCTURES) or (type(item) in _SEQUENCES and _has_structure(item)) for item in items)


def substitute(tree: Any, replace: Callable[[Any], Any], kinds: type | tuple[type, ...] = _TENSORS) -> Any:
    """A copy of the tree's containers, with `replace(leaf)` for each leaf of the given kinds."""
    if isinstance(tree, kinds):
        return replace(tree)
    if isinstance(tree, dict):
        rebuilt = copy.copy(tree)
        for key, item in tree.items():
            rebuilt[key] = substitute(item, replace, kinds)
        return rebuilt
    if type(tree) in _SEQUENCES:
        items = [substitute(item, replace, kinds) for item in tree]
        return deque(items, tree.maxlen) if isinstance(tree, deque) else type(tree)(items)
    return tree


def merge(first: Any, second: Any) -> Any:
    """Two ranks' trees as one: the keys of both, and the first one's value where they meet."""
    if not (isinstance(first, dict) and isinstance(second, dict)):
        return first
    merged = copy.copy(first)
    for key, item in second.items():
        merged[key] = merge(first[key], item) if key in first else item
    return merged
