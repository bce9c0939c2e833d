"""Transfers between accelerators are exact, and leave no point-to-point connection's buffers on the device."""

import functools

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator

import accelerate_fsdp2_ext as ext
from accelerate_fsdp2_ext.ranks import world
from accelerate_fsdp2_ext.tensors import transfer
from accelerate_fsdp2_ext.tensors.chunks import LocalChunk
from tests.pretrained import late
from tests.simulated import nccl
from tests.support import models
from tests.support.compare import assert_same, bits
from tests.support.ranks import FULL, SIMULATED_DEVICE, error_of, rank, run_ranks
from tests.support.runs import Loop


def get_external_bytes(device_type):
    """Return the device memory in use outside torch's allocator. Ranks that share a GPU measure their sum."""
    if device_type != "cuda":
        return nccl.get_connection_bytes()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    is_shared = torch.cuda.device_count() < dist.get_world_size()
    reserved_bytes = world().sum([torch.cuda.memory_reserved()])[0] if is_shared else torch.cuda.memory_reserved()
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    world().check_in()
    return total_bytes - free_bytes - reserved_bytes


def record_messages():
    """Return a list that receives every point-to-point operation of this process."""
    operations = []
    post = dist.batch_isend_irecv

    def record(batch):
        operations.extend(batch)
        return post(batch)

    dist.batch_isend_irecv = record
    return operations


def test_starts_saves_resumes_and_exports_keep_no_device_memory(devices, tmp_path):
    models.llama(1).save_pretrained(tmp_path / "pretrained")
    # CUDA loads each kernel's code at its first launch. A connection over NVLink takes far more than this.
    tolerance_bytes = 32 * 2**20 if devices.type == "cuda" else 0

    def run():
        messages = record_messages()
        loop = Loop(model=models.llama).run(1)
        assert devices.type == "cuda" or nccl.get_connection_bytes() == 0
        pretrained = late.load(tmp_path / "pretrained")
        optimizer = torch.optim.SGD(pretrained.parameters())
        operations = {
            "FULL save": lambda: loop.accelerator.save_state(tmp_path / "state"),
            "resume": lambda: loop.accelerator.load_state(tmp_path / "state"),
            "export": lambda: ext.save_sharded_model(loop.model, tmp_path / "export", max_shard_size="5KB"),
            "full state dict": lambda: ext.fsdp2_load_full_state_dict(None, loop.model, models.llama(2).state_dict()),
            "lazy start": lambda: Accelerator().prepare(pretrained, optimizer),
        }
        for name, operation in operations.items():
            initial_bytes = get_external_bytes(devices.type)
            operation()
            kept_bytes = get_external_bytes(devices.type) - initial_bytes
            print(f"rank {rank()}: {name} kept {kept_bytes} bytes", flush=True)
            assert kept_bytes <= tolerance_bytes, name
            assert not messages, name

    run_ranks(run, devices.count, devices.env | FULL, timeout=120).assert_succeeded()


def test_a_lazy_start_on_cpu_ranks_sends_no_point_to_point_message(tmp_path):
    model = models.llama(1)
    model.save_pretrained(tmp_path)

    def run():
        accelerator = Accelerator()
        messages = record_messages()
        loaded = late.load(tmp_path)
        prepared, _ = accelerator.prepare(loaded, torch.optim.SGD(loaded.parameters()))
        assert not messages
        return late.everything(prepared)

    assert_same([late.everything(model)] * 2, run_ranks(run).values)


def make_random_bits(seed, dtype):
    """Return a matrix that spans several batches. Its random bytes include NaNs with payloads."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(256, (301, 808), dtype=torch.uint8, generator=generator).view(dtype)


@pytest.mark.parametrize("is_offloaded", [False, True])
def test_a_gather_is_bitwise_exact_and_takes_a_replicated_chunk_from_one_rank(devices, is_offloaded):
    dtypes = {"float": torch.float32, "half": torch.bfloat16, "short": torch.int16}

    def run():
        accelerator = Accelerator()
        source_device = "cpu" if is_offloaded else accelerator.device
        expected = {key: make_random_bits(0, dtype) for key, dtype in dtypes.items()}
        held = {}
        for key, whole in expected.items():
            columns = whole.tensor_split(devices.count, dim=1)
            offset = sum(part.shape[1] for part in columns[: rank()])
            held[key] = [LocalChunk((0, offset), columns[rank()].contiguous().to(source_device))]
        for key in ("replicated", "private"):
            held[key] = [LocalChunk((0, 0), make_random_bits(rank(), torch.float32).to(source_device))]
            expected[key] = make_random_bits(rank() if key == "private" else 0, torch.float32)
        shapes = {key: tuple(whole.shape) for key, whole in expected.items()}
        gathered = {key: torch.empty_like(whole) for key, whole in expected.items()}
        requests = dict.fromkeys(range(devices.count), shapes)
        transfer.Gathering(world(), requests, held, shapes, ["private"]).fill_whole(shapes, gathered)
        assert_same(bits(expected), bits(gathered))

        overlapping = {"w": [LocalChunk((rank(),), torch.ones(devices.count + 1 - rank(), device=source_device))]}
        gather = functools.partial(transfer.Gathering, world(), {0: ["w"]}, overlapping, {"w": (devices.count + 1,)})
        assert "shards of w overlap" in error_of(gather)

    run_ranks(run, devices.count, devices.env | {"FSDP2_EXT_MEMORY_BUDGET": "512KiB"}).assert_succeeded()


def test_transfers_do_not_wait_for_a_side_stream(tmp_path):
    def run():
        model = Loop(model=models.llama).model
        source = torch.ones(3, device=Accelerator().device)
        side_stream = torch.Stream(source.device)
        side_stream.wait_stream(torch.accelerator.current_stream())
        with side_stream:
            pinned = torch.zeros(3).pin_memory().copy_(source, non_blocking=True)
        ext.fsdp2_load_full_state_dict(None, model, models.llama(1).state_dict())
        ext.save_sharded_model(model, tmp_path, max_shard_size="5KB")
        ext.load_sharded_model(model, tmp_path)
        assert not side_stream.query()
        side_stream.synchronize()
        return pinned.tolist()

    assert run_ranks(run, env=SIMULATED_DEVICE).values == [[1, 1, 1]] * 2
