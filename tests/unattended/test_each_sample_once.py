"""A resume with another global batch goes on from the very next sample."""

import functools

import pytest
import torch
from transformers import Trainer

from tests.support import data
from tests.support.compare import assert_same
from tests.support.ranks import run_ranks
from tests.support.runs import Loop, make_trainer, outcome_of

LENGTH = 30  # the first token tells up to 31 samples apart


class Watching(Trainer):
    def training_step(self, model, inputs, *args):
        self.seen += self.accelerator.gather(inputs["input_ids"][:, 0]).tolist()
        return super().training_step(model, inputs, *args)


def trained(output, size, batch, resume=None, accumulation=1, **options):
    def run():
        trainer = make_trainer(
            output,
            trainer_class=Watching,
            per_device_train_batch_size=batch,
            gradient_accumulation_steps=accumulation,
            **{
                "data": functools.partial(data.Rows, LENGTH),
                "max_steps": -1,
                "num_train_epochs": 2,
                "save_steps": 1,
                **options,
            },
        )
        trainer.seen = []
        trainer.train(resume_from_checkpoint=resume and str(resume))
        return trainer.seen, trainer.state.max_steps, outcome_of(trainer)

    job = run_ranks(run, size)
    assert not job.warned("samples will")
    return job.values[0]


@pytest.mark.core
@pytest.mark.parametrize(
    ("size", "batch", "accumulation"), [(1, 5, 1), (1, 4, 2), pytest.param(3, 1, 5, marks=pytest.mark.slow)]
)
def test_trainer(tmp_path, size, batch, accumulation):
    order, _, _ = trained(tmp_path / "a", 2, 2)
    first, second = order[:LENGTH], order[32 : 32 + LENGTH]  # accelerate fills the last batch up
    seen, max_steps, outcome = trained(tmp_path / "b", size, batch, tmp_path / "a/checkpoint-3", accumulation)
    assert seen == first[12:] + second
    steps = 3 + sum(-(-samples // (size * batch * accumulation)) for samples in (LENGTH - 12, LENGTH))
    assert outcome["step"] == max_steps == steps

    again, _, resumed = trained(tmp_path / "c", size, batch, tmp_path / "b/checkpoint-4", accumulation)
    assert again == seen[size * batch * accumulation :]
    assert_same(outcome, resumed)
    third, _, _ = trained(tmp_path / "d", 1, 7, tmp_path / "b/checkpoint-4")
    assert third == again


@pytest.mark.parametrize("dispatch", [True, False])
def test_trainer_on_a_stream(tmp_path, dispatch):
    options = {"data": functools.partial(data.Stream, LENGTH), "accelerator_config": {"dispatch_batches": dispatch}}
    trained(tmp_path / "a", 2, 2, max_steps=3, **options)
    seen, _, outcome = trained(tmp_path / "b", 3, 3, tmp_path / "a/checkpoint-3", max_steps=6, **options)
    assert seen == [*range(12, LENGTH), *range(9)]
    assert_same(outcome, trained(tmp_path / "c", 3, 3, tmp_path / "b/checkpoint-4", max_steps=6, **options)[2])


def looped(size, batch, steps, load=None, save=None, **options):
    def run():
        loader = {"batch_size": batch, "shuffle": True} | options.get("loader", {})
        loop, seen = Loop(data=functools.partial(data.Rows, LENGTH), **options | {"loader": loader}), []

        def step(batch, call=loop.step):
            seen.extend(loop.accelerator.gather(batch["input_ids"][:, 0]).tolist())
            call(batch)

        loop.step = step
        if load:
            loop.accelerator.load_state(load)
        loop.run(steps)
        if save:
            loop.accelerator.save_state(save)
        return seen

    return run_ranks(run, size)


@pytest.mark.parametrize("config", [{}, {"use_stateful_dataloader": True}, {"dispatch_batches": True}], ids=str)
def test_a_plain_loop_that_counts_its_batches(tmp_path, config):
    order = looped(2, 2, 7, config=config).values[0]
    seen = looped(2, 2, 3, save=tmp_path, config=config).values[0]
    for size, batch, steps in ((1, 5, 4), (1, 5, 5), (2, 1, 7)):
        job = looped(size, batch, steps, tmp_path, tmp_path, config=config)
        seen += job.values[0]
        assert not job.warned("samples will")
    assert seen == order[:26]


def test_an_order_that_depends_on_the_batch_size_goes_back_to_a_whole_batch_and_says_so(tmp_path):
    class Grouped(torch.utils.data.SequentialSampler):
        batch_size = 4

    loader = {"sampler": Grouped(range(LENGTH)), "shuffle": False}
    looped(2, 2, 3, save=tmp_path, loader=loader).assert_succeeded()
    job = looped(1, 5, 4, tmp_path, loader=loader)
    assert job.values[0] == [*range(10, 15)] and job.warned("2 samples will repeat")
