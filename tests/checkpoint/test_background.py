import os
import subprocess
import sys
import threading

import pytest
import torch
import torch.distributed as dist

import accelerate_fsdp2_ext as ext
from tests.support import models
from tests.support.compare import assert_same, frozen
from tests.support.ranks import BACKGROUND, FULL, SHARDED, error_of, rank, run_ranks
from tests.support.runs import Loop, snapshot_copies


def hold_back_writes():
    """Until the gate is set, only the main thread opens a file."""
    gate, main = threading.Event(), threading.get_ident()
    sys.addaudithook(lambda event, args: event == "open" and threading.get_ident() != main and gate.wait(30))
    return gate


@pytest.mark.core
@pytest.mark.parametrize("env", [SHARDED, FULL], ids=["sharded", "full"])
def test_the_snapshot_is_of_its_step_and_the_thread_keeps_off_the_training_group(tmp_path, env):
    def run():
        calls, builtins = [], set()

        def watch(frame, event, function):
            if event == "call":
                calls.append(frame.f_code)
            elif event == "c_call":
                builtins.add(function.__name__)

        threading.setprofile(watch)
        loop, gate = Loop(model=models.StatefulNet).run(2), hold_back_writes()
        expected = loop.state()
        loop.accelerator.save_state(tmp_path / "state")
        loop.run(4)
        assert not (tmp_path / "state").exists()
        gate.set()
        loop.run(6)
        loop.accelerator.load_state(tmp_path / "state")
        assert_same(expected, loop.state())
        in_torch = {code.co_name for code in calls if code.co_filename == dist.distributed_c10d.__file__}
        assert "fsync" in builtins, "the threads that save were watched"
        assert in_torch <= {
            "WORLD",
            "default_pg",
            "pg_map",
            "is_initialized",
            "_get_default_group",
            "_get_default_store",
        }

    job = run_ranks(run, env=env | BACKGROUND)
    assert job.values == [None, None]
    saved, loaded = job[0].logs
    assert all(word in line for line in (saved, loaded) for word in ("KiB in", "stall")) and not job[1].logs


def test_snapshot_memory_is_reused_and_a_failure_surfaces_at_the_next_save(tmp_path):
    def run():
        loop = Loop().run(1)

        def addresses():
            loop.accelerator.save_state(tmp_path / "a")
            return [copy.data_ptr() for copy in snapshot_copies(loop.accelerator)]

        assert addresses() == addresses() != []
        ext.wait_for_saves()
        if rank() == 1:
            os.fsync = lambda descriptor: os.stat("/no such disk")
        loop.accelerator.save_state(tmp_path / "b")
        return error_of(loop.accelerator.save_state, tmp_path / "c")

    assert all("(rank 1)" in message for message in run_ranks(run, env=BACKGROUND).values)
    assert os.listdir(tmp_path) == ["a"]


def test_a_snapshot_follows_changes_of_shape_and_dtype(tmp_path):
    def run():
        for tensors in ([torch.rand(2, 3)], [torch.rand(3, 2)], [torch.rand(3, 2).double()], [torch.rand(1)] * 2, []):
            state = dict(enumerate(each.clone() for each in tensors))
            ext.save_checkpoint(state, tmp_path)
            for each in state.values():
                each.zero_()
            assert_same(frozen(dict(enumerate(tensors))), frozen(ext.load_checkpoint(state, tmp_path)))

    assert run_ranks(run, 1, env=BACKGROUND, group=True).values == [None]


@pytest.mark.parametrize("ending", ["end_training", "destroy_process_group"])
def test_shutting_down_waits(tmp_path, ending):
    def run():
        loop = Loop()
        threading.Timer(0.3, hold_back_writes().set).start()
        loop.accelerator.save_state(tmp_path / "state")
        (loop.accelerator.end_training if ending == "end_training" else dist.destroy_process_group)()
        return (tmp_path / "state/fsdp2_ext_manifest.json").exists()

    assert run_ranks(run, env=BACKGROUND).values == [True, True]


def test_destroying_a_subgroup_does_not_wait_for_a_save(tmp_path):
    def run():
        loop = Loop()
        subgroup = dist.new_group()
        release = hold_back_writes()
        timer = threading.Timer(5, release.set)
        timer.start()
        loop.accelerator.save_state(tmp_path / "state")
        dist.destroy_process_group(subgroup)
        has_waited = release.is_set()
        timer.cancel()
        release.set()
        return has_waited

    assert run_ranks(run, env=BACKGROUND).values == [False, False]


@pytest.mark.slow
def test_process_exit_waits_and_reports_a_failure(tmp_path):
    script = f"""
import os, time, torch, accelerate_fsdp2_ext as ext
ext.configure(async_save=True)
fsync = os.fsync
def slow(descriptor):
    time.sleep(0.05)
    if os.path.exists({str(tmp_path / "good")!r}) and failing:
        raise OSError(28, "No space left on device")
    fsync(descriptor)
os.fsync, failing = slow, False
ext.save_checkpoint({{"x": torch.ones(3)}}, {str(tmp_path / "good")!r})
ext.wait_for_saves()
failing = True
ext.save_checkpoint({{"x": torch.ones(3)}}, {str(tmp_path / "bad")!r})
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert result.returncode == 1 and "No space left" in result.stderr
    assert os.listdir(tmp_path) == ["good"]
    assert ext.load_checkpoint({"x": torch.zeros(3)}, tmp_path / "good")["x"].tolist() == [1, 1, 1]
