"""What a user registers comes back on each rank as that rank saved it."""

import argparse

import pytest
import torch
from transformers import TrainerCallback

import accelerate_fsdp2_ext as ext
from accelerate_fsdp2_ext.cli.main import main
from tests.support import models
from tests.support.compare import assert_same, frozen
from tests.support.ranks import BACKGROUND, FULL, SHARDED, error_of, rank, run_ranks
from tests.support.runs import Loop, make_trainer, train_on


class Average:
    def __init__(self, model):
        self.shadows = [parameter.detach().clone() for parameter in model.parameters()]
        self.own = argparse.Namespace(seen=torch.zeros(rank() + 1), notes=[])

    @torch.no_grad()
    def update(self, model):
        for shadow, parameter in zip(self.shadows, model.parameters(), strict=True):
            shadow.lerp_(parameter, 0.3)
        self.own.seen += rank() + 1
        self.own.notes.append(f"rank {rank()}")

    def state_dict(self):
        return {"shadows": self.shadows, "own": self.own}

    def load_state_dict(self, state):
        vars(self).update(state)

    def outcome(self):
        return frozen({"shadows": self.shadows, "own": vars(self.own)})


def averaging_loop(steps, save=None, resume=None, **options):
    loop = Loop(int(resume is not None), **options)
    average = Average(loop.model)
    loop.accelerator.register_for_checkpointing(average)
    if resume is not None:
        loop.accelerator.load_state(resume)

    def after_step(number):
        average.update(loop.model)
        if save and number == 2:
            loop.accelerator.save_state(save)

    loop.run(steps, after_step)
    return average.outcome()


@pytest.mark.core
@pytest.mark.parametrize("env", [SHARDED, FULL | BACKGROUND], ids=["sharded", "full-background"])
def test_a_moving_average_of_sharded_weights(tmp_path, env):
    expected = run_ranks(lambda: averaging_loop(4, save=tmp_path), env=env).values
    assert_same(expected, run_ranks(lambda: averaging_loop(4, resume=tmp_path), env=env).values)


def test_its_dtensors_reshard_and_diff_sees_them(tmp_path, capsys):
    expected = run_ranks(lambda: averaging_loop(2, save=tmp_path / "a")).values[0]
    job = run_ranks(lambda: averaging_loop(2, resume=tmp_path / "a"), 3)
    assert_same([expected] * 3, job.values)
    assert job.warned("every rank gets rank 0's")
    run_ranks(lambda: averaging_loop(2, save=tmp_path / "b", loader={"batch_size": 3})).assert_succeeded()
    assert main(["diff", str(tmp_path / "a"), str(tmp_path / "b")]) == 1
    assert "objects: 1.sharded.0" in capsys.readouterr().out


def test_stocks_checkpoint_has_only_rank_0s_shards_and_is_refused(tmp_path):
    run_ranks(lambda: averaging_loop(2, save=tmp_path, model=models.llama), stock=True).assert_succeeded()

    def run():
        loop = Loop(1, model=models.llama)
        loop.accelerator.register_for_checkpointing(average := Average(loop.model))
        before = loop.outcome(), average.outcome()
        message = error_of(loop.accelerator.load_state, tmp_path)
        assert "only rank 0's shards" in message and "FSDP2_EXT_STRICT=0" in message
        assert (loop.outcome(), average.outcome()) == before
        ext.configure(strict=False)
        loop.accelerator.load_state(tmp_path)
        assert len(loop.losses) == 2 and average.outcome() == before[1]

    run_ranks(run).assert_succeeded()


def averaging_trainer(folder, resume=None, **options):
    trainer = make_trainer(folder, seed=int(resume is not None), **options)

    class Averages(TrainerCallback):
        def on_train_begin(self, *args, model, **kwargs):
            self.average = Average(model)
            trainer.accelerator.register_for_checkpointing(self.average)

        def on_step_end(self, *args, model, **kwargs):
            self.average.update(model)

    trainer.add_callback(callback := Averages())
    trainer.train(resume and str(resume))
    return callback.average.outcome()


@pytest.mark.core
@pytest.mark.parametrize("env", [SHARDED, FULL | BACKGROUND], ids=["sharded", "full-background"])
def test_under_trainer(tmp_path, env):
    expected = run_ranks(lambda: averaging_trainer(tmp_path), env=env).values
    assert_same(expected, run_ranks(lambda: averaging_trainer(tmp_path, tmp_path / "checkpoint-2"), env=env).values)


def test_a_trainer_with_other_objects_than_its_checkpoint(tmp_path):
    train_on(tmp_path / "without", max_steps=2).assert_succeeded()
    job = run_ranks(lambda: averaging_trainer(tmp_path, tmp_path / "without/checkpoint-2"))
    assert job.values[0] and job.warned("start afresh")
    job = run_ranks(lambda: error_of(make_trainer(tmp_path).train, str(tmp_path / "checkpoint-4")))
    assert "register_for_checkpointing" in job.values[1]
