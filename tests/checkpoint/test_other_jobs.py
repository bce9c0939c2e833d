"""Another job works in the same folder. It acts here before each of our own file calls in turn."""

import itertools
import os
import shutil
import subprocess
import sys

import pytest
import torch

import accelerate_fsdp2_ext as ext
from accelerate_fsdp2_ext.cli.main import main
from tests.support import models, mounts
from tests.support.compare import frozen
from tests.support.ranks import die, rank, run_ranks
from tests.support.runs import Loop, train_on


class Interruption:
    """Runs `action` once, before the `number`th time that a file below `folder` is opened."""

    def __init__(self, folder):
        self.folder, self.action, self.left = str(folder), None, -1
        sys.addaudithook(self.hook)

    def arm(self, number, action):
        self.left, self.action = number, action

    def hook(self, event, args):
        if event == "open" and str(args[0]).startswith(self.folder) and not os.path.isdir(args[0]):
            self.left -= 1
            if self.left == -1:
                self.action()


@pytest.mark.slow
def test_a_load_during_an_overwrite_gives_one_save_or_raises(tmp_path):
    def prepare():
        loop, states = Loop(), []
        for steps in (1, 2):
            states.append(loop.run(steps).state())
            loop.accelerator.save_state(tmp_path / str(steps))
        return states

    def put(steps):
        subprocess.run(["cp", "-rT", "--remove-destination", tmp_path / str(steps), tmp_path / "latest"], check=True)

    def load():
        loop, interruption, outcomes = Loop(seed=1), Interruption(tmp_path / "latest"), []
        for number in itertools.count():
            put(1)
            interruption.arm(number, lambda: put(2))
            try:
                loop.accelerator.load_state(tmp_path / "latest")
                outcomes.append(states.index(loop.state()) + 1 == len(loop.losses))
            except ext.CheckpointError as error:
                outcomes.append("while it was being read" in str(error) or str(error))
            if interruption.left >= 0:
                return outcomes
        return None

    (states,) = run_ranks(prepare, 1).values
    (outcomes,) = run_ranks(load, 1).values
    assert len(outcomes) > 20 and set(outcomes) == {True}


def test_an_export_outlives_a_trainers_save_into_the_same_folder(tmp_path):
    train_on(tmp_path / "source", model=models.llama, max_steps=2).assert_succeeded()
    (tmp_path / "run").mkdir()
    signals = tmp_path / "paused", tmp_path / "go on"

    def pause():
        signals[0].touch()
        while not signals[1].exists():
            os.sched_yield()

    if (child := os.fork()) == 0:
        Interruption(tmp_path / "run").arm(6, pause)
        os._exit(main(["export", str(tmp_path / "source/checkpoint-2"), str(tmp_path / "run"), "--max-shard-size=2KB"]))
    try:
        while not signals[0].exists():
            assert os.waitpid(child, os.WNOHANG) == (0, 0)
        train_on(tmp_path / "run", max_steps=2).assert_succeeded()
    finally:
        signals[1].touch()
    assert os.waitpid(child, 0)[1] == 0
    assert not type(models.llama()).from_pretrained(tmp_path / "run", output_loading_info=True)[1]["missing_keys"]


@pytest.mark.parametrize("save", ["checkpoint", "model"])
def test_a_commit_checks_that_all_its_files_are_there(tmp_path, save):
    def run():
        fsync = os.fsync

        def lose_a_file(descriptor):
            fsync(descriptor)
            for path in [*tmp_path.rglob("*.distcp"), *tmp_path.rglob("model-00001*")]:
                if os.path.samestat(path.stat(), os.fstat(descriptor)):
                    path.unlink()

        os.fsync = lose_a_file
        if save == "model":
            ext.save_sharded_model(models.llama(), tmp_path / "out", "2KB")
        else:
            ext.save_checkpoint({"w": torch.ones(2)}, tmp_path / "out")

    run_ranks(run, 1).assert_all_raise("vanished before the commit")
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("renames", [1, 4, 9])
def test_readers_change_nothing_in_an_interrupted_overwrite(tmp_path, renames):
    def killed():
        loop = Loop(model=models.llama).run(1)
        loop.accelerator.save_state(tmp_path / "state")
        count = itertools.count()
        sys.addaudithook(lambda event, args: event == "os.rename" and not rank() and next(count) > renames and die())
        loop.run(2).accelerator.save_state(tmp_path / "state")

    def load(folder):
        mounts.obey_permissions()
        loop = Loop(seed=1, model=models.llama)
        loop.accelerator.load_state(folder)
        return len(loop.losses), frozen(loop.model.state_dict())

    assert run_ranks(killed)[0].died
    before, copy = mounts.snapshot(tmp_path / "state"), shutil.copytree(tmp_path / "state", tmp_path / "copy")
    subprocess.run(["chmod", "-R", "a-w", copy], check=True)
    for original, copied in run_ranks(lambda: (load(tmp_path / "state"), load(copy))).values:
        assert original == copied
    for command in (["verify"], ["inspect"], ["diff", copy], ["export", tmp_path / "export"]):
        assert main([command[0], str(tmp_path / "state"), *map(str, command[1:])]) == 0
    assert mounts.snapshot(tmp_path / "state") == before
