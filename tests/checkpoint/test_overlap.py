"""A background save copies the optimizer's state in parallel with the next step, and is never torn."""

import copy
import gc
import inspect
import re
import threading
import weakref

import pytest
import torch
from accelerate import Accelerator
from torch.distributed.tensor import DTensor
from transformers import TrainerCallback

import accelerate_fsdp2_ext as ext
from accelerate_fsdp2_ext import device
from accelerate_fsdp2_ext.checkpoint.save import Save
from accelerate_fsdp2_ext.tensors import staging
from accelerate_fsdp2_ext.tensors.snapshot import Snapshot
from tests.support.compare import assert_same
from tests.support.ranks import BACKGROUND, SIMULATED_DEVICE, run_ranks
from tests.support.runs import Loop, make_trainer


def delay_commits():
    """Make each background commit wait for the returned semaphore, so that training runs ahead of the writer."""
    semaphore = threading.Semaphore(0)
    commit = Save.commit

    def commit_when_released(*arguments):
        assert semaphore.acquire(timeout=30)
        commit(*arguments)

    Save.commit = commit_when_released
    return semaphore


def count_overlapped_copies():
    """Return a list that receives the number of tensors of each overlapped copy."""
    counts = []
    overlapped_copy = staging._OverlappedCopy

    def create_and_count(copies, hooked_tensors):
        counts.append(len(hooked_tensors))
        return overlapped_copy(copies, hooked_tensors)

    staging._OverlappedCopy = create_and_count
    return counts


def list_moments(loop):
    return [state["exp_avg"] for state in loop.optimizers[0].state.values()]


def zero_tensors(tensors):
    for tensor in tensors:
        tensor.zero_()


# Each of these runs before the save, and returns the change to make right after the save.


def prepare_step(loop):
    return lambda: loop.run(len(loop.losses) + 1)


def prepare_moment_reset(loop):
    return lambda: zero_tensors(moment.data for moment in list_moments(loop))


def prepare_write_to_local_tensors(loop):
    return torch.no_grad()(lambda: zero_tensors(moment.to_local() for moment in list_moments(loop)))


def prepare_write_to_shallow_copies(loop):
    shallow_copies = [copy.copy(moment) for moment in list_moments(loop)]
    return lambda: zero_tensors(shallow_copies)


def prepare_storage_release(loop):
    storages = [moment.to_local().untyped_storage() for moment in list_moments(loop)]
    return lambda: [storage.resize_(0) for storage in storages]


@torch.no_grad()
def prepare_storage_replacement(loop):
    buffers = [torch.zeros_like(moment.to_local()) for moment in list_moments(loop)]
    return lambda: [moment._local_tensor.set_(new) for moment, new in zip(list_moments(loop), buffers, strict=True)]


def prepare_swap(loop):
    def swap_and_zero():
        for moment, buffer in zip(list_moments(loop), buffers, strict=True):
            torch.utils.swap_tensors(moment, buffer)
        zero_tensors(buffers)

    buffers = [torch.zeros_like(moment) for moment in list_moments(loop)]
    return swap_and_zero


def prepare_write_to_views(loop):
    views = [moment.to_local().view(-1) for moment in list_moments(loop)]
    return lambda: zero_tensors(views)


def prepare_weight_reset(loop):
    return lambda: zero_tensors(parameter.data for parameter in loop.model.parameters())


def prepare_state_replacement(loop):
    def replace_state():
        loop.optimizers[0].state.clear()
        loop.run(len(loop.losses) + 1)

    return replace_state


CHANGES = [
    prepare_step,
    prepare_moment_reset,
    prepare_write_to_local_tensors,
    prepare_write_to_shallow_copies,
    prepare_write_to_views,
    prepare_storage_release,
    prepare_storage_replacement,
    prepare_swap,
    prepare_weight_reset,
    prepare_state_replacement,
]


@pytest.mark.parametrize("fused", [False, True], ids=["default", "fused"])
def test_changes_after_the_save_do_not_reach_the_checkpoint(devices, tmp_path, fused):
    def create_loop():
        return Loop(optimizers=lambda model: [torch.optim.AdamW(model.parameters(), fused=fused or None)])

    def save():
        staging._BURST_BYTES = 64
        semaphore = delay_commits()
        overlapped_counts = count_overlapped_copies()
        expected_states = []
        for prepare_change in CHANGES:
            loop = create_loop().run(2)
            expected_states.append(loop.state())
            change = prepare_change(loop)
            loop.accelerator.save_state(tmp_path / prepare_change.__name__)
            change()
            semaphore.release()
            ext.wait_for_saves()
        assert len(overlapped_counts) == len(CHANGES)
        return expected_states

    def load():
        loop = create_loop()
        loaded_states = []
        for prepare_change in CHANGES:
            loop.accelerator.load_state(tmp_path / prepare_change.__name__)
            loaded_states.append(loop.state())
        return loaded_states

    env = devices.env | BACKGROUND
    assert_same(run_ranks(save, devices.count, env).values, run_ranks(load, devices.count, env).values)


class CustomAdamW(torch.optim.AdamW):
    pass


def test_only_builtin_optimizers_are_overlapped_also_after_a_load(devices, tmp_path):
    def run():
        overlapped_counts = count_overlapped_copies()
        for create_optimizer in (CustomAdamW, lambda parameters: torch.optim.AdamW(parameters, capturable=True)):
            loop = Loop(optimizers=lambda model, create=create_optimizer: [create(model.parameters())])
            loop.run(1).accelerator.save_state(tmp_path)
        assert overlapped_counts == []
        Loop().run(1).accelerator.save_state(tmp_path)
        resumed = Loop()
        resumed.accelerator.load_state(tmp_path)
        resumed.run(2).accelerator.save_state(tmp_path)
        assert {type(moment) for moment in list_moments(resumed.run(3))} == {DTensor}
        resumed.accelerator.save_state(tmp_path)
        assert overlapped_counts == [2 * len(list_moments(resumed))] * 3

    run_ranks(run, devices.count, devices.env | BACKGROUND).assert_succeeded()


def test_a_finished_save_keeps_no_optimizer_state_alive(devices, tmp_path):
    def run():
        gc.disable()
        loop = Loop().run(1)
        overlapped_counts = count_overlapped_copies()
        storages = [weakref.ref(moment.to_local().untyped_storage()) for moment in list_moments(loop)]
        loop.accelerator.save_state(tmp_path)
        ext.wait_for_saves()
        assert overlapped_counts == [2 * len(storages)]
        assert all(storage() is not None for storage in storages)
        loop.optimizers[0].state.clear()
        assert all(storage() is None for storage in storages)

    run_ranks(run, devices.count, devices.env | BACKGROUND).assert_succeeded()


def test_trainer_pins_its_snapshot_in_the_background_before_the_first_save(devices, tmp_path):
    def run():
        thread_names = []
        allocate = device.pinned_bytes

        def allocate_and_record(nbytes):
            if inspect.currentframe().f_back.f_globals["__name__"].endswith("snapshot"):
                thread_names.append(threading.current_thread().name)
            return allocate(nbytes)

        class CheckContexts(TrainerCallback):
            def on_train_end(self, args, *arguments, **details):
                if devices.env == SIMULATED_DEVICE:
                    assert torch.get_device_module(devices.type).contexts() == [args.process_index]

        device.pinned_bytes = allocate_and_record
        make_trainer(tmp_path, max_steps=4, trainer=lambda: {"callbacks": [CheckContexts()]}).train()
        return set(thread_names)

    assert run_ranks(run, devices.count, devices.env | BACKGROUND).values == [{"fsdp2-ext-pin_0"}] * devices.count


def is_staging_correct(tensor_device):
    """Return whether the host gets the values that the tensors had when they were staged, in each scenario."""

    def stage(change, *, overlaps=True, fails=False):
        tensors = [torch.ones(64, device=tensor_device).mul_(2)]
        stager = staging.Stager()
        try:
            with stager:
                overlappable = staging.select_overlappable(tensors) if overlaps else []
                (host_copy,) = stager.stage(tensors, Snapshot(), overlappable)
                del overlappable
                if fails:
                    raise InterruptedError
        except InterruptedError:
            return host_copy.tolist()
        change(tensors)
        writer = threading.Thread(target=stager.wait_for_overlapped_copies)
        writer.start()
        writer.join()
        return host_copy.tolist()

    results = [
        stage(zero_tensors),
        stage(list.clear),
        stage(zero_tensors, overlaps=False),
        stage(zero_tensors, fails=True),
    ]
    return results == [[2.0] * 64] * len(results)


def test_every_wait_of_the_stager_is_needed():
    source = inspect.getsource(staging)
    wait_pattern = r"^ +(\S*\b(wait_\w+|synchronize|register_access_hook)\(.*|self\._tensors_in_use = \[scratch.*)$"
    waits = list(re.finditer(wait_pattern, source, re.MULTILINE))

    def run():
        tensor_device = Accelerator().device
        assert is_staging_correct(tensor_device)
        unneeded_waits = []
        for wait in waits:
            exec(source[: wait.start(1)] + "pass" + source[wait.end(1) :], vars(staging))
            try:
                if is_staging_correct(tensor_device):
                    unneeded_waits.append(wait[1])
            except RuntimeError as error:
                assert "Data race" in str(error)
        return unneeded_waits

    assert len(waits) == 8
    assert run_ranks(run, 1, SIMULATED_DEVICE).values == [[]]
