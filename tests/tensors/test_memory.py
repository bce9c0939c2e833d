import sys

import pytest
import torch
from accelerate import Accelerator

import accelerate_fsdp2_ext as ext
from benchmarks.counting import extra_mib
from tests.support.ranks import FULL, run_ranks


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("mode", ["deterministic", "default-device"])
@pytest.mark.slow
def test_the_budget_holds_under_any_global_mode(tmp_path, mode):
    def run():
        accelerator = Accelerator()
        model = accelerator.prepare(torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(64))))
        accelerator.save_state(tmp_path / "warm")
        torch.use_deterministic_algorithms(mode == "deterministic")
        torch.set_default_device("meta" if mode == "default-device" else None)
        calls = (
            accelerator.save_state,
            accelerator.load_state,
            lambda folder: ext.save_sharded_model(model, folder, "9MB"),
        )
        return [extra_mib(lambda call=call: call(tmp_path / "state")) for call in calls]

    assert max(map(max, run_ranks(run, env=FULL | {"FSDP2_EXT_MEMORY_BUDGET": "32MiB"}).values)) < 40
