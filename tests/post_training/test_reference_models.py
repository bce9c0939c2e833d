"""The models that TRL keeps beside the one that trains are whole on every rank."""

import pytest
import torch
import transformers
import trl.models
from accelerate import Accelerator

from tests.support import models
from tests.support.compare import assert_same, bits
from tests.support.ranks import run_ranks


def everything(model):
    return bits({**dict(model.named_buffers()), **model.state_dict()})


@pytest.mark.core
def test_under_ram_efficient_loading_every_rank_gets_the_first_ones_weights(tmp_path):
    models.tied_llama().save_pretrained(tmp_path)

    def load():
        return transformers.AutoModelForCausalLM.from_pretrained(tmp_path)

    def run():
        accelerator = Accelerator()
        reference = trl.models.prepare_fsdp(load(), accelerator)
        teacher = accelerator.prepare_model(load(), evaluation_mode=True)
        with torch.no_grad():
            logits = [each(torch.tensor([[3, 4, 5]])).logits for each in (reference, teacher.eval())]
        assert torch.equal(*logits)
        return everything(reference), everything(teacher)

    assert_same([[everything(models.tied_llama())] * 2] * 2, list(map(list, run_ranks(run).values)))
