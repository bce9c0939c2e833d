"""Copying a background save's tensors to the host, partly in parallel with the next training step."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Self

import torch

from .. import device
from .access_hook import register_access_hook, supports_access_hook
from .chunks import local_data
from .host import HostCopy, SplitCopy, blocks
from .snapshot import Snapshot

_BURST_BYTES = 2**26

# A destination on the host, and its source.
type _Copy = tuple[torch.Tensor, torch.Tensor]


class Stager:
    """The copies of one background save.

    A foreground copy is queued on the current stream, and is complete at the end of the `with` block. An overlapped
    copy runs on a side stream. The next use of its source waits for it, and so does the writer of the checkpoint.
    """

    def __init__(self) -> None:
        self._foreground_devices: set[torch.device] = set()
        self._overlapped_copies: list[_OverlappedCopy] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *error_details: object) -> None:
        """Wait for the foreground copies. After an error, wait for all, since the next save reuses their memory."""
        for tensor_device in self._foreground_devices:
            if not device.is_host(tensor_device):
                device.event_after_copies(tensor_device).synchronize()
        if error_type is not None:
            self.wait_for_overlapped_copies()

    def stage(
        self, tensors: Sequence[torch.Tensor], snapshot: Snapshot, overlappable: Sequence[torch.Tensor] = ()
    ) -> list[HostCopy]:
        """Start to copy `tensors` into `snapshot`, and return their copies.

        `overlappable` is a result of `select_overlappable`. The `tensors` in their memory are copied on a side stream.
        """
        addresses = {_get_address(local_data(tensor)) for tensor in overlappable}
        host_copies = snapshot.allocate(tensors)
        overlapped: list[_Copy] = []
        for host_copy, tensor in zip(host_copies, tensors, strict=True):
            if addresses and _get_address(tensor) in addresses:
                overlapped += _split_copy(host_copy, tensor)
                continue
            self._foreground_devices.add(tensor.device)
            for destination, source in _split_copy(host_copy, tensor):
                device.queue_copy(destination, source)
        if overlapped:
            self._overlapped_copies.append(_OverlappedCopy(overlapped, overlappable))
        return host_copies

    def wait_for_overlapped_copies(self) -> None:
        """Block until the host may read these copies. Any thread may call this."""
        for overlapped_copy in self._overlapped_copies:
            overlapped_copy.synchronize()


def select_overlappable(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Return the contiguous tensors on this rank's device that support an access hook.

    Scalars are not worth an entry in the side stream's queue, which blocks the host once it is full.
    """
    training_device = device.training_device()
    if device.is_host(training_device):
        return []

    def is_overlappable(tensor: torch.Tensor) -> bool:
        local = local_data(tensor)
        return local.device == training_device and local.ndim > 0 and local.is_contiguous()

    return [tensor for tensor in tensors if supports_access_hook(tensor) and is_overlappable(tensor)]


class _OverlappedCopy:
    """Copies on a side stream. The next use of any of `hooked_tensors` waits for them, on the device."""

    def __init__(self, copies: Sequence[_Copy], hooked_tensors: Sequence[torch.Tensor]) -> None:
        self._device = copies[0][1].device
        self._compute_stream = device.get_current_stream(self._device)
        scratch = torch.empty(1, device=self._device)
        side_stream = device.get_side_stream(self._device)
        side_stream.wait_stream(self._compute_stream)
        with side_stream:
            _queue_in_bursts(copies, scratch)
        self._event = side_stream.record_event()
        # The caching allocator would reuse the memory of a source that is dropped, or that gets another storage.
        self._tensors_in_use = [scratch, *(source.detach() for _, source in copies)]
        register_access_hook(hooked_tensors, self._wait_on_device)

    def synchronize(self) -> None:
        device.set_current_device(self._device)
        self._event.synchronize()
        self._tensors_in_use = []

    def _wait_on_device(self) -> None:
        for stream in {self._compute_stream, device.get_current_stream(self._device)}:
            stream.wait_event(self._event)


def _queue_in_bursts(copies: Iterable[_Copy], scratch: torch.Tensor) -> None:
    """Queue `copies` with a kernel on `scratch` after about every `_BURST_BYTES`.

    By torchrec's measurements, a GPU's copy engine runs one stream's consecutive copies before it serves another
    stream. Without the kernels, an `.item()` in the next forward pass would wait for all of `copies`.
    """
    burst_bytes = 0
    for destination, source in copies:
        chunk_numel = _BURST_BYTES // source.itemsize
        for destination_chunk, source_chunk in zip(
            blocks(destination, chunk_numel), blocks(source, chunk_numel), strict=True
        ):
            if burst_bytes + source_chunk.nbytes > _BURST_BYTES:
                scratch.fill_(1)
                burst_bytes = 0
            device.queue_copy(destination_chunk, source_chunk)
            burst_bytes += source_chunk.nbytes


def _get_address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _split_copy(host_copy: HostCopy, tensor: torch.Tensor) -> Iterator[_Copy]:
    if isinstance(host_copy, SplitCopy):
        yield from zip(host_copy.pieces, tensor.reshape(-1).split(list(map(len, host_copy.pieces))), strict=True)
    else:
        yield host_copy, tensor
