"""Real commands under `fsdp2-ext run --unattended`."""

import contextlib
import os
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path

import psutil

from tests.support import models
from tests.support.ranks import LOOPBACK, free_port, run_ranks
from tests.support.text import tokenizer

ROOT, PROGRAMS = Path(__file__).parents[2], Path(sys.executable).parent
UNATTENDED = [sys.executable, "-m", "accelerate_fsdp2_ext.cli", "run", "--unattended"]
ENVIRONMENT = {**os.environ, "GLOO_SOCKET_IFNAME": LOOPBACK, "PATH": f"{PROGRAMS}{os.pathsep}{os.environ['PATH']}"}


def make_torchrun_command():
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return [sys.executable, "-m", "torch.distributed.run", *options]


# What llamafactory-cli does to start torchrun.
WRAPPER = [sys.executable, "-c", "import subprocess, sys; subprocess.run(sys.argv[1:], check=True)"]


class Launch(subprocess.Popen):
    """It knows all its processes by a variable that they inherit, and kills those that are left."""

    def __init__(self, command, cwd, env=(), **options):
        self.mark = uuid.uuid4().hex
        # A shell has the tests ignore SIGINT if it runs them in the background.
        options.setdefault("preexec_fn", lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
        super().__init__(list(map(str, command)), cwd=cwd, env=ENVIRONMENT | dict(env, TEST_JOB=self.mark), **options)

    def processes(self):
        everything = psutil.process_iter(["environ"], ad_value={})
        return [each for each in everything if (each.info["environ"] or {}).get("TEST_JOB") == self.mark]

    def signal_all(self, number):
        """As Slurm does. The parent comes last, which is the hardest order."""
        for each in reversed(self.processes()):
            with contextlib.suppress(psutil.NoSuchProcess):
                each.send_signal(number)

    def wait_for(self, condition, seconds=120):
        deadline = time.monotonic() + seconds
        while not condition():
            assert self.poll() is None and time.monotonic() < deadline
            time.sleep(0.02)

    def __exit__(self, *error):
        self.signal_all(9)
        super().__exit__(*error)


# It stands in the example's place, notes each step, and makes it last for as long as the file `pace` says.
PACED = f"""
import os, pathlib, runpy, time, transformers

def training_step(self, *args, step=transformers.Trainer.training_step):
    if os.environ["RANK"] == "0":
        with open("steps", "a") as file:
            print(self.state.global_step + 1, file=file)
    time.sleep(float(pathlib.Path("pace").read_text()))
    return step(self, *args)

transformers.Trainer.training_step = training_step
runpy.run_path({str(ROOT / "examples/train_with_trainer.py")!r}, run_name="__main__")
"""


def set_up_example(folder, pace):
    """Make `folder` one from which the schedulers' examples train a tiny model, and return the arguments for that."""
    (folder / "examples").mkdir()
    (folder / "examples/fsdp2.yaml").symlink_to(ROOT / "examples/fsdp2.yaml")
    (folder / "examples/train_with_trainer.py").write_text(PACED)
    (folder / "pace").write_text(str(pace))
    (folder / "steps").touch()
    (folder / "text").write_text(" ".join(f"w{number * number % 31}" for number in range(400)))
    run_ranks(
        lambda: [each.save_pretrained(folder / "model") for each in (models.llama(), tokenizer())] and None,
        1,
        {"ACCELERATE_USE_FSDP": "false"},
    ).assert_succeeded()
    return ["--model", folder / "model", "--text", folder / "text", "--length", 8, "--disable_tqdm", "true"]


def steps_begun(folder):
    return list(map(int, (folder / "steps").read_text().split()))
