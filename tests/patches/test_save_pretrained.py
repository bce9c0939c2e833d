"""`save_pretrained` of a sharded model, as custom loops call it."""

import time

import peft
import pytest
import torch
from transformers import LlamaForCausalLM

from accelerate_fsdp2_ext.ranks import channel
from tests.support import models
from tests.support.compare import assert_same, bits
from tests.support.ranks import error_of, rank, run_ranks
from tests.support.runs import Loop

pytestmark = pytest.mark.core


def test_a_call_on_every_rank_writes_the_model(tmp_path):
    def run():
        loop = Loop(model=models.tied_llama).run(1)
        accelerator = loop.accelerator
        model = accelerator.unwrap_model(loop.model)
        example_options = {"is_main_process": accelerator.is_main_process, "save_function": accelerator.save}
        with torch.no_grad():  # which leaves the parameters gathered
            model(torch.arange(4)[None])
        model.save_pretrained(tmp_path / "example", **example_options)
        model.save_pretrained(str(tmp_path / "shards"), max_shard_size="4KB")
        model.save_pretrained(tmp_path / "variant", variant="ema")
        model.save_pretrained(tmp_path / "sharded state", state_dict=model.state_dict())
        model.save_pretrained(tmp_path / "full state", **example_options, state_dict=accelerator.get_state_dict(model))
        return bits(loop.run(1).model.state_dict())

    expected = run_ranks(run, env={"FSDP_RESHARD_AFTER_FORWARD": "false"}).values[0]
    assert len(list(tmp_path.glob("shards/*.safetensors"))) > 1
    for directory in tmp_path.iterdir():
        model = LlamaForCausalLM.from_pretrained(directory, variant="ema" if directory.name == "variant" else None)
        assert_same(expected, bits(model.state_dict()))


def test_an_adapter_is_written_with_the_weights_that_the_base_files_lack(tmp_path):
    models.llama().save_pretrained(tmp_path / "base")

    def load_base():
        return LlamaForCausalLM.from_pretrained(tmp_path / "base", use_kernels=False)

    def build(seed):
        model = load_base()
        model.model.norm.weight.data.normal_()
        return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"]))

    def run():
        loop = Loop(model=build).run(1)
        loop.model.save_pretrained(tmp_path / "all ranks")
        loop.model.save_pretrained(tmp_path / "selected", selected_adapters=["default"])
        loop.model.save_pretrained(tmp_path / "pickled", safe_serialization=False)
        state = {key: value.full_tensor() for key, value in loop.model.state_dict().items()}
        if rank() == 0:
            loop.model.save_pretrained(tmp_path / "full state", state_dict=state)
        return bits(state)

    expected = run_ranks(run).values[0]
    for name in ("all ranks", "selected", "pickled", "full state"):
        assert_same(expected, bits(peft.PeftModel.from_pretrained(load_base(), tmp_path / name).state_dict()))


def test_peft_converts_a_pissa_adapter_to_fit_the_base_files(tmp_path):
    if not hasattr(peft.utils.save_and_load, "_gather_state_dict_for_save"):
        pytest.skip("this peft cannot save a sharded adapter")
    models.llama().save_pretrained(tmp_path / "base")
    tokens = torch.arange(4)[None]

    def load_base():
        return LlamaForCausalLM.from_pretrained(tmp_path / "base", use_kernels=False)

    def build(seed):
        model = peft.get_peft_model(load_base(), peft.LoraConfig(r=2, init_lora_weights="pissa"))
        model.peft_config["default"].init_lora_weights = True
        model.save_pretrained(tmp_path / f"initial{rank()}")
        return model

    @torch.no_grad()
    def save(model):
        logits = model.eval()(tokens).logits
        conversion = {"path_initial_model_for_weight_conversion": str(tmp_path / "initial0")}
        model.save_pretrained(tmp_path / "converted", is_main_process=rank() == 0, **conversion)
        return logits

    expected = run_ranks(lambda: save(Loop(model=build).run(2).model)).values[0]
    torch.testing.assert_close(
        peft.PeftModel.from_pretrained(load_base(), tmp_path / "converted")(tokens).logits, expected
    )


@pytest.fixture
def short_barrier_times(monkeypatch):
    monkeypatch.setattr(channel, "_BARRIER_NOTICE_SECONDS", 0.1)
    monkeypatch.setattr(channel, "_BARRIER_GRACE_SECONDS", 2.0)


@pytest.mark.usefixtures("short_barrier_times")
def test_a_call_on_rank_0_alone_raises_and_names_the_remedy(tmp_path):
    def run():
        loop = Loop(model=models.llama)
        message = error_of(loop.model.save_pretrained, tmp_path) if rank() == 0 else None
        loop.accelerator.wait_for_everyone()
        return message

    message = run_ranks(run).values[0]
    assert "save_pretrained" in message and "rank 1 called wait_for_everyone instead" in message
    assert "do not put it under `if accelerator.is_main_process`" in message


@pytest.mark.usefixtures("short_barrier_times")
def test_a_rank_that_is_late_after_a_long_barrier_is_waited_for(tmp_path):
    def run():
        loop = Loop(model=models.llama)
        time.sleep(0.5 if rank() == 0 else 0)
        loop.accelerator.wait_for_everyone()
        time.sleep(3 * rank())
        loop.model.save_pretrained(tmp_path)

    run_ranks(run).assert_succeeded()
    assert (tmp_path / "model.safetensors").exists()
