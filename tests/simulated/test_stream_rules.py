"""The simulated accelerator exposes each missing wait around a copy on a side stream."""

import concurrent.futures
import math
import threading

import pytest
import torch

from tests.simulated.accelerator import TYPE, block_background_waits
from tests.support.ranks import SIMULATED_DEVICE, run_ranks

OLD_VALUE = 0
SOURCE_VALUE = 1
NEW_VALUE = 2


def run_on_device(function):
    (result,) = run_ranks(function, 1, SIMULATED_DEVICE).values
    return result


class SideStreamCopy:
    """A queued copy of one element from the device to pinned memory."""

    def __init__(self, waits_for_compute_stream=True):
        self.source = torch.zeros(1, device=TYPE).add_(SOURCE_VALUE)
        self.destination = torch.full((1,), float(OLD_VALUE)).pin_memory()
        self.compute_stream = torch.accelerator.current_stream(self.source.device)
        self.stream = torch.Stream(self.source.device)
        self.source.item()  # a synchronization of the host must not replace the wait
        if waits_for_compute_stream:
            self.stream.wait_stream(self.compute_stream)
        with self.stream:
            self.destination.copy_(self.source, non_blocking=True)
        self.event = self.stream.record_event()

    def wait_for_value(self):
        self.event.synchronize()
        return self.destination.item()


def test_side_stream_must_wait_for_the_stream_that_wrote_the_source():
    def run():
        with pytest.raises(RuntimeError, match="without waiting for the stream that wrote"):
            SideStreamCopy(waits_for_compute_stream=False)
        copy = SideStreamCopy()
        later_tensor = copy.source + 1
        with copy.stream, pytest.raises(RuntimeError, match="Data race"):
            later_tensor.cpu()
        return copy.wait_for_value()

    assert run_on_device(run) == SOURCE_VALUE


WRITES = {
    "kernel": lambda tensor: tensor.mul_(NEW_VALUE),
    "foreach-kernel": lambda tensor: torch._foreach_mul_([tensor], NEW_VALUE),
    "device-copy": lambda tensor: tensor.copy_(torch.full_like(tensor, NEW_VALUE)),
    "blocking-copy": lambda tensor: tensor.copy_(torch.full((1,), NEW_VALUE)),
    "queued-copy": lambda tensor: tensor.copy_(torch.full((1,), NEW_VALUE).pin_memory(), non_blocking=True),
}


def test_write_that_does_not_wait_for_the_event_overwrites_the_source():
    def get_values(write, waits):
        copy = SideStreamCopy()
        if waits:
            copy.compute_stream.wait_event(copy.event)
        write(copy.source)
        copy.event.wait()  # too late, if it is the first wait
        return copy.destination.item(), copy.wait_for_value(), copy.source.item()

    def run():
        return {name: [get_values(write, waits) for waits in (True, False)] for name, write in WRITES.items()}

    expected = [(OLD_VALUE, SOURCE_VALUE, NEW_VALUE), (OLD_VALUE, NEW_VALUE, NEW_VALUE)]
    assert run_on_device(run) == dict.fromkeys(WRITES, expected)


def test_write_must_wait_for_a_kernel_that_reads_on_another_stream():
    def run():
        copy = SideStreamCopy()
        with copy.stream:
            copy.source.neg()
        with pytest.raises(RuntimeError, match="without waiting for the stream that reads"):
            copy.source.zero_()
        copy.stream.synchronize()
        copy.source.zero_()

    run_on_device(run)


SYNCHRONIZATIONS = {
    "event": lambda copy: copy.event.synchronize(),
    "stream": lambda copy: copy.stream.synchronize(),
    "device": lambda copy: torch.accelerator.synchronize(),
}


def test_destination_is_filled_only_when_the_host_synchronizes_with_the_copy():
    def get_states(synchronize):
        copy = SideStreamCopy()
        copy.event.wait()
        copy.source.item()
        copy.source.cpu()
        copy.compute_stream.synchronize()
        state_before = copy.event.query(), copy.stream.query(), copy.destination.item()
        synchronize(copy)
        return state_before, (copy.event.query(), copy.stream.query(), copy.destination.item())

    def run():
        return {name: get_states(synchronize) for name, synchronize in SYNCHRONIZATIONS.items()}

    expected = (False, False, OLD_VALUE), (True, True, SOURCE_VALUE)
    assert run_on_device(run) == dict.fromkeys(SYNCHRONIZATIONS, expected)


def test_event_does_not_complete_copies_that_were_queued_after_it():
    def run():
        copy = SideStreamCopy()
        event = torch.Event(copy.source.device)
        event.synchronize()  # an event that was never recorded is complete
        with copy.stream:
            event.record()
            later_destination = torch.zeros(1).pin_memory().copy_(copy.source, non_blocking=True)
        event.synchronize()
        return copy.destination.item(), later_destination.item()

    assert run_on_device(run) == (SOURCE_VALUE, 0)


def test_source_that_is_freed_before_the_copy_is_poisoned():
    def get_value(protect_source):
        copy = SideStreamCopy()
        protect_source(copy)
        del copy.source
        return copy.wait_for_value()

    def run():
        resized = SideStreamCopy()
        resized.source.untyped_storage().resize_(0)
        return (
            [get_value(lambda copy: None), resized.wait_for_value()],
            [get_value(lambda copy: copy.event.wait()), get_value(lambda copy: copy.source.record_stream(copy.stream))],
        )

    unprotected_values, protected_values = run_on_device(run)
    assert all(map(math.isnan, unprotected_values))
    assert protected_values == [SOURCE_VALUE, SOURCE_VALUE]


def test_blocked_background_wait_lets_the_main_thread_overwrite_the_source():
    def run():
        copy = SideStreamCopy()
        with concurrent.futures.ThreadPoolExecutor(1) as executor, block_background_waits():
            future = executor.submit(copy.wait_for_value)
            concurrent.futures.wait([future], timeout=0.1)
            copy.source.fill_(NEW_VALUE)
        return future.result()

    assert run_on_device(run) == NEW_VALUE


def test_threads_have_their_own_current_stream_and_can_copy_concurrently():
    def copy_repeatedly(barrier):
        barrier.wait()
        return {SideStreamCopy().wait_for_value() for _ in range(200)}

    def run():
        default_stream = torch.accelerator.current_stream()
        with concurrent.futures.ThreadPoolExecutor(3) as executor:
            with torch.Stream(TYPE) as side_stream:
                assert torch.accelerator.current_stream() == side_stream != default_stream
                assert executor.submit(torch.accelerator.current_stream).result() == default_stream
            return list(executor.map(copy_repeatedly, [threading.Barrier(3)] * 3))

    assert run_on_device(run) == [{SOURCE_VALUE}] * 3
