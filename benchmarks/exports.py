"""Writing safetensors files, against moving the same bytes raw: `WORKLOAD SCRATCH RESULT ROUNDS`."""

import contextlib
import os
import shutil
import sys
from collections import defaultdict
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import Trainer, TrainingArguments

import accelerate_fsdp2_ext as ext
from accelerate_fsdp2_ext.fs.store import store

from . import common
from .common import clear, seconds, write_raw
from .memory import on_each_rank

FILE_SIZE = "70MB"


def exchange_and_write(tensors, arrivals, folder):
    """With the files spread evenly, all but one in N of a rank's bytes cross, and it writes as much as it holds."""
    rank, size = dist.get_rank(), dist.get_world_size()
    crossing = [each.view(-1)[: each.numel() * (size - 1) // size] for each in tensors]
    operations = [dist.P2POp(dist.isend, each, (rank + 1) % size) for each in crossing if each.numel()]
    operations += [
        dist.P2POp(dist.irecv, into.view(-1)[: len(each)], (rank - 1) % size)
        for each, into in zip(crossing, arrivals, strict=True)
        if each.numel()
    ]
    for request in dist.batch_isend_irecv(operations) if size > 1 else ():
        request.wait()
    write_raw(arrivals, folder)


def largest_share(work, folder):
    created, create = [], store.create
    store.create = lambda path: (created.append(path.name), create(path))[1]
    work()
    del store.create
    sizes = {path.name: path.stat().st_size for path in folder.glob("*.safetensors")}
    return common.largest(sum(sizes.get(name, 0) for name in created)) / sum(sizes.values())


def main(workload, scratch, result, rounds):
    arguments = TrainingArguments(scratch, save_strategy="no")
    accelerator, model, optimizer = common.trained(workload)
    folder, times = Path(scratch, "out"), defaultdict(lambda: defaultdict(list))
    weights = [common.local(each).detach() for each in model.parameters()]
    moments = [each for each in common.shards(model, optimizer)[len(weights) :] if each.ndim]
    calls = {
        "save_sharded_model": (lambda: ext.save_sharded_model(model, folder, FILE_SIZE), weights),
        "save_sharded_optimizer": (lambda: ext.save_sharded_optimizer(model, optimizer, folder, FILE_SIZE), moments),
    }
    shares = {}
    for row, (call, tensors) in calls.items():
        shares[row], arrivals = largest_share(call, folder), [each.clone() for each in tensors]
        contenders = {
            "ours": call,
            "raw": lambda tensors=tensors, arrivals=arrivals: exchange_and_write(tensors, arrivals, folder),
        }
        for turn in range(int(rounds)):
            for name in common.shuffled(list(contenders), turn):
                clear(folder)
                times[row][name].append(seconds(contenders[name]))
        clear(folder)

    accelerator.save_state(Path(scratch, "state"))
    plugin = accelerator.state.fsdp_plugin
    trainer = Trainer(model, arguments)
    trainer.optimizer, trainer.lr_scheduler = optimizer, torch.optim.lr_scheduler.ConstantLR(optimizer.optimizer)
    plugin.state_dict_config = plugin.optim_state_dict_config = None
    plugin.set_state_dict_type("FULL_STATE_DICT")
    memory = {
        "a Trainer's checkpoint, FULL": on_each_rank(lambda: trainer._save_checkpoint(model, None)),
        "trainer.save_model(), FULL": on_each_rank(lambda: trainer.save_model(str(folder))),
    }
    largest = max(each.nbytes for each in model.parameters())
    allowed = (ext.settings.current().memory_budget + largest) / 2**20
    common.report(
        result, {"seconds": common.medians(times), "shares": shares, "memory": memory, "allowed MiB": allowed}
    )


def command_line(scratch, result, rounds):
    """In one process, from the checkpoint that `main` has left, with a warm cache and without the imports."""
    from accelerate_fsdp2_ext.cli.main import main as fsdp2_ext

    state, out, times = Path(scratch, "state"), Path(scratch, "exported"), defaultdict(list)

    def copy():
        out.mkdir()
        for path in state.glob("pytorch_model_fsdp_0/*.distcp"):
            with open(shutil.copyfile(path, out / path.name), "rb") as stream:
                os.fsync(stream.fileno())

    def export():
        with contextlib.redirect_stdout(None):
            assert fsdp2_ext(["export", str(state), str(out), "--max-shard-size", FILE_SIZE]) == 0

    for turn in range(int(rounds) + 1):
        for name in common.shuffled(["ours", "raw"], turn):
            shutil.rmtree(out, ignore_errors=True)
            os.sync()
            times[name].append(common.timed(export if name == "ours" else copy))
    common.report(result, common.medians({"fsdp2-ext export": {name: each[1:] for name, each in times.items()}}))


if __name__ == "__main__":
    command_line(*sys.argv[2:]) if sys.argv[1] == "command" else main(*sys.argv[1:])
