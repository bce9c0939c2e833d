"""Trainer under every layout of `distributed_config`: exact by itself, and one format among all."""

import functools

import pytest
from transformers import AutoModelForCausalLM, TrainerCallback

from accelerate_fsdp2_ext.cli.main import main
from tests.support import data, models
from tests.support.compare import assert_same, bits
from tests.support.native import NATIVE, PACKED, loaded, ranks_for, whole_state
from tests.support.ranks import BACKGROUND, rank, run_ranks
from tests.support.runs import assert_trainer_is_exact, make_trainer

LAYOUTS = {
    "fsdp": {"fsdp_size": 2},
    "tp": {"tp_size": 2},
    "ep": {"fsdp_size": 2, "ep_size": 2},
    "fsdp-tp": {"fsdp_size": 2, "tp_size": 2},
    "ep-sharded-again": {"fsdp_size": 4, "ep_size": 2},
    "hsdp-ep": {"dp_replicate_size": 2, "fsdp_size": 2, "ep_size": 2},
    "fsdp-tp-ep": {"fsdp_size": 2, "tp_size": 2, "ep_size": 2},
}
TARGETS = {"qwen3_moe": ["q_proj", "o_proj"], "deepseek_v4": ["q_b_proj", "kv_proj"]}
QUICK = [("qwen3_moe", "ep", False), ("qwen3_moe", "tp", True)]
CASES = [("qwen3_moe", layout, False) for layout in LAYOUTS]
CASES += [("qwen3_moe", layout, True) for layout in list(LAYOUTS)[:5]]
CASES += [("deepseek_v4", "ep", False), ("deepseek_v4", "tp", True)]


def model_for(hub, name, layout, lora=False):
    base = loaded(hub, name, **layout)
    return models.lora(base, target_modules=TARGETS[name], r=4) if lora else base


@pytest.mark.parametrize(
    ("name", "layout", "lora"), [pytest.param(*each, marks=() if each in QUICK else pytest.mark.slow) for each in CASES]
)
def test_every_layout_resumes_bitwise(hub, tmp_path, name, layout, lora):
    assert_trainer_is_exact(
        tmp_path,
        size=ranks_for(LAYOUTS[layout]),
        env=NATIVE | (BACKGROUND if lora == (name == "qwen3_moe") else {}),
        model=model_for(hub, name, LAYOUTS[layout], lora),
        data=functools.partial(data.Rows, 48, is_random=True),
        gradient_accumulation_steps=2,
        max_steps=3,
    )


class Notes(TrainerCallback):
    def on_train_begin(self, args, state, control, model, optimizer, **_):
        self.first = whole_state(model, optimizer), [group["weight_decay"] for group in optimizer.param_groups]


def one_more_step(output, model, resume=None, **options):
    """The state before and after it."""
    notes = Notes()
    options |= {"model": model, "seed": int(bool(resume)), "weight_decay": 0.1, "max_steps": 20}
    trainer = make_trainer(output, save_steps=1, trainer=lambda: {"callbacks": [notes, OneStep()]}, **options)
    trainer.train(resume_from_checkpoint=resume)
    return notes.first[0], whole_state(trainer.model, trainer.optimizer), trainer.state.log_history[-2]


class OneStep(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = True


def assert_passes_through(output, hub, name, layouts, lora=False):
    """Each layout takes one step from the checkpoint of the one before. A number stands for accelerate's FSDP2."""
    last, rates = None, []
    for layout in layouts:
        size, env, layout = (layout, {}, {}) if isinstance(layout, int) else (ranks_for(layout), NATIVE, layout)
        step = functools.partial(one_more_step, output, model_for(hub, name, layout, lora), last and True)
        job = run_ranks(step, size, env)
        before, after, log = job.values[0]
        assert all(theirs == before for theirs, _, _ in job.values) or last is None
        if last is None:
            unsharded = run_ranks(lambda: bits(loaded(hub, name)().state_dict()), 1, NATIVE).values[0]
            assert lora or before == unsharded
        else:
            assert_same(last, before)
            assert job.warned("sharding: "), "the change of layout is named"
        last = after
        rates.append(log["learning_rate"])
    assert rates == [1e-2 * ((20 - step) / 20) for step in range(len(layouts))]
    return last


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "lora", "layouts"),
    [
        ("qwen3_moe", False, ["tp", "ep-sharded-again", 3, "fsdp-tp", 4, "ep", "tp", 2]),
        ("qwen3_moe", True, ["tp", "ep", 3, "tp"]),
        ("deepseek_v4", False, ["tp", "ep", 2]),
    ],
)
def test_a_run_passes_through_all_layouts_and_accelerates_fsdp2(hub, tmp_path, name, lora, layouts):
    assert_passes_through(tmp_path, hub, name, [LAYOUTS.get(each, each) for each in layouts], lora)


@pytest.mark.parametrize(
    ("name", "layouts"),
    [
        ("qwen3_moe", [2, LAYOUTS["ep"]]),
        pytest.param("deepseek_v4", [LAYOUTS["fsdp-tp-ep"]], marks=pytest.mark.slow),
        pytest.param(
            "phi3",
            [
                {**LAYOUTS["tp"], "tp_plan": PACKED},
                3,
                LAYOUTS["fsdp"],
                {**LAYOUTS["tp"], "tp_plan": PACKED},
            ],
            marks=pytest.mark.slow,
        ),
    ],
    ids=["experts", "experts-and-tensors", "packed"],
)
def test_the_export_holds_the_whole_tensors(hub, tmp_path, name, layouts):
    state = assert_passes_through(tmp_path, hub, name, layouts)
    last, out = str(tmp_path / f"checkpoint-{len(layouts)}"), str(tmp_path / "out")

    def export():
        statuses = [main(["verify", last]), main(["export", last, out]), main(["diff", last, out])]
        return statuses, bits(AutoModelForCausalLM.from_pretrained(out).state_dict())

    statuses, exported = run_ranks(export, 1, NATIVE).values[0]
    assert statuses == [0, 0, 0]
    assert_same({key: value for key, value in state.items() if "/" not in key}, exported)


@pytest.mark.slow
def test_the_data_ranks_train_one_adapter_under_tensor_parallelism(hub, tmp_path):
    def run():
        base = loaded(hub, "qwen3_moe", **LAYOUTS["fsdp-tp"])
        build = models.lora(base, target_modules=TARGETS["qwen3_moe"], r=4)
        options = {"max_steps": 2, "gradient_accumulation_steps": 2, "save_strategy": "no"}
        trainer = make_trainer(tmp_path, build, seed=rank() // 2, **options)
        trainer.train()
        return bits({name: each for name, each in trainer.model.named_parameters() if each.requires_grad})

    copies = run_ranks(run, 4, NATIVE).values
    assert_same(copies[:1] * 4, copies)
