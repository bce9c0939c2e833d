"""accelerate's torchao recipe for fp8, emulated on CPU ranks."""

import gc

import pytest
import torch
from accelerate.utils import AORecipeKwargs
from safetensors.torch import load_file
from torchao.float8 import Float8LinearConfig

import accelerate_fsdp2_ext as ext
from accelerate_fsdp2_ext.cli.main import main
from tests.support import models
from tests.support.compare import assert_same, bits, frozen
from tests.support.ranks import BACKGROUND, FULL, SHARDED, run_ranks
from tests.support.runs import Loop

# accelerate refuses fp8 otherwise.
ON_EVERY_RANK = {"FSDP_CPU_RAM_EFFICIENT_LOADING": "false"}


def wide_llama(seed):
    return models.llama(seed, hidden_size=32, intermediate_size=48)


def fp8_loop(seed=0):
    recipe = AORecipeKwargs(
        config=Float8LinearConfig(emulate=True, enable_fsdp_float8_all_gather=True, pad_inner_dim=True)
    )
    loop = Loop(seed, model=wide_llama, mixed_precision="fp8", kwargs_handlers=[recipe])
    assert any(type(each._local_tensor) is not torch.Tensor for each in loop.model.parameters())
    return loop


def weights(loop):
    def plain(tensor):
        local = tensor._local_tensor
        return type(tensor).from_local(
            getattr(local, "_tensor", local),
            tensor.device_mesh,
            tensor.placements,
            shape=tensor.shape,
            stride=tensor.stride(),
        )

    return bits({key: plain(value) for key, value in loop.model.state_dict().items()})


def outcome(loop):
    return {"weights": weights(loop), "losses": frozen(loop.losses), "moments": frozen(loop.optimizers[0].state_dict())}


@pytest.mark.slow
def test_it_trains_as_on_stock():
    def run():
        return outcome(fp8_loop().run(3))

    stock = run_ranks(run, env=ON_EVERY_RANK, stock=True).values
    assert_same(stock, run_ranks(run, env=ON_EVERY_RANK).values)


@pytest.mark.parametrize("env", [SHARDED, FULL, BACKGROUND], ids=["sharded", "full", "background"])
def test_it_resumes_bitwise_reshards_and_exports(tmp_path, env):
    env = env | ON_EVERY_RANK

    def first():
        loop = fp8_loop().run(2)
        loop.accelerator.save_state(tmp_path / "state")
        ext.save_sharded_model(loop.model, tmp_path / "model")
        return outcome(loop), outcome(loop.run(5))

    def resumed(steps_before, steps):
        loop = fp8_loop(1).run(steps_before)
        loop.accelerator.load_state(tmp_path / "state")
        loop.pending = None
        return outcome(loop.run(steps))

    saved, expected = run_ranks(first, env=env).values[0]
    assert_same([expected] * 2, run_ranks(lambda: [resumed(0, 5), resumed(1, 5)], env=env).values[0])
    assert_same(saved, run_ranks(lambda: resumed(0, 2), 1, env).values[0])
    assert main(["export", str(tmp_path / "state"), str(tmp_path / "export")]) == 0
    for name in ("model", "export"):
        assert_same(saved["weights"], bits(load_file(tmp_path / name / "model.safetensors")))


@pytest.mark.slow
def test_after_prepare_a_rank_holds_only_its_shards():
    def run():
        gc.unfreeze()
        loop = fp8_loop()
        gc.collect()
        tensors = [each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter)]
        wholes = [
            each for each in tensors if each.shape == (48, 32) and not each.is_meta and each.untyped_storage().size()
        ]
        return len(wholes), len(loop.losses)

    assert run_ranks(run, env=ON_EVERY_RANK).values == [(0, 0)] * 2
