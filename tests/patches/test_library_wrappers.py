"""Other libraries wrap the functions that save and load, after our import."""

import functools
from pathlib import Path

import accelerate
import pytest
import torch
import transformers
import wrapt
from accelerate.utils import fsdp_utils

import accelerate_fsdp2_ext as ext
from accelerate_fsdp2_ext.fs.layout import MANIFEST
from tests.support.compare import assert_same
from tests.support.ranks import FULL, rank, run_ranks
from tests.support.runs import loop, train

pytestmark = pytest.mark.core


@pytest.mark.parametrize("style", ["before the import", "attribute", "wrapt", "closure", "wraps"])
def test_wrappers_that_redirect_save_state_and_load_state_resume_bitwise(tmp_path, style):
    def redirect(directory):
        return str(tmp_path / "redirected" / Path(directory).name)

    def install_wrapper(name):
        method = getattr(accelerate.Accelerator, name)

        def wrapper(self, directory):
            return method(self, redirect(directory))

        def call_attribute(self, directory):
            return getattr(self, f"original_{name}")(redirect(directory))

        @wrapt.function_wrapper
        def wrapt_wrapper(wrapped, instance, args, kwargs):
            assert isinstance(instance, accelerate.Accelerator)
            return wrapped(redirect(args[0]))

        if style == "attribute":
            setattr(accelerate.Accelerator, f"original_{name}", method)
        wrappers = {"attribute": call_attribute, "wrapt": wrapt_wrapper(method)}
        setattr(
            accelerate.Accelerator,
            name,
            functools.wraps(method)(wrapper) if style == "wraps" else wrappers.get(style, wrapper),
        )

    def run(**options):
        if style == "before the import":
            ext.uninstall()
        install_wrapper("save_state")
        install_wrapper("load_state")
        ext.install()
        return loop(steps=7, **options)

    first = run_ranks(lambda: run(save=tmp_path / "given"))
    # Without our position in the data, as on stock, only a resume between two epochs is bitwise.
    resumed = run_ranks(
        lambda: run(resume=tmp_path / "given" / ("epoch1" if style == "before the import" else "step2"))
    )
    assert_same(first.values, resumed.values)
    assert (tmp_path / "redirected/step2" / MANIFEST).exists() and not first.warnings
    assert len(resumed.warnings) == len(resumed.warned("before that library")) == (style == "before the import")


def test_wrappers_that_redirect_a_trainer_resume_bitwise(trained, tmp_path):
    def run(checkpoint_name):
        def redirected_save(self, *args, save=transformers.Trainer._save_checkpoint):
            self.args.output_dir = str(tmp_path / "redirected")
            save(self, *args)

        def redirected_train(self, resume_from_checkpoint, inner=transformers.Trainer.train):
            return inner(self, resume_from_checkpoint and str(tmp_path / "redirected" / resume_from_checkpoint))

        transformers.Trainer._save_checkpoint = redirected_save
        transformers.Trainer.train = redirected_train
        return train(tmp_path / "given", checkpoint_name)

    assert_same([trained[1]] * 2, [run_ranks(lambda name=name: run(name)).values for name in (None, "checkpoint-2")])


def test_a_wrapper_that_does_not_call_ours_is_named_and_loads_its_own_format(trained, tmp_path):
    """axolotl does this for 8-bit optimizers and sharded experts under FULL_STATE_DICT."""

    def run(resume):
        @functools.wraps(fsdp_utils.save_fsdp_optimizer)
        def save(plugin, accelerator, optimizer, model, directory):
            torch.save(optimizer.state_dict(), Path(directory, f"own_state_{rank()}.pt"))
            if rank() == 0:
                torch.save({"own format": 1}, Path(directory, "optimizer.bin"))

        @functools.wraps(fsdp_utils.load_fsdp_optimizer)
        def load(plugin, accelerator, optimizer, model, directory, **options):
            optimizer.load_state_dict(torch.load(Path(directory, f"own_state_{rank()}.pt"), weights_only=False))

        for module in (fsdp_utils, accelerate.utils, accelerate.accelerator, transformers.trainer):
            module.save_fsdp_optimizer = save
            module.load_fsdp_optimizer = load
        return train(tmp_path, resume)

    first = run_ranks(lambda: run(None), env=FULL)
    resumed = run_ranks(lambda: run(tmp_path / "checkpoint-2"), env=FULL)
    assert_same([trained[1]] * 2, [first.values, resumed.values])
    (warning,) = first.warnings
    assert f"{__name__} has put its own save_fsdp_optimizer" in warning and "did not call ours" in warning
    assert resumed.warned("its own load_fsdp_optimizer")
