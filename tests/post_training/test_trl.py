"""TRL's trainers resume bitwise from any step."""

import functools
import os

import datasets
import pytest
import trl

from accelerate_fsdp2_ext.cli.main import main
from tests.support import models
from tests.support.compare import assert_same, frozen
from tests.support.ranks import BACKGROUND, FULL, SHARDED, run_ranks
from tests.support.runs import outcome_of
from tests.support.text import tokenizer

# TRL shards its reference model without sending rank 0's weights to the others.
ENV = {"HF_HUB_OFFLINE": "1"}
MOVING = {"sync_ref_model": True, "ref_model_sync_steps": 1, "ref_model_mixup_alpha": 0.5}
GENERATING = {"num_generations": 2, "max_completion_length": 5, "steps_per_generation": 4, "beta": 0.1}
ROWS = [{"prompt": f"w{3 + n} w{30 - n}", "chosen": f" w{4 + n} w7", "rejected": f" w9 w{5 + n}"} for n in range(12)]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    run_ranks(lambda: models.llama().save_pretrained(folder), 1).assert_succeeded()
    return str(folder)


def reward(completions, **_):
    return [float(sum(map(ord, text)) % 7) for text in completions]


def build(kind, base, output, **options):
    defaults = {"max_steps": 6, "save_steps": 1, "logging_steps": 2, "per_device_train_batch_size": 2}
    defaults |= {"learning_rate": 1e-2, "report_to": [], "disable_tqdm": True, "gradient_checkpointing": False}
    config = getattr(trl, f"{kind}Config")(str(output), bf16=False, **{**defaults, **options})
    rows, extras = datasets.Dataset.from_list(ROWS), {}
    if kind in ("GRPO", "RLOO"):
        rows, extras = rows.select_columns("prompt"), {"reward_funcs": reward}
    elif kind == "SFT":
        rows = rows.select_columns("prompt").rename_column("prompt", "text")
    return getattr(trl, f"{kind}Trainer")(base, args=config, train_dataset=rows, processing_class=tokenizer(), **extras)


def run(kind, base, output, resume=None, **options):
    trainer = build(kind, base, output, **options)
    trainer.train(resume and str(resume))
    for entry in trainer.state.log_history:
        entry.pop("step_time", None)
    reference = getattr(trainer, "ref_model", None)
    return {**outcome_of(trainer), "reference": frozen(reference.state_dict()) if reference else None}


@pytest.mark.parametrize(
    ("kind", "env", "options"),
    [
        ("GRPO", SHARDED, GENERATING | MOVING),
        pytest.param("DPO", BACKGROUND, MOVING, marks=pytest.mark.slow),
        pytest.param(
            "GRPO",
            FULL | BACKGROUND,
            GENERATING | {"num_iterations": 2, "gradient_accumulation_steps": 2},
            marks=pytest.mark.slow,
        ),
        pytest.param("RLOO", BACKGROUND, GENERATING | MOVING, marks=pytest.mark.slow),
        pytest.param("KTO", SHARDED, {}, marks=pytest.mark.slow),
        pytest.param("SFT", SHARDED, {}, marks=pytest.mark.slow),
    ],
    ids=["grpo", "dpo", "grpo-iterations", "rloo", "kto", "sft"],
)
def test_trl_resumes_bitwise_from_any_step(base, tmp_path, kind, env, options):
    train = functools.partial(run, kind, base, **options)
    unbroken = run_ranks(lambda: train(tmp_path / "whole"), env=ENV | env).values

    # Only those that generate keep anything from one step for the next few.
    steps = range(1, 6) if "num_generations" in options else (2, 3)

    def resumed():
        return [train(tmp_path / str(step), tmp_path / f"whole/checkpoint-{step}", save_steps=6) for step in steps]

    job = run_ranks(resumed, env=ENV | env, timeout=180)
    assert_same([[each] * len(steps) for each in unbroken], job.values)
    assert all(each.endswith("wins for save_steps: 1 -> 6.") for each in job.warnings)
    assert main(["diff", str(tmp_path / "whole/checkpoint-6"), str(tmp_path / "3/checkpoint-6")]) == 0


def test_a_reference_model_that_never_changes_is_not_written(base, tmp_path):
    def sizes():
        for name, options in (("fixed", {}), ("moving", MOVING)):
            run("DPO", base, tmp_path / name, max_steps=1, **options)
        return [
            sum(map(os.path.getsize, tmp_path.glob(f"{name}/*/fsdp2_ext/objects/*.distcp")))
            for name in ("fixed", "moving")
        ]

    fixed, moving = run_ranks(sizes, env=ENV).values[0]
    assert moving - fixed > sum(each.nbytes for each in models.llama().parameters()) > fixed


@pytest.mark.slow
def test_on_another_world_size_rollouts_are_generated_again_and_the_reference_model_reshards(base, tmp_path):
    options = GENERATING | MOVING
    saved = run_ranks(lambda: run("GRPO", base, tmp_path / "two", max_steps=2, **options), env=ENV).values[0]

    def resumed():
        return [
            run("GRPO", base, tmp_path / "three", tmp_path / "two/checkpoint-2", max_steps=steps, **options)
            for steps in (2, 4)
        ]

    job = run_ranks(resumed, 3, ENV, timeout=120)
    assert_same(saved["reference"], job.values[0][0]["reference"])
    assert job.values[0][1]["step"] == 4 and job.warned("generated again")
