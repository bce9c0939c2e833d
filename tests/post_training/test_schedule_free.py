"""Under a schedule-free optimizer, a model that is saved or exported is the one that is evaluated."""

import functools

import pytest
import schedulefree
import torch
from safetensors.torch import load_file
from transformers import Trainer, TrainerCallback

import accelerate_fsdp2_ext as ext
from accelerate_fsdp2_ext.cli.main import main
from tests.support import data, models
from tests.support.compare import assert_same, bits
from tests.support.files import contents
from tests.support.ranks import BACKGROUND, FULL, SHARDED, run_ranks
from tests.support.runs import Loop, make_trainer, outcome_of

ADAMW, RADAM, SGD = schedulefree.AdamWScheduleFree, schedulefree.RAdamScheduleFree, schedulefree.SGDScheduleFree


def trainer_with(kind, output, model=models.llama, **options):
    class ScheduleFree(Trainer):
        def create_optimizer(self, model=None):
            trained = [each for each in self.model.parameters() if each.requires_grad]
            self.optimizer = self.optimizer or kind(trained, lr=0.01, foreach=False)
            return self.optimizer

    return make_trainer(output, model, trainer_class=ScheduleFree, lr_scheduler_type="constant", **options)


def evaluated(trainer, folder):
    """By the optimizer's own `eval()`, which leaves a save nothing to do."""
    trainer.optimizer.eval()
    trainer.save_model(folder)


def command(*arguments):
    return main(list(map(str, arguments)))


@pytest.mark.core
@pytest.mark.parametrize(
    ("kind", "env", "model"),
    [
        (ADAMW, SHARDED, models.tied_llama),
        (RADAM, FULL, models.llama),
        (SGD, BACKGROUND, models.lora(models.llama, modules_to_save=["lm_head"])),
        (schedulefree.AdamWScheduleFreeReference, FULL | BACKGROUND, models.lora(models.llama)),
    ],
    ids=["adamw", "radam-full", "sgd-lora", "reference-lora-full"],
)
def test_every_save_has_the_evaluated_weights_and_training_goes_on_bitwise(tmp_path, kind, env, model):
    if "Reference" in kind.__name__:
        kind = lambda parameters, lr, foreach, kind=kind: kind(parameters, lr=lr)  # noqa: E731
    build = functools.partial(trainer_with, kind, model=model, max_steps=9, save_steps=7)

    def first():
        short = build(tmp_path / "short", max_steps=7, save_only_model=True)
        short.train()
        training = bits(short.model.state_dict())
        evaluated(short, tmp_path / "expected")
        assert training != bits(short.model.state_dict())
        unbroken = build(tmp_path / "unbroken", save_strategy="no")
        unbroken.train()
        expected, saving = outcome_of(unbroken), build(tmp_path / "run")

        class Saves(TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                if state.global_step == 7:
                    saving.save_model(tmp_path / "saved")
                    ext.save_sharded_model(saving.model, tmp_path / "sharded")

        saving.add_callback(Saves())
        saving.train()
        assert_same(expected, outcome_of(saving))
        return expected

    def resumed():
        trainer = build(tmp_path / "resumed", seed=1)
        trainer.train(str(tmp_path / "run/checkpoint-7"))
        outcome, fresh = outcome_of(trainer), Loop(1, model=model).model
        ext.load_sharded_model(fresh, tmp_path / "run/checkpoint-7")
        ext.save_sharded_model(fresh, tmp_path / "started")
        return outcome

    job = run_ranks(first, env=env)
    assert_same(job.values, run_ranks(resumed, env=env).values)
    assert not job.warnings
    assert command("export", tmp_path / "run/checkpoint-7", tmp_path / "exported") == 0
    assert command("diff", tmp_path / "run/checkpoint-7", tmp_path / "exported") == 0
    names = ["saved", "sharded", "exported", "started"]
    if FULL.items() <= env.items():
        names += ["run/checkpoint-7", "short/checkpoint-7"]
    else:
        assert command("export", tmp_path / "short", tmp_path / "only model") == 0
        names.append("only model")
    assert_same(
        dict.fromkeys(names, contents(tmp_path / "expected")), {name: contents(tmp_path / name) for name in names}
    )


def test_the_best_model_is_saved_as_it_was_evaluated(tmp_path):
    def run():
        best = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "loss", "greater_is_better": True}
        extras = {"trainer": lambda: {"eval_dataset": data.Rows(4)}, "load_best_model_at_end": True}
        trainer = trainer_with(ADAMW, tmp_path, max_steps=5, **best, **extras)

        class EndsUnevaluated(TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                control.should_evaluate &= state.global_step < 5

        trainer.add_callback(EndsUnevaluated())
        trainer.train()
        trainer.save_model(tmp_path / "final")
        return trainer.state.best_model_checkpoint, trainer.state.best_metric, trainer.evaluate()["eval_loss"]

    best, recorded, again = run_ranks(run).values[0]
    assert recorded == again and command("diff", best, tmp_path / "final") == 0


def test_model_and_optimizer_files_resume_bitwise_in_either_order(tmp_path):
    def start(seed):
        loop = Loop(seed, model=models.SharingNet, optimizers=lambda model: [ADAMW(model.parameters(), foreach=False)])
        loop.optimizers[0].train()
        return loop

    def save():
        loop = start(0).run(3)
        ext.save_sharded_model(loop.model, tmp_path / "saved")
        ext.save_sharded_optimizer(loop.model, loop.optimizers[0], tmp_path / "saved")
        loop.accelerator.save_state(tmp_path / "state")
        training = loop.state()
        loop.optimizers[0].eval()
        return training, bits(loop.model.state_dict())

    def load(folder, order):
        loop = start(1)
        steps = [
            lambda: ext.load_sharded_model(loop.model, folder),
            lambda: ext.load_sharded_optimizer(loop.model, loop.optimizers[0], folder),
        ]
        for step in steps[::order]:
            step()
        return loop.state()

    training, evaluation = run_ranks(save).values[0]
    assert command("export", tmp_path / "state", tmp_path / "exported", "--optimizer") == 0
    assert_same(evaluation, contents_of_model(tmp_path / "exported"))
    job = run_ranks(lambda: [load(tmp_path / name, order) for name in ("saved", "exported") for order in (1, -1)])
    assert_same([training] * 4, job.values[0])


def contents_of_model(folder):
    return bits(load_file(folder / "model.safetensors"))


@pytest.mark.parametrize("env", [SHARDED, FULL], ids=["sharded", "full"])
def test_stocks_checkpoint_is_exported_as_evaluated(tmp_path, env):
    def run():
        trainer = trainer_with(ADAMW, tmp_path, max_steps=3)
        trainer.train()
        trainer.optimizer.eval()
        return bits(trainer.model.state_dict())

    expected = run_ranks(run, env=env | {"FSDP_CPU_RAM_EFFICIENT_LOADING": "false"}, stock=True).values[0]
    assert command("export", tmp_path, tmp_path / "out") == 0
    assert_same(expected, contents(tmp_path / "out"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_arithmetic_does_not_depend_on_where_a_tensor_is_cut(dtype):
    """An export works in other pieces than the ranks' shards."""
    weights, z = torch.randn(2, 4099, generator=torch.Generator().manual_seed(0)).to(dtype)
    pieces = [a.lerp(b, 1 - 1 / 0.9) for a, b in zip(weights.split(7), z.split(7), strict=True)]
    assert torch.equal(weights.lerp(z, 1 - 1 / 0.9), torch.cat(pieces))
