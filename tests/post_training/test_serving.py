"""What comes out of a run can be served as it is."""

import copy
import shutil

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, TrainerCallback

import accelerate_fsdp2_ext as ext
from accelerate_fsdp2_ext.cli.main import main
from tests.support import data, models
from tests.support.compare import assert_same, bits
from tests.support.files import flip, truncate
from tests.support.ranks import BACKGROUND, FULL, SHARDED, error_of, run_ranks
from tests.support.runs import Loop, make_trainer, train_on
from tests.support.text import tokenizer

TEMPLATE = "{% for message in messages %}{{ message.content }} <end>{% endfor %}"


def command(*arguments):
    return main(list(map(str, arguments)))


def whole(model):
    return {
        key: value.full_tensor() if hasattr(value, "full_tensor") else value
        for key, value in model.state_dict().items()
    }


def with_an_end_token():
    words = tokenizer()
    words.add_special_tokens({"eos_token": "<end>"})
    words.chat_template = TEMPLATE
    return words


@pytest.mark.core
@pytest.mark.parametrize("env", [SHARDED, FULL, BACKGROUND], ids=["sharded", "full", "background"])
@pytest.mark.parametrize("wrap", [lambda build: build, models.lora], ids=["whole", "lora"])
def test_checkpoints_and_exports_carry_tokenizer_template_and_generation_config(tmp_path, env, wrap):
    build = wrap(lambda seed: models.llama(seed, vocab_size=32))
    job = train_on(
        tmp_path, env=env, model=build, max_steps=2, trainer=lambda: {"processing_class": with_an_end_token()}
    )
    job.assert_succeeded()
    assert command("export", tmp_path, tmp_path / "export") == 0
    for folder in (tmp_path / "checkpoint-2", tmp_path / "export"):
        words = AutoTokenizer.from_pretrained(folder)
        assert words.apply_chat_template([{"role": "user", "content": "w5"}])["input_ids"] == [5, 31]
        assert 31 in GenerationConfig.from_pretrained(folder).eos_token_id


@pytest.mark.parametrize(
    ("env", "original", "target", "vocabulary"),
    [
        (SHARDED, models.deepseek, "q_a_proj", None),
        (SHARDED, models.llama, "q_proj", 34),
        (FULL, models.llama, "q_proj", 34),
    ],
    ids=["moving-buffers", "added-tokens", "full"],
)
def test_what_trains_beside_a_lora_is_exported_and_merged(tmp_path, caplog, env, original, target, vocabulary):
    def build(seed):
        base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        base.resize_token_embeddings(vocabulary, mean_resizing=False)
        config = peft.LoraConfig(r=2, init_lora_weights=False, target_modules=[target])
        model = peft.get_peft_model(base, config)
        base.model.norm.requires_grad_(True)
        return model

    class MovesBuffers(TrainerCallback):
        def on_step_end(self, *args, model, **kwargs):
            for buffer in (each for each in model.buffers() if each.shape == (5,)):
                buffer += 0.25

    def run():
        trainer = make_trainer(tmp_path / "run", build, max_steps=2, trainer=lambda: {"callbacks": [MovesBuffers()]})
        plain = copy.deepcopy(trainer.model)
        trainer.train()
        trainer.save_model(tmp_path / "saved")
        plain.load_state_dict(whole(trainer.model))
        return bits(dict(plain.named_parameters())), bits(plain.merge_and_unload().state_dict())

    run_ranks(lambda: original(0).save_pretrained(tmp_path / "base"), 1).assert_succeeded()
    job = run_ranks(run, env=env | {"FSDP_CPU_RAM_EFFICIENT_LOADING": "false"})
    parameters, merged = job.values[0]
    assert job.warned("norm.weight")
    assert command("export", tmp_path / "run", tmp_path / "adapter") == 0 and "norm.weight" in caplog.text
    for name in ("saved", "adapter"):
        base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        base.resize_token_embeddings(vocabulary, mean_resizing=False)
        assert_same(parameters, bits(dict(peft.PeftModel.from_pretrained(base, tmp_path / name).named_parameters())))
    assert command("diff", tmp_path / "adapter", tmp_path / "run/checkpoint-2") == 0
    (tmp_path / "base").rename(tmp_path / "moved base")
    assert command("export", tmp_path / "run", tmp_path / "merged", "--merge") == 2
    assert command("export", tmp_path / "run", tmp_path / "merged", "--merge", "--base", tmp_path / "moved base") == 0
    assert_same(merged, bits(AutoModelForCausalLM.from_pretrained(tmp_path / "merged").state_dict()))


@pytest.fixture(scope="module")
def run_folder(tmp_path_factory):
    """Its best checkpoint is the first."""
    folder = tmp_path_factory.mktemp("run")
    best = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "loss", "greater_is_better": True}
    train_on(folder, model=models.deepseek, trainer=lambda: {"eval_dataset": data.Rows(4)}, **best).assert_succeeded()
    return folder


@pytest.mark.slow
def test_export_takes_a_runs_newest_good_or_best_checkpoint(run_folder, tmp_path, caplog):
    run = shutil.copytree(run_folder, tmp_path / "moved")

    def exported(*options):
        assert command("export", run, tmp_path / "out", *options) == 0
        return [step for step in (2, 4, 6) if command("diff", tmp_path / "out", run_folder / f"checkpoint-{step}") == 0]

    assert (exported(), exported("--best")) == ([6], [2])
    assert "no tokenizer" in caplog.text
    flip(run / "checkpoint-6/pytorch_model_fsdp_0/__1_0.distcp")
    assert exported() == [4] and "newer ones are unusable" in caplog.text
    assert command("export", run, tmp_path / "out", "--merge") == 2


def test_verify_and_diff_take_a_models_folder(run_folder, tmp_path):
    for name, step, size in (("a", 2, "50KB"), ("b", 2, "5GB"), ("c", 4, "5GB")):
        assert command("export", run_folder / f"checkpoint-{step}", tmp_path / name, "--max-shard-size", size) == 0
    assert [command("diff", tmp_path / "a", tmp_path / name) for name in "bc"] == [0, 1]
    assert command("verify", tmp_path / "a") == 0
    truncate(next(tmp_path.glob("a/model-00002*")))
    assert command("verify", tmp_path / "a") == 1


@pytest.mark.core
def test_a_new_run_starts_from_a_checkpoints_weights(tmp_path):
    expected = train_on(tmp_path, model=models.llama, max_steps=2).values[0]["model"]
    shutil.rmtree(tmp_path / "checkpoint-2/optimizer_0")

    def run():
        loop = Loop(1, model=lambda seed: models.llama(seed).to("meta"))
        assert ext.load_sharded_model(loop.model, tmp_path / "checkpoint-2") == ([], [])
        assert "does not fit" in error_of(ext.load_sharded_model, models.Net(), tmp_path / "checkpoint-2")
        return loop.state()["model"], torch.isfinite(torch.tensor(loop.run(1).losses)).all().item()

    assert_same([[expected, True]] * 3, [list(each) for each in run_ranks(run, 3).values])
