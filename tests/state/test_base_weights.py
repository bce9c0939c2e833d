"""An adapter's checkpoint contains every weight that the base model's files do not give, and no other."""

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import LlamaForCausalLM, LlamaForSequenceClassification, ViTConfig, ViTModel

from accelerate_fsdp2_ext.cli.main import main
from tests.support import models
from tests.support.compare import assert_same
from tests.support.ranks import BACKGROUND, FULL, error_of, rank, run_ranks
from tests.support.runs import Loop, make_trainer, outcome_of, train

EAGER = {"FSDP_CPU_RAM_EFFICIENT_LOADING": "false"}
TOKENS = torch.arange(12).view(2, 6)
PREFIX = "base_model.model."
Q_PROJ = [f"model.layers.{index}.self_attn.q_proj.base_layer.weight" for index in range(2)]


def load(directory, model_class=LlamaForCausalLM, **options):
    return model_class.from_pretrained(directory, use_kernels=False, **options)


def add_lora(model, **options):
    return peft.get_peft_model(model, peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj"]} | options))


def with_new_layer(directory):
    model = load(directory)
    model.model.norm = torch.nn.Sequential(model.model.norm, torch.nn.Linear(16, 16, bias=False))
    return add_lora(model)


def with_edited_row(directory):
    model = load(directory)
    model.lm_head.weight.data[-1] = torch.rand(16)
    return add_lora(model)


def with_merged_adapter(directory):
    return add_lora(add_lora(load(directory), init_lora_weights=False).merge_and_unload())


def with_own_loader(directory):
    model = LlamaForCausalLM(models.llama().config)
    model.load_state_dict(load_file(directory / "model.safetensors"))
    return add_lora(model)


def with_edited_pickle(directory):
    model = load(directory.with_name("pickled"))
    model.lm_head.weight.data[-1] = torch.rand(16)
    return add_lora(model)


def with_copied_head(directory):
    model = load(directory)
    old_head = model.lm_head
    model.lm_head = torch.nn.Linear(16, models.VOCABULARY, bias=False)
    model.lm_head.load_state_dict(old_head.state_dict())
    model.lm_head.weight.data[-2:].normal_()
    return add_lora(model)


def with_moved_layers(directory):
    model = load(directory)
    model.lm_head = load(directory.with_name("other")).lm_head
    mlp = model.model.layers[0].mlp
    mlp.up_proj, mlp.gate_proj = mlp.gate_proj, mlp.up_proj
    return add_lora(model)


def without_files(directory):
    return add_lora(LlamaForCausalLM(LlamaForCausalLM.config_class.from_pretrained(directory)))


# Each script, and the weights of the base model that its adapter file must contain.
SCRIPTS = {
    "new layer": (with_new_layer, ["model.norm.1.weight"]),
    "edited row": (with_edited_row, ["lm_head.weight"]),
    "merged adapter": (with_merged_adapter, Q_PROJ),
    "pissa": (lambda directory: add_lora(load(directory), init_lora_weights="pissa_niter_2"), Q_PROJ),
    "replicated layers": (lambda directory: add_lora(load(directory), layer_replication=[(0, 2), (1, 2)]), []),
    "casts": (lambda directory: add_lora(load(directory, dtype=torch.bfloat16).float()), []),
    "own loader": (with_own_loader, []),
    "edited pickle": (with_edited_pickle, ["lm_head.weight"]),
    "copied head": (with_copied_head, ["lm_head.weight"]),
    "moved layers": (
        with_moved_layers,
        ["lm_head.weight", "model.layers.0.mlp.gate_proj.weight", "model.layers.0.mlp.up_proj.weight"],
    ),
    "no files": (without_files, None),
}


@pytest.fixture
def base_directory(tmp_path):
    models.llama().save_pretrained(tmp_path / "base")
    models.llama(1).save_pretrained(tmp_path / "other")
    models.llama().config.save_pretrained(tmp_path / "pickled")
    torch.save(models.llama().state_dict(), tmp_path / "pickled/pytorch_model.bin")
    return tmp_path / "base"


def train_unseeded(build, output_directory, checkpoint=None, **options):
    """Return the outcome and the trained model's logits. Each process builds its model from other random numbers."""

    def build_model(seed):
        torch.manual_seed(seed * 10 + rank())
        return build()

    trainer = make_trainer(output_directory, build_model, seed=int(bool(checkpoint)), max_steps=3, **options)
    trainer.train(checkpoint and str(checkpoint))
    trainer.save_model(output_directory / "final")
    outcome = outcome_of(trainer)
    with torch.no_grad():
        return outcome, trainer.model.eval()(input_ids=TOKENS).logits


@pytest.mark.parametrize("environment", [FULL | EAGER, pytest.param(BACKGROUND, marks=pytest.mark.core)], ids=str)
def test_unseeded_scripts_resume_bitwise_and_merge_into_the_trained_model(tmp_path, base_directory, environment):
    def train_all(output_name, checkpoint_name=None):
        return {
            name: train_unseeded(
                lambda script=script: script(base_directory),
                tmp_path / name / output_name,
                checkpoint_name and tmp_path / name / checkpoint_name,
            )
            for name, (script, _) in SCRIPTS.items()
        }

    first = run_ranks(lambda: train_all("first"), env=environment, timeout=120).values[0]
    resumed = run_ranks(lambda: train_all("resumed", "first/checkpoint-2"), env=environment, timeout=120).values[0]
    for name, (_, expected_keys) in SCRIPTS.items():
        assert_same({name: first[name][0]}, {name: resumed[name][0]})
        keys = load_file(tmp_path / name / "resumed/final/adapter_model.safetensors")
        base_keys = sorted(key.removeprefix(PREFIX) for key in keys if "lora_" not in key)
        assert base_keys == expected_keys or (expected_keys is None and len(base_keys) == 21), name

        merged_directory = tmp_path / name / "merged"
        arguments = [tmp_path / name / "resumed", merged_directory, "--merge", "--base", base_directory]
        status = main(["export", *map(str, arguments)])
        assert status == (2 if name == "new layer" else 0), name
        if status == 0:
            tolerance = 0.01 if name == "casts" else 1e-5
            torch.testing.assert_close(load(merged_directory)(TOKENS).logits, first[name][1], atol=tolerance, rtol=0)


def test_other_files_are_refused_by_a_resume_and_by_a_merge(tmp_path, base_directory, capsys):
    def build(seed):
        return add_lora(load(base_directory))

    run_ranks(lambda: train(tmp_path / "run", model=build, max_steps=2)).assert_succeeded()
    models.llama(num_hidden_layers=1).save_pretrained(tmp_path / "shorter")
    merge = ["export", str(tmp_path / "run"), str(tmp_path / "merged"), "--merge"]
    assert [main([*merge, "--base", str(tmp_path / name)]) for name in ("other", "shorter")] == [2, 2]
    models.llama(1).save_pretrained(base_directory)
    assert main(merge) == 2 and not (tmp_path / "merged/model.safetensors").exists()
    assert capsys.readouterr().err.count("do not give the trained model") == 3
    for message in run_ranks(lambda: error_of(train, tmp_path / "run", True, model=build)).values:
        assert "another base model" in message


@pytest.mark.parametrize(
    "options",
    [{"target_modules": ["lm_head"]}, {"modules_to_save": ["lm_head"]}, {"trainable_token_indices": [5, 31, 32]}],
    ids=lambda options: next(iter(options)),
)
def test_tied_and_resized_embeddings_resume_and_merge(tmp_path, options):
    models.tied_llama().save_pretrained(tmp_path / "base")

    def build():
        model = load(tmp_path / "base")
        model.resize_token_embeddings(models.VOCABULARY + 3)
        return add_lora(model, **options)

    outcome, logits = run_ranks(lambda: train_unseeded(build, tmp_path / "first")).values[0]
    resumed = run_ranks(lambda: train_unseeded(build, tmp_path / "resumed", tmp_path / "first/checkpoint-2"))
    assert_same(outcome, resumed.values[0][0])
    assert main(["export", str(tmp_path / "resumed"), str(tmp_path / "merged"), "--merge"]) == 0
    torch.testing.assert_close(load(tmp_path / "merged")(TOKENS).logits, logits)


@pytest.mark.parametrize("uninformed_rank", [0, 1])
def test_resized_embeddings_are_saved_if_one_rank_cannot_ask_for_the_base_config(
    tmp_path, base_directory, uninformed_rank
):
    def build():
        model = load(base_directory)
        model.resize_token_embeddings(models.VOCABULARY + 3)
        model = add_lora(model, modules_to_save=["lm_head"])
        if rank() == uninformed_rank:
            model.active_peft_config.base_model_name_or_path = None
        return model

    _, logits = run_ranks(lambda: train_unseeded(build, tmp_path / "run")).values[0]
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "export")]) == 0
    for name in ("run/final", "export"):
        model = load(base_directory)
        model.resize_token_embeddings(models.VOCABULARY + 3)
        torch.testing.assert_close(peft.PeftModel.from_pretrained(model, tmp_path / name)(TOKENS).logits, logits)


@pytest.mark.core
def test_a_checkpoint_has_the_same_keys_if_the_hub_does_not_answer(tmp_path, base_directory):
    def build(base_name):
        model = load(base_directory)
        model.resize_token_embeddings(models.VOCABULARY + 3, mean_resizing=False)
        model = add_lora(model, modules_to_save=["embed_tokens", "lm_head"])
        model.active_peft_config.base_model_name_or_path = base_name
        return model

    def run():
        train_unseeded(lambda: build(str(base_directory)), tmp_path / "local")
        train_unseeded(lambda: build("organization/model"), tmp_path / "offline")

    run_ranks(run, env={"HF_HUB_OFFLINE": "1"}).assert_succeeded()
    assert main(["diff", str(tmp_path / "local/checkpoint-2"), str(tmp_path / "offline/checkpoint-2")]) == 0


def test_a_base_config_without_a_vocabulary_size_is_no_error(tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    ViTModel(ViTConfig(image_size=4, patch_size=2, **sizes)).save_pretrained(tmp_path)

    def build(seed):
        model = load(tmp_path, ViTModel)
        model.config.vocab_size = 35
        return add_lora(model, target_modules="all-linear")

    run_ranks(lambda: bool(Loop(model=build))).assert_succeeded()


def test_the_unused_original_of_a_new_head_is_not_in_the_adapter_file(tmp_path, base_directory):
    def build():
        return add_lora(load(base_directory, LlamaForSequenceClassification, pad_token_id=0), task_type="SEQ_CLS")

    def run(name, checkpoint=None):
        rows = [{"input_ids": tokens, "labels": torch.tensor(index % 2)} for index, tokens in enumerate(TOKENS)]
        return train_unseeded(build, tmp_path / name, checkpoint, data=lambda: rows * 4)[0]

    first = run_ranks(lambda: run("first"))
    resumed = run_ranks(lambda: run("resumed", tmp_path / "first/checkpoint-2"))
    assert_same(first.values, resumed.values)
    assert not first.warnings and not resumed.warnings
    keys = load_file(tmp_path / "resumed/final/adapter_model.safetensors")
    assert [key for key in keys if "lora_" not in key] == [f"{PREFIX}score.weight"]
