"""Adapter checkpoints that release 0.5.0 wrote and could not resume.

`python -m tests.formats.test_released_adapters` wrote them under that release. Never write them again.
"""

import shutil
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import LlamaForSequenceClassification

from accelerate_fsdp2_ext.cli.main import main
from tests.support import models
from tests.support.compare import assert_same, bits
from tests.support.ranks import rank, run_ranks
from tests.support.runs import make_trainer

DIRECTORY = Path(__file__).parent / "v1/0.5.0/new_tokens_and_head"
ROWS = [{"input_ids": torch.arange(index, index + 4), "labels": torch.tensor(index % 2)} for index in range(26, 30)]


def load_base_model():
    """The files lack the head, and the vocabulary is resized."""
    model = LlamaForSequenceClassification.from_pretrained("base", pad_token_id=0, use_kernels=False)
    model.resize_token_embeddings(models.VOCABULARY + 2, mean_resizing=False)
    return model


def train(checkpoint):
    """Return the trained weights after step 1. The working directory contains the base model."""

    def build(seed):
        torch.manual_seed(seed)
        config = peft.LoraConfig(r=1, target_modules=["q_proj"], modules_to_save=["embed_tokens"], task_type="SEQ_CLS")
        return peft.get_peft_model(load_base_model(), config)

    trainer = make_trainer("run", build, lambda: ROWS, seed=int(bool(checkpoint)), max_steps=1)
    trainer.train(checkpoint)
    return {name: weight.full_tensor() for name, weight in trainer.model.named_parameters() if weight.requires_grad}


@pytest.mark.core
def test_a_checkpoint_with_a_misnamed_embedding_and_a_hashed_head_resumes_and_exports(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(DIRECTORY, tmp_path / "copy"))
    expected = bits(load_file("trained.safetensors"))
    assert_same([expected] * 2, run_ranks(lambda: bits(train("checkpoint"))).values)
    assert main(["export", "checkpoint", "adapter"]) == main(["export", "checkpoint", "merged", "--merge"]) == 0
    loaded = bits(peft.PeftModel.from_pretrained(load_base_model(), "adapter").state_dict())
    assert_same(expected, {name: loaded[name] for name in expected})


def write_checkpoint():
    weights = train(None)
    if rank() == 0:
        save_file(weights, "trained.safetensors")


if __name__ == "__main__":
    import os

    DIRECTORY.mkdir()
    os.chdir(DIRECTORY)
    run_ranks(lambda: models.llama(num_hidden_layers=1).save_pretrained("base"), 1).assert_succeeded()
    run_ranks(write_checkpoint).assert_succeeded()
    shutil.move("run/checkpoint-1", "checkpoint")
    shutil.rmtree("run")
