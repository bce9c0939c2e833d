"""A framework's own command line, on two CPU ranks, with the releases that it is installed beside."""

import contextlib
import json
import os
import subprocess
import time

import psutil

from accelerate_fsdp2_ext.cli.main import main
from tests.matrix import ROOT
from tests.support import models
from tests.support.ranks import LOOPBACK, free_port, run_ranks
from tests.support.text import tokenizer

_TIMEOUT = 400


class Framework:
    def __init__(self, folder, interpreter, overlays, write_model, **variables):
        """`folder` gets a pretrained model, some rows, the caches, and a folder `modules` that is on the path."""
        self.folder, self.modules = folder, folder / "modules"
        self.interpreter = interpreter
        self.modules.mkdir()
        _write_rows(folder / "rows.jsonl")
        run_ranks(
            lambda: [write(folder / "model") for write in (write_model, tokenizer().save_pretrained)], 1
        ).assert_succeeded()
        programs = [*(each / "bin" for each in overlays), interpreter.parent, os.environ["PATH"]]
        self.variables = os.environ | variables
        self.variables |= {
            "PYTHONPATH": os.pathsep.join(map(str, [ROOT, self.modules, *overlays])),
            "PATH": os.pathsep.join(map(str, programs)),
            "GLOO_SOCKET_IFNAME": LOOPBACK,
            "HF_HOME": str(folder / "cache"),
            "HF_HUB_OFFLINE": "1",
        }

    def config(self, name, options):
        """JSON is YAML too."""
        (path := self.folder / f"{name}.yaml").write_text(json.dumps(options, default=str))
        return path

    @contextlib.contextmanager
    def started(self, *words, verb="run", **variables):
        """Under `fsdp2-ext`. What is left of it after the block is killed."""
        command = [self.interpreter, "-m", "accelerate_fsdp2_ext.cli", verb, *map(str, words)]
        environment = self.variables | {"MASTER_PORT": str(free_port())} | variables
        with (self.folder / "log").open("w") as log:
            job = psutil.Popen(command, cwd=self.folder, env=environment, stdout=log, stderr=subprocess.STDOUT)
        try:
            yield job
        finally:
            for process in [*job.children(recursive=True)[::-1], job] if job.poll() is None else ():
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            job.wait()

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def run(self, *words, status=0, **variables):
        with self.started(*words, **variables) as job:
            assert job.wait(_TIMEOUT) == status, self.log
        return self.log

    def wait_for(self, text, job):
        deadline = time.monotonic() + _TIMEOUT
        while text not in self.log:
            assert job.poll() is None and time.monotonic() < deadline, self.log
            time.sleep(0.01)


def _write_rows(path, count=24):
    words = [f"w{3 + (7 * index * index + index) % 28}" for index in range(count * 9)]
    rows = (
        {"instruction": " ".join(words[at : at + 4]), "output": " ".join(words[at + 4 : at + 9])}
        for at in range(0, count * 9, 9)
    )
    path.write_text("".join(f"{json.dumps(row | {'input': ''})}\n" for row in rows))


def write_llama(folder):
    models.llama().save_pretrained(folder)


def is_same(first, second):
    return main(["diff", str(first), str(second)]) == 0
