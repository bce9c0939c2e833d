"""A Qwen3-MoE that transformers shards as it loads it, beside transformers' own saves: `SCRATCH RESULT ROUNDS`."""

import sys
from collections import defaultdict
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, Qwen3MoeConfig, Trainer, TrainingArguments
from transformers.distributed import DistributedConfig

import accelerate_fsdp2_ext as ext

from . import common
from .common import clear, seconds
from .memory import on_each_rank

CONFIG = {"hidden_size": 1024, "moe_intermediate_size": 512, "num_experts": 16, "num_experts_per_tok": 2}
CONFIG |= {"num_hidden_layers": 4, "num_attention_heads": 8, "vocab_size": 16000}


def trained(scratch):
    arguments = TrainingArguments(
        scratch / "run",
        max_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=not torch.accelerator.is_available(),
    )
    if arguments.process_index == 0:
        AutoModelForCausalLM.from_config(Qwen3MoeConfig(**CONFIG)).save_pretrained(scratch / "base")
    dist.barrier()
    layout = DistributedConfig(fsdp_size=arguments.world_size, ep_size=arguments.world_size)
    model = AutoModelForCausalLM.from_pretrained(scratch / "base", distributed_config=layout)
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(16000, (64, 8))]
    trainer = Trainer(model, arguments, train_dataset=rows)
    trainer.train()
    return trainer


def main(scratch, result, rounds):
    trainer, folder = trained(Path(scratch)), Path(scratch, "run")
    model, tensors = trainer.model, common.shards(trainer.model, trainer.optimizer)
    copies = [torch.empty_like(each, device="cpu", pin_memory=not each.is_cpu) for each in tensors]

    def stall():
        ext.configure(async_save=True)
        trainer._save_checkpoint(model, None)
        ext.configure(async_save=False)

    calls = {
        "a Trainer's checkpoint, with the optimizer": lambda: trainer._save_checkpoint(model, None),
        "raw write of the same": lambda: common.write_raw(tensors, folder),
        "background stall": stall,
        "raw copy of the same": lambda: torch._foreach_copy_(copies, tensors, non_blocking=True),
        "trainer.save_model()": lambda: trainer.save_model(str(folder)),
        "stock's save_pretrained, which does not sync": lambda: model.save_pretrained(folder),
        "stock's, with distributed_checkpoint": lambda: model.save_pretrained(folder, distributed_checkpoint=True),
    }
    times, peaks = defaultdict(list), {}
    for turn in range(int(rounds) + 1):
        for row in common.shuffled(list(calls), turn):
            clear(folder)
            if turn:
                times[row].append(seconds(calls[row], lambda _: ext.wait_for_saves()))
            else:
                peaks[row] = on_each_rank(lambda row=row: (calls[row](), ext.wait_for_saves()))
    found = {
        row: {"seconds": median, "extra peak MiB": " / ".join(f"{peak:.0f}" for peak in peaks[row])}
        for row, median in common.medians({"": {row: times[row] for row in calls}})[""].items()
    }
    weights = sum(each.nbytes for each in model.parameters()) / 2**20
    common.report(result, {"weights": weights, "rows": found})


if __name__ == "__main__":
    main(*sys.argv[1:])
