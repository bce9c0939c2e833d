"""What real ranks do and report under the parent of `fsdp2-ext run --unattended`."""

import functools
import os
import signal
import sys

import pytest
from transformers import TrainerCallback

import accelerate_fsdp2_ext as ext
from accelerate_fsdp2_ext.checkpoint.process import process
from accelerate_fsdp2_ext.supervision import REPORTS, Event, Reports
from tests.support import data
from tests.support.compare import assert_same
from tests.support.files import checkpoints_in
from tests.support.ranks import BACKGROUND, rank, run_ranks
from tests.support.runs import Loop, make_trainer, train


@pytest.fixture
def reports(tmp_path):
    (tmp_path / "reports").touch()
    return Reports(str(tmp_path / "reports"))


def supervised(function, reports, env=()):
    return run_ranks(function, env={REPORTS: reports.path, "FSDP2_EXT_AUTO_RESUME": "1", **dict(env)})


def leaves(call, *args):
    try:
        call(*args)
    except SystemExit as error:
        return error.code is None
    return False


class Terminates(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_begin(self, args, state, control, **kwargs):
        if (rank(), state.global_step + 1) == (1, self.step):
            os.killpg(0, signal.SIGTERM)

    def on_train_end(self, args, state, control, **kwargs):
        os.makedirs(f"{args.output_dir}/ended", exist_ok=True)


@pytest.mark.core
@pytest.mark.parametrize(("step", "env"), [(1, {"FSDP2_EXT_STOP_AFTER": "0.01"}), (3, BACKGROUND)])
def test_a_stopped_trainer_ends_the_script_and_the_next_start_is_exact(tmp_path, reports, step, env):
    options = {"save_strategy": "no", "data": functools.partial(data.Rows, 40, is_random=True)}
    options |= {"dataloader_num_workers": 1}
    start_method = {"TEST_START_METHOD": "fork"}  # a supervised rank's own fork server would import for seconds

    def first():
        trainer = make_trainer(tmp_path / "run", trainer=lambda: {"callbacks": [Terminates(3)]}, **options)
        has_left = leaves(trainer.train)
        trainer.save_model()  # as in a `finally`
        return has_left

    assert supervised(first, reports, env | start_method).values == [True, True]
    assert checkpoints_in(tmp_path / "run") == [f"checkpoint-{step}"]
    assert len(reports.senders(Event.TRAINING)) == 2 and reports.show_a_safe_stop()
    for resumed, unbroken in supervised(
        lambda: [train(tmp_path / name, **options) for name in ("run", "whole")], reports, start_method
    ).values:
        assert_same(unbroken, resumed)


def test_a_signal_in_the_last_step_or_after_it_lets_the_script_finish(tmp_path, reports):
    def run():
        options = {"max_steps": 2, "enable_jit_checkpoint": True}
        trainer = make_trainer(tmp_path / "run", trainer=lambda: {"callbacks": [Terminates(2)]}, **options)
        dies_while_loading = signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        trainer.train()
        signal.raise_signal(signal.SIGTERM)
        trainer.save_model()
        return dies_while_loading

    assert supervised(run, reports).values == [True, True]
    assert (tmp_path / "run/model.safetensors").exists() and not reports.show_a_safe_stop()


def stopped_loop():
    loop = Loop()
    ext.decide()
    signal.raise_signal(signal.SIGTERM)
    loop.run(1)
    assert ext.decide().stop
    return loop


def test_a_plain_loop_finishes_its_checkpoint_and_writes_no_final_model(tmp_path, reports):
    def run():
        loop = stopped_loop()
        accelerator, model, final = loop.accelerator, loop.model, tmp_path / "final"
        ext.save_checkpoint({"step": 1}, tmp_path / "step")
        ext.save_sharded_model(model, tmp_path / "part of the checkpoint")
        accelerator.save_state(tmp_path / "first")
        accelerator.register_save_state_pre_hook(lambda *_: accelerator.get_state_dict(model))
        accelerator.save_state(tmp_path / "second")
        calls = (accelerator.save_model, model, final), (ext.save_sharded_model, model, final)
        return [leaves(*call) for call in (*calls, (accelerator.get_state_dict, model))]

    assert supervised(run, reports).values == [[True] * 3] * 2
    assert reports.show_a_safe_stop() and not (tmp_path / "final").exists()


@pytest.mark.parametrize("fault", ["no save", "one rank raises", None])
def test_a_plain_loop_that_exits_by_itself_has_stopped_safely_only_with_its_save(tmp_path, reports, fault):
    def run():
        stopped_loop()
        if fault != "no save":
            ext.save_checkpoint({"step": 1}, tmp_path / "state")
        vars(sys).pop("last_exc", None)
        if fault == "one rank raises" and rank():
            sys.last_exc = RuntimeError()
        process._tell_how_it_ended()  # forked ranks run no exit handlers

    supervised(run, reports).assert_succeeded()
    assert len(reports.senders(Event.STOPPING)) == 2 and reports.show_a_safe_stop() == (fault is None)


def test_a_save_that_fails_is_no_safe_stop(tmp_path, reports):
    class FillsTheDisk(Terminates):
        def on_step_end(self, *event, **details):
            def full(descriptor):
                raise OSError(28, "No space left on device")

            if rank():
                os.fsync = full

    def run():
        make_trainer(tmp_path / "run", trainer=lambda: {"callbacks": [FillsTheDisk(1)]}).train()

    supervised(run, reports, BACKGROUND).assert_all_raise("No space left")
    assert not reports.show_a_safe_stop()
