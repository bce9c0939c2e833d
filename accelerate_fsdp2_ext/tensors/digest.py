"""Hashing a batch without waiting for the device, and with a bounded copy to the host."""

from collections.abc import Mapping

import numpy
import torch
import xxhash

from .. import device
from .chunks import is_strided, local_data
from .host import as_bytes, blocks, carve, is_dense
from .summaries import Fingerprinter

# The device tensors of one value are copied to the host up to this total. The others are reduced on their device.
_MAX_COPIED_BYTES = 2**18
_HOST_BLOCK_BYTES = 2**20
_MAX_DEPTH = 16


class Digest:
    """A hash of the current contents of nested tensors, arrays and primitive values.

    Every byte of a tensor contributes. `skipped_types` names the types of the objects whose contents do not.
    """

    def __init__(self, value: object, fingerprinter: Fingerprinter | None = None) -> None:
        self.skipped_types: set[str] = set()
        self._fingerprinter = fingerprinter or Fingerprinter()
        self._hash = xxhash.xxh3_64()
        self._copies: list[torch.Tensor] = []
        self._copied_bytes = 0
        self._devices: set[torch.device] = set()
        self._visit(value, 0)
        self._events = [device.event_after_copies(source_device) for source_device in self._devices]

    def _visit(self, value: object, depth: int) -> None:
        if isinstance(value, torch.Tensor) and is_strided(value) and not (value.is_nested or value.is_meta):
            self._add_tensor(local_data(value).detach())
        elif isinstance(value, numpy.ndarray | numpy.generic) and not value.dtype.hasobject:
            self._hash.update(f"{value.dtype}{value.shape}".encode())
            self._hash.update(numpy.ascontiguousarray(value).reshape(-1).view(numpy.uint8).data)
        elif isinstance(value, bytes | bytearray):
            self._hash.update(f"bytes{len(value)}".encode())
            self._hash.update(value)
        elif isinstance(value, str | int | float | None):
            self._hash.update(f"{value!a},".encode())
        elif isinstance(value, Mapping) and depth < _MAX_DEPTH:
            for key in sorted(value, key=str):
                self._visit((key, value[key]), depth + 1)
        elif isinstance(value, list | tuple) and depth < _MAX_DEPTH:
            for item in value:
                self._visit(item, depth + 1)
        else:
            self.skipped_types.add(type(value).__name__)

    def _add_tensor(self, tensor: torch.Tensor) -> None:
        self._hash.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:  # its storage may not be its values
            self.skipped_types.add(type(tensor).__name__)
            return
        if not tensor.numel():
            return
        tensor = tensor.as_subclass(torch.Tensor)
        if device.is_on_host(tensor):
            for block in blocks(tensor, _HOST_BLOCK_BYTES // tensor.itemsize):
                dense_block = block if is_dense(block) else block.clone(memory_format=torch.contiguous_format)
                self._hash.update(as_bytes(dense_block))
        elif self._copied_bytes + tensor.nbytes <= _MAX_COPIED_BYTES:
            self._queue_copy(tensor)
        else:
            self._queue_copy(self._fingerprinter.fingerprint_bytes(tensor))

    def _queue_copy(self, tensor: torch.Tensor) -> None:
        destination = carve(device.pinned_bytes(tensor.nbytes), 0, tensor.dtype, tensor.shape)
        self._copies.append(device.queue_copy(destination, tensor))
        self._copied_bytes += tensor.nbytes
        self._devices.add(tensor.device)

    @property
    def is_ready(self) -> bool:
        return all(event.query() for event in self._events)

    def text(self) -> str:
        """Return the hash in hexadecimal. It waits for the device unless `is_ready` is true."""
        if not self.is_ready:
            for event in self._events:
                event.synchronize()
        while self._copies:
            self._hash.update(as_bytes(self._copies.pop(0)))
        return self._hash.hexdigest()
