"""Adapters that transformers' `add_adapter`, or a later call of peft's, has added to a model."""

import accelerate
import peft
import pytest
import torch
from safetensors.torch import load_file

import accelerate_fsdp2_ext as ext
from accelerate_fsdp2_ext.cli.main import main
from tests.support import models
from tests.support.compare import assert_same, bits
from tests.support.ranks import BACKGROUND, FULL, run_ranks
from tests.support.runs import Loop, make_trainer

from .test_base_weights import TOKENS, add_lora, load, train_unseeded

pytestmark = pytest.mark.core


def make_config(**options):
    return peft.LoraConfig(r=2, target_modules=["q_proj"], **options)


def inject_adapter(model):
    model.add_adapter(make_config(modules_to_save=["lm_head"]))
    return model


def add_second_adapter(model):
    model = add_lora(model)
    model.add_adapter("second", make_config())
    model.set_adapter("second")
    return model


def assert_exports_predict(directory, expected_logits, adapter_names=("adapter",)):
    assert main(["export", str(directory / "run"), str(directory / "adapter")]) == 0
    assert main(["export", str(directory / "run"), str(directory / "merged"), "--merge"]) == 0

    def load_adapter(name):
        model = load(directory / "base")
        model.resize_token_embeddings(expected_logits.shape[-1])
        return peft.PeftModel.from_pretrained(model, directory / name)

    opened = map(load_adapter, adapter_names)
    for model in (*opened, load(directory / "merged")):
        torch.testing.assert_close(model(TOKENS).logits, expected_logits, atol=1e-5, rtol=0)


@pytest.mark.parametrize("environment", [FULL, BACKGROUND], ids=str)
def test_an_injected_adapter_resumes_and_is_saved_exported_and_merged(tmp_path, environment):
    models.llama().save_pretrained(tmp_path / "base")

    def run(output_name, checkpoint=None):
        return train_unseeded(lambda: inject_adapter(load(tmp_path / "base")), tmp_path / output_name, checkpoint)

    outcome, logits = run_ranks(lambda: run("first"), env=environment).values[0]
    resumed = run_ranks(lambda: run("run", tmp_path / "first/checkpoint-2"), env=environment)
    assert_same(outcome, resumed.values[0][0])
    assert not resumed.warnings
    assert_exports_predict(tmp_path, logits, ["adapter", "run/final"])


def test_a_second_adapter_is_exported_and_merged_without_the_first(tmp_path):
    models.llama().save_pretrained(tmp_path / "base")
    job = run_ranks(lambda: train_unseeded(lambda: add_second_adapter(load(tmp_path / "base")), tmp_path / "run"))
    assert_exports_predict(tmp_path, job.values[0][1])


def with_edited_row(model):
    model.lm_head.weight.data[-1] = torch.rand(16)
    model.add_adapter(make_config())
    model.model.norm.requires_grad_()
    return model


def with_new_tokens(model):
    model.resize_token_embeddings(40)
    model.add_adapter(make_config(modules_to_save=["embed_tokens", "lm_head"]))
    return model


@pytest.mark.parametrize("script", [with_edited_row, with_new_tokens])
def test_an_injected_adapter_takes_the_weights_that_the_base_files_lack(tmp_path, script):
    models.llama().save_pretrained(tmp_path / "base")

    def run(output_name, checkpoint=None):
        return train_unseeded(lambda: script(load(tmp_path / "base")), tmp_path / output_name, checkpoint)

    run_ranks(lambda: run("first")).assert_succeeded()
    logits = run_ranks(lambda: run("run", tmp_path / "first/checkpoint-2")).values[0][1]
    assert_exports_predict(tmp_path, logits, ["adapter", "run/final"])
    for name in ("adapter", "run/final"):
        assert not [key for key in load_file(tmp_path / name / "adapter_model.safetensors") if "mlp" in key]


def test_a_merge_refuses_a_new_layer_beside_an_injected_adapter(tmp_path, capsys):
    models.llama().save_pretrained(tmp_path / "base")

    def build():
        model = load(tmp_path / "base")
        model.model.norm = torch.nn.Sequential(model.model.norm, torch.nn.Linear(16, 16, bias=False))
        return inject_adapter(model)

    run_ranks(lambda: train_unseeded(build, tmp_path / "run")).assert_succeeded()
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "merged"), "--merge"]) == 2
    assert "model.norm.1.weight" in capsys.readouterr().err


def test_an_injected_adapter_loads_from_its_own_files(tmp_path):
    models.llama().save_pretrained(tmp_path / "base")

    def build(seed):
        torch.manual_seed(seed)
        return with_edited_row(load(tmp_path / "base"))

    def run():
        trainer = make_trainer(tmp_path / "run", build, max_steps=2, save_only_model=True)
        trainer.train()
        ext.save_sharded_model(trainer.model, tmp_path / "export")
        first, second = Loop(model=build, seed=1), Loop(model=build, seed=2)
        ext.load_sharded_model(first.model, tmp_path / "export")
        plugin = second.accelerator.state.fsdp_plugin
        load_model = accelerate.utils.load_fsdp_model
        load_model(plugin, second.accelerator, second.model, tmp_path / "run/checkpoint-2", adapter_only=True)
        return [bits(owner.model.state_dict()) for owner in (trainer, first, second)]

    expected, *loaded = run_ranks(run, env=FULL).values[0]
    assert_same([expected] * 2, loaded)


def test_a_whole_model_with_peft_layers_is_written_with_a_warning(tmp_path):
    def run():
        loop = Loop(model=lambda seed: peft.inject_adapter_in_model(make_config(), models.llama()))
        ext.save_sharded_model(loop.model, tmp_path)

    assert run_ranks(run).warned("q_proj.base_layer.weight, which from_pretrained does not load")


def test_a_merged_model_and_a_diffusers_model_are_saved_whole(tmp_path):
    diffusers = pytest.importorskip("diffusers")

    def build_merged(seed):
        model = inject_adapter(models.llama())
        return peft.get_peft_model(model, make_config()).merge_and_unload().requires_grad_()

    def run():
        ext.save_sharded_model(Loop(model=build_merged).model, tmp_path / "merged")
        blocks = {"down_block_types": ["DownEncoderBlock2D"], "up_block_types": ["UpDecoderBlock2D"]}
        autoencoder = diffusers.AutoencoderKL(block_out_channels=[4], norm_num_groups=2, **blocks)
        autoencoder.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q"]))
        ext.save_sharded_model(autoencoder, tmp_path / "diffusers")

    run_ranks(run).assert_succeeded()
    assert (tmp_path / "merged/model.safetensors").exists()
    assert (tmp_path / "diffusers/diffusion_pytorch_model.safetensors").exists()
