"""The tree over the job's store, with threads for ranks so that it can be deep."""

import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from accelerate_fsdp2_ext import CheckpointError, compat
from accelerate_fsdp2_ext.ranks import Ranks
from accelerate_fsdp2_ext.ranks.channel import Channel, StoreClient


@pytest.fixture(autouse=True)
def timeout(monkeypatch):
    seconds = [30]
    monkeypatch.setattr(compat, "job_timeout", lambda: seconds[0])
    return seconds


def on_threads(size, function, store=None):
    """Each rank's result or error."""
    store = dist.HashStore() if store is None else store

    def run(rank):
        board = StoreClient(store)
        try:
            return function(Ranks(Channel(board, rank, size)))
        except CheckpointError as error:
            return error
        finally:
            board.close()

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size)))


@settings(max_examples=8)
@given(st.integers(2, 20), st.data())
def test_values_letters_and_one_ranks_failure_reach_everyone_and_no_key_stays(size, data):
    victim, store = data.draw(st.integers(0, size - 1)), dist.HashStore()

    def talk(ranks):
        with ranks.operation("talk"):
            values, letters = ranks.exchange(ranks.rank % 3, {(ranks.rank + 1) % size: ranks.rank})
        assert values == {rank: rank % 3 for rank in range(size)}
        assert letters == {(ranks.rank - 1) % size: (ranks.rank - 1) % size}
        with ranks.operation("fail"):
            assert ranks.rank != victim, "just here"
            ranks.sum([1])

    errors = on_threads(size, talk, store)
    assert len(set(map(str, errors))) == 1 and "just here" in str(errors[0])
    assert store.num_keys() == 0


def test_a_value_larger_than_the_store_takes_in_one_piece():
    server, blob = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False), bytes(range(256)) * 40_000
    assert on_threads(2, lambda ranks: ranks.broadcast(blob) == blob, server) == [True, True]


@pytest.mark.slow
def test_a_silent_rank_anywhere_in_the_tree_is_named(timeout):
    def errors_without(victim):
        def work(ranks):
            with ranks.operation("save"):
                time.sleep(4 * (ranks.rank == victim))

        return on_threads(14, work)

    timeout[0], victims = 1.5, [0, 1, 12]
    with ThreadPoolExecutor(len(victims)) as pool:
        for victim, errors in zip(victims, pool.map(errors_without, victims), strict=True):
            assert all(f"no word from rank {victim} " in str(errors[rank]) for rank in range(14) if rank != victim)


def test_what_a_killed_attempt_left_in_the_store_is_not_believed(monkeypatch):
    store = dist.HashStore()
    stale = StoreClient(store)
    stale.post("name", b"stale", 1)
    stale.post("stale/1/from/1", pickle.dumps((None, {})), 1)
    stale.close()
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")

    def work(ranks):
        time.sleep(0.3 * ranks.leads)
        with ranks.operation("start"):
            return ranks.all_gather(ranks.rank)

    assert on_threads(3, work, store) == [{0: 0, 1: 1, 2: 2}] * 3
    assert store.num_keys() == 0
