import functools
import inspect
import re
import types

import accelerate.utils
import pytest
import torch
import torch.distributed as dist
from hypothesis import strategies as st
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from accelerate_fsdp2_ext.tensors.chunks import local_data
from tests.support import models
from tests.support.compare import assert_same, bits, frozen
from tests.support.draws import examples
from tests.support.ranks import error_of, mesh, rank, run_ranks

pytestmark = pytest.mark.core


def load(model, state, **options):
    accelerator = types.SimpleNamespace(device=torch.device("cpu"), is_main_process=rank() == 0)
    return accelerate.utils.fsdp2_load_full_state_dict(accelerator, model, state if rank() == 0 else {}, **options)


def shard(model, its_mesh=None, **options):
    return fully_shard(model, mesh=its_mesh or mesh(dist.get_world_size()), **options)


def test_the_signature_is_upstreams_plus_strict():
    parameters = inspect.signature(accelerate.utils.fsdp2_load_full_state_dict).parameters
    assert list(parameters) == ["accelerator", "model", "full_sd", "cpu_offload", "strict"]
    assert parameters["strict"].default is True


@pytest.mark.parametrize(("mesh_shape", "budget"), [((3,), "256MiB"), ((2, 2), "1KiB")], ids=["uneven", "hsdp"])
def test_any_shapes_arrive_and_each_rank_receives_only_its_shards(mesh_shape, budget):
    shapes = [*examples(st.lists(st.integers(1, 9), min_size=1, max_size=3), 60), [700, 800], [1, 300, 1000]]

    def run():
        torch.manual_seed(0)
        source = nn.ParameterList(torch.randn(shape) for shape in shapes).state_dict()
        source["0"] = source["0"].expand(2, *shapes[0]).movedim(0, -1).contiguous()[..., 0]  # not contiguous
        model = nn.Module()
        for key, value in source.items():
            model.register_parameter(key, nn.Parameter(torch.empty_like(value, device="meta")))
        shard(model, mesh(*mesh_shape, names=("replicate", "shard")[-len(mesh_shape) :]))
        received, batch = [], dist.batch_isend_irecv

        def counting(operations):
            received.extend(each.tensor.nbytes for each in operations if each.op is dist.irecv)
            return batch(operations)

        dist.batch_isend_irecv = counting
        load(model, source)
        assert_same(bits(source), bits(model.state_dict()))
        return sum(received), sum(each.to_local().nbytes for each in model.parameters()), max(received, default=0)

    size = torch.Size(mesh_shape).numel()
    for received, held, largest in run_ranks(run, size, {"FSDP2_EXT_MEMORY_BUDGET": budget}, group=True).values[1:]:
        assert held <= received < held + 16 * len(shapes)
        assert budget != "1KiB" or largest <= 2**16


def test_small_tensors_of_every_dtype_share_messages_unchanged():
    dtypes = {each for each in vars(torch).values() if isinstance(each, torch.dtype)}
    dtypes = sorted(
        (each for each in dtypes if re.match(r"torch\.(b?float|complex|u?int(8|\d\d))", str(each))), key=str
    )

    def run():
        torch.manual_seed(0)
        source = {
            f"{str(dtype)[6:]}_{number}": torch.randint(64, (3, 16), dtype=torch.uint8).view(dtype)
            for dtype in dtypes
            for number in range(2)
        }
        source["conjugate"] = torch.randn(3, dtype=torch.complex64).conj()
        model = nn.Module()
        for key, value in source.items():
            model.register_buffer(key, torch.empty(value.shape, dtype=value.dtype, device="meta"))
        load(model, source)
        for key, value in source.items():
            assert torch.equal(getattr(model, key).view(torch.uint8), value.resolve_conj().view(torch.uint8)), key

    assert run_ranks(run, group=True).values == [None, None]


def test_loaded_tensors_can_be_resized():
    def run():
        with torch.device("meta"):
            model = nn.ParameterDict({"even": torch.empty(4, 2), "uneven": torch.empty(3, 2)})
            model.register_buffer("buffer", torch.empty(2))
        load(shard(model), {key: torch.ones(value.shape) for key, value in model.state_dict().items()})
        tensors = model.state_dict().items()
        return [key for key, value in tensors if not local_data(value).untyped_storage().resizable()]

    assert run_ranks(run, group=True).values == [[], []]


def test_buffers_ignored_parameters_extra_state_and_dtypes():
    def run():
        expected = models.StatefulNet(0)
        expected.history["sums"] = [4, 2]
        source = expected.bfloat16().state_dict()
        source["table"] = (source["table"] % 1000).int()
        expected.float().table %= 1000
        with torch.device("meta"):
            model = models.StatefulNet(1)
        offload = CPUOffloadPolicy(pin_memory=False)
        load(
            shard(model, ignored_params=set(model.unused.parameters()), offload_policy=offload),
            source,
            cpu_offload=True,
        )
        state = model.state_dict()
        assert frozen(state.pop("_extra_state")) == frozen(expected.history)
        assert_same(bits({key: expected.state_dict()[key] for key in state}), bits(state))
        assert not any(isinstance(each, DTensor) for each in [*model.buffers(), *model.unused.parameters()])

    assert run_ranks(run, 3, group=True).values == [None] * 3


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_ties_attributes_and_the_optimizers_hold_survive(device):
    def run():
        with torch.device(device):
            model = shard(models.SharingNet(1))
        model.head.weight.no_decay = True
        optimizer, tokens = torch.optim.SGD(model.parameters(), lr=0.1), torch.ones(2, 3, dtype=torch.long)
        if device == "cpu":
            with torch.no_grad():
                model(tokens)  # leaves the parameters gathered
        source = models.SharingNet(0).state_dict()
        load(model, {key: value for key, value in source.items() if key != "embed.weight"})
        assert_same(bits(source), bits(model.state_dict()))
        assert model.head.weight is model.embed.weight and model.head.weight.no_decay
        loss = model.eval()(tokens)["loss"]
        assert loss == models.SharingNet(0).eval()(tokens)["loss"]
        loss.backward()
        optimizer.step()
        assert model(tokens)["loss"] < loss

    assert run_ranks(run, group=True).values == [None, None]


def test_a_fault_raises_everywhere_and_changes_nothing():
    def run():
        model, good = shard(models.Net(1)), models.Net(0).state_dict()
        before = bits(model.state_dict())
        bad = {**good, "head.weight": torch.zeros(3, 3), "flags": "text", "stray": torch.zeros(1)}
        del bad["table"]
        messages = [
            error_of(load, model, state) for state in (bad, {**good, "head.weight": good["head.weight"].to("meta")})
        ]
        assert_same(before, bits(model.state_dict()))
        load(model, bad, strict=False)
        assert_same(
            bits(good) | {key: before[key] for key in ("table", "flags", "head.weight")}, bits(model.state_dict())
        )
        return messages

    job = run_ranks(run, group=True)
    for misfit, empty in job.values:
        assert all(text in misfit for text in ("Missing: table", "Surplus: stray", "head.weight is [3, 3]", "flags"))
        assert "head.weight" in empty and "meta" in empty
    assert len(job.warnings) == 1


@pytest.mark.parametrize("source_kind", ["plain", "tensor-parallel", "sharded another way"])
def test_two_dimensional_mesh_with_tensor_parallelism(source_kind):
    def build(seed, grid=None):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(5, 12), nn.Linear(12, 7))
        return (
            model
            if grid is None
            else parallelize_module(model, grid["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
        )

    def run():
        grid, whole = mesh(2, 2, names=("dp", "tp")), build(0).state_dict()
        line = functools.partial(distribute_tensor, device_mesh=mesh(4), placements=[Shard(-1)])
        source = {
            "plain": whole,
            "tensor-parallel": build(0, grid).state_dict(),
            "sharded another way": {key: line(value) for key, value in whole.items()},
        }[source_kind]
        model = shard(build(1, grid), grid["dp"])
        assert "Strided" in repr(type(model[0].weight.placements[0]))
        if source_kind != "plain":
            assert "every rank must pass" in error_of(load, model, source)
        accelerate.utils.fsdp2_load_full_state_dict(None, model, source)
        assert_same(bits(whole), bits(model.state_dict()))

    assert run_ranks(run, 4, group=True).values == [None] * 4
