import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import accelerate_fsdp2_ext as ext
from accelerate_fsdp2_ext.ranks.topology import Topology
from tests.support.ranks import error_of, mesh, rank, run_ranks

pytestmark = pytest.mark.core


def generators(seed):
    random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
    own = [
        torch.Generator().manual_seed(seed),
        np.random.default_rng(seed),
        np.random.RandomState(seed),
        random.Random(seed),
    ]
    for number, generator in enumerate(own):
        ext.register_generator(f"own{number}", generator)

    def draw():
        shared = [random.gauss(0, 1), np.random.randn(), torch.randn(()).item()]
        return [*shared, torch.randn((), generator=own[0]).item(), own[1].normal(), own[2].randn(), own[3].gauss(0, 1)]

    return draw


def test_state_goes_back_to_its_coordinate_and_another_mesh_gets_derived_streams(tmp_path):
    def save():
        draw = generators(rank())
        draw()  # leaves a spare Gaussian in some generators
        ext.save_rng_state(tmp_path, mesh(2, 2, names=("dp", "tp")))
        return draw()

    def load(*shape, names):
        draw = generators(random.SystemRandom().randrange(1000))
        ext.load_rng_state(tmp_path, mesh(*shape, names=names))
        return draw()

    saved = run_ranks(save, 4, group=True).values
    swapped = run_ranks(lambda: load(2, 2, names=("tp", "dp")), 4, group=True)
    assert swapped.values == [saved[0], saved[2], saved[1], saved[3]] and not swapped.warnings

    changed = run_ranks(lambda: [load(2, 2, names=("dp", "cp")) for _ in range(2)], 4, group=True)
    first, second = zip(*changed.values, strict=True)
    assert first == second and first[0] == first[1] and first[2] == first[3]
    assert not set(first[0]) & set(first[2]) and len(set(first[0])) == 7
    assert len(changed.warned("not bitwise")) == 2


def test_missing_state_and_unmatched_generators_are_errors(tmp_path):
    def run():
        messages = [error_of(ext.load_rng_state, tmp_path)]
        ext.save_rng_state(tmp_path)
        ext.register_generator("late", random.Random())
        return [*messages, error_of(ext.load_rng_state, tmp_path)]

    for empty, unmatched in run_ranks(run, group=True).values:
        assert "no random state" in empty and "late" in unmatched
    with pytest.raises(TypeError, match="not a torch, NumPy or Python"):
        ext.register_generator("seed", 3)


@given(
    st.permutations(["pp", "dp_replicate", "dp_shard", "cp", "tp"]), st.lists(st.integers(1, 3), min_size=5, max_size=5)
)
def test_every_rank_of_a_mesh_has_its_own_key(names, sizes):
    shape = dict(zip(names, sizes, strict=True))
    ranks = [Topology(shape, position) for position in np.ndindex(*sizes)]
    assert len({each.key for each in ranks}) == len(ranks)
    assert {each.coordinate["dp"] for each in ranks} == set(range(shape["dp_replicate"] * shape["dp_shard"]))
