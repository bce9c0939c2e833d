"""The same three-way agreement for plain loops with `save_state` and `load_state`."""

import functools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import accelerate_fsdp2_ext
from accelerate_fsdp2_ext.cli.main import main
from tests.support import data, models
from tests.support.compare import assert_same, differences, run_state
from tests.support.ranks import FULL, SHARDED, run_ranks
from tests.support.runs import Loop, assert_loop_is_exact, loop, loop_on

RANDOM_ROWS = functools.partial(data.Rows, is_random=True)
POINTS = ("step3", "step5", "epoch1", "step7")
STATEFUL = {"use_stateful_dataloader": True}
SHUFFLED = {"shuffle": True, "collate_fn": data.masking}


@pytest.mark.parametrize(
    ("loader", "config"),
    [
        (SHUFFLED, {}),
        (SHUFFLED | {"num_workers": 2, "persistent_workers": True}, {"use_seedable_sampler": True}),
        (SHUFFLED, {"dispatch_batches": True}),
        (SHUFFLED, STATEFUL),
        pytest.param(SHUFFLED | {"num_workers": 2, "persistent_workers": True}, STATEFUL, marks=pytest.mark.slow),
        pytest.param(SHUFFLED | {"num_workers": 2}, STATEFUL | {"dispatch_batches": True}, marks=pytest.mark.slow),
    ],
    ids=["shuffle", "persistent", "dispatch", "stateful", "stateful-persistent", "stateful-dispatch"],
)
def test_shuffled_random_rows(tmp_path, loader, config):
    assert_loop_is_exact(tmp_path, POINTS, steps=12, data=RANDOM_ROWS, loader=loader, config=config)


@pytest.mark.slow
@pytest.mark.parametrize(("dataset", "workers"), [(data.StatefulStream, 0), (data.StatefulStream, 2), (data.Stream, 2)])
def test_streams_through_a_stateful_loader(tmp_path, dataset, workers):
    stream = functools.partial(dataset, is_random=True)
    assert_loop_is_exact(tmp_path, POINTS, steps=12, data=stream, loader={"num_workers": workers}, config=STATEFUL)


def test_one_rank(tmp_path):
    assert_loop_is_exact(tmp_path, ("step3", "step12"), size=1, steps=14, data=RANDOM_ROWS, loader=SHUFFLED)


@pytest.mark.slow
def test_other_ways_in_which_scripts_skip(tmp_path):
    def resumed(done, style):
        run = Loop(seed=1, data=RANDOM_ROWS, loader=SHUFFLED)
        run.accelerator.load_state(tmp_path / f"step{done}")
        first_epoch, skip = divmod(done, len(run.loader))
        for epoch in range(first_epoch, 3):
            skip = skip if epoch == first_epoch else 0
            loader = run.loader if style == "continue" else run.accelerator.skip_first_batches(run.loader, skip)
            for index, batch in enumerate(loader):
                if style != "continue" or index >= skip:
                    run.step(batch)
        return run.outcome()

    unbroken = loop_on(steps=15, save=tmp_path, data=RANDOM_ROWS, loader=SHUFFLED).values
    job = run_ranks(lambda: [resumed(done, style) for style in ("continue", "divmod") for done in (5, 7)])
    assert_same([[each] * 4 for each in unbroken], job.values)


def test_a_stateful_loader_still_takes_its_own_state_dict():
    def rest_of_the_epoch():
        run = Loop(config=STATEFUL, loader={"num_workers": 1})
        for index, _ in enumerate(run.loader):
            if index == 1:
                state = run.loader.state_dict()
        whole = [batch["input_ids"].tolist() for batch in run.loader]
        run.loader.load_state_dict(state)
        assert [batch["input_ids"].tolist() for batch in run.loader] == whole[2:]

    assert run_ranks(rest_of_the_epoch).values == [None, None]


def test_random_data_differs_between_ranks_batches_and_epochs():
    def draws():
        run = Loop(data=RANDOM_ROWS)
        return [str(batch["input_ids"][:, 1:4].tolist()) for _ in range(2) for batch in run.loader]

    drawn = [each for values in run_ranks(draws).values for each in values]
    assert len(set(drawn)) == len(drawn) == 20


class Wandering(torch.optim.Optimizer):
    """State of many types, some of which appears late, grows, or differs from the parameter's dtype."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1, "betas": (0.5, 0.25), "mode": "late", "limit": float("inf")})

    @torch.no_grad()
    def step(self, closure=None):
        self.state["shared"] = {"steps": self.state["shared"].get("steps", 0) + 1}
        for parameter in (each for each in self.param_groups[0]["params"] if each.grad is not None):
            state = self.state[parameter]
            state["count"], state["name"] = state.get("count", 0) + 1, "text"
            state["history"] = [*state.get("history", []), parameter.grad.double()]
            state["norms"] = torch.arange(state["count"], dtype=torch.int16)
            if state["count"] > 1:
                state["late"] = (parameter.grad.bfloat16(), {1: np.float32(0.5), "none": None})
            parameter.sub_(sum(state["history"]).float() * self.param_groups[0]["lr"] / state["count"])


def matrices_and_rest(model):
    matrices = [each for each in model.parameters() if each.ndim == 2]
    return [
        torch.optim.Muon(matrices, lr=1e-2),
        torch.optim.AdamW([each for each in model.parameters() if each.ndim < 2]),
    ]


def two_groups(model):
    named = list(model.named_parameters())
    groups = [{"params": named[::2], "betas": (0.8, 0.9)}, {"params": named[1::2], "lr": torch.tensor(0.02)}]
    return [torch.optim.AdamW(groups, foreach=False)]


OPTIMIZERS = {
    "foreach": lambda model: [torch.optim.AdamW(model.parameters(), foreach=True, amsgrad=True)],
    "fused": lambda model: [torch.optim.AdamW(model.parameters(), fused=True)],
    "sgd": lambda model: [torch.optim.SGD(model.parameters(), lr=0.1)],
    "momentum": lambda model: [torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)],
    "adagrad": lambda model: [torch.optim.Adagrad(model.parameters(), initial_accumulator_value=0.1)],
    "muon-and-adamw": matrices_and_rest,
    "groups": two_groups,
    "wandering": lambda model: [Wandering(model.parameters())],
}


@pytest.mark.parametrize(
    ("name", "env"),
    [*((name, SHARDED) for name in OPTIMIZERS), ("sgd", FULL), ("muon-and-adamw", FULL), ("wandering", FULL)],
)
def test_optimizers(tmp_path, name, env):
    assert_loop_is_exact(tmp_path, ("step0", "step2"), optimizers=OPTIMIZERS[name], env=env)


@pytest.mark.slow
def test_8bit_adamw_resumes_on_its_mesh_and_is_refused_on_another(tmp_path):
    from torchao.optim import AdamW8bit

    options = {
        "model": functools.partial(models.Net, width=128),
        "optimizers": lambda model: [AdamW8bit(model.parameters())],
    }
    options["env"] = {"TORCHDYNAMO_DISABLE": "1"}  # the same arithmetic, without a minute of compiling
    assert_loop_is_exact(tmp_path, **options)
    loop_on(size=1, resume=tmp_path / "step2", **options).assert_all_raise(
        "cannot be resharded", "FSDP2_EXT_LOAD_OPTIMIZER=0"
    )


@pytest.mark.core
def test_several_models_with_their_optimizers_in_another_order(tmp_path):
    def two_models(resume):
        run = Loop(seed=int(resume), optimizers=matrices_and_rest)
        other = models.Net(5 + resume, blocks=1)
        other, optimizer = run.accelerator.prepare(other, torch.optim.Adam(other.parameters()))

        def after_step(number):
            run.accelerator.backward(other(**data.masking([data.row(number)]))["loss"])
            optimizer.step()
            optimizer.zero_grad()
            if number == 2:
                run.accelerator.save_state(tmp_path)

        if resume:
            run.accelerator.load_state(tmp_path)
        return run.run(4, after_step).outcome(), run_state(other, optimizer)

    assert_same(run_ranks(lambda: list(two_models(False))).values, run_ranks(lambda: list(two_models(True))).values)


def test_accumulation_is_exact_at_a_step_and_a_resume_from_within_one_warns(tmp_path):
    assert_loop_is_exact(tmp_path, ("step2", "step7"), steps=10, gradient_accumulation_steps=2)

    def run(accumulation, *, saves):
        loop = Loop(gradient_accumulation_steps=accumulation).run(2)
        batch = next(iter(loop.loader))
        if accumulation > 1:
            loop.step(batch)
        else:  # accumulating by hand
            loop.accelerator.backward(loop.model(**batch)["loss"])
        if saves:
            loop.accelerator.save_state(tmp_path / "within")
        loop.step(batch)
        return loop.outcome()

    for accumulation in (1, 2):
        job = run_ranks(lambda steps=accumulation: [run(steps, saves=True), run(steps, saves=False)])
        assert_same(*job.values[0])
        assert not job.warnings
        resumed = run_ranks(lambda: Loop().accelerator.load_state(tmp_path / "within"))
        assert resumed.values and resumed.warned("middle of gradient accumulation")


SOURCE = random.Random()


class OwnGenerator(data.Rows):
    def __init__(self, register):
        super().__init__()
        SOURCE.seed(3)
        if register:
            accelerate_fsdp2_ext.register_generator("augmentation", SOURCE)

    def __getitem__(self, index):
        sample = super().__getitem__(index)
        sample["input_ids"][1] = SOURCE.randrange(31)
        return sample


@pytest.mark.slow
def test_a_hidden_generator_is_noticed_and_registering_it_is_the_remedy(tmp_path):
    hidden = functools.partial(OwnGenerator, register=False)
    unbroken = loop_on(save=tmp_path / "hidden", data=hidden).values
    resumed = loop_on(resume=tmp_path / "hidden/step2", data=hidden)
    assert differences(unbroken, resumed.values) and resumed.warned("register_generator")
    assert_loop_is_exact(tmp_path, data=functools.partial(OwnGenerator, register=True), loader={"num_workers": 2})


@pytest.mark.core
def test_a_second_loader_for_evaluation(tmp_path):
    def with_evaluation(resume):
        run = Loop(seed=int(resume), loader=SHUFFLED)
        held_out = run.accelerator.prepare(
            DataLoader(RANDOM_ROWS(4), batch_size=2, num_workers=1, persistent_workers=True)
        )

        def after_step(number):
            with torch.no_grad():
                run.seen = [run.model(**batch)["loss"].item() for batch in held_out]
            if number == 2:
                run.accelerator.save_state(tmp_path)

        if resume:
            run.accelerator.load_state(tmp_path)
        return {**run.run(4, after_step).outcome(), "evaluation": run.seen}

    assert_same(run_ranks(lambda: with_evaluation(False)).values, run_ranks(lambda: with_evaluation(True)).values)


def test_cpu_offload_and_ignored_modules(tmp_path):
    def outcome(**options):
        result = loop(**options)
        assert result["model"]["unused.weight"][0] == "Tensor"
        return result

    env = {"FSDP_IGNORED_MODULES": "unused", "FSDP_OFFLOAD_PARAMS": "true"}
    unbroken = run_ranks(lambda: outcome(save=tmp_path), env=env).values
    assert_same(unbroken, run_ranks(lambda: outcome(resume=tmp_path / "step2"), env=env).values)


def test_a_stream_whose_state_dict_needs_arguments_is_replayed(tmp_path):
    class Demanding(data.StatefulStream):
        def state_dict(self, samples_seen):
            raise AssertionError

    assert_loop_is_exact(tmp_path, data=Demanding)


def test_a_run_that_resumed_at_an_epochs_last_batch_saves_the_later_epochs_as_its_own(tmp_path):
    options = {"steps": 17, "loader": {"shuffle": True}, "config": {"use_seedable_sampler": True}}
    unbroken = loop_on(save=tmp_path / "a", **options).values
    loop_on(save=tmp_path / "b", resume=tmp_path / "a/step5", **options).assert_succeeded()
    assert_same(unbroken, loop_on(resume=tmp_path / "b/epoch3", **options).values)
    assert main(["diff", str(tmp_path / "a/epoch3"), str(tmp_path / "b/epoch3")]) == 0
