"""Resuming on another number of ranks or another mesh."""

import random

import pytest
import torch
from accelerate import ParallelismConfig
from transformers import Trainer

from tests.support import data, models
from tests.support.compare import assert_same
from tests.support.ranks import FULL, SHARDED, run_ranks
from tests.support.runs import Loop, loop_on, make_trainer


@pytest.mark.parametrize(("env", "sizes"), [(FULL, [3]), (SHARDED, [1, 3])], ids=["full", "sharded"])
def test_weights_and_optimizer_reshard_exactly(tmp_path, env, sizes):
    saved = loop_on(steps=2, save=tmp_path, env=env).values[0]
    for size in sizes:
        resumed = loop_on(size, steps=2, resume=tmp_path / "step2")
        assert_same([saved] * size, resumed.values)
        assert len(resumed.warned("not bitwise")) == 1


@pytest.mark.slow
def test_hsdp_writes_each_replica_once_and_reshards(tmp_path):
    def hsdp(**options):
        return Loop(parallelism_config=ParallelismConfig(dp_replicate_size=2, dp_shard_size=2), **options)

    def save():
        run = hsdp().run(2)
        run.accelerator.save_state(tmp_path / "hsdp")
        return run.state(), run.run(4).outcome()

    def resume():
        run = hsdp(seed=1)
        run.accelerator.load_state(tmp_path / "hsdp")
        return run.run(4).outcome()

    saved, finished = run_ranks(save, 4).values[0]
    assert_same(finished, run_ranks(resume, 4).values[0])
    flat = loop_on(steps=2, resume=tmp_path / "hsdp").values[0]
    assert_same(saved, {key: flat[key] for key in saved})
    loop_on(steps=2, save=tmp_path / "flat").assert_succeeded()

    def archives(folder):
        return sum(path.read_bytes().count(b"PK\x05\x06") for path in folder.glob("*/*.distcp"))

    assert archives(tmp_path / "hsdp") == archives(tmp_path / "flat/step2") > 0


class Watching(Trainer):
    def training_step(self, model, inputs, *args):
        seen = self.accelerator.gather(inputs["input_ids"][:, 0]).tolist()
        self.seen.setdefault(self.state.global_step + 1, []).extend(seen)
        return super().training_step(model, inputs, *args)


def samples_seen(output, resume=None, **options):
    trainer = make_trainer(output, data=lambda: data.Rows(24), trainer_class=Watching, **{"max_steps": 9, **options})
    trainer.seen = {}
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return {step: sorted(samples) for step, samples in trainer.seen.items()}


@pytest.mark.slow
def test_each_step_sees_the_same_samples_with_the_same_global_batch(tmp_path):
    unbroken = run_ranks(lambda: samples_seen(tmp_path, per_device_train_batch_size=3)).values[0]
    expected = {step: samples for step, samples in unbroken.items() if step > 2}
    for size, batch, accumulation in ((3, 2, 1), (1, 2, 3)):
        options = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": accumulation}
        job = run_ranks(
            lambda options=options: samples_seen(tmp_path / "b", tmp_path / "checkpoint-2", **options), size
        )
        assert job.values[0] == expected
        assert not job.warned("samples will")


def test_ranks_keep_shuffling_alike_after_they_are_reseeded(tmp_path):
    class Shuffled(torch.utils.data.Sampler):
        def __len__(self):
            return 24

        def __iter__(self):
            return iter(random.sample(range(24), 24))

    options = {"data": lambda: data.Rows(24), "loader": {"sampler": Shuffled()}}
    loop_on(steps=6, save=tmp_path, **options).assert_succeeded()

    def next_epoch():
        run = Loop(**options)
        run.accelerator.load_state(tmp_path / "step6")
        return [int(each) for batch in run.loader for each in batch["input_ids"][:, 0]]

    assert sorted(each for seen in run_ranks(next_epoch, 3).values for each in seen) == list(range(24))


def test_buffers_that_differed_by_rank_come_from_rank_0_with_a_warning(tmp_path):
    saved = loop_on(steps=2, save=tmp_path, model=models.StatefulNet).values
    assert saved[0]["model"]["norm.running_mean"] != saved[1]["model"]["norm.running_mean"]
    resumed = loop_on(3, steps=2, resume=tmp_path / "step2", model=models.StatefulNet)
    assert_same([saved[0]["model"]] * 3, [each["model"] for each in resumed.values])
    assert resumed.warned("norm.running_mean")
