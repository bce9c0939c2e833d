"""Everything that an accelerator does differently from the CPU. Other code asks here and never names a device type."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

HOST = torch.device("cpu")


def is_host(place: torch.device) -> bool:
    return place.type == "cpu"


def is_on_host(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu


def _accelerator() -> torch.device | None:
    return torch.accelerator.current_accelerator(check_available=True)


def accelerator_type() -> str:
    """The word under which torch knows this machine's accelerator, or the CPU if there is none."""
    return (_accelerator() or HOST).type


def describe() -> str:
    """This rank's device, by its make where torch tells that."""
    accelerator = _accelerator()
    name = accelerator and getattr(torch.get_device_module(accelerator), "get_device_name", None)
    return str(name()) if name else accelerator_type()


def lacks_accelerator() -> bool:
    """Apple's GPUs have no collectives, so a Mac shards over its CPU."""
    return accelerator_type() in ("cpu", "mps")


# The training group


def training_device() -> torch.device:
    """Where the default process group takes its tensors. For the main thread only: others have their own device."""
    accelerator = _accelerator()
    if accelerator is not None and dist.is_initialized():
        backends = dict(pair.split(":") for pair in dist.get_backend_config().split(","))
        if backends.get(accelerator.type, "gloo") != "gloo":
            return torch.device(accelerator.type, torch.accelerator.current_device_index())
    return HOST


def set_current_device(device: torch.device) -> None:
    """Select `device` for the calling thread, which would otherwise create a context on device 0."""
    torch.accelerator.set_device_index(device.index)


def get_current_stream(device: torch.device) -> torch.Stream:
    return torch.accelerator.current_stream(device)


@functools.cache
def get_side_stream(device: torch.device) -> torch.Stream:
    """Return the stream for overlapped copies. torch's pool is cyclic, so a new one might be FSDP's or NCCL's."""
    return torch.Stream(device)


def offload_policy_for(place: torch.device, policy: Any) -> Any:
    """FSDP pins offloaded shards, which takes an accelerator."""
    from torch.distributed.fsdp import CPUOffloadPolicy  # takes a second, and loader workers import this module

    return CPUOffloadPolicy(pin_memory=False) if isinstance(policy, CPUOffloadPolicy) and is_host(place) else policy


# Copies


def pinned_bytes(nbytes: int) -> torch.Tensor:
    """Host memory that a device copies from and to at full speed. torch rounds the block up to a power of two."""
    return torch.empty(nbytes, dtype=torch.uint8, device=HOST, pin_memory=True)


def release_pinned_memory() -> None:
    """torch keeps freed blocks for itself. Its call is new in 2.12, and crashes a backend that has no such cache."""
    if torch.cuda.is_initialized() and hasattr(torch.accelerator, "empty_host_cache"):
        torch.accelerator.empty_host_cache()


def queue_copy(destination: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """Until `wait_for_copies`, the host must neither change the source nor read the destination."""
    return destination.copy_(source, non_blocking=True)


def event_after_copies(place: torch.device) -> torch.Event:
    """It tells, without a wait, whether those that have been queued so far are done."""
    event = torch.Event(place)
    event.record(get_current_stream(place))
    return event


def wait_for_event(event: torch.Event) -> None:
    """Block the host until the work before `event` is complete. Other streams are not awaited."""
    event.synchronize()


def wait_for_copies(places: Iterable[torch.device]) -> None:
    """Block the host until the copies queued on the current stream of each device are complete."""
    for place in places:
        if not is_host(place):
            get_current_stream(place).synchronize()


# The generator of this rank's device


def rng_state() -> torch.Tensor | None:
    return None if (accelerator := _accelerator()) is None else torch.get_device_module(accelerator).get_rng_state()


def set_rng_state(state: torch.Tensor | None) -> None:
    if state is not None:
        torch.get_device_module(_accelerator()).set_rng_state(state)


def seed_rng(seed: int) -> None:
    if (accelerator := _accelerator()) is not None:
        torch.get_device_module(accelerator).manual_seed(seed)
