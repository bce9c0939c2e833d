"""A resume that compares its steps with those that the killed run took."""

import itertools
import json
import shutil
import time
from pathlib import Path
from unittest import mock

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import default_collate
from transformers import Trainer, TrainerCallback

import accelerate_fsdp2_ext as ext
from accelerate_fsdp2_ext.cli.main import main
from accelerate_fsdp2_ext.fs import appending, layout
from accelerate_fsdp2_ext.tensors.digest import Digest
from accelerate_fsdp2_ext.training import record
from tests.support.data import Rows
from tests.support.ranks import BACKGROUND, SHARDED, die, rank, run_ranks, until
from tests.support.runs import Loop, make_trainer, train, train_on

pytestmark = pytest.mark.core


class Killing(TrainerCallback):
    """Once the record has the step, and checkpoint-4 is whole."""

    def on_step_end(self, args, state, control, **_):
        if state.global_step == 7:
            ext.wait_for_saves()
            until(lambda: all(b" 7 " in path.read_bytes() for path in steps_files(args.output_dir)))
            die()


def steps_files(folder):
    return [Path(folder, layout.RECORD, f"steps-{each}") for each in range(2)]


OPTIONS = {"max_steps": 9, "save_steps": 4}


def kill(folder, env=(), extra=dict, **options):
    job = train_on(folder, env=env, trainer=lambda: {"callbacks": [Killing()], **extra()}, **OPTIONS | options)
    assert all(each.died for each in job)


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    kill(folder := tmp_path_factory.mktemp("killed"))
    return folder


@pytest.fixture
def run(killed, tmp_path):
    return shutil.copytree(killed, tmp_path / "run")


def claims(job):
    job.assert_succeeded()
    lines = [line for each in job for line in each.logs + each.warnings]
    return [line for line in lines if "resume verified" in line or "not bitwise:" in line or "drift" in line]


@pytest.mark.parametrize("env", [SHARDED, BACKGROUND], ids=["foreground", "background"])
def test_a_right_resume_is_verified_and_inspect_shows_it(tmp_path, env, capsys):
    options = {"gradient_accumulation_steps": 2, "dataloader_num_workers": 1}
    kill(tmp_path, env, **options)
    job = train_on(tmp_path, True, env=env, **OPTIONS, **options)
    (line,) = claims(job)
    assert line.startswith("resume verified") and "steps 5 to 7" in line and not job.warnings
    assert main(["inspect", str(tmp_path)]) == 0
    *_, first, second = capsys.readouterr().out.splitlines()
    assert first.endswith("on 2 ranks, afresh") and second.endswith(f"{tmp_path}/checkpoint-4 at step 4: verified")


def test_a_folder_with_no_checkpoint_stays_empty_as_on_stock(killed, tmp_path):
    def run():
        train(tmp_path, max_steps=2, save_strategy="no")
        train(tmp_path, killed / "checkpoint-4", **OPTIONS | {"save_strategy": "no"})

    assert len(claims(run_ranks(run))) == 1 and not list(tmp_path.iterdir())


def private_collator():
    calls = itertools.count()

    def collate(rows):
        shift = next(calls) if rank() == 1 else 0
        return {key: (value + shift) % 31 for key, value in default_collate(rows).items()}

    return {"data_collator": collate}


def test_a_collators_private_state_is_named_with_its_step_and_rank_at_every_resume(tmp_path):
    kill(tmp_path, extra=private_collator)
    for _ in range(2):
        job = train_on(tmp_path, tmp_path / "checkpoint-4", trainer=private_collator, **OPTIONS)
        (line,) = claims(job)
        assert job.warnings == [line] and "at step 5, the batch differs on rank 1." in line and "collator" in line
        assert job.values[0]["step"] == 9


def shifting_the_loss(first):
    class Shifting(Trainer):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs) + (self.state.global_step + 1 >= first and rank() == 0)

    return Shifting


def test_the_first_loss_is_a_warning_and_a_later_drift_is_not(run):
    job = train_on(run, run / "checkpoint-4", trainer_class=shifting_the_loss(5), **OPTIONS)
    assert job.warnings == claims(job) and "at step 5, only the loss differs on rank 0." in job.warnings[0]
    job = train_on(run, run / "checkpoint-4", trainer_class=shifting_the_loss(6), **OPTIONS)
    (line,) = claims(job)
    assert not job.warnings and "batches of steps 5 to 7" in line and "before step 6" in line
    assert "full_determinism" in line and "verified" not in line


def test_a_change_by_the_script_is_named_as_the_cause_and_dropped_steps_end_the_comparison(run):
    (line,) = claims(train_on(run, run / "checkpoint-4", learning_rate=0.5, **OPTIONS))
    assert "follows from the script's changes to learning_rate" in line
    (line,) = claims(train_on(run, run / "checkpoint-4", env={"FSDP2_EXT_SKIP_STEPS": "6"}, **OPTIONS))
    assert line.startswith("resume verified") and line.endswith("in step 5")


def test_nothing_is_claimed_where_nothing_can_be_compared(run, trained, tmp_path):
    alone = shutil.copytree(run / "checkpoint-4", tmp_path / "alone/checkpoint-4")
    ended = shutil.copytree(trained[0], tmp_path / "ended")
    assert not claims(run_ranks(lambda: [train(alone.parent, True, **OPTIONS), train(ended, True, max_steps=8)]))
    assert not claims(train_on(tmp_path / "three", run / "checkpoint-4", size=3, **OPTIONS))
    steps_files(run)[1].unlink()
    assert not claims(train_on(run, run / "checkpoint-4", **OPTIONS))


def test_a_record_that_is_cut_short_spoilt_or_cannot_be_written_ends_no_run(run, tmp_path):
    first, second = steps_files(run)
    first.write_bytes(b"\xff\x00 junk\n" + first.read_bytes()[:-9])
    (line,) = claims(train_on(run, run / "checkpoint-4", **OPTIONS))
    assert line.endswith("steps 5 to 6")
    text = second.read_text()
    second.write_text(text.replace(text.split(" 5 ")[1][:16], "0" * 16))
    assert not claims(train_on(run, run / "checkpoint-4", **OPTIONS))
    (tmp_path / "blocked").mkdir()
    (tmp_path / "blocked" / layout.RECORD).touch()
    job = train_on(tmp_path / "blocked", **OPTIONS)
    assert job.values[0]["step"] == 9 and "".join(job[0].logs).count("record of steps cannot be written") == 1


def test_the_record_stays_small_and_no_step_waits_for_it(tmp_path):
    def run(resume):
        record._STEPS_AFTER_A_CHECKPOINT, appending._FULL = 3, 300
        if resume and rank() == 1:
            append, gate = appending.Lines.append, tmp_path / "gate"
            appending.Lines.append = lambda self, line: (until(gate.exists), append(self, line))

        class Opening(TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                if resume and state.global_step == 40:
                    (tmp_path / "gate").touch()

        trainer = make_trainer(tmp_path, max_steps=40, save_steps=5, trainer=lambda: {"callbacks": [Opening()]})
        trainer.train(resume)

    run_ranks(lambda: run(None)).assert_succeeded()
    assert 0 < sum(path.stat().st_size for path in (tmp_path / layout.RECORD).glob("steps-0*")) < 1200
    (line,) = claims(run_ranks(lambda: run(str(tmp_path / "checkpoint-35"))))
    assert line.endswith("steps 36 to 38")


@pytest.mark.parametrize("shift", [0, 1])
def test_a_plain_loop_needs_one_call(tmp_path, shift):
    class Recording(Loop):
        def step(self, batch):
            super().step(batch)
            batch_objects = [batch, shift * self.is_resumed * rank(), object() if rank() else None]
            ext.record_step(self.accelerator, batch_objects, self.losses[-1][rank()])

    def run(is_resumed):
        loop = Recording(seed=is_resumed, gradient_accumulation_steps=2)
        loop.is_resumed = is_resumed
        loop.accelerator.load_state(tmp_path / "state") if is_resumed else loop.run(2).accelerator.save_state(
            tmp_path / "state"
        )
        loop.run(6).accelerator.end_training()

    run_ranks(lambda: run(False)).assert_succeeded()
    (line,) = claims(run_ranks(lambda: run(True)))
    assert ("at step 2, the batch differs on rank 1" if shift else "as before in steps 2 to 3") in line
    assert "(objects of type object were not compared)" in line


def test_step_log_with_the_hash_of_release_0_5_0_is_not_compared(run):
    for path in steps_files(run):
        texts = []
        for line in filter(None, path.read_text().splitlines()):
            tag, kind, value, *_ = line.split()
            texts.append(f"{tag} {kind} {'0' * 16} {'0' * 16}" if kind.isdigit() else f"{tag} {kind} {value}")
        path.write_text("".join(f"{text} {record._check(text)}\n" for text in texts))
    assert not claims(train_on(run, run / "checkpoint-4", **OPTIONS))


def test_verify_resume_off_hashes_nothing_and_still_lists_the_start(run, capsys):
    def resume():
        ext.configure(verify_resume=False)
        with mock.patch.object(record, "Digest", side_effect=AssertionError("a step was hashed")):
            train(run, True, **OPTIONS)

    step_logs = [path.read_bytes() for path in steps_files(run)]
    assert not claims(run_ranks(resume))
    assert [path.read_bytes() for path in steps_files(run)] == step_logs
    assert main(["inspect", str(run)]) == 0
    assert capsys.readouterr().out.endswith("at step 4: nothing compared\n")


def test_it_is_verified_on_a_device(tmp_path, devices):
    env, size = devices.env, devices.count
    train_on(tmp_path, size=size, env=env).assert_succeeded()
    (line,) = claims(train_on(tmp_path, tmp_path / "checkpoint-2", size=size, env=env))
    assert line.endswith("steps 3 to 6")
    (line,) = claims(
        train_on(tmp_path, tmp_path / "checkpoint-2", size=size, env=env, trainer_class=shifting_the_loss(3))
    )
    assert "only the loss differs" in line


def test_inspect_gives_each_checkpoints_date_size_and_metric_and_marks_the_best(tmp_path, capsys):
    options = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "loss", "greater_is_better": True}
    train_on(tmp_path, trainer=lambda: {"eval_dataset": Rows()}, **options).assert_succeeded()
    state = json.loads((tmp_path / "checkpoint-6/trainer_state.json").read_text())
    scores = {each["step"]: each["eval_loss"] for each in state["log_history"] if "eval_loss" in each}
    main(["inspect", str(tmp_path)])
    for (step, score), line in zip(scores.items(), capsys.readouterr().out.splitlines(), strict=False):
        assert f"eval_loss {score:.5g}" in line and "KiB" in line and time.strftime("%Y-", time.gmtime()) in line
        assert ("best" in line) == (step == state["best_global_step"])
    assert len(scores) == 3


LEAVES = (
    st.integers()
    | st.text()
    | st.lists(st.integers(0, 9), min_size=1).map(torch.tensor)
    | st.floats(width=32).map(numpy.float32)
)
BATCHES = st.recursive(LEAVES, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=6)


@given(BATCHES, st.integers(0, 5))
def test_a_digest_goes_by_the_values_alone(batch, place):
    matrix = torch.arange(6.0).view(2, 3)
    changed = matrix.flatten().index_fill(0, torch.tensor(place), -1).view(2, 3)
    same = {"b": matrix.t().contiguous().t().requires_grad_(), "a": batch, "c": object()}
    digests = [Digest(each).text() for each in ({"a": batch, "b": matrix, "c": object()}, same, same | {"b": changed})]
    assert digests[0] == digests[1] != digests[2]
