"""The workloads, and measuring on all ranks at once."""

import contextlib
import gc
import json
import logging
import os
import random
import shutil
import statistics
import time
from pathlib import Path

import torch
import torch.distributed as dist
from accelerate import Accelerator
from transformers import LlamaConfig, LlamaForCausalLM

import accelerate_fsdp2_ext as ext

logging.getLogger("accelerate_fsdp2_ext").setLevel(logging.WARNING)

# Hidden size, MLP size, layers and vocabulary of an fp32 Llama.
WORKLOADS = {
    "tiny": (128, 256, 2, 100),
    "large": (1024, 2816, 8, 16000),
    "many": (128, 256, 220, 1000),
    "large-x8": (1024, 2816, 84, 16000),
    "many-x10": (128, 256, 2200, 1000),
}


def llama(workload, device="cpu"):
    hidden, mlp, layers, vocabulary = WORKLOADS[workload]
    sizes = {"hidden_size": hidden, "intermediate_size": mlp, "num_hidden_layers": layers, "vocab_size": vocabulary}
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(num_attention_heads=8, **sizes))
    if device != "meta":
        randomize(model.to_empty(device=device).state_dict().values())
    return model


def local(tensor):
    return getattr(tensor, "_local_tensor", tensor)


def randomize(tensors):
    for tensor in tensors:
        local(tensor).detach().uniform_(-0.1, 0.1)


def sharded_on_meta(accelerator, workload):
    model = llama(workload, "meta")
    return accelerator.prepare(model, torch.optim.AdamW(model.parameters()))


def trained(workload):
    """A sharded model and an AdamW that has taken one step."""
    accelerator = Accelerator()
    model, optimizer = sharded_on_meta(accelerator, workload)
    for parameter in model.to_empty(device=accelerator.device).parameters():
        parameter.grad = torch.empty_like(parameter)
        randomize([parameter, parameter.grad])
    optimizer.param_groups[0]["params"] = list(model.parameters())
    optimizer.step()
    optimizer.zero_grad()
    return accelerator, model, optimizer


def shards(model, optimizer):
    moments = (value for state in optimizer.state.values() for value in state.values())
    return [local(tensor).detach() for tensor in (*model.parameters(), *moments)]


@contextlib.contextmanager
def running(contender):
    """Take the patch off while it is stock's turn."""
    if contender == "stock":
        ext.uninstall()
    try:
        yield
    finally:
        ext.install()


def shuffled(names, turn):
    """The same on every rank. A rotation would have each contender always follow the same one."""
    return random.Random(turn).sample(names, len(names))


def settle():
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()


def largest(number):
    numbers = [None] * dist.get_world_size()
    dist.all_gather_object(numbers, number)
    return max(numbers)


def seconds(work, then=lambda result: None):
    """The slowest rank's time for `work`. `then` gets its result and is not timed."""
    gc.collect()
    settle()
    dist.barrier()
    started = time.perf_counter()
    result = work()
    settle()
    elapsed = time.perf_counter() - started
    then(result)
    return largest(elapsed)


def timed(work):
    gc.collect()
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def write_raw(tensors, folder):
    folder.mkdir(exist_ok=True)
    with open(folder / str(dist.get_rank()), "wb", buffering=2**20) as stream:
        stream.writelines(tensor.cpu().numpy().data for tensor in tensors)
        stream.flush()
        os.fsync(stream.fileno())


def clear(folder):
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(folder, ignore_errors=True)
        os.sync()
    dist.barrier()


def medians(times):
    return {row: {name: statistics.median(each) for name, each in found.items()} for row, found in times.items()}


def report(path, results):
    if not dist.is_initialized() or dist.get_rank() == 0:
        Path(path).write_text(json.dumps(results))
