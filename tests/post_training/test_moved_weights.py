"""Whatever has moved from a peft model's base model is saved with the adapter, and nothing else is."""

import peft
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch.distributed.fsdp import FSDPModule
from transformers import AutoModelForCausalLM, LlamaForCausalLM, TrainerCallback

import accelerate_fsdp2_ext as ext
from accelerate_fsdp2_ext.cli.main import main
from accelerate_fsdp2_ext.format import manifest
from accelerate_fsdp2_ext.tensors.summaries import Fingerprinter
from tests.support import models
from tests.support.compare import assert_same, bits
from tests.support.ranks import BACKGROUND, FULL, SHARDED, SIMULATED_DEVICE, rank, run_ranks
from tests.support.runs import Loop, make_trainer

MOVED = ["model.norm.weight", "model.embed_tokens.weight", "model.layers.0.self_attn.q_proj.base_layer.weight"]


def extras_in(folder):
    keys = load_file(folder / "adapter_model.safetensors")
    return {key.removeprefix("base_model.model.") for key in keys if "lora_" not in key}


def lora_on(base):
    return models.lora(lambda seed: AutoModelForCausalLM.from_pretrained(base, use_kernels=False))


class Moves(TrainerCallback):
    """All before the first save."""

    def on_step_end(self, args, state, control, model, **_):
        norm, embedding, projection = map(model.base_model.model.get_parameter, MOVED)
        if state.global_step == 1:
            norm.requires_grad_(False)
            projection.data.mul_(1.5)
            if rank() == 1:
                embedding.to_local().data[3, 2] += 1
        model.base_model.model.lm_head.weight.mul_(1)


@pytest.mark.parametrize(
    "env",
    [
        SHARDED,
        pytest.param(FULL | BACKGROUND, marks=pytest.mark.core),
        pytest.param(SIMULATED_DEVICE, marks=pytest.mark.slow),
    ],
    ids=["sharded", "full", "device"],
)
def test_moved_weights_reach_every_later_save(tmp_path, env):
    models.llama().save_pretrained(tmp_path / "base")
    build = lora_on(tmp_path / "base")

    def first():
        trainer = make_trainer(tmp_path / "first", build, max_steps=4, trainer=lambda: {"callbacks": [Moves()]})
        trainer.model.base_model.model.model.norm.requires_grad_(True)
        trainer.train()
        trainer.save_model(tmp_path / "unbroken")
        return bits(trainer.model.state_dict())

    def resumed():
        trainer = make_trainer(tmp_path / "run", build, seed=1, max_steps=4)
        trainer.train(str(tmp_path / "first/checkpoint-2"))
        trainer.save_model(tmp_path / "final")
        ext.save_sharded_model(trainer.model, tmp_path / "sharded")
        return bits(trainer.model.state_dict())

    expected = run_ranks(first, env=env).values[0]
    assert_same(expected, run_ranks(resumed, env=env).values[0])
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "exported")]) == 0
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "merged"), "--merge"]) == 0
    for name in ("unbroken", "final", "sharded", "exported"):
        assert extras_in(tmp_path / name) == set(MOVED)
        model = peft.PeftModel.from_pretrained(LlamaForCausalLM.from_pretrained(tmp_path / "base"), tmp_path / name)
        assert_same(expected, bits(model.state_dict()))
    merged = LlamaForCausalLM.from_pretrained(tmp_path / "merged")
    assert_same(bits(model.merge_and_unload().state_dict()), bits(merged.state_dict()))


def counting_llama(seed):
    model = models.llama(seed)
    model.register_buffer("still", torch.rand(3))
    model.register_buffer("count", torch.zeros(()))
    model.load_state_dict(model.state_dict())  # as if from files
    return model


def test_only_what_has_moved_is_saved(tmp_path):
    def run():
        loop = Loop(model=models.lora(counting_llama)).run(2)
        model, found = loop.model, {}

        def save(name, model=model):
            ext.save_sharded_model(model, tmp_path / name)
            found[name] = extras_in(tmp_path / name)

        save("plain")
        model.load_state_dict(model.state_dict())
        model.merge_adapter()
        save("merged")
        model.unmerge_adapter()
        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.unshard()
        model.merge_adapter()
        model.unmerge_adapter()
        save("unmerged")
        loop.accelerator.save_state(tmp_path / "earlier")
        model.base_model.model.count = model.base_model.model.count + 1
        save("buffer")
        loop.accelerator.load_state(tmp_path / "earlier")
        save("rolled back")

        again = Loop(
            model=lambda seed: peft.PeftModel.from_pretrained(counting_llama(0), tmp_path / "buffer", is_trainable=True)
        )
        save("second stage", again.run(1).model)
        save("cast", again.model.to(torch.bfloat16))
        return found

    expected = {name: set() for name in ("plain", "merged", "unmerged", "rolled back")}
    assert run_ranks(run).values == [expected | {name: {"count"} for name in ("buffer", "second stage", "cast")}] * 2


def test_a_base_that_is_loaded_after_prepare_has_not_moved(tmp_path):
    def run():
        build = models.lora(counting_llama)
        weights, empty = build(0).state_dict(), build(0)
        for module in empty.modules():
            for name, each in list(module.named_parameters(recurse=False)):
                setattr(module, name, torch.nn.Parameter(each.to("meta"), each.requires_grad))
        loop = Loop(model=lambda seed: empty)
        ext.fsdp2_load_full_state_dict(loop.accelerator, loop.model, weights)
        loop.run(1).model.base_model.model.model.norm.weight.data.add_(1)
        ext.save_sharded_model(loop.model, tmp_path)

    run_ranks(run).assert_succeeded()
    assert extras_in(tmp_path) == {"model.norm.weight"}


@pytest.mark.slow
def test_an_older_checkpoints_buffers_are_exported(tmp_path):
    build = models.lora(models.deepseek, target_modules=["q_a_proj"])
    run_ranks(lambda: make_trainer(tmp_path, build, max_steps=1).train()).assert_succeeded()
    assert main(["export", str(tmp_path), str(tmp_path / "new")]) == 0
    path = tmp_path / "checkpoint-1/fsdp2_ext_manifest.json"
    written = manifest.parse(path.read_bytes(), path)
    del written.details["compared_with_base"]
    path.write_bytes(manifest.serialize(written, path))
    assert main(["export", str(tmp_path), str(tmp_path / "old")]) == 0
    base = models.deepseek(0)
    assert extras_in(tmp_path / "new") == set()
    assert extras_in(tmp_path / "old") == dict(base.named_buffers()).keys() & base.state_dict().keys() != set()


@given(st.sampled_from([torch.bfloat16, torch.float32, torch.float64, torch.uint8]), st.integers(2, 70000), st.data())
def test_a_fingerprint_tells_a_flipped_bit_and_a_swap(dtype, size, data):
    tensor, fingerprint = (torch.arange(size) % 2 + 1).to(dtype), Fingerprinter()
    flipped = tensor.clone()
    flipped.view(torch.uint8)[data.draw(st.integers(0, tensor.nbytes - 1))] ^= 1 << data.draw(st.integers(0, 7))
    swapped = torch.cat([tensor[:2].flip(0), tensor[2:]])
    assert len({int(fingerprint(each, dtype)) for each in (tensor, tensor.clone(), flipped, swapped)}) == 3
