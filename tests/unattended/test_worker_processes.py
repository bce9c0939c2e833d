"""The lifetime of loader workers and their fork server: they survive SIGTERM, and exit when their rank dies."""

import functools
import multiprocessing
import os
import signal
import subprocess
import time

import psutil
import pytest
from accelerate import Accelerator
from torch.utils.data import DataLoader

import accelerate_fsdp2_ext as ext
from tests.support.files import checkpoints_in
from tests.support.ranks import FSDP2, die, run_ranks, started, until
from tests.support.start_methods import START_METHODS

from .jobs import UNATTENDED, Launch, make_torchrun_command, set_up_example, steps_begun

pytestmark = pytest.mark.slow


def prepare_loader(start_method, handles_sigterm=True):
    accelerator = Accelerator()
    multiprocessing.set_forkserver_preload([])  # the workers need none of the tests' imports
    if handles_sigterm:
        ext.preempted()
    return accelerator.prepare(DataLoader(range(8), num_workers=1, multiprocessing_context=start_method))


def get_worker():
    (worker,) = multiprocessing.active_children()
    return psutil.Process(worker.pid)


def has_exited(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_workers_and_their_parent_survive_sigterm_and_other_children_do_not(subtests):
    def run():
        loader = prepare_loader(multiprocessing.get_start_method())
        parent_pids = set()
        for _ in range(2):
            batches = iter(loader)
            next(batches)
            parent_pids.add(get_worker().ppid())
            os.killpg(0, signal.SIGTERM)
            time.sleep(0.2)
            assert len(list(batches)) == 7
        assert len(parent_pids) == 1
        child = multiprocessing.Process(target=time.sleep, args=[100])
        child.start()
        child.terminate()
        child.join()
        assert child.exitcode == -signal.SIGTERM
        return parent_pids != {os.getpid()}

    for start_method in START_METHODS:
        with subtests.test(start_method):
            has_fork_server = run_ranks(run, 1, {"TEST_START_METHOD": start_method}).values[0]
            assert has_fork_server == (start_method == "forkserver")


def terminate_subprocess(samples):
    os.kill(os.getpid(), signal.SIGTERM)
    with subprocess.Popen(["sleep", "5"]) as child:
        child.terminate()
    return child.returncode


def reset_sigterm_handler(worker_id):
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


@pytest.mark.parametrize("exact_data", ["1", "0"])
def test_a_protected_worker_survives_sigterm_and_can_terminate_its_subprocess(exact_data):
    def run():
        accelerator = Accelerator()
        ext.preempted()
        functions = {"collate_fn": terminate_subprocess, "worker_init_fn": reset_sigterm_handler}
        return list(accelerator.prepare(DataLoader(range(1), num_workers=1, **functions)))

    assert run_ranks(run, 1, {"FSDP2_EXT_EXACT_DATA": exact_data}).values == [[-signal.SIGTERM]]


def test_workers_and_their_fork_server_exit_when_the_rank_is_killed(tmp_path, subtests):
    def run(start_method, handles_sigterm):
        batches = iter(prepare_loader(start_method, handles_sigterm))
        next(batches)
        (tmp_path / "pids").write_text(f"{get_worker().pid} {get_worker().ppid()}")
        die()

    # With this default, a rank starts its own fork server instead of using the one that all tests share.
    env = {"TEST_START_METHOD": "fork"}
    for case in [("forkserver", False), *((start_method, True) for start_method in START_METHODS)]:
        with subtests.test(str(case)), started(functools.partial(run, *case), 1, env) as finish:
            assert finish()[0].died
            until(lambda: all(has_exited(int(pid)) for pid in (tmp_path / "pids").read_text().split()))


def test_an_unattended_launch_with_workers_saves_after_a_sigterm_to_every_process(tmp_path):
    script = ["examples/train_with_trainer.py", *set_up_example(tmp_path, pace=0.3), "--output_dir", "run"]
    options = ["--dataloader_num_workers", 2, "--max_steps", 1000]
    with Launch([*UNATTENDED, *make_torchrun_command(), *script, *options], tmp_path, FSDP2) as job:
        job.wait_for(lambda: len(steps_begun(tmp_path)) > 1)
        assert not [process for process in job.processes() if "--multiprocessing-fork" in process.cmdline()]
        job.signal_all(signal.SIGTERM)
        assert job.wait(60) == 75
    assert checkpoints_in(tmp_path / "run") == [f"checkpoint-{steps_begun(tmp_path)[-1]}"]
