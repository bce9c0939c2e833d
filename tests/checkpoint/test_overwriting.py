"""A save replaces what an earlier save wrote and nothing else, and whatever it commits, a load accepts."""

import json
import os
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from accelerate.utils import fsdp_utils
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.utils._pytree import tree_map

import accelerate_fsdp2_ext as ext
from accelerate_fsdp2_ext.cli.main import main
from tests.support import data, models
from tests.support.compare import assert_same, frozen
from tests.support.files import flip, truncate
from tests.support.ranks import BACKGROUND, FULL, SHARDED, error_of, mesh, rank, run_ranks
from tests.support.runs import Loop, train, train_on

LOOKALIKES = [
    "checkpoint-is-incomplete.txt",
    "custom_checkpoint_4.pkl",
    "scheduler.pt",
    "optimizer.bin",
    "rng_state_7.pth",
    "model-00001-of-00009.safetensors",
    "optimizer_3/.metadata",
]


def all_kinds_of_save(loop, folder):
    accelerator = loop.accelerator
    yield lambda: accelerator.save_state(folder)
    yield lambda: fsdp_utils.save_fsdp_model(accelerator.state.fsdp_plugin, accelerator, loop.model, folder)
    yield lambda: ext.save_checkpoint({"w": torch.ones(2)}, folder)
    yield lambda: ext.save_rng_state(folder)
    yield lambda: ext.save_sharded_model(loop.model, folder)
    yield lambda: ext.save_sharded_optimizer(loop.model, loop.optimizers[0], folder)


@pytest.mark.core
@pytest.mark.parametrize("hooked", [False, True], ids=["by-rename", "in-place"])
def test_a_name_that_looks_like_ours_proves_nothing(tmp_path, hooked):
    for name in LOOKALIKES:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")

    def run():
        loop = Loop().run(1)
        if hooked:
            loop.accelerator.register_save_state_pre_hook(lambda *args: None)
        for save in [*all_kinds_of_save(loop, tmp_path)] * 2:
            save()
        loop.run(2).accelerator.load_state(tmp_path)
        return len(loop.losses)

    assert run_ranks(run).values == [1, 1]
    assert [(tmp_path / name).read_text() for name in LOOKALIKES] == ["mine"] * len(LOOKALIKES)


def test_single_parts_load_beside_lookalikes(tmp_path):
    for name in ("scheduler.pt", "rng_state_7.pth", "optimizer.bin"):
        (tmp_path / name).write_text("mine")
    ext.save_checkpoint({"step": 3}, tmp_path)
    ext.save_rng_state(tmp_path)
    expected = torch.rand(3)
    ext.load_rng_state(tmp_path)
    assert torch.equal(torch.rand(3), expected) and ext.load_checkpoint({"step": 0}, tmp_path) == {"step": 3}


def test_an_earlier_saves_files_go(tmp_path):
    run_ranks(lambda: Loop().run(1).accelerator.save_state(tmp_path / "a"), 3).assert_succeeded()
    run_ranks(
        lambda: [Loop().run(1).accelerator.save_state(tmp_path / name) for name in "ab"], env=FULL
    ).assert_succeeded()
    assert {*(path.relative_to(tmp_path / "a") for path in tmp_path.glob("a/**/*"))} == {
        path.relative_to(tmp_path / "b") for path in tmp_path.glob("b/**/*")
    }


@pytest.mark.parametrize("damage", [truncate, os.remove])
def test_every_kind_of_save_replaces_a_damaged_checkpoint(tmp_path, damage):
    def run():
        loop = Loop().run(1)
        for number in range(6):
            folder = tmp_path / str(number)
            loop.accelerator.save_state(folder)
            torch.distributed.barrier()
            if rank() == 0:
                damage(folder / "fsdp2_ext_manifest.json")
            list(all_kinds_of_save(loop, folder))[number]()
        loop.accelerator.load_state(tmp_path / "0")
        ext.load_rng_state(tmp_path / "3")
        ext.load_sharded_model(loop.model, tmp_path / "4")
        return ext.load_checkpoint({"w": torch.zeros(2)}, tmp_path / "2")["w"].tolist()

    assert run_ranks(run).values == [[1, 1]] * 2


@pytest.mark.parametrize("hooked", [False, True], ids=["by-rename", "in-place"])
def test_a_parts_folder_may_be_a_link_to_another_place(tmp_path, hooked):
    for name in ("state", "elsewhere"):
        (tmp_path / name).mkdir()
    (tmp_path / "state/optimizer_0").symlink_to(tmp_path / "elsewhere")

    def run():
        loop = Loop()
        if hooked:
            loop.accelerator.register_save_state_pre_hook(lambda *args: None)
        loop.run(2, lambda step: loop.accelerator.save_state(tmp_path / "state"))
        expected = loop.state()
        loop.run(3).accelerator.load_state(tmp_path / "state")
        assert_same(expected, loop.state())

    run_ranks(run).assert_succeeded()
    assert (tmp_path / "elsewhere/.metadata").exists() and (tmp_path / "state/optimizer_0").is_symlink()


class HeavyStream(data.StatefulStream):
    def state_dict(self):
        return {**super().state_dict(), "buffer": bytes(200 * 2**20)}


@pytest.mark.slow
def test_a_stream_whose_state_is_large(tmp_path):
    options = {"data": HeavyStream, "save_total_limit": 1, "lr_scheduler_type": "constant", "size": 1}
    options["accelerator_config"] = {"dispatch_batches": False}
    train_on(tmp_path / "run", max_steps=4, **options).assert_succeeded()
    whole, resumed = train_on(tmp_path, save_strategy="no", **options), train_on(tmp_path / "run", True, **options)
    assert_same(whole.values[0]["model"], resumed.values[0]["model"])
    assert max(path.stat().st_size for path in tmp_path.rglob("*.json")) < 2**20


def test_large_values_go_into_files_and_what_would_not_load_is_not_saved(tmp_path):
    state = {"blob": os.urandom(20 * 2**20), "wide": 2**80, "w": torch.ones(2)}
    ext.save_checkpoint(state, tmp_path)
    assert (tmp_path / "fsdp2_ext_manifest.json").stat().st_size < 2**20
    with pytest.raises(ext.CheckpointError, match="would not load"):
        ext.save_checkpoint({"w": torch.ones((1,) * 65)}, tmp_path)
    loaded = ext.load_checkpoint({"blob": None, "wide": 0, "w": torch.zeros(2)}, tmp_path)
    assert (loaded["blob"], loaded["wide"]) == (state["blob"], 2**80)


def test_a_path_means_what_it_means_to_open(tmp_path):
    names = ["link/../state", "x" * 255, os.fsdecode(b"caf\xe9"), "a\nb*[1]?", "with: colon"]
    (tmp_path / "deep/code").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "deep/code")

    def run(name):
        os.chdir(tmp_path)
        loop = Loop()
        loop.run(2, lambda step: loop.accelerator.save_state(name))
        loop.run(3).accelerator.load_state(name)
        train(f"{name}/run", max_steps=2)
        return (
            len(loop.losses),
            os.path.isfile(f"{name}/scheduler.bin"),
            train(f"{name}/run", True, max_steps=3)["step"],
        )

    assert run_ranks(lambda: {name: run(name) for name in names}).values == [dict.fromkeys(names, (2, True, 3))] * 2


@pytest.mark.parametrize(("ours", "stocks"), [(SHARDED, SHARDED), (FULL, FULL), (SHARDED, FULL)])
@pytest.mark.slow
def test_stock_saving_over_our_checkpoint_is_named(tmp_path, ours, stocks):
    def save(seed):
        loop = Loop(seed, model=models.llama).run(2)
        torch.manual_seed(0)
        loop.accelerator.save_state(tmp_path / "state")
        return loop.state()["model"]

    def load():
        loop = Loop(2, model=models.llama)
        loop.accelerator.load_state(tmp_path / "state")
        return loop.state()["model"]

    run_ranks(lambda: save(0), env=ours).assert_succeeded()
    damaged = shutil.copytree(tmp_path / "state", tmp_path / "damaged")
    expected = run_ranks(lambda: save(1), env=stocks, stock=True).values
    run_ranks(load).assert_all_raise("Stock accelerate has saved into", "delete fsdp2_ext_manifest.json")
    assert main(["verify", str(tmp_path / "state")]) == 1
    if ours == stocks:
        (tmp_path / "state/fsdp2_ext_manifest.json").unlink()
        shutil.rmtree(tmp_path / "state/fsdp2_ext")
        assert_same(expected, run_ranks(load).values)
    flip(next(each for each in (damaged / "optimizer.bin", damaged / "optimizer_0/__0_0.distcp") if each.exists()))
    (message,) = run_ranks(lambda: error_of(Loop(model=models.llama).accelerator.load_state, damaged), 1).values
    assert "does not match its checksum" in message


def test_a_global_step_that_is_no_whole_number_is_named(trained, tmp_path):
    folder = shutil.copytree(trained[0] / "checkpoint-2", tmp_path / "copy")
    state = json.loads((folder / "trainer_state.json").read_text())
    (folder / "trainer_state.json").write_text(json.dumps(state | {"global_step": 2.0}))
    train_on(tmp_path, folder).assert_all_raise("has 2.0 as its global_step")


def test_what_changes_between_two_saves_of_one_process_is_noticed(tmp_path):
    def run():
        line, tensor = mesh(2), torch.arange(16.0).view(4, 4)

        def placed(placement, values=tensor):
            return distribute_tensor(values, line, [placement])

        rows = placed(Shard(0))
        states = [
            {"a": rows, "b": rows},
            {"a": rows, "b": rows + 1},
            {"a": rows + 2, "b": rows + 3},
            {"b": rows + 4, "a": rows + 5},
            {"b": placed(Shard(1)), "a": rows},
            {"b": placed(Replicate()), "a": rows},
            {"b": placed(Replicate(), tensor[:2]), "a": rows},
            {"b": placed(Shard(0)), "a": rows},
            {"b": placed(Shard(0)), "a": rows.int()},
            {"b": tensor.t(), "a": rows.int()},
            {"b": tensor, "a": {"0": rows.int()}},
            {"b": tensor, "a": [rows.int()]},
        ]
        for state in states:
            ext.save_checkpoint(state, tmp_path)
            ext.wait_for_saves()
            expected = tree_map(lambda each: each.full_tensor() if isinstance(each, DTensor) else each, state)
            ours, theirs = (tree_map(torch.zeros_like, expected) for _ in range(2))
            dcp.load(theirs, checkpoint_id=tmp_path)
            assert_same([frozen(expected)] * 2, [frozen(ext.load_checkpoint(ours, tmp_path)), frozen(theirs)])

    for env in ({}, BACKGROUND):
        run_ranks(run, env=env, group=True).assert_succeeded()
