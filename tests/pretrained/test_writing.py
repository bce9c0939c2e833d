"""Safetensors files that are spread over the ranks and written a batch at a time."""

import errno
import os

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import accelerate_fsdp2_ext as ext
from accelerate_fsdp2_ext.format.framing import DTYPES, header
from accelerate_fsdp2_ext.fs.store import store
from accelerate_fsdp2_ext.pretrained import writing
from accelerate_fsdp2_ext.tensors.chunks import narrow
from accelerate_fsdp2_ext.tensors.transfer import Gathering
from tests.support import models
from tests.support.compare import assert_same, bits
from tests.support.files import contents
from tests.support.ranks import FULL, rank, run_ranks
from tests.support.runs import Loop, make_trainer

SHAPES = st.lists(st.integers(1, 5), min_size=1, max_size=4).map(tuple)


@given(st.dictionaries(st.text(max_size=4), st.tuples(st.sampled_from(list(DTYPES.values())), SHAPES), min_size=1))
def test_the_header_is_the_librarys(forms):
    tensors = {
        name: torch.randint(2, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8).view(dtype)
        for name, (dtype, shape) in forms.items()
    }
    start, order = header(forms)
    data = b"".join(tensors[name].view(torch.uint8).numpy().tobytes() for name in order)
    assert start + data == safetensors.torch.save(tensors, {"format": "pt"})


STEPS = {
    "select": lambda tensor, dim: tensor.select(dim, tensor.shape[dim] // 2),
    "half": lambda tensor, dim: tensor.chunk(2, dim)[-1],
    "every other": lambda tensor, dim: tensor[(slice(None),) * dim + (slice(None, None, 2),)],
    "transpose": lambda tensor, dim: tensor.transpose(0, dim),
    "unsqueeze": torch.unsqueeze,
    "flatten": lambda tensor, dim: tensor.flatten(dim),
    "contiguous": lambda tensor, dim: tensor.contiguous(),
    "clone": lambda tensor, dim: tensor.clone(),
    "negate in place": lambda tensor, dim: (tensor.select(dim, 0).neg_(), tensor)[1],
    "negate": lambda tensor, dim: -tensor,
}


@settings(max_examples=500)
@given(SHAPES, st.lists(st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 3)), max_size=4), st.integers(4, 200))
def test_what_is_taken_for_a_region_holds_the_converted_values(shape, steps, limit):
    def convert(tensors):
        tensor = tensors["in"]
        for name, dim in steps:
            tensor = STEPS[name](tensor, dim % tensor.ndim) if tensor.ndim else tensor
        return {"out": tensor}

    values = torch.arange(1.0, torch.Size(shape).numel() + 1).view(shape)
    inputs = {"in": values.to("meta")}
    recipe = writing.divide("model", inputs, convert, 10**9)["model.safetensors"]["out"]
    if {name for name, _ in steps} <= {"select", "half", "unsqueeze", "contiguous", "clone"}:
        assert recipe.region is not None
    if recipe.region is not None:
        needs = writing.needs_of(recipe, inputs, limit)
        assert max(need.nbytes for need in needs) <= limit
        fetched = torch.cat([narrow(values, *need.region[1:]).flatten() for need in needs])
        assert torch.equal(fetched, convert({"in": values.clone()})["out"].flatten())


def watch_creation(created, before=lambda path: None):
    def create(path, call=store.create):
        before(path)
        created.append(path.name)
        return call(path)

    store.create = create


def test_every_rank_writes_a_share_and_never_holds_more_than_a_batch(tmp_path):
    def run():
        loop, created, held = Loop(model=models.deepseek).run(1), [], []
        watch_creation(created)

        def fill(self, regions, into, call=Gathering.fill):
            held.append(sum(each.nbytes for each in into))
            call(self, regions, into)

        Gathering.fill = fill
        ext.save_sharded_model(loop.model, tmp_path, max_shard_size="40KB")
        sizes = [(tmp_path / name).stat().st_size for name in created if name.endswith(".safetensors")]
        return sum(sizes), max(held), bits(loop.model.state_dict())

    shares, held, states = zip(*run_ranks(run, 3, {"FSDP2_EXT_MEMORY_BUDGET": "16KiB"}).values, strict=True)
    assert sum(shares) == sum(path.stat().st_size for path in tmp_path.glob("*.safetensors"))
    assert max(shares) < 0.37 * sum(shares) and max(held) <= 4096
    assert_same(states[0], bits(type(models.deepseek(0)).from_pretrained(tmp_path).state_dict()))


def test_a_rank_whose_disk_fills_fails_all_and_the_old_files_stay(tmp_path):
    def full(path):
        if rank() == 1 and path.suffix == ".safetensors":
            raise OSError(errno.ENOSPC, "No space left on device")

    def run():
        loop = Loop()
        ext.save_sharded_model(loop.model, tmp_path, max_shard_size=500)
        old = contents(tmp_path)
        watch_creation([], full)
        with pytest.raises(ext.CheckpointError, match=r"No space left on device \(rank 1\)"):
            ext.save_sharded_model(loop.run(1).model, tmp_path, max_shard_size=500)
        return old == contents(tmp_path), loop.run(2).losses

    first, second = run_ranks(run, env={"FSDP2_EXT_MEMORY_BUDGET": "1KiB"}).values
    assert first == second and first[0]


def test_ranks_that_cannot_see_the_folder_leave_the_files_to_the_others(tmp_path):
    def run():
        (tmp_path / f"node{rank() // 2}").mkdir(exist_ok=True)
        os.chdir(tmp_path / f"node{rank() // 2}")
        model = Loop().model
        model.register_buffer("history", torch.arange(3.0 + rank()))
        ext.save_sharded_model(model, "out", max_shard_size=500)
        return bits(model.state_dict())

    assert_same(run_ranks(run, 3).values[0], contents(tmp_path / "node0/out"))
    assert not os.listdir(tmp_path / "node1")


@pytest.mark.core
@pytest.mark.parametrize("model", [models.llama, models.Net])
def test_a_full_checkpoint_and_save_model_have_stocks_bytes(tmp_path, model):
    def run(folder):
        trainer = make_trainer(folder, model, max_steps=2)
        trainer.train()
        trainer.save_model(folder / "final")

    env = FULL | {"FSDP_CPU_RAM_EFFICIENT_LOADING": "false"}
    run_ranks(lambda: run(tmp_path / "ours"), env=env).assert_succeeded()
    run_ranks(lambda: run(tmp_path / "stock"), env=env, stock=True).assert_succeeded()
    names = set(os.listdir(tmp_path / "stock/final"))
    assert names == set(os.listdir(tmp_path / "ours/final"))
    for folder in ("final", "checkpoint-2"):
        for name in names - {"training_args.bin"}:
            ours, stocks = (tmp_path / each / folder / name for each in ("ours", "stock"))
            assert ours.read_bytes() == stocks.read_bytes(), name


def test_the_dtypes_have_the_librarys_words_and_order():
    tensors = {word: torch.zeros(8, dtype=torch.uint8).view(dtype) for word, dtype in DTYPES.items()}
    start, _ = header({word: (each.dtype, tuple(each.shape)) for word, each in tensors.items()})
    assert safetensors.torch.save(tensors, {"format": "pt"}).startswith(start)
