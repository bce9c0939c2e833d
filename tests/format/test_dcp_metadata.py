"""The `.metadata` that we assemble from the ranks' fragments is the one that DCP itself writes."""

import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import accelerate_fsdp2_ext as ext
from tests.support.ranks import mesh, run_ranks


@pytest.mark.core
@pytest.mark.parametrize("shape", [(2,), (2, 2)], ids=["flat", "hsdp"])
def test_it_unpickles_equal_to_dcps_own(tmp_path, shape):
    def save():
        ranks, along = mesh(*shape), [Replicate()] * (len(shape) - 1)
        state = {
            "rows": distribute_tensor(torch.rand(5, 3), ranks, [*along, Shard(0)]),
            "nested": {"columns": distribute_tensor(torch.rand(2, 4).bfloat16(), ranks, [*along, Shard(1)])},
            "groups": [{"lr": 0.1, "step": torch.ones(()), "names": ["a", "b"]}],
            "plain": torch.arange(3),
        }
        ext.save_checkpoint(state, tmp_path / "ours")
        dcp.save(state, checkpoint_id=tmp_path / "dcp")

    run_ranks(save, 2 ** len(shape), group=True).assert_succeeded()
    ours, dcps = (pickle.loads((tmp_path / name / ".metadata").read_bytes()) for name in ("ours", "dcp"))
    for entry in (*ours.state_dict_metadata.values(), *dcps.state_dict_metadata.values()):
        getattr(entry, "chunks", []).sort(key=lambda chunk: chunk.offsets)
        # DCP records the strides of one rank's local tensor, which no load reads.
        vars(getattr(entry, "properties", entry)).pop("strides", None)
    # Where each chunk lies and the id of the save are the writer's own choice.
    for each in (ours, dcps):
        each.storage_data = {
            index: (type(info), info.transform_descriptors) for index, info in each.storage_data.items()
        }
        each.storage_meta = type(each.storage_meta)
    assert vars(ours) == vars(dcps)
