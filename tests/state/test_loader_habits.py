"""The ways in which accelerate's examples use their loaders."""

import pytest
import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch.utils.data import DataLoader

from tests.support.ranks import run_ranks

pytestmark = pytest.mark.core
SAMPLES = list(range(12))
BATCH_COUNT = 3
EPOCH_COUNT = 3


def run_epoch(accelerator, loader, epoch, skipped_count, save_directory):
    """Return the steps of one epoch. With `save_directory`, save after each."""
    steps = {}
    batches = accelerator.skip_first_batches(loader, skipped_count) if skipped_count else loader
    for index, batch in enumerate(batches, skipped_count + 1):
        steps[epoch, index] = batch.tolist(), torch.rand(()).item()
        if save_directory:
            accelerator.save_state(save_directory / f"{epoch}-{index}")
    return steps


def assert_resumes_are_bitwise(unbroken, resumed, checkpoints):
    for steps, resumed_runs in zip(unbroken, resumed.values, strict=True):
        for checkpoint, resumed_steps in zip(checkpoints, resumed_runs, strict=True):
            assert resumed_steps == {key: step for key, step in steps.items() if key > checkpoint[1:]}, checkpoint
    assert not resumed.warnings


def run_epochs(directory, checkpoint=None, *, collator="none", prepares_per_epoch=False, evaluates=False):
    """Return each batch and a draw that stands for dropout. `checkpoint` is a name, an epoch and a batch count."""
    accelerator = Accelerator()
    set_seed(1)
    generator = torch.Generator().manual_seed(2) if collator == "shared generator" else None

    def collate(samples):
        noise = 0 if generator is None else torch.randint(99, (), generator=generator) * 100
        return torch.tensor(samples) + noise + (accelerator.mixed_precision == "fp8") * len(source_loader)

    def prepare_loader():
        nonlocal source_loader
        options = {} if collator == "none" else {"collate_fn": collate, "generator": generator}
        source_loader = DataLoader(SAMPLES, batch_size=2, shuffle=True, **options)
        return accelerator.prepare(source_loader)

    source_loader = None
    loader = None if prepares_per_epoch else prepare_loader()
    eval_loader = DataLoader(SAMPLES[:8], batch_size=2, collate_fn=collate) if evaluates else ()
    eval_loader = accelerator.prepare(eval_loader) if evaluates is True else eval_loader
    name, first_epoch, skipped_count = checkpoint or (None, 0, 0)
    if checkpoint:
        accelerator.load_state(directory / name)
    steps = {}
    for epoch in range(first_epoch, EPOCH_COUNT):
        loader = prepare_loader() if prepares_per_epoch else loader
        steps |= run_epoch(accelerator, loader, epoch, skipped_count, None if checkpoint else directory)
        skipped_count = 0
        list(eval_loader)
        if not checkpoint:
            accelerator.save_state(directory / f"{epoch}-end")
    return steps


@pytest.mark.parametrize(
    "options",
    [
        {"collator": "shared generator"},
        {"prepares_per_epoch": True},
        {"prepares_per_epoch": True, "collator": "accelerator"},
        {"collator": "accelerator", "evaluates": True},
    ],
    ids=str,
)
def test_a_resume_is_bitwise_within_and_between_epochs(tmp_path, options):
    checkpoints = [("0-1", 0, 1), ("0-3", 0, BATCH_COUNT), ("0-end", 1, 0), ("1-2", 1, 2), ("1-end", 2, 0)]
    checkpoints += [] if options.get("evaluates") else [("0-3", 1, 0), ("1-3", 2, 0)]
    unbroken = run_ranks(lambda: run_epochs(tmp_path, **options)).values
    resumed = run_ranks(lambda: [run_epochs(tmp_path, checkpoint, **options) for checkpoint in checkpoints])
    assert_resumes_are_bitwise(unbroken, resumed, checkpoints)


@pytest.mark.parametrize("moment", ["end", "start", "evaluation"])
def test_a_script_may_prepare_a_loader_like_its_first_between_epochs(tmp_path, moment):
    def run(name=None, first_epoch=0, skipped_count=0):
        def prepare_loader():
            return accelerator.prepare(DataLoader(SAMPLES, batch_size=2, shuffle=True))

        accelerator = Accelerator()
        set_seed(1)
        loader = prepare_loader()
        if name:
            accelerator.load_state(tmp_path / name)
        steps = {}
        for epoch in range(first_epoch, EPOCH_COUNT + 1):
            loader = prepare_loader() if moment == "start" and epoch else loader
            steps |= run_epoch(accelerator, loader, epoch, skipped_count, None if name else tmp_path)
            skipped_count = 0
            loader = prepare_loader() if moment == "end" else loader
            list(prepare_loader() if moment == "evaluation" else ())
            if not name:
                accelerator.save_state(tmp_path / f"{epoch}-end")
        return steps

    checkpoints = [("0-1", 0, 1), ("0-end", 1, 0), ("1-2", 1, 2), ("1-end", 2, 0), ("2-1", 2, 1)]
    unbroken = run_ranks(run).values
    resumed = run_ranks(lambda: [run(*checkpoint) for checkpoint in checkpoints])
    assert_resumes_are_bitwise(unbroken, resumed, checkpoints)


@pytest.mark.parametrize("evaluates", [True, "unprepared"])
def test_a_resume_that_leaves_out_an_evaluation_warns(tmp_path, evaluates):
    run_ranks(lambda: run_epochs(tmp_path, evaluates=evaluates)).assert_succeeded()
    checkpoints = [("0-3", 1, 0), ("1-3", 2, 0)]
    job = run_ranks(lambda: [run_epochs(tmp_path, checkpoint, evaluates=evaluates) for checkpoint in checkpoints])
    assert job.values and len(job.warned("it has left out random draws, so the resume is not bitwise")) == 2


def test_a_loader_that_is_prepared_once_after_the_load_goes_on_from_its_first_epoch(tmp_path):
    def run(is_resumed):
        accelerator = Accelerator()
        set_seed(1)
        if is_resumed:
            accelerator.load_state(tmp_path)
        (loader,) = [accelerator.prepare(DataLoader(split, batch_size=2, shuffle=True)) for split in [SAMPLES]]
        if not is_resumed:
            list(loader)
            accelerator.save_state(tmp_path)
        return [batch.tolist() for _ in range(2) for batch in loader]

    def run_in_outer_loop():
        for is_resumed in [True]:
            batches = run(is_resumed)
        return batches

    assert run_ranks(lambda: run(False)).values == run_ranks(run_in_outer_loop).values
