"""Counts of what a start and a save send between real ranks: `WORKLOAD SCRATCH RESULT`.

Only CPU ranks send point-to-point messages. Accelerators use collectives, so their message counts are zero.
"""

import os
import sys

import psutil
import torch
from accelerate import ParallelismConfig
from transformers import Trainer, TrainingArguments

import accelerate_fsdp2_ext as ext

from . import common
from .counting import count_agreements, count_messages, describe_messages


def sockets():
    return len(psutil.Process().net_connections())


def one_step(model, scratch, replicas, shards):
    """A Trainer that has prepared its model and taken a step."""
    layout = ParallelismConfig(dp_replicate_size=replicas, dp_shard_size=shards)
    options = {"max_steps": 1, "save_strategy": "no", "per_device_train_batch_size": 1, "optim": "sgd"}
    arguments = TrainingArguments(scratch, parallelism_config=layout, report_to=[], disable_tqdm=True, **options)
    row = torch.ones(4, dtype=torch.int64)
    trainer = Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row}] * replicas * shards)
    trainer.train()
    return trainer


def count_saves(trainer):
    agreements, found, sockets_before = count_agreements(), {}, sockets()
    for name, in_background in (("agreements a save", False), ("agreements a stall", True)):
        ext.configure(async_save=in_background)
        trainer.state.global_step, before = trainer.state.global_step + 1, agreements["main"]
        trainer._save_checkpoint(trainer.model, None)
        found[name] = agreements["main"] - before
        ext.wait_for_saves()
    return found | {"sockets that saves add": sockets() - sockets_before}


def main(workload, scratch, result):
    model, sent = common.llama(workload, "cpu" if os.environ["RANK"] == "0" else "meta"), count_messages()
    nbytes = sum(each.nbytes for each in model.parameters())
    trainer = one_step(model, scratch, int(os.environ["WORLD_SIZE"]) // 2, 2)
    common.report(result, describe_messages(sent, nbytes) | count_saves(trainer))


if __name__ == "__main__":
    main(*sys.argv[1:])
