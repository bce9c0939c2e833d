import functools
import inspect
import os
import subprocess
import sys
import textwrap

import accelerate
import pytest
import transformers.trainer
from accelerate.utils import fsdp_utils

import accelerate_fsdp2_ext as ext
from accelerate_fsdp2_ext.patches import installer, table
from accelerate_fsdp2_ext.patches.releases import TESTED
from tests.support.compare import assert_same
from tests.support.files import checkpoints_in
from tests.support.ranks import run_ranks
from tests.support.runs import train

pytestmark = pytest.mark.core
NAMES = ("save_fsdp_model", "load_fsdp_model", "save_fsdp_optimizer", "load_fsdp_optimizer")
BINDERS = (fsdp_utils, accelerate.utils, accelerate.accelerator, transformers.trainer)


def in_a_copy_of_this_process(function):
    return run_ranks(function, 1)


def everything():
    modules = [
        module for name, module in list(sys.modules.items()) if name.startswith(("accelerate.", "transformers.train"))
    ]
    owners = [
        *modules,
        accelerate,
        accelerate.Accelerator,
        transformers.Trainer,
        accelerate.data_loader.DataLoaderShard,
    ]
    return [value for owner in owners for value in list(vars(owner).values()) if inspect.isfunction(value)]


def test_uninstall_restores_every_name_and_install_is_idempotent():
    def run():
        patched = sum(map(installer._is_ours, everything()))
        ext.uninstall()
        assert not ext.is_installed() and not any(map(installer._is_ours, everything()))
        stock = everything()
        ext.install()
        ext.install()
        assert ext.is_installed() and sum(map(installer._is_ours, everything())) == patched > 30
        for name in NAMES:
            assert len({getattr(module, name) for module in BINDERS}) == 1
            assert inspect.signature(getattr(fsdp_utils, name)) == inspect.signature(
                getattr(fsdp_utils, name).__wrapped__
            )
        ext.uninstall()
        assert everything() == stock
        os.environ["FSDP2_EXT_DISABLE"] = "1"
        ext.install()
        assert not ext.is_installed() and everything() == stock

    assert in_a_copy_of_this_process(run).values == [None]


def test_importing_first_imports_no_torch_and_patches_what_comes_later():
    script = f"""
import sys, accelerate_fsdp2_ext
assert "torch" not in sys.modules
from transformers import Trainer, trainer
from transformers.trainer_utils import get_last_checkpoint
import accelerate
for module in (accelerate.utils.fsdp_utils, accelerate.utils, accelerate.accelerator, trainer):
    assert all(hasattr(getattr(module, name), "_fsdp2_ext") for name in {NAMES})
assert all(hasattr(each, "_fsdp2_ext") for each in (Trainer.train, get_last_checkpoint, accelerate.skip_first_batches))
accelerate_fsdp2_ext.uninstall()
assert not hasattr(get_last_checkpoint, "_fsdp2_ext") and not hasattr(trainer.save_fsdp_model, "_fsdp2_ext")
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def rename(owner, name):
    """As a later release might, in every method of the class."""
    for kind in owner.__mro__[:-1]:
        for method in [each for each in vars(kind).values() if inspect.isfunction(each)]:
            code = inspect.unwrap(method).__code__
            names, constants = (
                tuple("_new" if each == name else each for each in its) for its in (code.co_names, code.co_consts)
            )
            inspect.unwrap(method).__code__ = code.replace(co_names=names, co_consts=constants)
        if name in vars(kind):
            kind._new = vars(kind)[name]
            delattr(kind, name)


@pytest.mark.parametrize(
    "name", ["_run_epoch", "_validate_args", "_eval_dataloaders", "_total_loss_scalar", "_tr_loss"]
)
def test_a_renamed_name_refuses_a_sharded_run_and_leaves_a_plain_one_alone(tmp_path, name):
    def run():
        ext.uninstall()
        rename(transformers.Trainer, name)
        ext.install()
        return train(tmp_path, max_steps=1, use_cpu=True)["step"]

    assert run_ranks(run, env={"ACCELERATE_USE_FSDP": "false"}).values == [1, 1]
    run_ranks(run).assert_all_raise(name, transformers.__version__, accelerate.__version__, "FSDP2_EXT_DISABLE")


def test_a_renamed_parameter_is_refused(tmp_path):
    def _run_epoch(self, number): ...

    _run_epoch.__module__ = "transformers.trainer"

    def run():
        ext.uninstall()
        transformers.Trainer._run_epoch = _run_epoch
        ext.install()
        train(tmp_path)

    run_ranks(run).assert_all_raise("Trainer._run_epoch no longer takes")


def test_every_call_that_upstreams_signature_allows_works(trained, tmp_path):
    def passing(name, by_position):
        def method(self, *args, **kwargs):
            inherited = getattr(super(type(self), self), name)
            call = inspect.signature(inherited).bind(*args, **kwargs)
            call.apply_defaults()
            return inherited(*call.args) if by_position else inherited(**call.arguments)

        return method

    def run(by_position):
        rows = (each.name.partition(".") for each in table.PATCHES["transformers.trainer"] if each.adapter)
        methods = {name: passing(name, by_position) for _, _, name in rows}
        subclass = type("Subclass", (transformers.Trainer,), methods)
        return train(tmp_path / str(by_position), trained[0] / "checkpoint-2", trainer_class=subclass)

    for expected, outcomes in zip(trained[1], run_ranks(lambda: [run(True), run(False)]).values, strict=True):
        assert_same([expected] * 2, outcomes)


def compiled_again(function):
    """What axolotl does to change one line of a method."""
    scope = {**vars(transformers.trainer), "__name__": "framework"}
    exec(textwrap.dedent(inspect.getsource(function)), scope)
    return scope[function.__name__]


def chained(function):
    def theirs(_self, *args, **kwargs):
        return function(_self, *args, **kwargs)

    return theirs


@pytest.mark.parametrize("replace", [chained, compiled_again])
def test_methods_that_are_replaced_after_the_import_keep_every_feature(trained, tmp_path, replace):
    def run(resume):
        for patch in table.PATCHES["transformers.trainer"]:
            name = patch.name.removeprefix("Trainer.")
            if patch.adapter and patch.name not in table.LOST_WITHOUT:
                setattr(transformers.Trainer, name, replace(getattr(transformers.Trainer, name)))
        loader = accelerate.data_loader.DataLoaderShard
        loader.__iter__ = lambda self, iterate=loader.__iter__: (yield from iterate(self))
        if not resume:
            (tmp_path / "SAVE").touch()
        return train(tmp_path, resume, save_strategy="no")

    first = run_ranks(lambda: run(None))
    assert checkpoints_in(tmp_path) == ["checkpoint-1"] and not first.warnings
    assert_same([trained[1]] * 2, [first.values, run_ranks(lambda: run(True)).values])


def test_every_function_that_is_not_wrapped_again_names_what_is_lost():
    patches = [each for rows in table.PATCHES.values() for each in rows if each.adapter]
    assert {each.name for each in patches if "." not in each.name} <= table.LOST_WITHOUT.keys()


def test_other_libraries_patches_are_chained_and_doubts_are_voiced_once(tmp_path):
    def run():
        calls = []

        def noting(function):
            def theirs(_accelerator, *args, **kwargs):
                calls.append(function.__name__)
                return function(_accelerator, *args, **kwargs)

            return theirs

        ext.uninstall()
        accelerate.accelerator.fsdp2_prepare_model = noting(fsdp_utils.fsdp2_prepare_model)
        ext.install()
        transformers.trainer.save_fsdp_optimizer = functools.wraps(fsdp_utils.save_fsdp_optimizer)(
            noting(fsdp_utils.save_fsdp_optimizer)
        )
        transformers.Trainer.save_model = lambda *args, **kwargs: None
        TESTED["accelerate"] = ((1, 0), (1, 1))
        for _ in range(2):
            train(tmp_path, max_steps=1)
        return calls

    job = run_ranks(run)
    assert job.values[0] == ["fsdp2_prepare_model", "save_fsdp_optimizer"] * 2
    newer, replaced = job.warnings
    assert f"accelerate {accelerate.__version__} is newer" in newer
    assert "its own Trainer.save_model" in replaced and "goes without a final model" in replaced
