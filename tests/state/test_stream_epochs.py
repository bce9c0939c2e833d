"""A stream whose state includes its epoch continues in the right epoch."""

import functools
import random

import pytest
from accelerate import Accelerator
from accelerate.utils import DataLoaderConfiguration
from torch.utils.data import DataLoader, IterableDataset

from tests.support import data
from tests.support.ranks import run_ranks
from tests.support.runs import assert_loop_is_exact, assert_trainer_is_exact

datasets = pytest.importorskip("datasets")

make_stream = functools.partial(data.hub_stream, row_count=16, shard_count=8)


class DelegatingStream(IterableDataset):
    """A wrapper without `set_epoch`. The script sets the epoch of `stream`."""

    def __init__(self):
        self.stream = make_stream()

    def __iter__(self):
        return iter(self.stream)

    def state_dict(self):
        return {"stream": self.stream.state_dict()}

    def load_state_dict(self, state):
        self.stream.load_state_dict(state["stream"])


class WrappedStream(DelegatingStream):
    def set_epoch(self, epoch):
        self.stream.set_epoch(epoch)


class RepeatingStream(WrappedStream):
    def __iter__(self):
        while True:
            yield from self.stream
            self.stream.set_epoch(self.stream.epoch + 1)


class EpochStream(data.StatefulStream):
    epoch = 0

    def share(self):
        return random.Random(self.epoch).sample(range(16), 16)

    def set_epoch(self, epoch):
        self.epoch = epoch

    def state_dict(self):
        return {"position": self.position, "epoch": self.epoch}

    def load_state_dict(self, state):
        vars(self).update(state)


WORKERS = {"num_workers": 2}
PERSISTENT = WORKERS | {"persistent_workers": True}
STATEFUL = {"use_stateful_dataloader": True}
SHUFFLED = functools.partial(make_stream, shuffled=True)
CASES_WITHOUT_WORKERS = {
    "datasets": {"data": make_stream},
    "custom": {"data": EpochStream},
    "shuffled": {"data": SHUFFLED},
    "stateful": {"data": make_stream, "config": STATEFUL},
}
CASES_WITH_WORKERS = {
    "datasets": {"data": make_stream, "loader": WORKERS},
    "persistent": {"data": make_stream, "loader": PERSISTENT},
    "wrapped": {"data": WrappedStream, "loader": PERSISTENT},
    "shuffled": {"data": SHUFFLED, "loader": PERSISTENT},
    "stateful": {"data": make_stream, "loader": WORKERS, "config": STATEFUL},
}


@pytest.mark.core
@pytest.mark.parametrize(
    "cases", [CASES_WITHOUT_WORKERS, pytest.param(CASES_WITH_WORKERS, marks=pytest.mark.slow)], ids=["rank", "workers"]
)
def test_a_custom_loop_resumes_at_an_epoch_boundary(tmp_path, subtests, cases):
    for name, options in cases.items():
        with subtests.test(name):
            assert_loop_is_exact(tmp_path / name, ("step8", "epoch1", "step9"), size=1, steps=18, **options)


def test_a_stateful_loader_resumes_a_stream_that_counts_its_own_repetitions(tmp_path):
    assert_loop_is_exact(tmp_path, ("step11",), size=1, steps=14, data=RepeatingStream, config=STATEFUL)


def test_the_script_may_set_the_epoch_of_a_wrapped_stream(tmp_path):
    def read_second_epoch(is_resumed):
        accelerator = Accelerator()
        dataset = DelegatingStream()
        loader = accelerator.prepare(DataLoader(dataset, batch_size=2))
        if is_resumed:
            accelerator.load_state(tmp_path)
        else:
            list(loader)
            accelerator.save_state(tmp_path)
        dataset.stream.set_epoch(1)
        return [batch["input_ids"].tolist() for batch in loader]

    expected = run_ranks(lambda: read_second_epoch(False), 1).values
    assert run_ranks(lambda: read_second_epoch(True), 1).values == expected


@pytest.mark.slow
@pytest.mark.parametrize("loader_options", [{}, WORKERS], ids=str)
def test_a_stateful_loader_takes_the_scripts_state_from_a_later_epoch(loader_options):
    def prepare_loader():
        accelerator = Accelerator(dataloader_config=DataLoaderConfiguration(**STATEFUL))
        return accelerator.prepare(DataLoader(make_stream(), batch_size=2, **loader_options))

    def run():
        loader = prepare_loader()
        list(loader)
        batches = iter(loader)
        for _ in range(3):
            next(batches)
        state = loader.state_dict()
        resumed_loader = prepare_loader()
        resumed_loader.load_state_dict(state)
        return str(list(batches)), str(list(resumed_loader))

    ((expected, actual),) = run_ranks(run, 1, {"TEST_START_METHOD": "fork"}).values
    assert actual == expected != "[]"


def test_trainer_resumes_from_the_last_step_of_an_epoch(tmp_path, subtests):
    for worker_count in (0, 2):
        options = {"dataloader_num_workers": worker_count, "dataloader_persistent_workers": bool(worker_count)}
        with subtests.test(worker_count=worker_count):
            output_directory = tmp_path / str(worker_count)
            assert_trainer_is_exact(output_directory, (4,), max_steps=8, save_steps=4, data=make_stream, **options)
