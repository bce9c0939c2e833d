import json
import os

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer

import accelerate_fsdp2_ext as ext
from tests.support import models
from tests.support.compare import assert_same, bits
from tests.support.ranks import BACKGROUND, FULL, SHARDED, error_of, run_ranks
from tests.support.runs import Loop, make_trainer, outcome_of, train, train_on
from tests.support.text import tokenizer


@pytest.mark.core
@pytest.mark.parametrize("env", [SHARDED, FULL], ids=["sharded", "full"])
def test_save_model_writes_a_usable_model(tmp_path, env):
    def run():
        trainer = make_trainer(
            tmp_path,
            models.deepseek,
            max_steps=1,
            trainer=lambda: {"processing_class": tokenizer(), "data_collator": torch.utils.data.default_collate},
        )
        trainer.train()
        trainer.save_model()
        return bits(trainer.model.state_dict())

    weights = run_ranks(run, env=env).values[0]
    assert_same(weights, bits(AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()))
    assert AutoTokenizer.from_pretrained(tmp_path)("w4 w5")["input_ids"] == [4, 5]
    assert (tmp_path / "checkpoint-1/model.safetensors").exists() == (env == FULL)


def test_save_model_writes_an_adapter_for_lora(tmp_path):
    import peft

    def run():
        trainer = make_trainer(tmp_path, models.lora(models.llama, modules_to_save=["lm_head"]), max_steps=2)
        trainer.train()
        trainer.save_model(str(tmp_path / "adapter"))
        return bits(trainer.model.state_dict())

    weights = run_ranks(run).values[0]
    assert_same(weights, bits(peft.PeftModel.from_pretrained(models.llama(), tmp_path / "adapter").state_dict()))
    assert not (tmp_path / "adapter/model.safetensors").exists()


@pytest.mark.parametrize("env", [SHARDED, FULL], ids=["sharded", "full"])
def test_save_only_model(tmp_path, env):
    def run():
        saved = train(tmp_path, model=models.tied_llama, max_steps=2, save_only_model=True)
        message = error_of(train, tmp_path, tmp_path / "checkpoint-2", model=models.tied_llama)
        ext.configure(load_optimizer=False, load_scheduler=False, load_rng=False)
        assert_same(saved["model"], train(tmp_path, True, model=models.tied_llama, max_steps=2)["model"])
        return message

    message = run_ranks(run, env=env).values[1]
    assert "FSDP2_EXT_LOAD_OPTIMIZER=0 FSDP2_EXT_LOAD_SCHEDULER=0 FSDP2_EXT_LOAD_RNG=0" in message
    assert not list(tmp_path.glob("checkpoint-2/optimizer*"))


def test_changed_arguments_are_named_once_and_tokens_are_not_saved(tmp_path):
    train_on(tmp_path, hub_token="hf_secret").assert_succeeded()
    assert "hf_secret" not in (tmp_path / "checkpoint-2/fsdp2_ext_manifest.json").read_text()
    job = train_on(tmp_path / "elsewhere", tmp_path / "checkpoint-2", max_grad_norm=0.5, max_steps=4, run_name="other")
    (warning,) = job.warnings
    assert "max_grad_norm: 1.0 -> 0.5" in warning and "max_steps: 6 -> 4" in warning
    assert "run_name" not in warning and "output_dir" not in warning


def test_without_the_optimizer_the_first_step_has_the_schedulers_rate(trained, tmp_path):
    unbroken = trained[1][0]["logs"]
    resumed = train_on(tmp_path, trained[0] / "checkpoint-2", env={"FSDP2_EXT_LOAD_OPTIMIZER": "0"}).values[0]["logs"]
    assert resumed[2] == unbroken[2] and resumed[3]["loss"] != unbroken[3]["loss"]


def test_hub_pushes_get_the_committed_folder(tmp_path):
    class Pushing(Trainer):
        pushed = []

        def init_hf_repo(self, *args, **kwargs):
            self.push_in_progress = None

        def _push_from_checkpoint(self, folder):
            self.pushed.append((folder, "fsdp2_ext_manifest.json" in os.listdir(folder)))

    def run():
        make_trainer(tmp_path, max_steps=2, push_to_hub=True, trainer_class=Pushing).train()
        return Pushing.pushed

    assert run_ranks(run, env=BACKGROUND).values[0] == [(str(tmp_path / "checkpoint-2"), True)]


def test_a_subclass_with_its_own_random_state_code_still_resumes_exactly(tmp_path):
    class Overriding(Trainer):
        def _load_rng_state(self, checkpoint):
            super()._load_rng_state(checkpoint)

        def _save_optimizer_and_scheduler(self, output_dir):
            super()._save_optimizer_and_scheduler(output_dir)
            if self.args.should_save:
                torch.save([1], os.path.join(output_dir, "mine.pt"))

    def run(resume=None):
        trainer = make_trainer(tmp_path, trainer_class=Overriding)
        trainer.train(resume)
        return outcome_of(trainer)

    assert_same(run_ranks(run).values, run_ranks(lambda: run(str(tmp_path / "checkpoint-4"))).values)
    assert (
        "mine.pt" in json.loads((tmp_path / "checkpoint-2/fsdp2_ext_manifest.json").read_text())["checkpoint"]["files"]
    )


@pytest.mark.core
def test_the_gradient_scaler_and_hooks_files_come_back(tmp_path):
    def run(resume):
        loop = Loop()
        scaler = loop.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0 if resume else 64.0)
        found = []
        loop.accelerator.register_save_state_pre_hook(
            lambda _, __, folder: torch.save(7, os.path.join(folder, f"hook{loop.accelerator.process_index}"))
        )
        loop.accelerator.register_load_state_pre_hook(
            lambda _, folder: found.append(torch.load(os.path.join(folder, "hook1")))
        )
        (loop.accelerator.load_state if resume else loop.accelerator.save_state)(tmp_path)
        return scaler.get_scale(), found

    assert run_ranks(lambda: [run(False), run(True)]).values[0] == [(64.0, []), (64.0, [7])]


def test_one_trainer_can_train_and_then_resume(tmp_path):
    def run():
        trainer = make_trainer(tmp_path)
        trainer.train()
        first = outcome_of(trainer)
        trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
        assert_same(first, outcome_of(trainer))

    assert run_ranks(run).values == [None, None]
