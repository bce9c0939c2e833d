"""`load_sharded_model` from FP8 and FP4 files, on real ranks."""

import json

import pytest
import torch
from accelerate import Accelerator, init_empty_weights
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.conversion_mapping import get_model_conversion_mapping

import accelerate_fsdp2_ext as ext
from accelerate_fsdp2_ext.cli.main import main
from accelerate_fsdp2_ext.pretrained import reading
from benchmarks.counting import extra_mib
from tests.support import pretrained_files
from tests.support.compare import assert_same, bits
from tests.support.ranks import run_ranks


def empty(folder):
    with init_empty_weights():
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.float32)


def weights_in(folder):
    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return bits(model.float().state_dict())  # some releases dequantize to bf16 whatever the dtype


@pytest.mark.parametrize(
    "write",
    [
        pretrained_files.write_deepseek_v4,
        pretrained_files.write_fp8,
        pytest.param(pretrained_files.write_gpt_oss, marks=pytest.mark.core),
    ],
)
def test_ranks_that_split_blocks_get_transformers_bits_and_save_a_model_that_loads(tmp_path, write):
    published = write(tmp_path / "published")

    def run():
        accelerator, model = Accelerator(), empty(published)
        model, _ = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
        ext.load_sharded_model(model, published)
        ext.save_sharded_model(model, tmp_path / "saved")
        accelerator.save_state(tmp_path / "state")

        plain = AutoModelForCausalLM.from_pretrained(published, dtype=torch.float32).float()
        dequantizer = reading.dequantizer_for(AutoConfig.from_pretrained(published).quantization_config)
        plain._weight_conversions = get_model_conversion_mapping(plain, None, dequantizer)  # as 5.17 leaves them
        ext.save_sharded_model(fully_shard(plain), tmp_path / "dequantized by transformers")

        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
        by_columns = fully_shard(
            empty(published),
            mesh=mesh,
            shard_placement_fn=lambda each: Shard(each.ndim - 1 if each.shape[-1] % 2 == 0 else 0),
        )
        ext.load_sharded_model(by_columns, published)
        return [bits(each.state_dict()) for each in (model, by_columns)]

    expected = weights_in(published)
    assert_same([[expected] * 2] * 4, run_ranks(run, 4).values)
    assert not main(["export", str(tmp_path / "state"), str(tmp_path / "exported")])
    for folder in ("saved", "exported", "dequantized by transformers"):
        assert "quantization_config" not in json.loads((tmp_path / folder / "config.json").read_text())
        assert_same(expected, weights_in(tmp_path / folder))


def test_shards_on_an_accelerator_are_filled_tile_by_tile(tmp_path, devices):
    pretrained_files.write_gpt_oss(tmp_path)

    def run():
        ext.configure(memory_budget="64KiB")
        model = empty(tmp_path)
        model, _ = Accelerator().prepare(model, torch.optim.SGD(model.parameters()))
        ext.load_sharded_model(model, tmp_path)
        return model.device.type, bits(model.state_dict())

    (weights,) = run_ranks(lambda: weights_in(tmp_path), 1).values  # The MXFP4 quantizer initializes CUDA.
    expected = (devices.type, weights)
    assert run_ranks(run, devices.count, env=devices.env).values == [expected] * devices.count


def test_one_large_expert_is_dequantized_within_the_budget(tmp_path):
    """Unpacking it whole would take some 100 MiB."""
    config = pretrained_files.deepseek_v4_config(hidden_size=2048, moe_intermediate_size=2048, n_routed_experts=2)
    config.num_hidden_layers, config.layer_types, config.mlp_layer_types = 1, config.layer_types[:1], ["moe"]
    pretrained_files.write_deepseek_v4(tmp_path / "large", config)
    pretrained_files.write_deepseek_v4(tmp_path / "small")

    def run():
        ext.configure(memory_budget="8MiB")
        small, large = (AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("small", "large"))
        ext.load_sharded_model(small, tmp_path / "small")  # code is loaded at its first use
        large.load_state_dict({key: torch.zeros_like(each) for key, each in large.state_dict().items()}, assign=True)
        return extra_mib(lambda: ext.load_sharded_model(large, tmp_path / "large"))

    assert run_ranks(run, 1).values[0] < 8
