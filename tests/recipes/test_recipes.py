"""Ordinary fine-tuning jobs, with stock as the judge. `make test-recipes` runs them all."""

import gc
from typing import NamedTuple

import peft
import pytest
import rich.console  # noqa: F401
import torch
import torchao  # noqa: F401  (each rank would import these for a second)

from accelerate_fsdp2_ext.cli.main import main
from tests.support.compare import assert_same, run_state
from tests.support.ranks import FULL, SIMULATED_DEVICE, run_ranks

from . import models, scripts, table

RECIPES = table.generate_recipes()
IMPOSSIBLE_PAIRS = [pair for pair in table.list_all_pairs() if table.find_reason(table.EXCLUSIONS, pair)]
# The peaks of equal runs differ by a scalar, which gloo's thread frees sooner or later. This is CUDA's smallest block.
TOLERANCE_BYTES = 512
# By default, stock would shard these models' embeddings twice and raise.
WRAPPED_CLASSES = {"encoder": "BertLayer", "vision": "ViTLayer"}


class Outcome(NamedTuple):
    losses: list
    peak_bytes: int
    state: dict | None = None
    logits: torch.Tensor | None = None


def run_job(job, *, rank_count=2, stock=False, final_directory=None):
    environment = SIMULATED_DEVICE | (FULL if job.recipe.state_dict == "full" else {})
    environment |= {"FSDP_CPU_RAM_EFFICIENT_LOADING": str(job.recipe.loading == "efficient"), "HF_HUB_OFFLINE": "1"}
    if job.recipe.model in WRAPPED_CLASSES:
        environment["FSDP_TRANSFORMER_CLS_TO_WRAP"] = WRAPPED_CLASSES[job.recipe.model]
    if job.recipe.size == "tiny":  # the simulator fills all pinned memory with NaN, which would take most of the time
        environment["FSDP2_EXT_MEMORY_BUDGET"] = "8MiB"

    def run():
        gc.disable()
        torch.compiler.set_stance("force_eager")  # bitsandbytes would compile its kernels for the simulated device
        result = scripts.run_script(job)
        if final_directory:
            result.save_model(str(final_directory))
        peak_bytes = torch.get_device_module().memory_reserved()
        if stock:
            return Outcome(result.losses, peak_bytes)
        state = run_state(result.model, result.optimizer)
        return Outcome(
            result.losses, peak_bytes, state, models.predict(job.recipe, result.model, result.accelerator.device)
        )

    return run_ranks(run, rank_count, environment, stock=stock, timeout=60 if job.recipe.size == "tiny" else 240)


def load_saved_model(recipe, base_directory, directory):
    """Open `directory` as a user does, in a process with other random numbers."""
    if (directory / "adapter_config.json").exists():
        return peft.PeftModel.from_pretrained(models.load_base_model(recipe, base_directory), directory)
    return models.get_architecture(recipe).trained_class.from_pretrained(directory)


def assert_models_predict_as_trained(recipe, tmp_path, expected_logits):
    checkpoint = str(tmp_path / "run" / scripts.get_last_checkpoint_name(recipe))
    assert main(["export", checkpoint, str(tmp_path / "export")]) == 0
    names = ["final", "export"]
    if models.build_peft_config(recipe):
        status = main(["export", checkpoint, str(tmp_path / "merged"), "--merge"])
        assert status == (2 if recipe.trains == "prompt" else 0)
        names += ["merged"] if status == 0 else []
    tolerance = 1e-4 if models.get_dtype(recipe) == torch.float32 else 0.03
    for name in names:
        logits = models.predict(recipe, load_saved_model(recipe, tmp_path / "base", tmp_path / name))
        error = (logits - expected_logits).abs().max() / expected_logits.abs().max()
        assert error < tolerance, name


def assert_no_worse_than_stock(job, outcomes):
    cannot_save = table.find_reason(table.STOCK_SAVE_FAILURES, job.recipe)
    stock_run = run_job(job._replace(saves=not cannot_save), stock=True)
    if stock_run[0].error and table.find_reason(table.STOCK_TRAINING_FAILURES, job.recipe):
        return
    for outcome, stock_outcome in zip(outcomes, stock_run.values, strict=True):
        assert outcome.losses == stock_outcome.losses or table.find_reason(table.STOCK_WRONG_RESULTS, job.recipe)
        assert outcome.peak_bytes <= stock_outcome.peak_bytes + TOLERANCE_BYTES


@pytest.mark.slow
@pytest.mark.sample_size(6)
@pytest.mark.parametrize(
    "recipe",
    [pytest.param(recipe, marks=[pytest.mark.common] * (recipe in table.COMMON_RECIPES)) for recipe in RECIPES],
    ids=str,
)
def test_recipe(tmp_path, recipe):
    models.write_pretrained_model(recipe, tmp_path / "base")
    job = scripts.Job(recipe, tmp_path / "base", tmp_path / "run", entropy=100)
    first_run = run_job(job, final_directory=tmp_path / "final")
    outcomes = first_run.values
    assert not [warning for warning in first_run.warnings if "The adapter's file also holds" not in warning]

    assert_no_worse_than_stock(job._replace(output_directory=tmp_path / "stock"), outcomes)

    checkpoint = tmp_path / "run" / scripts.get_checkpoint_name(recipe)
    resumed_job = job._replace(output_directory=tmp_path / "resumed", entropy=200, checkpoint=checkpoint, saves=False)
    if recipe.resume == "same_ranks":
        resumed_run = run_job(resumed_job)
        for outcome, resumed in zip(outcomes, resumed_run.values, strict=True):
            assert_same(outcome.state, resumed.state)
            assert resumed.losses and resumed.losses == outcome.losses[-len(resumed.losses) :]
        assert not resumed_run.warnings
    else:
        for resumed in run_job(resumed_job, rank_count=3).values:
            assert resumed.losses and torch.tensor(resumed.losses).isfinite().all()

    assert_models_predict_as_trained(recipe, tmp_path, outcomes[0].logits)


def test_every_pair_of_choices_occurs_or_has_a_reason():
    covered_pairs = {pair for recipe in RECIPES for pair in table.list_pairs(recipe)}
    assert [pair for pair in table.list_all_pairs() if pair not in covered_pairs] == IMPOSSIBLE_PAIRS


@pytest.mark.parametrize("pair", IMPOSSIBLE_PAIRS, ids="-".join)
def test_impossible_pair_is_listed(pair):
    pytest.skip(table.find_reason(table.EXCLUSIONS, pair))
