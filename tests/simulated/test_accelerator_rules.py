"""The simulated accelerator is as strict as CUDA and NCCL, and strict enough to miss each of our synchronizations."""

import ast
import ctypes
import faulthandler
import functools
import os
import signal
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator

import accelerate_fsdp2_ext as ext
from accelerate_fsdp2_ext import device
from accelerate_fsdp2_ext.checkpoint.process import process
from accelerate_fsdp2_ext.tensors import transfer
from accelerate_fsdp2_ext.tensors.chunks import LocalChunk
from tests.simulated import nccl
from tests.simulated.accelerator import TYPE
from tests.support import data, models
from tests.support.compare import bits
from tests.support.ranks import BACKGROUND, SIMULATED_DEVICE, rank, run_ranks
from tests.support.runs import Loop, make_trainer

PACKAGE = Path(ext.__file__).parent


def on_the_device(function, size=1, env=()):
    return run_ranks(function, size, SIMULATED_DEVICE | dict(env))


def test_the_host_cannot_reach_device_memory():
    def run():
        tensor = torch.ones(3, device=TYPE)
        with pytest.raises(TypeError):
            tensor.numpy()
        with pytest.raises(RuntimeError, match="device"):
            tensor + torch.ones(3)

    on_the_device(run).assert_succeeded()

    def follow_the_pointer():
        faulthandler.disable()
        ctypes.string_at(torch.ones(3, device=TYPE).data_ptr(), 4)

    assert on_the_device(follow_the_pointer)[0].died


def test_a_queued_copy_takes_effect_only_at_a_synchronization():
    def run():
        on_device, pinned = torch.ones(3, device=TYPE), torch.zeros(3).pin_memory()
        pinned.copy_(on_device, non_blocking=True)
        too_early = pinned.tolist()
        torch.accelerator.synchronize()
        on_device.copy_(pinned, non_blocking=True)
        pinned.fill_(7)
        return too_early, on_device.tolist()

    ((too_early, reused),) = on_the_device(run).values
    assert too_early != [1, 1, 1] and reused == [7, 7, 7]


def test_the_device_has_a_generator_of_its_own():
    def run():
        before = torch.get_rng_state(), torch.get_device_module(TYPE).get_rng_state()
        torch.nn.functional.dropout(torch.ones(9, device=TYPE))
        return [
            torch.equal(*pair)
            for pair in zip(before, (torch.get_rng_state(), torch.get_device_module(TYPE).get_rng_state()), strict=True)
        ]

    assert on_the_device(run).values == [[True, False]]


def test_the_training_group_keeps_to_nccls_rules():
    def run():
        place, errors = Accelerator().device, []
        dist.barrier()
        for unfit in (
            torch.ones(2),
            torch.ones(2, 3, device=place).t(),
            torch.ones(2, dtype=torch.int16, device=place),
        ):
            with pytest.raises(RuntimeError):
                dist.broadcast(unfit, 0)

        def from_a_thread():
            with pytest.raises(RuntimeError, match="main thread") as caught:
                dist.broadcast(torch.ones(1, device=place), 0)
            errors.append(caught)

        (thread := threading.Thread(target=from_a_thread)).start()
        thread.join()
        first, second = (torch.full((1,), float(tag) * (1 - rank()), device=place) for tag in (1, 2))
        for tensor, tag in ((second, 2), (first, 1)) if rank() else ((first, 1), (second, 2)):
            (dist.recv if rank() else dist.send)(tensor, 1 - rank(), tag=tag)
        return len(errors), second.item()

    assert on_the_device(run, 2).values == [(1, 2), (1, 1)]


def test_a_thread_that_has_not_set_its_device_uses_the_first():
    def run():
        module, pinned = torch.get_device_module(TYPE), torch.zeros(3).pin_memory()
        module.set_device(1)
        pinned.copy_(torch.rand(3, device=TYPE) + 1, non_blocking=True)
        states, before = [module.get_rng_state()], module.contexts()
        (
            thread := threading.Thread(target=lambda: (module.synchronize(), states.append(module.get_rng_state())))
        ).start()
        thread.join()
        return before, module.contexts(), torch.equal(*states), bool(pinned.any())

    assert on_the_device(run).values == [([1], [0, 1], False, False)]


def test_a_forked_process_can_use_neither_the_device_nor_pinned_memory():
    def status_of(work):
        if not (child := os.fork()):
            try:
                faulthandler.disable()
                work()
            except RuntimeError as error:
                os._exit(2 if "forked process" in str(error) else 1)
            os._exit(0)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    def run():
        tensor, pinned = torch.ones(3, device=TYPE), torch.ones(3).pin_memory()
        uses = tensor.cpu, tensor.neg, torch.get_device_module(TYPE).get_rng_state, torch.ones(3).pin_memory
        return list(map(status_of, [*uses, pinned.tolist, lambda: torch.manual_seed(0)]))

    assert on_the_device(run).values == [[2, 2, 2, 2, -signal.SIGSEGV, 0]]


def group(sends=(), receives=(), length=1):
    operations = [dist.P2POp(dist.isend, torch.ones(length, device=TYPE), peer) for peer in sends]
    operations += [dist.P2POp(dist.irecv, torch.zeros(length, device=TYPE), peer) for peer in receives]
    for request in dist.batch_isend_irecv(operations) if operations else ():
        request.wait()


def sends_before_it_receives():
    group(sends=[1 - rank()])
    group(receives=[1 - rank()])


def one_group_against_two():
    for peers in [[0], [0]] if rank() else [[1, 1]]:
        group(receives=peers) if rank() else group(sends=peers)


def two_groups_in_a_round():
    """Each pair has one message, so both ends of every pair agree."""
    for sends, receives in [[([1], []), ([2], [])], [([2], [0])], [([], [0, 1])]][rank()]:
        group(sends, receives)


def ring_of_sends():
    group(sends=[(rank() + 1) % 3])
    group(receives=[(rank() - 1) % 3])


def process_groups_in_two_orders():
    for each in [dist.new_group(), dist.new_group()][:: -1 if rank() else 1]:
        dist.all_reduce(torch.ones(1, device=TYPE), group=each, async_op=True)


def changed_while_sent():
    tensor = torch.ones(1, device=TYPE)
    (request,) = dist.batch_isend_irecv([dist.P2POp(dist.irecv if rank() else dist.isend, tensor, 1 - rank())])
    tensor.zero_()
    request.wait()


def first_call_of_some_ranks():
    fresh, tensor = dist.new_group(), torch.ones(1, device=TYPE)
    if rank() < 2:
        dist.batch_isend_irecv([dist.P2POp(dist.irecv if rank() else dist.isend, tensor, 1 - rank(), fresh)])


def new_pair_with_a_full_cache():
    fill_the_cache()
    group([1 - rank()], [1 - rank()])


def fill_the_cache():
    module = torch.get_device_module(TYPE)
    torch.empty(2**23, dtype=torch.uint8, device=TYPE)
    module.capacity = module.memory_reserved()


# The number of ranks, what they do, and the words of the refusal.
MISUSES = {
    "sends-first": (2, sends_before_it_receives, "ends of a pair differ"),
    "one-group-against-two": (2, one_group_against_two, "ends of a pair differ"),
    "two-groups-in-a-round": (3, two_groups_in_a_round, "two groups of rank 0"),
    "ring": (3, ring_of_sends, "wait for each other"),
    "message-sizes": (2, lambda: group([1 - rank()], [1 - rank()], 1 + rank()), "2 of torch.float32"),
    "single-call": (2, lambda: group([0]) if rank() else dist.recv(torch.ones(1, device=TYPE), 1), "single call"),
    "collective-dtypes": (2, lambda: dist.all_reduce(torch.tensor([1 if rank() else 1.0], device=TYPE)), "int64"),
    "roots": (2, lambda: dist.broadcast(torch.ones(1, device=TYPE), rank()), "broadcast from 1"),
    "order": (2, process_groups_in_two_orders, "ends of a pair differ"),
    "another-device": (2, lambda: dist.all_reduce(torch.ones(1, device=f"{TYPE}:0")), "now uses device 0"),
    "changed-while-sent": (2, changed_while_sent, "changed while"),
    "first-call": (3, first_call_of_some_ranks, "first call"),
    "full-cache": (2, new_pair_with_a_full_cache, "no memory"),
}


def connect():
    dist.all_reduce(torch.ones(1, device=Accelerator().device))


@pytest.mark.parametrize(("size", "misuse", "words"), MISUSES.values(), ids=MISUSES)
def test_what_would_go_wrong_on_nccl_is_refused_on_every_rank(size, misuse, words):
    def run():
        connect()
        with pytest.raises(RuntimeError, match=f"NCCL would fail or hang.*{words}"):
            misuse()
            dist.barrier()

    on_the_device(run, size).assert_succeeded()


def test_two_ranks_cannot_share_a_device():
    def run():
        os.environ["LOCAL_RANK"] = "0"
        with pytest.raises(RuntimeError, match="the same device"):
            connect()

    on_the_device(run, 2).assert_succeeded()


def test_the_host_waits_for_a_new_pair_and_a_message_arrives_only_at_its_wait(tmp_path):
    def run():
        connect()
        tensor = torch.full((1,), float(rank()), device=TYPE)
        if rank():
            time.sleep(0.2)
            (tmp_path / "came").touch()
        (request,) = dist.batch_isend_irecv([dist.P2POp(dist.isend if rank() else dist.irecv, tensor, 1 - rank())])
        has_waited = (tmp_path / "came").exists()
        dist.barrier()
        too_early = tensor.item()
        request.wait()
        return has_waited, too_early, tensor.item()

    assert on_the_device(run, 2).values[0] == (True, 0, 1)


def test_an_export_after_training_has_left_the_devices_memory_in_torchs_cache(tmp_path):
    def run():
        model = Loop(model=models.llama).model
        fill_the_cache()
        ext.save_sharded_model(model, tmp_path, max_shard_size="5KB")

    on_the_device(run, 2, {"FSDP_CPU_RAM_EFFICIENT_LOADING": "false"}).assert_succeeded()


def test_each_rank_keeps_to_its_own_device(tmp_path):
    """A context on another rank's device takes memory there. Threads and unpickled tensors are the usual cause."""

    class Average(torch.nn.Module):
        def __init__(self, place):
            super().__init__()
            self.register_buffer("mean", torch.rand(3, device=place))

    def run():
        options = {
            "eval_strategy": "steps",
            "eval_steps": 2,
            "load_best_model_at_end": True,
            "dataloader_num_workers": 1,
        }
        extras = functools.partial(dict, eval_dataset=data.Rows(2))
        for resume, steps in ((None, 2), (True, 4)):
            trainer = make_trainer(tmp_path / "run", trainer=extras, max_steps=steps, **options)
            trainer.accelerator.register_for_checkpointing(Average(trainer.args.device))
            trainer.train(resume_from_checkpoint=resume)
        ext.save_sharded_optimizer(trainer.model, trainer.optimizer, tmp_path / "optimizer", "5KB")
        ext.load_sharded_optimizer(trainer.model, trainer.optimizer, tmp_path / "optimizer")
        loop = Loop(model=models.StatefulNet, config={"dispatch_batches": True}).run(1)
        loop.accelerator.save_state(tmp_path / "loop")
        loop.accelerator.load_state(tmp_path / "loop")
        loop.run(2)
        return torch.get_device_module(TYPE).contexts()

    assert on_the_device(run, 2, BACKGROUND).values == [[0], [1]]


def synchronizations():
    """Each line of the package that waits for the device, by itself or through the host buffer."""
    return [
        f"{path.relative_to(PACKAGE)}:{node.lineno}"
        for path in sorted(PACKAGE.rglob("*.py"))
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call)
        and ast.unparse(node.func).endswith(("wait_for_copies", "wait_for_event", "buffer.settle"))
    ]


def faults_of(folder):
    """Which ways between the device and the disk change bits, pin more than the budget, or leave copies in flight."""

    def wide(seed):
        return models.Net(seed, blocks=6, width=128)

    module, faults = torch.get_device_module(TYPE), set()
    expected, source, target = bits(wide(0).state_dict()), Loop(model=wide), Loop(model=wide)
    allocate = device.pinned_bytes

    def noting(nbytes):
        if module.pinned_bytes() > 2**18:
            faults.add("over the budget")
        return allocate(nbytes)

    def check(load, *args):
        for parameter in target.model.parameters():
            parameter.detach().to_local().zero_()
        load(*args)
        if module.pinned_bytes() and device.pinned_bytes is noting:
            faults.add("copies in flight")
        if bits(target.model.state_dict()) != expected:
            faults.add("other bits")

    device.pinned_bytes = noting
    check(ext.fsdp2_load_full_state_dict, None, target.model, wide(0).state_dict())
    ext.save_sharded_model(source.model, folder / "model")
    check(ext.load_sharded_model, target.model, folder / "model")
    for receiver in range(2):
        wanted = {"w": [LocalChunk((0,), torch.empty(2**18, device=TYPE))]} if rank() == receiver else {}
        transfer.scatter(ext.ranks.world(), {"w": torch.ones(2**18)}, wanted)
    for in_background in (False, True):
        if in_background:
            device.pinned_bytes = allocate  # the snapshot stays pinned, outside the budget
        ext.configure(async_save=in_background)
        source.accelerator.save_state(folder / "state")
        check(target.accelerator.load_state, folder / "state")
        check(ext.load_sharded_model, target.model, folder / "state")  # after which no scan waits for the device
    ext.configure(async_save=False)
    return faults


@pytest.mark.slow
def test_every_synchronization_is_needed(tmp_path):
    def run():
        found = {}

        def unless_removed(wait, argument):
            callers = sys._getframe(1), sys._getframe(2)
            if not any(f"{each.f_code.co_filename}:{each.f_lineno}" == f"{PACKAGE}/{removed}" for each in callers):
                wait(argument)

        device.wait_for_copies = functools.partial(unless_removed, device.wait_for_copies)
        device.wait_for_event = functools.partial(unless_removed, device.wait_for_event)
        # The job with all of them comes last: nothing that a removal leaves behind may count as the next one's fault.
        for number, removed in enumerate([*synchronizations(), None]):
            found[removed] = faults_of(tmp_path / str(number))
            process.close()
            torch.accelerator.synchronize()
            assert not torch.get_device_module(TYPE).pinned_bytes()
        return found

    first, second = on_the_device(run, 2, {"FSDP2_EXT_MEMORY_BUDGET": "256KiB"}).values
    assert [removed for removed in first if not first[removed] | second[removed]] == [None]


def test_a_connection_holds_device_memory_until_its_process_group_is_destroyed():
    def run():
        connect()
        subgroup = dist.new_group()
        operation = dist.P2POp(dist.irecv if rank() else dist.isend, torch.ones(1, device=TYPE), 1 - rank(), subgroup)
        for _ in range(2):
            dist.batch_isend_irecv([operation])[0].wait()
        connected_bytes = nccl.get_connection_bytes()
        dist.destroy_process_group(subgroup)
        return connected_bytes, nccl.get_connection_bytes()

    assert on_the_device(run, 2).values == [(nccl.SENDER_BYTES, 0), (nccl.RECEIVER_BYTES, 0)]
