"""The disks and the bucket hold one history."""

import json
import shutil
import threading
import time

import pytest
import torch
import torch.distributed as dist
from transformers import TrainerCallback, integrations
from transformers.trainer_utils import get_last_checkpoint

import accelerate_fsdp2_ext as ext
from accelerate_fsdp2_ext.checkpoint import upload
from accelerate_fsdp2_ext.fs import lease
from accelerate_fsdp2_ext.fs.paths import Url
from tests.history.test_on_a_disk import AUTO, MANIFEST, at_step_ends, steps_in, stops_at, with_callbacks
from tests.support import data, models
from tests.support.compare import assert_same
from tests.support.ranks import BACKGROUND, error_of, rank, run_ranks, started, until
from tests.support.runs import Loop, make_trainer, outcome_of, train, train_on


def steps_of(bucket, prefix="my run"):
    return sorted(int(name.rpartition("-")[2]) for name in bucket.folders(prefix))


def waits():
    return at_step_ends(lambda step: ext.wait_for_saves())


def scored(scores, *callbacks, is_patient=True, **options):
    """Options for a run whose evaluation gives these scores, by step. All others are 0."""

    class Scores(TrainerCallback):
        step = 0

        def on_step_end(self, args, state, control, **_):
            self.step = state.global_step

    def extras():
        clock = Scores()
        metrics = {"compute_metrics": lambda _: {"score": scores.get(clock.step, 0)}}
        return {"callbacks": [clock, *[waits()] * is_patient, *callbacks], "eval_dataset": data.Rows(4), **metrics}

    options |= {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "score", "model": models.llama}
    return options | {"trainer": extras, "enable_jit_checkpoint": True, "save_total_limit": 2}


@pytest.mark.slow
def test_running_a_finished_command_again_changes_nothing_in_the_bucket(bucket, tmp_path):
    env = bucket.mirror() | AUTO
    train_on(tmp_path / "a", env=env, **scored({2: 1}, stops_at(4), max_steps=8)).assert_succeeded()
    for _ in range(2):
        train_on(tmp_path / "b", env=env, **scored({2: 1}, max_steps=8)).assert_succeeded()
        assert steps_of(bucket) == [2, 8] and steps_in(tmp_path / "b") == [6, 8]


@pytest.mark.slow
@pytest.mark.parametrize("stop", [6, 7], ids=["stopped-at-the-best-score", "stopped-after-it"])
def test_the_best_checkpoint_is_the_unbroken_runs_when_the_best_score_was_not_saved(bucket, tmp_path, stop):
    def best_of(folder, *callbacks):
        trainer = make_trainer(tmp_path / folder, **scored({4: 1, 6: 2}, *callbacks, max_steps=12, save_steps=4))
        trainer.args.load_best_model_at_end = not callbacks
        trainer.train()
        return trainer.state.best_model_checkpoint.rpartition("/")[2], outcome_of(trainer)

    expected = run_ranks(lambda: best_of("whole")).values
    assert expected[0][0] == "checkpoint-4"
    run_ranks(lambda: best_of("a", stops_at(stop)), env=bucket.mirror() | AUTO).assert_succeeded()
    assert_same(expected, run_ranks(lambda: best_of("b"), env=bucket.mirror() | AUTO | BACKGROUND).values)
    assert steps_of(bucket) == [4, 12]


@pytest.mark.parametrize("way", ["listed", "found", "found-without-the-setting"])
@pytest.mark.slow
def test_naming_the_last_checkpoint_of_a_disk_that_is_behind_is_no_rollback(bucket, tmp_path, way):
    options = {"save_total_limit": 2, "enable_jit_checkpoint": True, "max_steps": 10}
    train_on(tmp_path / "a", env=bucket.mirror(), trainer=with_callbacks(stops_at(2)), **options).assert_succeeded()
    train_on(
        tmp_path / "b", True, env=bucket.mirror(), trainer=with_callbacks(stops_at(8)), **options
    ).assert_succeeded()

    def run():
        steps, last = [], get_last_checkpoint(tmp_path / "a")
        trainer = make_trainer(tmp_path / "a", trainer=with_callbacks(at_step_ends(steps.append)), **options)
        trainer.train(f"{tmp_path}/a/checkpoint-2" if way == "listed" else last)
        return steps

    assert run_ranks(run, env=bucket.mirror() | ({} if "without" in way else AUTO)).values == [[9, 10]] * 2
    assert steps_of(bucket) == [8, 10]


@pytest.mark.slow
def test_a_rollback_stays_on_a_disk_that_never_saw_it(bucket, tmp_path):
    env = bucket.mirror() | AUTO | BACKGROUND
    train_on(tmp_path / "a", env=env, max_steps=10).assert_succeeded()
    train_on(
        tmp_path / "b", bucket.url("my run/checkpoint-4"), env=bucket.mirror(), max_steps=5, save_total_limit=1
    ).assert_succeeded()
    train_on(tmp_path / "c", env=env, max_steps=7, save_total_limit=1).assert_succeeded()
    expected = train_on(tmp_path / "d", env=env, max_steps=9, save_total_limit=1).values
    assert steps_of(bucket) == [9]
    assert_same(expected, train_on(tmp_path / "a", env=env, max_steps=9, save_total_limit=1).values)
    assert steps_of(bucket) == [9]


@pytest.mark.parametrize("stock", [pytest.param(True, marks=pytest.mark.slow), False], ids=["stocks", "ours"])
def test_a_disk_that_holds_an_unrelated_run_is_refused(bucket, tmp_path, stock):
    train_on(tmp_path / "a", env=bucket.mirror(), max_steps=2).assert_succeeded()
    train_on(tmp_path / "b", max_steps=4, stock=stock, model=models.llama).assert_succeeded()
    before = bucket.sizes()
    job = train_on(tmp_path / "b", env=bucket.mirror() | AUTO)
    job.assert_all_raise(bucket.url("my run/checkpoint-2"), str(tmp_path / "b/checkpoint-4"), "Name the checkpoint")
    assert bucket.sizes() == before


@pytest.mark.slow
def test_a_fresh_start_leaves_the_furthest_checkpoint_in_the_bucket(bucket, tmp_path):
    options = {"env": bucket.mirror(), "save_total_limit": 1, "trainer": lambda: {"callbacks": [waits()]}}
    train_on(tmp_path / "a", max_steps=8, **options).assert_succeeded()
    train_on(tmp_path / "b", max_steps=4, **options).assert_succeeded()
    assert steps_of(bucket) == [4, 8]
    train_on(tmp_path / "b", tmp_path / "b/checkpoint-4", max_steps=9, save_steps=9, **options).assert_succeeded()
    assert steps_of(bucket) == [9]


@pytest.mark.slow
def test_each_trainer_needs_a_prefix_of_its_own(bucket, tmp_path):
    def run():
        train(tmp_path / "a", max_steps=2)
        message = error_of(train, tmp_path / "b", max_steps=2)
        ext.configure(remote=bucket.url("other"))
        return message, train(tmp_path / "b", max_steps=3)["step"]

    message, step = run_ranks(run, env=bucket.mirror() | AUTO).values[0]
    assert "configure(remote=...)" in message and step == 3
    assert steps_of(bucket) == [2] and steps_of(bucket, "other") == [2, 3]


def test_one_rank_may_wait_for_the_upload_while_the_others_stand_at_a_barrier(bucket, tmp_path):
    class Waits(TrainerCallback):
        def on_save(self, args, state, control, **_):
            if rank() == 0:
                ext.wait_for_saves()
                assert f"checkpoint-{state.global_step}/{MANIFEST}" in bucket.sizes()
            dist.barrier()

    train_on(tmp_path, env=bucket.mirror(), max_steps=2, trainer=with_callbacks(Waits())).assert_succeeded()


def after_the_stop(folder):
    while not ext.stop_reason():
        time.sleep(0.01)


def sending(before):
    """Calls `before(folder)` in the upload's thread, once that has read the manifest."""

    def send(everyone, folder, *args, call=upload.send):
        before(folder)
        return call(everyone, folder, *args)

    upload.send = send


@pytest.mark.slow
def test_a_stop_waits_only_for_the_newest_and_the_best_upload(bucket, tmp_path):
    def run():
        sending(after_the_stop)
        options = scored({4: 1}, stops_at(7), is_patient=False, max_steps=12, save_steps=1)
        train(tmp_path, **options | {"save_total_limit": None})

    run_ranks(run, env=bucket.mirror()).assert_succeeded()
    assert {4, 7} <= {*steps_of(bucket)} and len(steps_of(bucket)) == 3 and steps_in(tmp_path) == list(range(1, 8))


@pytest.mark.slow
def test_stop_after_leaves_room_for_uploads_that_are_slower_than_saves(bucket, tmp_path):
    from tests.unattended.test_decisions import Minutes

    def run():
        minutes = Minutes()
        sending(after_the_stop)
        options = {"trainer": with_callbacks(minutes, at_step_ends(lambda step: time.sleep(0.3))), "max_steps": 30}
        return train(tmp_path, save_steps=1, **options)["step"]

    step = run_ranks(run, env=bucket.mirror() | {"FSDP2_EXT_STOP_AFTER": "20m"}).values[0]
    # The first upload has taken as long as all later steps, and there must be room for it and for another.
    assert step + 2 * (step - 2) <= 20 and step >= 5 and steps_of(bucket) == [1, step]


@pytest.mark.slow
def test_a_save_that_replaces_one_during_its_upload_causes_no_warning(bucket, tmp_path):
    def run():
        has_begun, is_replaced = threading.Event(), threading.Event()
        sending(lambda folder: (has_begun.set(), is_replaced.wait()))

        class Steers(TrainerCallback):
            def on_step_begin(self, args, state, control, **_):
                if state.global_step == 1 and rank() == 0:
                    (tmp_path / "SAVE").touch()

            def on_epoch_end(self, *event, **_):
                assert has_begun.wait(30)

            def on_save(self, *event, **_):
                if has_begun.is_set():
                    is_replaced.set()

        options = {"max_steps": -1, "num_train_epochs": 2, "save_strategy": "epoch", "data": lambda: data.Rows(8)}
        train(tmp_path, trainer=with_callbacks(Steers()), **options)

    job = run_ranks(run, env=bucket.mirror())
    job.assert_succeeded()
    assert not job.warnings and steps_of(bucket) == [2, 4]
    assert bucket.read(f"my run/checkpoint-2/{MANIFEST}") == (tmp_path / "checkpoint-2" / MANIFEST).read_bytes()


@pytest.mark.parametrize("case", ["one machine", "two machines", "no conditional writes"])
@pytest.mark.slow
def test_of_two_jobs_that_upload_to_one_prefix_one_is_told(bucket, proxy, tmp_path, case):
    url = bucket.url("state")
    proxy.set("unconditional" if case == "no conditional writes" else "pass")

    def save(number):
        lease._SECONDS_A_BEAT = 0.5
        if case == "two machines":
            lease.workspace.machine = lambda: f"machine{number}"
        if number == 1:

            def pauses(*args, call=upload._put):
                call(*args)
                (tmp_path / "begun").touch()
                until((tmp_path / "told").exists)

            upload._put = pauses
        ext.save_checkpoint({"a": torch.full([9], number), "b": number}, url)

    with started(lambda: save(1), 1, proxy.env) as finish:
        until((tmp_path / "begun").exists)
        second = run_ranks(lambda: save(2), 1, proxy.env)
        (tmp_path / "told").touch()
        finish().assert_succeeded()
    second.assert_all_raise("Another job is uploading to")
    loaded = run_ranks(lambda: ext.load_checkpoint({"a": torch.zeros(9, dtype=int), "b": 0}, url), 1, bucket.env).values
    assert loaded[0]["a"].tolist() == [1] * 9 and loaded[0]["b"] == 1
    assert not [name for name in bucket.sizes("state") if name.startswith("_fsdp2_ext")]


def test_renewal_in_flight_does_not_recreate_a_released_lease(bucket, proxy):
    def release_during_renewal():
        lease._SECONDS_A_BEAT = 0.05
        with lease.leasing(Url.parse(bucket.url("state"))) as acquired_lease:
            acquired_lease.acquire()
            proxy.set("delay 0.5")
            until(proxy.stalled.exists)
        time.sleep(1)

    run_ranks(release_during_renewal, 1, proxy.env).assert_succeeded()
    assert not bucket.sizes("state")


def test_the_lease_of_a_dead_job_on_another_machine_is_taken_over(bucket):
    bucket.write("state/_fsdp2_ext.lease", b"elsewhere.1.1/a 7")

    def save():
        lease._SECONDS_A_BEAT = 0.1
        ext.save_checkpoint({"b": 1}, bucket.url("state"))

    run_ranks(save, 1, bucket.env).assert_succeeded()
    assert MANIFEST in bucket.sizes("state") and "_fsdp2_ext.lease" not in bucket.sizes("state")


@pytest.mark.slow
def test_named_folders_and_trials_are_uploaded(bucket, tmp_path):
    def loop():
        accelerator = Loop(project_dir=tmp_path / "project").run(1).accelerator
        for folder in ("project/a/state", "project/b/state", "outside"):
            accelerator.save_state(tmp_path / folder)
        ext.wait_for_saves()

    def trial():
        trainer = make_trainer(tmp_path / "search", max_steps=2)
        trainer._hp_search_setup = trainer._report_to_hp_search = lambda *_: None
        trainer._get_output_dir = lambda trial: str(tmp_path / "search" / f"run-{trial['number']}")
        integrations.hp_params = dict
        trainer.train(trial={"number": 3})

    run_ranks(loop, env=bucket.mirror()).assert_succeeded()
    run_ranks(trial, env=bucket.mirror()).assert_succeeded()
    keys = ["a/state", "b/state", f"{tmp_path}/outside".lstrip("/"), "run-3/checkpoint-2"]
    assert {f"{key}/{MANIFEST}" for key in keys} <= bucket.sizes().keys()
    shutil.rmtree(tmp_path / "project")
    run_ranks(lambda: Loop(1).accelerator.load_state(bucket.url("my run/b/state")), env=bucket.env).assert_succeeded()
    assert json.loads(bucket.read(f"my run/run-3/checkpoint-2/{MANIFEST}"))["checkpoint"]["step"] == 2
