"""Damage is found on every rank, by name, before any weight changes. Ordinary handling is not damage."""

import json
import os
import pickle
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import accelerate_fsdp2_ext as ext
from accelerate_fsdp2_ext.checkpoint.folder import Checkpoint
from accelerate_fsdp2_ext.checkpoint.opening import open_verified
from tests.support import models
from tests.support.compare import assert_same, differences
from tests.support.files import files_below, flip, truncate
from tests.support.ranks import FULL, SHARDED, error_of, run_ranks
from tests.support.runs import Loop, loop_on, train, train_on


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Checkpoints of steps 1 and 2, in both formats."""
    folder = tmp_path_factory.mktemp("saved")
    for name, env in (("sharded", SHARDED), ("full", FULL)):
        loop_on(steps=2, save=folder / name, env=env, model=models.StatefulNet).assert_succeeded()
    return folder


@settings(max_examples=150)
@given(st.data())
def test_any_flip_truncation_deletion_or_swap_is_named(saved, tmp_path_factory, data):
    run = saved / data.draw(st.sampled_from(["sharded", "full"]))
    folder = shutil.copytree(run / "step2", tmp_path_factory.mktemp("damaged") / "copy")
    file = data.draw(st.sampled_from(files_below(folder)))
    path, kind, position = (
        folder / file,
        data.draw(st.sampled_from(["flip", "truncate", "delete", "swap"])),
        data.draw(st.floats(0, 1)),
    )
    if kind == "flip":
        flip(path, position, data.draw(st.integers(0, 7)))
    elif kind == "truncate":
        truncate(path, position)
    elif kind == "delete":
        path.unlink()
    else:
        other = data.draw(st.sampled_from([run / "step1" / file, *(folder / each for each in files_below(folder))]))
        if other.read_bytes() == path.read_bytes():
            return
        shutil.copyfile(other, path)
    with pytest.raises(ext.CheckpointError) as caught:
        open_verified(folder, lambda file: True)
    # Another save's manifest is sound in itself, so it is the other files that get the blame.
    assert str(folder if (kind, file) == ("swap", "fsdp2_ext_manifest.json") else path) in str(caught.value)


@pytest.mark.parametrize("name", ["sharded", "full"])
def test_damage_to_each_file_raises_on_all_ranks_and_changes_nothing(saved, tmp_path, name):
    files = files_below(saved / name / "step2")
    for number, file in enumerate(files):
        (flip, truncate, os.remove)[number % 3](shutil.copytree(saved / name / "step2", tmp_path / str(number)) / file)

    def attempts():
        run = Loop(seed=1, model=models.StatefulNet).run(1)
        before = run.outcome(), torch.get_rng_state().tolist()
        messages = [error_of(run.accelerator.load_state, tmp_path / str(number)) for number in range(len(files))]
        assert (run.outcome(), torch.get_rng_state().tolist()) == before
        return messages

    for messages in run_ranks(attempts).values:
        assert all(file in message for file, message in zip(files, messages, strict=True))


def test_a_flipped_weight_names_its_tensor_and_checksums_can_be_turned_off(saved, tmp_path):
    folder = shutil.copytree(saved / "sharded/step2", tmp_path / "copy")
    index = json.loads((folder / "fsdp2_ext/pytorch_model_fsdp_0/rank1.json").read_text())["shared"]
    with open(folder / index["name"], "r+b") as stream:
        stream.seek(index["chunks"]["model.head.weight"][0][2])
        stream.write(b"\1\2\3")
    options = {"steps": 2, "resume": folder, "model": models.StatefulNet}
    loop_on(**options).assert_all_raise("__1_0.distcp", "model.head.weight")
    loop_on(env={"FSDP2_EXT_CHECKSUMS": "0"}, **options).assert_succeeded()


@pytest.mark.core
def test_each_missing_state_names_the_setting_that_goes_on_without_it(trained, tmp_path):
    cases = {
        "scheduler.pt": "load_scheduler",
        "optimizer_0": "load_optimizer",
        "rng_state_1.pth": "load_rng",
        "fsdp2_ext/rng": "load_rng",
        "fsdp2_ext/progress": "exact_data",
    }
    for number, name in enumerate(cases):
        path = shutil.copytree(trained[0] / "checkpoint-4", tmp_path / str(number)) / name
        (shutil.rmtree if path.is_dir() else os.remove)(path)

    def attempts():
        steps = []
        for number, (name, setting) in enumerate(cases.items()):
            message = error_of(train, tmp_path / "out", tmp_path / str(number))
            assert name in message and f"FSDP2_EXT_{setting.upper()}=0" in message
            ext.configure(**{setting: False})
            outcome = train(tmp_path / "out", tmp_path / str(number), save_strategy="no")
            steps.append((outcome["step"], bool(differences(outcome["model"], trained[1][0]["model"]))))
            ext.configure(**{setting: None})
        return steps

    assert run_ranks(attempts).values[0] == [(6, True)] * 4 + [(6, False)]


def test_ordinary_handling_is_not_damage(trained, tmp_path):
    folder = shutil.copytree(trained[0] / "checkpoint-4", tmp_path / "Mes modèles [v2]" / "best one")
    for stray in (
        ".DS_Store",
        "notes.txt",
        "optimizer_0/._.metadata",
        "pytorch_model_fsdp_0/Thumbs.db",
        "optimizer_notes/a",
    ):
        (folder / stray).parent.mkdir(exist_ok=True)
        (folder / stray).write_text("stray")
    for name, encoding in (("trainer_state.json", "utf-8-sig"), ("fsdp2_ext_manifest.json", "utf-8")):
        state = json.loads((folder / name).read_text())
        state |= {"save_steps": 100} if name == "trainer_state.json" else {}
        (folder / name).write_text(json.dumps(state, indent=4), encoding=encoding, newline="\r\n")
    resumed = train_on(tmp_path / "out", "~/Mes modèles [v2]/best one/", env={"HOME": str(tmp_path)})
    assert_same(trained[1], resumed.values)


def test_wrong_paths_suggest_the_right_one(trained, tmp_path):
    def attempts():
        paths = (
            trained[0],
            trained[0] / "Checkpoint-4",
            trained[0] / "checkpoint-4/scheduler.pt",
            trained[0] / "checkpoint-4/optimizer_0",
        )
        return [error_of(train, tmp_path, path) for path in paths]

    messages = run_ranks(attempts).values[1]
    assert f"Did you mean {trained[0]}/checkpoint-6?" in messages[0]
    assert all(f"Did you mean {trained[0]}/checkpoint-4?" in message for message in messages[1:])


class Payload:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.fixture(scope="module")
def by_stock(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    train_on(folder, model=models.llama, max_steps=2, stock=True).assert_succeeded()
    return folder / "checkpoint-2"


def test_stock_checkpoints_are_checked_too_and_run_no_code(by_stock, tmp_path):
    proof = tmp_path / "code was run"

    def replace_a_value(path):
        metadata = pickle.loads(path.with_name(".metadata").read_bytes())
        info = next(info for index, info in metadata.storage_data.items() if index.fqn.endswith("0.lr"))
        torch.save(Payload(proof), path)
        info.relative_path, info.offset, info.length = path.name, 0, path.stat().st_size
        path.with_name(".metadata").write_bytes(pickle.dumps(metadata))

    def flip_a_weight(path):
        metadata = pickle.loads(path.with_name(".metadata").read_bytes())
        info = next(
            info
            for index, info in metadata.storage_data.items()
            if info.relative_path == path.name and "lm_head" in index.fqn
        )
        flip(path, (info.offset + 800) / path.stat().st_size)

    cases = {
        "pytorch_model_fsdp_0/.metadata": lambda path: path.write_bytes(pickle.dumps(Payload(proof))),
        "optimizer_0/value.distcp": replace_a_value,
        "rng_state_1.pth": lambda path: torch.save(Payload(proof), path),
        "optimizer_0/__1_0.distcp": truncate,
        "pytorch_model_fsdp_0/__1_0.distcp": flip_a_weight,
        "rng_state_0.pth": os.remove,
        "scheduler.pt": os.remove,
    }
    for number, (file, damage) in enumerate(cases.items()):
        damage(shutil.copytree(by_stock, tmp_path / str(number)) / file)
    job = run_ranks(
        lambda: [error_of(train, tmp_path, tmp_path / str(number), model=models.llama) for number in range(len(cases))]
    )
    for messages in job.values:
        assert all(file in message for file, message in zip(cases, messages, strict=True)), messages
    assert not proof.exists()


def test_our_model_optimizer_and_random_state_need_no_pickle(saved, monkeypatch):
    monkeypatch.setattr(torch, "load", None)
    monkeypatch.setattr(pickle, "loads", None)
    for name in ("sharded", "full"):
        checkpoint = Checkpoint(saved / name / "step2")
        for part in checkpoint.part_names():
            stored = checkpoint.part(part)
            assert stored.read_whole(stored.tensors)
        assert checkpoint.read_record("fsdp2_ext/rng/pp0-dp1-cp0-tp0.json")["host"].keys() == {
            "python",
            "numpy",
            "torch",
        }
