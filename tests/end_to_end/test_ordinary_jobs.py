"""Jobs that stock runs, and that the recipes do not cover."""

import dataclasses
import gc
import math
import os
import random
import subprocess

import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.utils import set_seed
from transformers import TrainerCallback

import accelerate_fsdp2_ext as ext
from accelerate_fsdp2_ext.cli.main import main
from tests.matrix import ROOT, get_interpreter
from tests.support import models
from tests.support.compare import assert_same, bits
from tests.support.files import checkpoints_in
from tests.support.ranks import BACKGROUND, FULL, SHARDED, SIMULATED_DEVICE, error_of, rank, run_ranks
from tests.support.runs import Loop, assert_trainer_is_exact, make_trainer, train_on

EAGER = {"FSDP_CPU_RAM_EFFICIENT_LOADING": "false"}


def test_prepare_frees_each_unsharded_layer_without_the_garbage_collector():
    def measure_peak():
        gc.disable()
        accelerator = Accelerator()
        model = models.Net(blocks=20, width=128)
        model_bytes = sum(parameter.nbytes for parameter in model.parameters())
        accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        return torch.get_device_module().memory_reserved() / model_bytes

    peak = run_ranks(measure_peak, env=SIMULATED_DEVICE | EAGER).values[0]
    assert peak <= run_ranks(measure_peak, env=SIMULATED_DEVICE | EAGER, stock=True).values[0] and peak < 0.7


@pytest.mark.parametrize(("saving_ranks", "stock"), [(1, False), (3, True), (3, False)])
def test_generators_that_were_equal_on_all_ranks_stay_equal_on_other_ranks(tmp_path, saving_ranks, stock):
    def run(is_resumed):
        accelerator = Accelerator()
        accelerator.prepare(models.Net())
        set_seed(int(is_resumed), device_specific=True)
        torch.manual_seed(1)
        (accelerator.load_state if is_resumed else accelerator.save_state)(str(tmp_path))
        return torch.rand(()).item(), random.random()

    run_ranks(lambda: run(False), saving_ranks, EAGER, stock=stock).assert_succeeded()
    torch_draws, python_draws = zip(*run_ranks(lambda: run(True), env=EAGER).values, strict=True)
    assert len(set(torch_draws)) == 1 and len(set(python_draws)) == 2


class MaskedNet(models.Net):
    def __init__(self, seed):
        super().__init__(seed)
        self.gate = torch.nn.Parameter(torch.tensor([0, 0, -math.inf, 0, 0, 0, -math.inf]))

    def hidden(self, input_ids):
        return super().hidden(input_ids) * self.gate.softmax(0)


class MinimumTrackingSGD(torch.optim.SGD):
    """Its state begins with infinity."""

    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter].setdefault("minimum", torch.full_like(parameter, math.inf))
        super().step()


@pytest.mark.parametrize("environment", [FULL | BACKGROUND, SHARDED], ids=["full", "sharded"])
def test_infinity_from_the_beginning_is_healthy_and_any_other_is_not(tmp_path, environment):
    options = {"model": MaskedNet, "save_total_limit": 3}
    first = train_on(tmp_path / "run", env=environment | {"FSDP2_EXT_AUTO_RESUME": "1"}, **options)
    assert checkpoints_in(tmp_path / "run") == ["checkpoint-2", "checkpoint-4", "checkpoint-6"]
    resumed = train_on(tmp_path / "resumed", tmp_path / "run/checkpoint-2", env=environment, **options)
    assert_same(first.values, resumed.values)
    assert not first.warnings and not resumed.warnings

    def run():
        loop = Loop(model=MaskedNet, optimizers=lambda model: [MinimumTrackingSGD(model.parameters(), 0.1)])
        loop.accelerator.save_state(tmp_path / "start")
        loop.run(2).accelerator.save_state(tmp_path / "healthy")
        for name, weight, value in (("nan", loop.model.gate, math.nan), ("inf", loop.model.head.weight, math.inf)):
            loop.accelerator.load_state(tmp_path / "healthy")
            weight.data.to_local()[0] = value
            loop.accelerator.save_state(tmp_path / name)

    run_ranks(run, env=environment).assert_succeeded()
    assert [main(["verify", str(tmp_path / name)]) for name in ("start", "healthy", "nan", "inf")] == [0, 0, 1, 1]


@pytest.mark.parametrize("adds_group", [False, True])
def test_a_resume_names_the_layer_whose_optimizer_state_it_drops(tmp_path, adds_group):
    class Thawing(TrainerCallback):
        def on_step_end(self, args, state, control, model, optimizer, lr_scheduler, **_):
            if state.global_step >= 2 and not model.head.weight.requires_grad:
                model.head.requires_grad_(True)
                if not adds_group:
                    optimizer.param_groups[0]["params"].append(model.head.weight)
                    return
                optimizer.add_param_group({"params": [model.head.weight], "initial_lr": 0.01})
                lr_scheduler.base_lrs.append(0.01)
                lr_scheduler.lr_lambdas.append(lr_scheduler.lr_lambdas[0])

    def build(seed):
        model = models.Net(seed)
        model.head.requires_grad_(False)
        return model

    options = {"model": build, "max_steps": 7, "trainer": lambda: {"callbacks": [Thawing()]}}
    train_on(tmp_path, **options).assert_succeeded()
    job = train_on(tmp_path, tmp_path / "checkpoint-4", **options)
    assert job.values and job.warned("has optimizer state for head.weight, which this run has frozen")
    assert not [line for line in job[0].logs if "kernels" in line]


def build_resnet(seed):
    torch.manual_seed(seed)
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1], layer_type="basic")
    return transformers.ResNetForImageClassification(config)


def build_wav2vec2(seed):
    torch.manual_seed(seed)
    convolutions = {"conv_dim": [4], "conv_stride": [2], "conv_kernel": [3], "num_conv_pos_embedding_groups": 2}
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Wav2Vec2Config(**convolutions, **sizes, num_conv_pos_embeddings=4, layerdrop=0.0)
    return transformers.Wav2Vec2ForSequenceClassification(config)


@pytest.mark.parametrize(
    ("build", "name", "shape"), [(build_resnet, "pixel_values", [3, 16, 16]), (build_wav2vec2, "input_values", [64])]
)
def test_a_model_without_input_embeddings_trains_and_resumes(tmp_path, build, name, shape):
    rows = [{name: torch.randn(shape), "labels": torch.tensor(index % 2)} for index in range(8)]
    assert_trainer_is_exact(tmp_path, model=build, data=lambda: rows, max_steps=3)


@dataclasses.dataclass
class Statistics:
    call_count: int = 0


class CountingNet(models.Net):
    statistics = Statistics()

    def hidden(self, input_ids):
        self.statistics = Statistics(self.statistics.call_count + 1)
        return super().hidden(input_ids) * self.statistics.call_count

    def get_extra_state(self):
        return {"statistics": self.statistics}

    def set_extra_state(self, state):
        self.statistics = state["statistics"]


def test_objects_of_the_scripts_own_classes_are_saved_and_loaded(tmp_path):
    assert_trainer_is_exact(tmp_path, model=CountingNet, max_steps=3)


def test_extra_state_that_cannot_be_sent_raises_on_every_rank():
    class UnpicklableNet(CountingNet):
        statistics = [lambda: None]

    run_ranks(lambda: Loop(model=UnpicklableNet), timeout=20).assert_all_raise("_extra_state cannot be pickled")


def test_a_save_names_the_classes_that_a_resume_will_not_know(tmp_path):
    def run(is_resumed):
        loop = Loop().run(1)
        if not is_resumed:
            loop.optimizers[0].state[loop.model.head.weight]["statistics"] = Statistics(3)
            return loop.accelerator.save_state(tmp_path)
        assert "add_safe_globals" in error_of(loop.accelerator.load_state, tmp_path)
        torch.serialization.add_safe_globals([Statistics])
        loop.accelerator.load_state(tmp_path)
        return loop.optimizers[0].state[loop.model.head.weight]["statistics"]

    assert run_ranks(lambda: run(False)).warned("objects of Statistics, which training has created")
    assert run_ranks(lambda: run(True)).values == [Statistics(3)] * 2


SAVE_VIT_SCRIPT = """
import sys
from pathlib import Path
from tests.end_to_end.test_ordinary_jobs import run_ranks, train_vit
run_ranks(lambda: train_vit(Path(sys.argv[1]), None)).assert_succeeded()
"""


def train_vit(directory, checkpoint):
    """Save the model and the norms of AdamW's moments at step 2."""

    def build(seed):
        torch.manual_seed(seed)
        sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
        return transformers.ViTForImageClassification(transformers.ViTConfig(**sizes, image_size=8, patch_size=4))

    rows = [{"pixel_values": torch.randn(3, 8, 8), "labels": torch.tensor(index % 2)} for index in range(8)]
    trainer = make_trainer(directory, build, lambda: rows, seed=int(bool(checkpoint)), max_steps=2)
    trainer.train(checkpoint)
    ext.save_sharded_model(trainer.model, directory / "final")
    moments = [state["exp_avg"].full_tensor() for state in trainer.optimizer.state.values()]
    if rank() == 0:
        torch.save(sorted(moment.abs().max().item() for moment in moments), directory / "moments.pt")


@pytest.mark.slow
def test_a_model_whose_layers_transformers_has_renamed_resumes(tmp_path):
    command = [get_interpreter("oldest"), "-c", SAVE_VIT_SCRIPT, tmp_path / "old"]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True, timeout=300)
    run_ranks(lambda: train_vit(tmp_path / "new", str(tmp_path / "old/checkpoint-2"))).assert_succeeded()
    assert b"attention.attention.query" in (tmp_path / "old/checkpoint-2/fsdp2_ext_manifest.json").read_bytes()
    weights = [
        transformers.ViTForImageClassification.from_pretrained(tmp_path / name / "final") for name in ("old", "new")
    ]
    assert_same(*(bits(model.state_dict()) for model in weights))
    assert torch.load(tmp_path / "old/moments.pt") == torch.load(tmp_path / "new/moments.pt")


def test_a_ddp_checkpoint_gives_all_its_adapters(tmp_path):
    import peft

    def build(seed):
        model = models.lora(models.llama)(seed)
        model.add_adapter("second", peft.LoraConfig(r=2, target_modules=["k_proj"], init_lora_weights=False))
        model.base_model.set_adapter(["default", "second"])
        return model

    def run(checkpoint):
        trainer = make_trainer(tmp_path, build, seed=int(bool(checkpoint)), max_steps=2, use_cpu=True)
        trainer.train(checkpoint)
        return bits(trainer.model.state_dict())

    expected = run_ranks(lambda: run(None), env={"ACCELERATE_USE_FSDP": "false"}, stock=True).values
    assert_same(expected, run_ranks(lambda: run(str(tmp_path / "checkpoint-2"))).values)
