"""Simulated: the counts of `traffic.py` on many ranks: `REPLICAS SHARDS RESULT`. Nothing is sent.

The package's own code plans the routes, cuts the messages and sizes the pinned memory for an 8B Llama in fp32, on meta
tensors. A Trainer with a small model then saves as rank 0 of torch's fake process group, and in each agreement its own
report stands in for those of the others.
"""

import os
import sys
import tempfile

import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard
from torch.testing._internal.distributed import fake_pg  # noqa: F401 (registers the backend)
from transformers import LlamaConfig, LlamaForCausalLM

from accelerate_fsdp2_ext import settings
from accelerate_fsdp2_ext.ranks.channel import Channel, children_of
from accelerate_fsdp2_ext.tensors import chunks, host, messages, snapshot, transfer

from .common import report
from .counting import describe_messages
from .traffic import count_saves, one_step

SIZES = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}


def outline(parameters, shard, shards):
    boxes = ((key, chunks.boxes(each.shape, (shards,), [shard], [Shard(0)])[1]) for key, each in parameters.items())
    return [(key, tuple(box.offsets), tuple(box.sizes), torch.float32) for key, held in boxes for box in held]


def depth_below(rank, size):
    return 1 + max((depth_below(child, size) for child in children_of(rank, size)), default=0)


def agree_alone(channel, own, merge, conclude, *args, **kwargs):
    own.values = {value: list(range(channel.size)) for value in own.values}
    verdict, letters = conclude(own)
    return verdict, letters.get(0)


def saves_as_rank_0(replicas, shards):
    size = replicas * shards
    os.environ |= {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2", "FSDP_STATE_DICT_TYPE": "SHARDED_STATE_DICT"}
    os.environ |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1"}
    dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=size)
    Channel.agree = agree_alone
    config = LlamaConfig(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2, vocab_size=8)
    with tempfile.TemporaryDirectory() as scratch:
        return count_saves(one_step(LlamaForCausalLM(config), scratch, replicas, shards))


def main(replicas, shards, result):
    shards, size = int(shards), int(replicas) * int(shards)
    with torch.device("meta"):
        parameters = dict(LlamaForCausalLM(LlamaConfig(**SIZES)).requires_grad_(False).named_parameters())
    outlines = [outline(parameters, shard, shards) for shard in range(shards)]
    routes, sent = transfer.routes({rank: outlines[rank % shards] for rank in range(size)}), []
    budget = settings.current().memory_budget
    for rank in range(1, size):
        wanted = (
            outlines[rank % shards][number] for route in routes[rank] if not route.source for number in route.numbers
        )
        pieces = ((chunks.narrow(parameters[key], offsets, sizes), dtype) for key, offsets, sizes, dtype in wanted)
        sent += [message.nbytes for message in messages.cut(pieces, budget)]
    found = describe_messages(sent, sum(each.nbytes for each in parameters.values()))
    found["steps to the last replica"] = 1 + max(route.step for listed in routes.values() for route in listed)
    found["steps of an agreement"] = depth_below(0, size)
    shard_sizes = [4 * torch.Size(sizes).numel() for _, _, sizes, _ in outlines[0]]
    found["pinned / shards"] = sum(snapshot.slab_sizes(sum(map(host.aligned, shard_sizes)))) / sum(shard_sizes)
    report(result, found | saves_as_rank_0(size // shards, shards))


if __name__ == "__main__":
    main(*sys.argv[1:])
