"""Loader workers under each start method: their registered generators, their imports and their pickling errors."""

import functools
import json
import random
import subprocess
import sys
import threading
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch.utils.data import DataLoader

import accelerate_fsdp2_ext as ext
from accelerate_fsdp2_ext.state.data import registry_transfer
from tests.support import data
from tests.support.ranks import FSDP2, error_of, run_ranks
from tests.support.runs import assert_trainer_is_exact, make_trainer
from tests.unattended.jobs import Launch, make_torchrun_command

FORKSERVER = {"TEST_START_METHOD": "forkserver"}
SCRIPT = Path(__file__).parent / "scripts/draw_noise.py"


def launch_script(mode, output_directory, cases):
    """Return the batches of each rank by case."""
    command = [*make_torchrun_command(), SCRIPT, mode, output_directory, *cases]
    with Launch(command, output_directory, FSDP2, stderr=subprocess.PIPE, text=True) as job:
        errors = job.communicate(timeout=300)[1]
    assert job.returncode == 0, errors
    assert "generator" not in errors and "not bitwise" not in errors
    return [json.loads((output_directory / f"{mode}-{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.slow
def test_a_script_reaches_its_registered_generators_in_workers_under_each_start_method(tmp_path):
    cases = [f"{method}-{loader}" for method in ("fork", "forkserver") for loader in ("map", "stateful", "stream")]
    cases.append("spawn-map")
    unbroken = launch_script("save", tmp_path, cases)
    resumed = launch_script("resume", tmp_path, cases)
    for unbroken_batches, resumed_batches in zip(unbroken, resumed, strict=True):
        for case in cases:
            assert unbroken_batches[case] == unbroken_batches[f"fork-{case.partition('-')[2]}"], case
            assert resumed_batches[case] == unbroken_batches[case][5:], case
    draws = torch.tensor([batches["forkserver-map"] for batches in unbroken])
    assert draws.unique().numel() == draws.numel()


class NoisyCollator:
    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)
        ext.register_generator("noise", self.generator)

    def __call__(self, samples):
        batch = data.masking(samples)
        batch["input_ids"][:, 1] = torch.randint(9, (len(samples),), generator=self.generator)
        return batch


@pytest.mark.core
@pytest.mark.parametrize("start_method", ["fork", "forkserver"])
def test_trainer_seeds_a_registered_generator_of_its_collator_for_each_batch(tmp_path, start_method):
    def read_noise(worker_count):
        trainer = make_trainer(tmp_path, dataloader_num_workers=worker_count, trainer=options["trainer"])
        return [batch["input_ids"][:, 1].tolist() for batch in trainer.get_train_dataloader()]

    env = {"TEST_START_METHOD": start_method}
    options = {"trainer": lambda: {"data_collator": NoisyCollator()}, "dataloader_num_workers": 2}
    for without_workers, with_workers in run_ranks(lambda: (read_noise(0), read_noise(2)), env=env).values:
        assert with_workers == without_workers
    assert_trainer_is_exact(tmp_path, env=env, **options)


@functools.cache
def get_cached_generator():
    return random.Random(0)


LAZY_CONFIG = None


def get_worker_warning_count(samples):
    return registry_transfer._warn_of_untraceable_generator.cache_info().currsize


def test_a_generator_that_workers_cannot_identify_is_named():
    def run():
        global LAZY_CONFIG
        LAZY_CONFIG = types.SimpleNamespace(generator=random.Random(0))
        ext.register_generator("lazy", LAZY_CONFIG.generator)
        ext.register_generator("cached", get_cached_generator())
        ext.register_generator("out of reach", random.Random(0))
        loader = Accelerator().prepare(DataLoader(range(1), num_workers=1, collate_fn=get_worker_warning_count))
        return [*loader, *loader]

    job = run_ranks(run, 1, FORKSERVER)
    assert job.values == [[1, 1]]
    assert [message.split("'")[1] for message in job.warnings] == ["cached"]


def test_a_cached_generator_is_named_although_the_collator_holds_it_too():
    def run():
        ext.register_generator("cached", get_cached_generator())
        collator = MethodCollator(get_cached_generator().random)
        list(Accelerator().prepare(DataLoader(range(1), num_workers=1, collate_fn=collator)))

    assert run_ranks(run, 1, FORKSERVER).warned("'cached' is referenced through a cache")


def test_a_generator_beyond_the_limits_of_the_search_for_paths_is_named():
    def run():
        global LAZY_CONFIG
        table = [[{"index": index} for index in range(200)] for _ in range(120)]
        sources = [random.Random(index) for index in range(300)]
        LAZY_CONFIG = [table, [[[[random.Random(0)]]]], sources]
        ext.register_generator("deep", LAZY_CONFIG[1][0][0][0][0])
        ext.register_generator("listed", sources[-1])
        ext.register_generator("out of reach", random.Random(0))
        list(Accelerator().prepare(DataLoader(range(1), num_workers=1)))

    assert [message.split("'")[1] for message in run_ranks(run, 1, FORKSERVER).warnings] == ["deep", "listed"]


@functools.cache
def get_cached_collator():
    return MethodCollator(random.Random(0).random)


def test_a_cache_that_holds_the_collator_itself_gives_no_warning():
    def run():
        collator = get_cached_collator()
        ext.register_generator("noise", collator.methods[0].__self__)
        list(Accelerator().prepare(DataLoader(range(1), num_workers=1, collate_fn=collator)))

    job = run_ranks(run, 1, FORKSERVER)
    job.assert_succeeded()
    assert not job.warnings


class MethodCollator:
    def __init__(self, *methods):
        self.methods = methods

    def __call__(self, samples):
        return [float(method()) for method in self.methods]


INSTALLED_PACKAGE = """
import random
import types

AUGMENTER = types.SimpleNamespace(generator=random.Random(0))

def draw_noise():
    return AUGMENTER.generator.random()
"""


def test_held_global_generators_and_those_of_installed_packages_are_seeded_for_each_batch(tmp_path):
    package_directory = tmp_path / "site-packages"
    package_directory.mkdir()
    (package_directory / "augmentations.py").write_text(INSTALLED_PACKAGE)

    def run():
        sys.path.insert(0, str(package_directory))
        import augmentations

        set_seed(0)
        ext.register_generator("installed", augmentations.AUGMENTER.generator)
        collator = MethodCollator(random.random, np.random.random, augmentations.draw_noise)
        loader = Accelerator().prepare(DataLoader(range(4), num_workers=2, collate_fn=collator))
        return [number for batch in loader for number in batch]

    (numbers,) = run_ranks(run, 1, FORKSERVER).values
    assert len(set(numbers)) == 12
    assert run_ranks(run, 1, {"TEST_START_METHOD": "fork"}).values == [numbers]


class LockingCollator:
    def __init__(self):
        self.lock = threading.Lock()

    def __call__(self, samples):
        return data.masking(samples)


@pytest.mark.core
@pytest.mark.parametrize("start_method", ["forkserver", "spawn"])
def test_an_unpicklable_object_is_named_with_the_remedy(tmp_path, start_method):
    class LocalStream(data.Stream):
        pass

    def run():
        trainers = [
            make_trainer(tmp_path, dataloader_num_workers=1, data=LocalStream),
            make_trainer(tmp_path, dataloader_num_workers=1, trainer=lambda: {"data_collator": LockingCollator()}),
        ]
        messages = [error_of(trainer.train) for trainer in trainers]
        ext.configure(exact_data=False)
        loader = Accelerator().prepare(DataLoader(data.Rows(), num_workers=1, collate_fn=lambda samples: samples))
        return [*messages, error_of(list, loader)]

    for messages in run_ranks(run, env={"TEST_START_METHOD": start_method}).values:
        for message, name in zip(messages, ["LocalStream)", "collate_fn (LockingCollator)", "<lambda>)"], strict=True):
            assert name in message and 'dataloader_multiprocessing_context="fork"' in message


@pytest.mark.slow
def test_a_spawned_worker_imports_no_other_part_of_torch_because_of_this_package():
    program = """
import sys, accelerate, torch
before = set(sys.modules)
import accelerate_fsdp2_ext.state.data.stateful
print(*(name for name in sys.modules.keys() - before if name.startswith(("torch.", "sympy"))))
"""
    command = [sys.executable, "-c", program, "--multiprocessing-fork"]
    assert subprocess.check_output(command, text=True).split() == []
