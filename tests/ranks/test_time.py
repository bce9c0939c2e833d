"""Late, slow and silent ranks, and a network that has only the training group."""

import datetime
import os
import signal
import time

import psutil
import pytest
import torch.distributed as dist
from accelerate.utils import InitProcessGroupKwargs

import accelerate_fsdp2_ext as ext
from tests.support.ranks import (
    BACKGROUND,
    FULL,
    SHARDED,
    error_of,
    hasten_clock,
    rank,
    run_ranks,
    side_by_side,
    started,
)
from tests.support.runs import Loop


def impatient_loop(seconds):
    return Loop(kwargs_handlers=[InitProcessGroupKwargs(timeout=datetime.timedelta(seconds=seconds))])


def save(loop, folder):
    loop.accelerator.save_state(folder)
    ext.wait_for_saves()


@pytest.mark.slow
def test_we_wait_for_a_late_rank_as_long_as_the_job_would(tmp_path):
    def run():
        hasten_clock(400)  # a second here is nearly seven minutes
        loop = impatient_loop(7200)
        time.sleep(1.5 * rank())
        save(loop, tmp_path)
        return ext.settings.current().timeout

    assert run_ranks(run).values == [None, None]


def test_a_silent_rank_ends_the_wait_within_the_jobs_timeout_and_is_named(tmp_path):
    def silenced(victim, env, folder):
        def run():
            loop = impatient_loop(3)
            save(loop, folder)
            if rank() == victim:
                os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGSTOP)
            began = time.monotonic()
            return error_of(save, loop, folder), time.monotonic() - began

        return started(run, env=env, timeout=30, stuck=victim)

    cases = [(1, SHARDED, tmp_path / "a"), (0, SHARDED, tmp_path / "b"), (1, FULL | BACKGROUND, tmp_path / "c")]
    for (victim, *_), job in zip(cases, side_by_side(silenced(*case) for case in cases), strict=True):
        assert job[1 - victim].error is None, job[1 - victim].trace
        message, seconds = job[1 - victim].value
        assert f"rank {victim}" in message and 2 < seconds < 6
    run_ranks(lambda: [Loop().accelerator.load_state(folder) for *_, folder in cases]).assert_succeeded()


@pytest.mark.slow
def test_a_slow_write_is_waited_for_but_not_a_rank_that_hangs_on_its_mount_with_its_other_threads_alive(tmp_path):
    def slow():
        loop, fsync = impatient_loop(2), os.fsync
        if rank() == 1:
            os.fsync = lambda descriptor: (time.sleep(0.6), fsync(descriptor))
        began = time.monotonic()
        save(loop, tmp_path / "slow")
        return time.monotonic() - began

    def hanging():
        loop = impatient_loop(2)
        if rank() == 1:
            os.fsync = lambda descriptor: time.sleep(600)
        return error_of(save, loop, tmp_path / "hanging")

    hung, waited = side_by_side([started(hanging, timeout=30, stuck=1), started(slow)])
    assert min(waited.values) > 4
    assert "no word from rank 1 for 2 s" in hung[0].value


@pytest.mark.core
@pytest.mark.parametrize("env", [SHARDED, FULL | BACKGROUND], ids=["sharded", "full-background"])
def test_we_open_no_socket_and_need_no_network_that_the_training_lacks(tmp_path, env):
    def run():
        dist.barrier()
        os.environ["GLOO_SOCKET_IFNAME"] = "nonesuch"
        sockets = len(psutil.Process().net_connections())
        loop = Loop().run(1)
        save(loop, tmp_path)
        assert not ext.preempted()
        loop.run(2).accelerator.load_state(tmp_path)
        return len(loop.losses), len(psutil.Process().net_connections()) - sockets

    assert run_ranks(run, 3, env, group=True).values == [(1, 0)] * 3
