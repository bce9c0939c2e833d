"""What a start and a save cost in agreements, messages and bytes. `benchmarks/traffic.py` reports the same counts."""

import functools

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.fsdp import fully_shard
from transformers import TrainerCallback

import accelerate_fsdp2_ext as ext
from accelerate_fsdp2_ext.tensors import snapshot, transfer
from benchmarks.counting import count_agreements, count_messages
from tests.support import data, models
from tests.support.compare import assert_same, bits
from tests.support.ranks import BACKGROUND, FULL, SHARDED, mesh, rank, run_ranks
from tests.support.runs import make_trainer


@pytest.mark.parametrize(
    "env", [SHARDED, FULL, BACKGROUND, FULL | BACKGROUND], ids=["sharded", "full", "background", "full-background"]
)
def test_agreements_of_a_trainers_save_and_of_a_step(tmp_path, env):
    def run():
        options = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "save_total_limit": 1}
        extras = functools.partial(dict, eval_dataset=data.Rows(2))
        trainer = make_trainer(tmp_path, models.llama, trainer=extras, enable_jit_checkpoint=True, **options)
        counts, at_steps = count_agreements(), []

        class Notes(TrainerCallback):
            def on_step_begin(self, *args, **kwargs):
                ext.wait_for_saves()
                at_steps.append(dict(counts))

        trainer.add_callback(Notes())
        trainer.train()
        return at_steps

    at_steps = run_ranks(run, env=env).values[0]
    assert at_steps[2] == at_steps[3] and at_steps[4] == at_steps[5], "a step without a save waits for none"
    stall, rest = (at_steps[4][thread] - at_steps[3][thread] for thread in ("main", "background"))
    assert 0 < stall + rest <= 12 and (stall <= 4 or not BACKGROUND.keys() & env)


def test_rank_0_sends_one_model_in_large_messages_and_replicas_pass_it_on():
    def build():
        torch.manual_seed(0)
        return torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(24)))

    def run():
        model = fully_shard(build().to("meta"), mesh=mesh(3, 2, names=("replicate", "shard")))
        sent = count_messages()
        ext.fsdp2_load_full_state_dict(None, model, {} if rank() else build().state_dict())
        dist.barrier()
        return list(sent), bits(model.state_dict())

    sent, states = zip(*run_ranks(run, 6, group=True).values, strict=True)
    assert_same([bits(build().state_dict())] * 6, list(states))
    assert sum(sent[0]) <= 1.01 * sum(each.nbytes for each in build().parameters()) < sum(map(sum, sent[1:]))
    assert min(nbytes for sizes in sent for nbytes in sizes) >= 4 * 2**20


@given(st.integers(1, 12), st.integers(1, 5))
def test_every_replica_gets_its_chunk_from_a_rank_that_already_has_it(replicas, shards):
    outlines = [[("w", (shard,), (1,), torch.float32)] for shard in range(shards)]
    routes = transfer.routes({rank: outlines[rank % shards] for rank in range(replicas * shards)})
    for rank_, (route,) in routes.items():
        if route.source:
            (earlier,) = routes[route.source]
            assert route.source % shards == rank_ % shards and earlier.onward[route.step] == rank_
            assert earlier.step < route.step <= replicas.bit_length()
    assert sum(len(route.onward) for (route,) in routes.values()) == sum(
        bool(route.source) for (route,) in routes.values()
    )
    assert sum(route.source == 0 for (route,) in routes.values()) <= shards + 1


@given(st.integers(1, 2**37))
def test_pinned_slabs_are_powers_of_two_that_waste_little(nbytes):
    sizes = list(snapshot.slab_sizes(nbytes))
    assert all(size.bit_count() == 1 for size in sizes) and nbytes <= sum(sizes) <= 1.1 * nbytes
