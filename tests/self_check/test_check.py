"""`fsdp2-ext check`, with real processes."""

import json
import os
import subprocess
import sys

import pytest

from tests.matrix import ROOT
from tests.support.ranks import FSDP2, LOOPBACK

pytestmark = pytest.mark.slow

# It forks its ranks once the slow imports are done, as a launcher would start them.
SCRIPT = """
import itertools, sys, time
from pathlib import Path
from torch.utils.data import default_collate
from tests.support import models
from tests.support.ranks import rank, run_ranks
from tests.support.runs import Loop, make_trainer

kind, calls = sys.argv[1], itertools.count()

def collate(rows):
    return {key: (value + next(calls) * rank()) % 31 for key, value in default_collate(rows).items()}

class Forgetful(models.Net):
    calls = 0

    def hidden(self, input_ids):
        self.calls += 1
        if kind == "hang" and self.calls == 2:
            time.sleep(600)
        return super().hidden(input_ids) * (1 + self.calls / 10 + (kind == "unrepeatable") * time.time_ns() % 997 / 1e4)

def main():
    if kind == "loop":
        Loop().run(100)
    trainer = make_trainer(
        "runs/real", Forgetful if kind in ("forgetful", "unrepeatable", "hang") else models.llama,
        trainer=lambda: {"data_collator": collate} if kind == "collator" else {}, max_steps=1000, save_steps=100,
        save_total_limit=2, push_to_hub=True, hub_token="hf_secret", report_to="wandb", use_cpu=True,
    )
    trainer.train(resume_from_checkpoint=True)
    Path("after").touch()

env = {"ACCELERATE_USE_FSDP": "false"} if kind == "unsharded" else {}
for outcome in run_ranks(main, env=env, timeout=200):
    print(outcome.trace)
"""


def check(folder, *words):
    (folder / "train.py").write_text(SCRIPT)
    command = [
        sys.executable,
        "-m",
        "accelerate_fsdp2_ext.cli",
        "check",
        *words[:-1],
        sys.executable,
        "train.py",
        words[-1],
    ]
    environment = os.environ | FSDP2 | {"GLOO_SOCKET_IFNAME": LOOPBACK, "FSDP2_EXT_REMOTE": "s3://nowhere/run"}
    environment["FSDP2_EXT_VERIFY_RESUME"] = "0"  # the check must turn it on
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=400)
    assert os.listdir(folder) == ["train.py"], done.stderr
    return done


def test_a_bitwise_resume_with_the_figures_of_a_long_run(tmp_path):
    done = check(tmp_path, "--json", "sound")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["bitwise"] is True and report["export_differs"] == [] and "hf_secret" not in done.stdout
    assert report["disk_needed_bytes"] == 3 * report["checkpoint_bytes"] > 0 and report["disk_free_bytes"] > 0
    assert all(report[f"{each}_seconds"] > 0 for each in ("stall", "save", "restart", "export"))
    assert report["devices"] == ["cpu"] and {"torch", "transformers"} < report["versions"].keys()


@pytest.mark.parametrize(
    ("kind", "texts"),
    [
        ("collator", ["is not bitwise", "The batch of step 4 differs on rank 1.", "register_generator"]),
        ("forgetful", ["is not bitwise", "The loss of step 4 differs on rank 0, rank 1.", "first of all embed.weight"]),
        ("unrepeatable", ["does not repeat even without a resume", "full_determinism"]),
    ],
    ids=["collator", "forgetful", "unrepeatable"],
)
def test_it_says_what_differed(tmp_path, kind, texts):
    done = check(tmp_path, kind)
    assert done.returncode == 1 and all(text in done.stdout for text in texts), done.stdout + done.stderr
    assert ("repeat" in done.stdout) == (kind == "unrepeatable")


@pytest.mark.parametrize(("kind", "text"), [("loop", "only a Trainer"), ("unsharded", "not sharded with FSDP2")])
def test_what_cannot_be_checked_is_not_trained(tmp_path, kind, text):
    done = check(tmp_path, "--json", kind)
    assert done.returncode == 2 and text in json.loads(done.stdout)["problem"], done.stderr


def test_a_hang_ends_in_a_report_with_the_ranks_stacks(tmp_path):
    done = check(tmp_path, "--timeout", "50s", "hang")
    assert done.returncode == 2 and "It was not done after 50 seconds" in done.stderr, done.stderr
    assert done.stderr.count(" in hidden\n") == 2, done.stderr
