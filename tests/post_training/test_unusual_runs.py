"""Callbacks with counters, wrapped optimizers, learned prompts, and what cannot be saved."""

import functools

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback

from accelerate_fsdp2_ext.cli.main import main
from tests.support import data, models, mounts
from tests.support.compare import assert_same, bits
from tests.support.files import checkpoints_in
from tests.support.ranks import BACKGROUND, FULL, SHARDED, error_of, run_ranks
from tests.support.runs import Loop, assert_loop_is_exact, assert_trainer_is_exact, loop_on, make_trainer, train_on


@pytest.mark.core
@pytest.mark.slow
def test_callbacks_get_their_counters_back_and_keep_the_scripts_arguments(tmp_path):
    class NeverBetter(Trainer):
        def evaluate(self, *args, **kwargs):
            metrics = {"eval_loss": 1.0}
            self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
            return metrics

    def last_step(name, resume, *patiences):
        def extras():
            return {"eval_dataset": data.Rows(2), "callbacks": list(map(EarlyStoppingCallback, patiences))}

        options = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "loss", "max_steps": 20}
        job = train_on(
            tmp_path / name, resume and tmp_path / resume, trainer=extras, trainer_class=NeverBetter, **options
        )
        return job.values[0]["step"]

    assert last_step("a", None, 3) == last_step("b", "a/checkpoint-4", 3) == 8
    assert last_step("c", "a/checkpoint-4", 5) == 12
    assert last_step("d", None, 9, 3) == last_step("e", "d/checkpoint-6", 9, 3) == 8


class Both(torch.optim.Optimizer):
    """Muon for the blocks' matrices and AdamW for the rest."""

    def __init__(self, model, in_a_list=False):
        matrices = {name: each for name, each in model.named_parameters() if "blocks" in name and each.ndim == 2}
        others = [each for name, each in model.named_parameters() if name not in matrices]
        self.inner = {"muon": torch.optim.Muon(matrices.values(), lr=0.02), "adamw": torch.optim.AdamW(others, lr=0.01)}
        super().__init__([group for each in self.inner.values() for group in each.param_groups], {})
        self.in_a_list, self.steps = in_a_list, 0

    def step(self, closure=None):
        self.steps += 1
        for optimizer in self.inner.values():
            optimizer.step()

    def state_dict(self):
        states = {name: each.state_dict() for name, each in self.inner.items()}
        return {"optimizers": list(states.values()), "steps": self.steps} if self.in_a_list else states

    def load_state_dict(self, state):
        self.steps = state.get("steps", 0)
        for number, (name, optimizer) in enumerate(self.inner.items()):
            optimizer.load_state_dict(state["optimizers"][number] if self.in_a_list else state[name])


@pytest.mark.parametrize(
    ("env", "in_a_list"), [(SHARDED, False), (FULL | BACKGROUND, True)], ids=["by-name", "in-a-list"]
)
def test_muon_and_adamw_in_one_wrapper(tmp_path, env, in_a_list):
    options = {"optimizers": lambda model: [Both(model, in_a_list)], "env": env}
    assert_loop_is_exact(tmp_path, ("step0", "step2"), **options)
    saved, resharded = loop_on(steps=2, **options), loop_on(size=3, steps=2, resume=tmp_path / "step2", **options)
    assert_same(saved.values[0], resharded.values[0])


class Minimal(Both):
    """It skips `Optimizer.__init__`, and asks the others for its groups."""

    def __init__(self, model):
        self.inner, self.in_a_list, self.steps, self.defaults = Both(model).inner, False, 0, {}

    @property
    def param_groups(self):
        return [group for each in self.inner.values() for group in each.param_groups]

    def step(self, closure=None):
        for optimizer in self.inner.values():
            optimizer.step()

    def zero_grad(self, set_to_none=True):
        for optimizer in self.inner.values():
            optimizer.zero_grad(set_to_none)


def test_a_wrapper_that_is_hardly_an_optimizer(tmp_path):
    assert_loop_is_exact(tmp_path, optimizers=lambda model: [Minimal(model)])


@pytest.mark.slow
def test_a_wrapper_trains_as_its_optimizers_do_apart_also_under_trainer(tmp_path):
    def both_ways():
        ways = (lambda model: [Both(model)], lambda model: list(Both(model).inner.values()))
        return [Loop(optimizers=optimizers).run(5).state()["model"] for optimizers in ways]

    class Wrapping(Trainer):
        def create_optimizer(self, model=None):
            self.optimizer = Both(self.model)
            return self.optimizer

    assert_same(*run_ranks(both_ways).values[0])
    assert_trainer_is_exact(tmp_path, trainer_class=Wrapping)


PROMPTS = {
    "prompt": peft.PromptTuningConfig,
    "p-tuning": functools.partial(peft.PromptEncoderConfig, encoder_hidden_size=8),
    "prefix": functools.partial(peft.PrefixTuningConfig, prefix_projection=True, encoder_hidden_size=8),
}


@pytest.mark.parametrize(("kind", "env"), [("prompt", SHARDED), ("p-tuning", FULL), ("prefix", BACKGROUND)])
@pytest.mark.slow
def test_prompt_learning_resumes_and_exports_as_peft_saves_it(tmp_path, kind, env):
    def build(seed):
        model = models.llama(0)
        model.load_state_dict(model.state_dict())  # as if from files
        torch.manual_seed(seed)
        return peft.get_peft_model(model, PROMPTS[kind](task_type="CAUSAL_LM", num_virtual_tokens=3))

    def finish():
        trainer = make_trainer(tmp_path / "out", build)
        trainer.train(str(tmp_path / "saving/checkpoint-6"))
        trainer.save_model()
        whole = {key: value.full_tensor() for key, value in trainer.model.state_dict().items()}
        (plain := build(5)).load_state_dict(whole)
        return bits(peft.get_peft_model_state_dict(plain))

    assert_trainer_is_exact(tmp_path, env=env, model=build)
    expected = run_ranks(finish, env=env).values[0]
    assert main(["export", str(tmp_path / "saving"), str(tmp_path / "export")]) == 0
    for name in ("out", "export"):
        assert_same(expected, bits(load_file(tmp_path / name / "adapter_model.safetensors")))
    assert main(["export", str(tmp_path / "saving"), str(tmp_path / "merged"), "--merge"]) == 2


class Opaque:
    def __init__(self):
        self.function = models.llama  # no checkpoint may name a function


@pytest.mark.core
def test_what_cannot_be_saved_is_found_before_the_first_step_or_as_soon_as_it_exists(tmp_path):
    class OddState(models.StatefulNet):
        def get_extra_state(self):
            return Opaque()

        def set_extra_state(self, state):
            assert isinstance(state, Opaque)

    class OddLayout(Trainer):
        def create_optimizer(self, model=None):
            super().create_optimizer().state_dict = lambda: {"mine": []}
            self.optimizer.load_state_dict = lambda state: None

    class SavesNothing(Trainer):
        def _save_checkpoint(self, model, trial):
            pass

    class OddMoments(TrainerCallback):
        def on_optimizer_step(self, *args, optimizer, model, **kwargs):
            optimizer.state[model.head.weight]["projector"] = Opaque()

    (tmp_path / "locked").mkdir(0o555)
    cases = {
        "_extra_state": {"model": OddState},
        "AdamW": {"trainer_class": OddLayout},
        "locked": {"output": tmp_path / "locked"},
        "projector": {"trainer": lambda: {"callbacks": [OddMoments()]}},
    }

    def run():
        mounts.obey_permissions()
        steps = []
        for text, options in cases.items():
            trainer = make_trainer(**{"output": tmp_path / "run", **options}, save_steps=5)
            assert text in error_of(trainer.train)
            steps.append(trainer.state.global_step)
        make_trainer(tmp_path / "run", OddState, save_strategy="no").train()
        make_trainer(tmp_path / "run", OddState, trainer_class=SavesNothing).train()
        return steps

    assert run_ranks(run).values == [[0, 0, 0, 1]] * 2
    assert not checkpoints_in(tmp_path / "run")
