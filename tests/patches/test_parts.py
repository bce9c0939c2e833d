"""The four FSDP functions called by themselves."""

import shutil

import accelerate.utils as utils
import pytest

from tests.support.compare import assert_same
from tests.support.files import flip
from tests.support.ranks import error_of, rank, run_ranks
from tests.support.runs import Loop


@pytest.mark.core
def test_parts_are_added_to_a_folder_and_replaced_one_at_a_time(tmp_path):
    folder = tmp_path / "parts"

    def run():
        saved, loaded = Loop().run(1), Loop(seed=1)
        plugin, accelerator = saved.accelerator.state.fsdp_plugin, saved.accelerator
        utils.save_fsdp_model(plugin, accelerator, saved.model, folder)
        plugin.set_state_dict_type("FULL_STATE_DICT")
        utils.save_fsdp_optimizer(plugin, accelerator, saved.run(2).optimizers[0], saved.model, folder)
        utils.save_fsdp_model(plugin, accelerator, saved.model, folder)
        assert not (folder / "pytorch_model_fsdp_0").exists()
        result = utils.load_fsdp_model(plugin, loaded.accelerator, loaded.model, folder)
        utils.load_fsdp_optimizer(plugin, loaded.accelerator, loaded.optimizers[0], loaded.model, folder)
        assert not result.missing_keys and not result.unexpected_keys
        assert_same(saved.state(), loaded.state())

        plugin.set_state_dict_type("SHARDED_STATE_DICT")
        for step, path in ((3, folder / "pytorch_model_fsdp_0"), (4, tmp_path / "moved out")):
            utils.save_fsdp_model(plugin, accelerator, saved.run(step).model, folder)
            if rank() == 0 and step == 4:
                shutil.move(folder / "pytorch_model_fsdp_0", path)
                flip(folder / "optimizer.bin")
            utils.load_fsdp_model(plugin, loaded.accelerator, loaded.model, path)
            assert_same(saved.state()["model"], loaded.state()["model"])
        return error_of(
            utils.load_fsdp_optimizer, plugin, loaded.accelerator, loaded.optimizers[0], loaded.model, folder
        )

    assert all("optimizer.bin" in message for message in run_ranks(run).values)
