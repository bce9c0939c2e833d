"""The device code, on the simulated accelerator and under `make test-gpu` on real GPUs over NCCL.

The most important tests come first, because a GPU machine may limit a command's duration.
"""

import functools
import os

import pytest
import torch
import transformers
from accelerate import Accelerator, ParallelismConfig, PartialState
from accelerate.utils import ProjectConfiguration, set_seed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only
from transformers import TrainerCallback

import accelerate_fsdp2_ext as ext
from accelerate_fsdp2_ext.pretrained import writing
from accelerate_fsdp2_ext.tensors.chunks import overwrite
from tests.pretrained import late
from tests.simulated.accelerator import TYPE
from tests.support import data, models
from tests.support.compare import assert_same, bits, frozen
from tests.support.ranks import BACKGROUND, FULL, SHARDED, die, error_of, rank, run_ranks
from tests.support.runs import Loop, assert_loop_is_exact, assert_trainer_is_exact, make_trainer, snapshot_copies

OFFLOAD = {"FSDP_OFFLOAD_PARAMS": "true"}
SMALL_MESSAGES = {"FSDP2_EXT_MEMORY_BUDGET": "1MiB"}


def test_lazy_start_reads_only_the_shards_of_each_rank(devices, tmp_path):
    model = models.llama(hidden_size=64, intermediate_size=128)
    model.save_pretrained(tmp_path)

    def run():
        accelerator = Accelerator()
        with late.counting_reads() as read_sizes:
            loaded = late.load(tmp_path)
            prepared, _ = accelerator.prepare(loaded, torch.optim.AdamW(loaded.parameters()))
        assert prepared.device.type == devices.type
        assert 0 < sum(read_sizes) < 1.3 * late.matrix_bytes(model) / devices.count
        return late.everything(prepared)

    assert_same([late.everything(model)] * devices.count, run_ranks(run, devices.count, devices.env).values)


@pytest.mark.slow
@pytest.mark.parametrize("env", [SHARDED, FULL], ids=["sharded", "full"])
def test_deepseek_starts_is_killed_resumes_and_is_saved_into_several_files(devices, tmp_path, env):
    """Its 5 experts and 4001 tokens give uneven shards, and leave the last rank some empty ones."""
    config = models.deepseek(0).config
    config.vocab_size, config.num_hidden_layers = 4001, 2
    config.layer_types, config.mlp_layer_types = config.layer_types[-2:], config.mlp_layer_types[-2:]
    transformers.DeepseekV4ForCausalLM(config).save_pretrained(tmp_path / "start")
    plain = {"use_kernels": False, "experts_implementation": "eager"}  # the default experts need a GPU's own histc

    def shards(model, optimizer):
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        return frozen(tree_map_only(DTensor, DTensor.to_local, state))

    class Killer(TrainerCallback):
        def on_step_end(self, args, state, control, model, optimizer, **kwargs):
            if state.global_step == 2:
                torch.save(shards(model, optimizer), tmp_path / f"expected{rank()}")
                torch.distributed.barrier()
                die()

    def train(*callbacks, resume=None):
        divide = writing.divide
        writing.divide = lambda *args: divide(*args[:-1], 200_000)  # Trainer has no option for the size of a file
        trainer = make_trainer(
            tmp_path / "run",
            lambda _: transformers.DeepseekV4ForCausalLM.from_pretrained(tmp_path / "start", **plain),
            max_steps=2,
            save_steps=1,
            full_determinism=True,
            trainer=lambda: {"callbacks": list(callbacks)},
        )
        trainer.train(resume_from_checkpoint=resume)
        return trainer

    def resume():
        trainer = train(resume=True)
        trainer.save_model(tmp_path / "final")
        if devices.type == TYPE:
            assert torch.get_device_module(TYPE).contexts() == [rank()]
        return shards(trainer.model, trainer.optimizer), bits(trainer.model.state_dict())

    size = 4
    env = devices.env | env | SMALL_MESSAGES
    for outcome in run_ranks(lambda: train(Killer()), size, env, timeout=180):
        assert outcome.died, outcome.trace
    assert [path.name for path in tmp_path.glob("run/checkpoint-*")] == ["checkpoint-1"]
    # Other weights, or a run that began again would end with the same bits.
    transformers.DeepseekV4ForCausalLM(config).save_pretrained(tmp_path / "start")
    resumed, weights = zip(*run_ranks(resume, size, env, timeout=180).values, strict=True)
    assert_same([torch.load(tmp_path / f"expected{each}", weights_only=False) for each in range(size)], list(resumed))
    assert len(list(tmp_path.glob("final/*.safetensors"))) >= size
    assert_same(
        weights[0], bits(transformers.DeepseekV4ForCausalLM.from_pretrained(tmp_path / "final", **plain).state_dict())
    )


@pytest.mark.parametrize(
    ("env", "options"),
    [
        pytest.param(BACKGROUND, {"bf16": True, "dataloader_num_workers": 2}, id="background"),
        pytest.param(OFFLOAD, {"optim": "adamw_torch"}, id="cpu-offload"),
        pytest.param(SHARDED, {"bf16": True, "optim": "adamw_torch_fused"}, id="bf16-fused"),
        pytest.param(FULL, {"fp16": True}, id="fp16-scaler"),
        pytest.param(BACKGROUND | FULL, {}, id="background-full"),
    ],
)
def test_exact_resume_with_device_dropout(devices, tmp_path, env, options):
    rows = functools.partial(data.Rows, 40, is_random=True)
    assert_trainer_is_exact(
        tmp_path,
        size=devices.count,
        env=devices.env | env,
        model=models.llama,
        data=rows,
        full_determinism=True,
        **options,
    )


@pytest.mark.parametrize("devices", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_exact_resume_under_context_parallelism(devices, tmp_path):
    """Ring attention has kernels only for real GPUs."""
    assert_trainer_is_exact(
        tmp_path,
        env=devices.env,
        model=functools.partial(models.llama, hidden_size=64, attention_dropout=0.0),
        data=functools.partial(data.Rows, 40, is_random=True),
        bf16=True,
        full_determinism=True,
        parallelism_config=ParallelismConfig(cp_size=2),
    )


def test_replicas_pass_on_the_start_and_a_second_mesh_gets_it_by_way_of_rank_0(devices):
    def build():
        torch.manual_seed(0)
        return torch.nn.Sequential(*(torch.nn.Linear(301, rows) for rows in (1, 1001, 3, 433)))

    def run():
        Accelerator()
        hybrid, flat = (
            fully_shard(build().to("meta"), mesh=init_device_mesh(devices.type, shape, mesh_dim_names=names))
            for shape, names in (((2, 2), ("replicate", "shard")), ((4,), ("shard",)))
        )
        ext.fsdp2_load_full_state_dict(None, hybrid, {} if rank() else build().state_dict())
        ext.fsdp2_load_full_state_dict(None, flat, hybrid.state_dict())
        return [bits(hybrid.state_dict()), bits(flat.state_dict())]

    states = run_ranks(run, 4, devices.env | SMALL_MESSAGES).values
    assert_same([[bits(build().state_dict())] * 2] * 4, states)


def test_a_full_background_save_onto_separate_disks(devices, tmp_path):
    """Its shards go from the pinned copies over the training group, and some of those lie in two slabs."""

    def run():
        (tmp_path / str(rank())).mkdir()
        os.chdir(tmp_path / str(rank()))
        model, config = functools.partial(models.Net, width=150), ProjectConfiguration(save_on_each_node=True)
        loop = Loop(model=model, project_config=config).run(1)
        PartialState().local_process_index = 0  # each rank is a node, but has kept a device of its own
        saved = loop.state()
        loop.accelerator.save_state("state")
        loop.run(2).accelerator.load_state("state")
        assert_same(saved, loop.state())

    env = devices.env | FULL | BACKGROUND | SMALL_MESSAGES | {"LOCAL_WORLD_SIZE": "1"}
    run_ranks(run, devices.count, env).assert_succeeded()


@pytest.mark.parametrize("env", [SHARDED, OFFLOAD], ids=["on-device", "offloaded"])
def test_loader_and_safetensors(devices, tmp_path, env):
    def run():
        accelerator, loaded = Accelerator(), []
        for device in ("meta" if rank() else "cpu", "meta"):
            model = models.deepseek(0).to(device)
            loaded.append(accelerator.prepare(model, torch.optim.SGD(model.parameters()))[0])
        ext.save_sharded_model(loaded[0], tmp_path, max_shard_size="50KB")
        ext.load_sharded_model(loaded[1], tmp_path)
        for model in loaded:
            assert {each.device.type for each in model.parameters()} == {"cpu" if env else devices.type}
            assert {each.device.type for each in model.buffers()} == {devices.type}
        return [bits(model.state_dict()) for model in loaded]

    small_buckets = {"FSDP2_EXT_MEMORY_BUDGET": "64KiB"}
    assert_same(
        [[bits(models.deepseek(0).state_dict())] * 2] * devices.count,
        run_ranks(run, devices.count, devices.env | env | small_buckets).values,
    )


def test_capturable_steps_are_back_on_the_device(devices, tmp_path):
    def capturable(model):
        return [torch.optim.AdamW(model.parameters(), capturable=True)]

    assert_loop_is_exact(tmp_path, size=devices.count, env=devices.env, optimizers=capturable)


def test_the_snapshot_is_pinned(devices, tmp_path):
    def run():
        accelerator = Loop().run(1).accelerator
        accelerator.save_state(tmp_path)
        copies = snapshot_copies(accelerator)
        return {piece.is_pinned() for copy in copies for piece in getattr(copy, "pieces", [copy]) if piece.ndim}

    assert run_ranks(run, devices.count, devices.env | BACKGROUND).values == [{True}] * devices.count


def test_dtensor_random_operations_go_on_where_they_were(devices, tmp_path):
    def draw(resume):
        weight = Loop(seed=int(resume)).model.head.weight.detach()
        if resume:
            ext.load_rng_state(tmp_path)
        else:
            weight.uniform_()
            torch.rand(rank() + 1, device=devices.type)
            ext.save_rng_state(tmp_path)
        return bits({"weight": weight.uniform_()})

    assert_same(
        run_ranks(lambda: draw(False), devices.count, devices.env).values,
        run_ranks(lambda: draw(True), devices.count, devices.env).values,
    )


def test_another_world_size_gives_each_rank_a_device_stream_of_its_own(devices, tmp_path):
    def save():
        ext.save_checkpoint({"on the device": [torch.ones(2, device=Accelerator().device)]}, tmp_path)
        ext.save_rng_state(tmp_path)

    def load():
        place = Accelerator().device
        (loaded,) = ext.load_checkpoint({"on the device": None}, tmp_path)["on the device"]
        assert (loaded.device, loaded.tolist()) == (place, [1, 1])
        draws = []
        for _ in range(2):
            set_seed(0, device_specific=True)  # after a save on one rank, this says that the ranks should differ
            ext.load_rng_state(tmp_path)
            draws.append(tuple(torch.rand(3, device=place).tolist()))
        return draws

    run_ranks(save, 1, devices.env).assert_succeeded()
    firsts, seconds = zip(*run_ranks(load, devices.count, devices.env).values, strict=True)
    assert firsts == seconds and len(set(firsts)) == devices.count


def test_a_background_save_of_ranks_that_hold_different_keys(devices, tmp_path):
    def run():
        expected = torch.rand(2600 + rank(), device=Accelerator().device)  # no one pinned slab holds it
        ext.save_checkpoint({f"stage {rank()}": expected}, tmp_path)
        loaded = ext.load_checkpoint({f"stage {rank()}": torch.zeros_like(expected)}, tmp_path)
        return torch.equal(loaded[f"stage {rank()}"], expected)

    assert run_ranks(run, devices.count, devices.env | BACKGROUND).values == [True] * devices.count


@pytest.mark.parametrize("has_load_hook", [False, True])
def test_a_tensor_whose_memory_was_freed_is_named_and_no_weight_changes(devices, tmp_path, has_load_hook):
    def net(seed):
        model = models.Net(seed)
        model.register_buffer("expanded", torch.rand(1))
        if has_load_hook:
            model.register_load_state_dict_pre_hook(lambda *_: None)
        return model

    def run():
        loop = Loop(model=net)
        accelerator, model, whole = loop.accelerator, loop.model, net(1).state_dict()
        model.expanded, whole["expanded"] = model.expanded.expand(3), whole["expanded"].expand(3)
        accelerator.save_state(str(tmp_path / "state"))
        ext.save_sharded_model(model, tmp_path / "weights")
        before = bits(loop.run(1).model.state_dict())
        calls = [
            lambda: accelerator.load_state(str(tmp_path / "state")),
            lambda: ext.load_sharded_model(model, tmp_path / "weights"),
            lambda: ext.fsdp2_load_full_state_dict(accelerator, model, whole),
            lambda: accelerator.save_state(str(tmp_path / "never")),
            lambda: ext.save_sharded_model(model, tmp_path / "never"),
        ]
        for key, tensor, on_rank, its_calls in [
            ("head.weight", model.head.weight.detach().to_local(), devices.count - 1, calls),
            ("expanded", model.expanded, 0, calls),
            ("table", whole["table"], 0, calls[2:3]),
        ]:
            storage, values = tensor.untyped_storage(), tensor.clone()
            nbytes = storage.nbytes()
            storage.resize_(0 if rank() == on_rank else nbytes)
            for call in its_calls:
                assert f"{key} has had its memory freed" in error_of(call)
            storage.resize_(nbytes)
            overwrite(tensor, values)
            assert_same(bits(model.state_dict()), before)

    run_ranks(run, devices.count, devices.env).assert_succeeded()
    assert not (tmp_path / "never").exists()
