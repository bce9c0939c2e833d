"""Checkpoints are interchangeable between the installed torch release and the oldest supported one."""

import os
import subprocess

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Shard, distribute_tensor

import accelerate_fsdp2_ext as ext
from tests.matrix import ROOT, get_interpreter
from tests.support.compare import assert_same, frozen
from tests.support.ranks import mesh, run_ranks

LOAD_SCRIPT = """
import torch
import torch.distributed.checkpoint as dcp
import accelerate_fsdp2_ext as ext

def make_state():
    return {"weight": torch.zeros(5, 3), "nested": {"bias": torch.zeros(4).bfloat16()}, "step": 0}

dcp.load(loaded_by_dcp := make_state(), checkpoint_id="ours")
loaded_by_package = ext.load_checkpoint(make_state(), "dcp")
torch.save([str(torch.__version__), loaded_by_dcp, loaded_by_package], "loaded.pt")
"""


@pytest.mark.slow
def test_oldest_torch_reads_checkpoints_of_installed_torch(tmp_path):
    expected = {"weight": torch.rand(5, 3), "nested": {"bias": torch.rand(4).bfloat16()}, "step": 7}

    def save():
        state = expected | {"weight": distribute_tensor(expected["weight"], mesh(2), [Shard(0)])}
        ext.save_checkpoint(state, tmp_path / "ours")
        dcp.save(state, checkpoint_id=tmp_path / "dcp")

    run_ranks(save, group=True).assert_succeeded()
    command = [get_interpreter("oldest"), "-c", LOAD_SCRIPT]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True, timeout=120)
    version, *states = torch.load(tmp_path / "loaded.pt")
    assert version.startswith("2.11.")
    assert_same([frozen(expected)] * 2, list(map(frozen, states)))
