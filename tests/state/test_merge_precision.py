"""`export --merge` where the run has loaded its base model in another dtype than that of the files."""

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import BitsAndBytesConfig

from accelerate_fsdp2_ext.cli.main import main
from tests.support import models
from tests.support.ranks import run_ranks
from tests.support.runs import train

from .test_base_weights import EAGER, add_lora, load
from .test_injected_adapters import inject_adapter


def test_a_merge_into_float32_keeps_updates_that_bfloat16_files_cannot_hold(tmp_path):
    models.llama().bfloat16().save_pretrained(tmp_path / "base")

    def build(seed):
        return add_lora(load(tmp_path / "base", dtype=torch.float32))

    run_ranks(lambda: train(tmp_path / "run", model=build, max_steps=2)).assert_succeeded()
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "adapter")]) == 0
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "merged"), "--merge", "--dtype", "float32"]) == 0
    model = peft.PeftModel.from_pretrained(load(tmp_path / "base", dtype=torch.float32), tmp_path / "adapter")
    merged = load_file(tmp_path / "merged/model.safetensors")
    torch.testing.assert_close(merged, dict(model.merge_and_unload().state_dict()), atol=0, rtol=0)


@pytest.mark.parametrize("add_adapter", [add_lora, inject_adapter])
def test_qlora_is_merged_into_the_weights_that_were_quantized_from_the_load_dtype(tmp_path, add_adapter):
    functional = pytest.importorskip("bitsandbytes.functional")
    models.llama(hidden_size=64, intermediate_size=128).save_pretrained(tmp_path / "base")

    def load_quantized():
        dtypes = {"bnb_4bit_compute_dtype": torch.bfloat16, "bnb_4bit_quant_storage": torch.bfloat16}
        config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **dtypes)
        return load(tmp_path / "base", dtype=torch.bfloat16, quantization_config=config)

    def run():
        weight = load_quantized().model.layers[0].mlp.up_proj.weight
        train(tmp_path / "run", model=lambda seed: add_adapter(load_quantized()), max_steps=2)
        return functional.dequantize_4bit(weight.data, weight.quant_state).float()

    expected = run_ranks(run, env=EAGER).values[0]
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "merged"), "--merge"]) == 0
    assert torch.equal(load_file(tmp_path / "merged/model.safetensors")["model.layers.0.mlp.up_proj.weight"], expected)
