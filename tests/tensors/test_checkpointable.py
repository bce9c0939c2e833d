"""Tensors that follow DCP's `CheckpointableTensor` protocol are saved and loaded as chunks of a global tensor."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator
from safetensors.torch import load_file

import accelerate_fsdp2_ext as ext
from tests.support import models
from tests.support.compare import assert_same, frozen
from tests.support.ranks import BACKGROUND, FULL, SHARDED, error_of, rank, run_ranks
from tests.support.runs import Loop

GLOBAL_TENSOR = torch.arange(1.0, 16.0).view(5, 3)
PADDING = -1.0


def make_shard(source, shard_index=None, shard_count=None):
    """Return every `shard_count`th row of `source` as a chunk of its own. Each is followed by a row of padding."""
    rows = range(rank() if shard_index is None else shard_index, len(source), shard_count or dist.get_world_size())
    shard = torch.full((2 * len(rows), 3), PADDING)
    shard[::2] = source[list(rows)]
    shard.global_shape = source.shape
    shard.global_offsets = tuple((row, 0) for row in rows)
    shard.local_offsets = tuple((2 * index, 0) for index in range(len(rows)))
    shard.local_sizes = ((1, 3),) * len(rows)
    return shard


@pytest.mark.skipif(not hasattr(dcp, "CheckpointableTensor"), reason="this torch's DCP lacks the protocol")
def test_chunks_are_resharded_and_interchangeable_with_dcp(tmp_path):
    def save():
        state = {"sharded": make_shard(GLOBAL_TENSOR), "replicated": make_shard(GLOBAL_TENSOR, 0, 1)}
        ext.save_checkpoint(state, tmp_path / "ours")
        dcp.save(state, checkpoint_id=tmp_path / "dcp")

    def load():
        for name in ("ours", "dcp"):
            states = [{key: make_shard(torch.zeros(5, 3)) for key in ("sharded", "replicated")} for _ in range(2)]
            ext.load_checkpoint(states[0], tmp_path / name)
            dcp.load(states[1], checkpoint_id=tmp_path / name)
            for state in states:
                assert_same(frozen(dict.fromkeys(state, make_shard(GLOBAL_TENSOR))), frozen(state))

    run_ranks(save, group=True).assert_succeeded()
    run_ranks(load, 3, group=True).assert_succeeded()
    with torch.inference_mode():
        state = {"sharded": torch.zeros(5, 3), "replicated": make_shard(torch.zeros(5, 3), 1, 2)}
    expected = {"sharded": GLOBAL_TENSOR, "replicated": make_shard(GLOBAL_TENSOR, 1, 2)}
    assert_same(frozen(expected), frozen(ext.load_checkpoint(state, tmp_path / "ours")))


def test_invalid_layout_on_one_rank_raises_on_all_ranks(tmp_path):
    expected_by_attribute = {
        "global_offsets": (((1, 0), (5, 0)), "global_offsets[1] is (5, 0)"),
        "local_offsets": (((0, 0), (4, 0)), "local_offsets[1] is (4, 0)"),
        "local_sizes": (((1, 3),), "2 local_offsets and 1 local_sizes"),
    }

    def save():
        for name, (value, expected) in expected_by_attribute.items():
            shard = make_shard(GLOBAL_TENSOR)
            if rank() == 1:
                setattr(shard, name, value)
            assert expected in error_of(ext.save_checkpoint, {"table": shard}, tmp_path)
        incomplete = {"table": make_shard(GLOBAL_TENSOR, shard_count=3)}
        assert "Cannot save table" in error_of(ext.save_checkpoint, incomplete, tmp_path)

    run_ranks(save, group=True).assert_succeeded()


class ModelWithShardedBuffer(models.Net):
    """`table` gets the protocol's attributes from a state dict hook, and `annotated` has them itself."""

    def __init__(self, seed=0):
        super().__init__(seed)
        self.register_buffer("table", make_shard(GLOBAL_TENSOR + seed).clone())
        self.register_buffer("annotated", make_shard(GLOBAL_TENSOR - seed))
        self.register_state_dict_post_hook(self.attach_layout)

    @staticmethod
    def attach_layout(module, state, prefix, metadata):
        state["table"] = state["table"].detach()
        vars(state["table"]).update(vars(make_shard(GLOBAL_TENSOR)))


def test_model_entry_is_gathered_for_safetensors_and_full_state_dicts(tmp_path):
    def run():
        accelerator = Accelerator()
        saved_model = accelerator.prepare(ModelWithShardedBuffer(0))
        ext.save_sharded_model(saved_model, tmp_path)
        full_state = load_file(tmp_path / "model.safetensors")
        assert torch.equal(full_state["table"], GLOBAL_TENSOR)
        loaded_models = [accelerator.prepare(ModelWithShardedBuffer(1)) for _ in range(2)]
        ext.load_sharded_model(loaded_models[0], tmp_path)
        ext.fsdp2_load_full_state_dict(accelerator, loaded_models[1], full_state, strict=False)
        for model in loaded_models:
            assert torch.equal(model.table[::2], saved_model.table[::2])
            assert torch.equal(model.annotated, saved_model.annotated)

    run_ranks(run).assert_succeeded()


class OptimizerWithShardedState(torch.optim.SGD):
    def step(self, closure=None):
        super().step(closure)
        state = self.state[self.param_groups[0]["params"][0]]
        state.setdefault("table", make_shard(GLOBAL_TENSOR))[::2] *= 2


@pytest.mark.parametrize("env", [FULL, SHARDED | BACKGROUND], ids=["full", "background"])
def test_model_and_optimizer_state_resume_bitwise(tmp_path, env):
    def make_optimizers(model):
        return [OptimizerWithShardedState(model.parameters(), lr=0.1)]

    def train(seed):
        loop = Loop(seed, ModelWithShardedBuffer, make_optimizers)
        if seed:
            loop.accelerator.load_state(tmp_path)
        else:
            loop.run(2).accelerator.save_state(tmp_path)
        loop.run(4)
        optimizer_table = loop.optimizers[0].state_dict()["state"][0]["table"]
        return frozen(
            [
                loop.losses,
                loop.model.table[::2],
                loop.model.annotated,
                optimizer_table[::2],
                vars(optimizer_table)["global_offsets"],
            ]
        )

    assert_same(run_ranks(lambda: train(0), env=env).values, run_ranks(lambda: train(1), env=env).values)
