"""Models with load logic of their own, odd buffers, or several adapters."""

import functools

import pytest
import torch
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from torch.distributed.fsdp import MixedPrecisionPolicy
from transformers import TrainerCallback

import accelerate_fsdp2_ext as ext
from tests.support import models
from tests.support.compare import assert_same, bits
from tests.support.ranks import FULL, SHARDED, error_of, run_ranks
from tests.support.runs import Loop, assert_loop_is_exact, assert_trainer_is_exact


class Migrating(models.Net):
    """Renames `head`, converts a weight, and adds an entry that old checkpoints lack."""

    def __init__(self, seed=0):
        super().__init__(seed)
        self.output = self._modules.pop("head")
        self.register_buffer("version", torch.zeros(()))
        self.blocks[0].register_load_state_dict_pre_hook(self.double)

    @staticmethod
    def double(module, state, prefix, *args):
        state[f"{prefix}linear.weight"] = state[f"{prefix}linear.weight"] * 2

    def _load_from_state_dict(self, state, prefix, *args):
        if "head.weight" in state:
            state["output.weight"] = state.pop("head.weight")
        state.setdefault("version", torch.ones(()))
        super()._load_from_state_dict(state, prefix, *args)


def prepared(model):
    accelerator = Accelerator()
    return accelerator, accelerator.prepare(model)


@pytest.mark.parametrize("env", [SHARDED, FULL], ids=["sharded", "full"])
def test_a_models_own_load_logic_renames_adds_and_converts(tmp_path, env):
    expected = Migrating(1)
    expected.load_state_dict(models.Net(0).state_dict())

    def run():
        accelerator, model = prepared(models.Net(0))
        accelerator.save_state(tmp_path / "state")
        ext.save_sharded_model(model, tmp_path / "model")
        loads = [
            lambda accelerator, model: accelerator.load_state(tmp_path / "state"),
            lambda accelerator, model: ext.load_sharded_model(model, tmp_path / "model"),
            lambda accelerator, model: ext.fsdp2_load_full_state_dict(accelerator, model, models.Net(0).state_dict()),
        ]
        found = []
        for load in loads:
            accelerator, model = prepared(Migrating(1))
            load(accelerator, model)
            found.append(bits(model.state_dict()))
        return found

    found = run_ranks(run, env=env | {"FSDP_CPU_RAM_EFFICIENT_LOADING": "false"}).values
    assert_same([[bits(expected.state_dict())] * 3] * 2, found)


def test_what_does_not_fit_after_the_models_own_logic_changes_nothing(tmp_path):
    def run():
        prepared(models.Net(0, blocks=3))[0].save_state(tmp_path)
        accelerator, model = prepared(Migrating(1))
        before = bits(model.state_dict())
        message = error_of(accelerator.load_state, tmp_path)
        assert_same(before, bits(model.state_dict()))
        return message

    assert "Surplus: blocks.2" in run_ranks(run, env={"FSDP_CPU_RAM_EFFICIENT_LOADING": "false"}).values[1]


class OddBuffers(models.Net):
    def __init__(self, seed=0):
        super().__init__(seed)
        self.register_buffer("expanded", (torch.arange(4.0) + seed).expand(3, 4))
        self.register_buffer("transposed", torch.rand(3, 4).t())
        self.register_buffer("conjugate", torch.rand(3, dtype=torch.complex64).conj())
        self.register_buffer("hidden_expanded", torch.arange(4.0).expand(2, 4), persistent=False)

    def state_dict(self, *args, **kwargs):
        state = super().state_dict(*args, **kwargs)
        return state if kwargs.get("keep_vars") else {key: value.resolve_conj() for key, value in state.items()}


@pytest.mark.parametrize("env", [SHARDED, FULL], ids=["sharded", "full"])
def test_expanded_transposed_and_conjugate_buffers(tmp_path, env):
    assert_loop_is_exact(tmp_path, env=env, model=OddBuffers)


DTYPES = "complex64 uint16 uint32 uint64 float8_e4m3fn float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2"


def test_every_dtype_that_safetensors_writes(tmp_path):
    def build(seed):
        model = models.Net(seed)
        for name in DTYPES.split():
            model.register_buffer(name, torch.randint(100, (2, 16), dtype=torch.uint8).view(getattr(torch, name)))
        return model

    def run():
        ext.save_sharded_model(prepared(build(0))[1], tmp_path)
        ext.load_sharded_model(model := prepared(build(1))[1], tmp_path)
        return bits(model.state_dict())

    assert_same([bits(build(0).state_dict())] * 2, run_ranks(run).values)


def with_a_second_adapter(seed):
    model = models.lora(models.llama)(seed)
    model.add_adapter("slow", model.peft_config["default"])
    model.set_adapter("default")
    model.get_base_model().register_buffer("steps", torch.zeros(()))
    return model


class Follows(TrainerCallback):
    @torch.no_grad()
    def on_step_end(self, *args, model, **kwargs):
        parameters = dict(model.named_parameters())
        for name in (name for name in parameters if ".slow." in name):
            parameters[name].lerp_(parameters[name.replace(".slow.", ".default.")], 0.5)
        model.get_base_model().steps += 1


@pytest.mark.parametrize("env", [SHARDED, FULL], ids=["sharded", "full"])
def test_every_adapter_and_the_base_models_buffers_are_saved(tmp_path, env):
    assert_trainer_is_exact(tmp_path, env=env, model=with_a_second_adapter, trainer=lambda: {"callbacks": [Follows()]})


@pytest.mark.core
@pytest.mark.parametrize("stock", [False, True], ids=["ours", "stocks"])
def test_accumulation_starts_at_a_steps_beginning_on_every_rank(tmp_path, stock):
    build = functools.partial(Loop, model=models.llama)

    def resume():
        loop, synced = build(1, gradient_accumulation_steps=2), []
        loop.run(1).accelerator.load_state(tmp_path)
        assert not any(parameter.grad is not None for parameter in loop.model.parameters())
        loop.batches = 0
        loop.run(6, lambda step: synced.append(loop.accelerator.sync_gradients))
        return synced

    run_ranks(
        lambda: build(gradient_accumulation_steps=3).run(3).accelerator.save_state(tmp_path), stock=stock
    ).assert_succeeded()
    assert run_ranks(resume, 3, timeout=30).values == [[False, True, False]] * 3


@pytest.mark.core
@pytest.mark.parametrize("mixed_precision", ["no", "bf16"])
def test_load_state_discards_reduced_and_unreduced_gradients(tmp_path, mixed_precision):
    def run():
        # With a wider reduce_dtype, torch 2.11 accumulates unreduced gradients in a separate tensor.
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if mixed_precision == "bf16" else None
        plugin = FullyShardedDataParallelPlugin(mixed_precision_policy=policy)
        loop = Loop(model=models.llama, fsdp_plugin=plugin)
        batch = next(iter(loop.loader))
        loop.accelerator.save_state(tmp_path)
        loop.step(batch)
        expected = loop.state()
        for requires_sync in (True, False):
            loop.model.set_requires_gradient_sync(requires_sync)
            loop.accelerator.backward(loop.model(**batch)["loss"])
            loop.optimizers[0].zero_grad()
            loop.accelerator.load_state(tmp_path)
            loop.model.set_requires_gradient_sync(True)
            loop.step(batch)
            assert_same(expected, loop.state())

    run_ranks(run).assert_succeeded()
