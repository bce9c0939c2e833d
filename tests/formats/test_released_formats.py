"""A checkpoint of each released format version still opens whole and resumes.

`python -m tests.formats.test_released_formats` writes those of the installed release, into a folder of its name.
Never write an old one again.
"""

import functools
import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
from accelerate import Accelerator
from safetensors.torch import load_file, save_file
from transformers import TrainerCallback

import accelerate_fsdp2_ext as ext
from accelerate_fsdp2_ext.cli.main import main
from tests.support import data, mounts
from tests.support.compare import assert_same, bits
from tests.support.ranks import FULL, SHARDED, rank, run_ranks
from tests.support.runs import make_trainer

HERE = Path(__file__).parent
RELEASES = ["0.3.2", "0.4.0", "0.5.0", "0.6.0"]  # those before them are in v1/ by themselves


class Frozen(torch.nn.Module):
    """The checkpoints here depend on this class, so it does not change."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.head = torch.nn.Embedding(31, 3), torch.nn.Linear(3, 31, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("seen", torch.zeros((), dtype=torch.int64))

    def forward(self, input_ids, labels):
        self.seen += input_ids.sum()
        logits = self.head(torch.nn.functional.dropout(self.embed(input_ids), 0.2))
        return {"loss": torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())}


def observed(output, resume=None, model=Frozen, prepare=lambda trainer: None):
    """The state at step 2, and the random batches and numbers that follow. None of it depends on arithmetic."""
    rows = functools.partial(data.Rows, is_random=True)
    trainer = make_trainer(output, model, rows, int(bool(resume)), max_steps=7)
    prepare(trainer)
    found, training_step = {}, trainer.training_step

    def noting(model, inputs, *args):
        if (step := trainer.state.global_step) == 2:
            moments = trainer.optimizer.state_dict()["state"][0]
            found.update(
                {
                    key: getattr(value, "_local_tensor", value).clone()
                    for key, value in (model.state_dict() | moments).items()
                }
            )
        if step >= 2:
            found.update(
                {f"batch {step}": inputs["input_ids"].clone(), f"rng {step}": torch.get_rng_state()[:64].clone()}
            )
        return training_step(model, inputs, *args)

    trainer.training_step = noting
    trainer.train(resume)
    return found


@pytest.mark.core
@pytest.mark.parametrize("kind", ["sharded", "full"])
def test_resumes(tmp_path, kind):
    folder = HERE / "v1"
    assert main(["verify", str(folder / kind)]) == 0
    resumed = run_ranks(lambda: bits(observed(tmp_path, str(folder / kind)))).values
    assert_same([bits(load_file(folder / f"rank{each}.safetensors")) for each in range(2)], resumed)


class Tally:
    """`v1/registered` and the checkpoints of each release depend on this class."""

    def __init__(self, model):
        self.state = {"shadow": model.embed.weight.detach() * 0, "own": torch.zeros(1), "word": ""}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def with_a_tally(folder, *, save):
    """Release 0.2 added registered objects and a run's lineage to version 1."""
    accelerator = Accelerator()
    accelerator.register_for_checkpointing(tally := Tally(accelerator.prepare(Frozen(0))))
    if save:
        tally.state["shadow"].to_local().fill_(rank() + 1)
        tally.state |= {"own": torch.full((rank() + 1,), 7.0), "word": f"rank {rank()}"}
    (accelerator.save_state if save else accelerator.load_state)(folder)
    return tally.state["shadow"].to_local().unique().tolist(), tally.state["own"].tolist(), tally.state["word"]


def test_registered_objects_come_back():
    found = run_ranks(lambda: with_a_tally(HERE / "v1/registered", save=False)).values
    assert found == [([1], [7], "rank 0"), ([2], [7, 7], "rank 1")]


def adapted(seed):
    """The checkpoint `lora` depends on this function. Its base weights are the same on any machine."""
    base = Frozen(seed)
    base.embed.weight = torch.nn.Parameter(torch.arange(93.0).view(31, 3) / 64)
    base.head.weight = torch.nn.Parameter(base.embed.weight.detach().flip(0))
    return peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["head"], init_lora_weights=False))


class Tallies(TrainerCallback):
    """It registers a `Tally`, adds to it at each step, and notes what it holds after step 2."""

    def attach(self, trainer):
        self.accelerator = trainer.accelerator
        trainer.add_callback(self)

    def on_train_begin(self, *event, model, **_):
        self.tally = Tally(model)
        self.accelerator.register_for_checkpointing(self.tally)

    def on_step_begin(self, args, state, control, **_):
        held = self.tally.state
        if state.global_step == 2:
            self.found = held["shadow"].to_local().unique().tolist(), held["own"].tolist(), held["word"]
        held["shadow"].to_local().add_(rank() + 1)
        held |= {"own": torch.cat([held["own"], torch.tensor([rank() + 7.0])]), "word": held["word"] + str(rank())}


KINDS = {"sharded": (SHARDED, Frozen), "full": (FULL, Frozen), "lora": (SHARDED, adapted)}


def observed_with_a_tally(kind, output, resume=None):
    tallies = Tallies()
    found = observed(output, resume, KINDS[kind][1], tallies.attach)
    assert tallies.found == ([2 * (rank() + 1)], [0, rank() + 7, rank() + 7], str(rank()) * 2)
    return found


@pytest.mark.core
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("release", RELEASES)
def test_a_releases_trainer_checkpoint_resumes_with_its_registered_object(tmp_path, release, kind):
    folder = HERE / "v1" / release
    manifest = json.loads((folder / kind / "fsdp2_ext_manifest.json").read_text())
    assert manifest["checkpoint"]["versions"]["accelerate-fsdp2-ext"] == release
    assert main(["verify", str(folder / kind)]) == 0
    resumed = run_ranks(lambda: bits(observed_with_a_tally(kind, tmp_path, str(folder / kind)))).values
    assert_same([bits(load_file(folder / f"{kind}-rank{each}.safetensors")) for each in range(2)], resumed)


def test_the_folders_of_two_disks_as_a_bucket_joined_them(tmp_path):
    """Release 0.3 added this to version 1. It is what `observed` mirrored from two disks, with `save_on_each_node`."""
    assert main(["verify", str(HERE / "v1/joined")]) == 0
    resumed = run_ranks(lambda: bits(observed(tmp_path, str(HERE / "v1/joined")))).values
    assert_same([bits(load_file(HERE / f"v1/joined-rank{each}.safetensors")) for each in range(2)], resumed)


@pytest.mark.parametrize("stage", ["incoming", "installing"])
def test_an_overwrite_that_release_0_1_left_unfinished_opens_as_it_lies(tmp_path, stage):
    folder, old, new = tmp_path / "state", HERE / "v1/full", HERE / "v1/sharded"
    inside = shutil.copytree(new, folder / f"_fsdp2_ext.{stage}")
    (inside / "_fsdp2_ext.old").mkdir()
    if stage == "incoming":
        shutil.copytree(old, folder, dirs_exist_ok=True)
        names = [str(path.relative_to(old)) for path in old.rglob("*") if path.is_file()]
        (inside / "_fsdp2_ext.old/obsolete.json").write_text(json.dumps(names))
    else:
        (inside / "optimizer_0").rename(folder / "optimizer_0")
    before = mounts.snapshot(folder)
    resumed = run_ranks(lambda: bits(observed(tmp_path / "run", str(folder)))).values
    assert_same([bits(load_file(HERE / f"v1/rank{each}.safetensors")) for each in range(2)], resumed)
    assert mounts.snapshot(folder) == before
    ext.save_checkpoint({}, folder)
    assert not list(folder.glob("_fsdp2_ext*")) and not (folder / "optimizer.bin").exists()
    assert main(["verify", str(folder)]) == 0


def write(folder, kind):
    """Run in a scratch folder with a relative path, so that the checkpoint records nothing of the machine."""
    found = observed_with_a_tally(kind, "run")
    if rank() == 0:
        shutil.copytree("run/checkpoint-2", folder / kind)
    save_file(found, folder / f"{kind}-rank{rank()}.safetensors")


if __name__ == "__main__":
    import os
    import tempfile

    (new := HERE / "v1" / ext.__version__).mkdir()
    for kind, (env, _) in KINDS.items():
        with tempfile.TemporaryDirectory() as scratch:
            os.chdir(scratch)
            run_ranks(functools.partial(write, new, kind), env=env).assert_succeeded()
