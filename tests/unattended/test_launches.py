"""Real launchers: the soak, TRL's command line under `fsdp2-ext run`, and the example of sharded experts."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import datasets
import huggingface_hub
import psutil
import pytest

from accelerate_fsdp2_ext.cli.main import main
from tests.support import models
from tests.support.native import publish
from tests.support.ranks import LOOPBACK, free_port, run_ranks, run_script
from tests.support.text import tokenizer

pytestmark = pytest.mark.slow

ROOT, PROGRAMS = Path(__file__).parents[2], Path(sys.executable).parent
ENVIRONMENT = {**os.environ, "GLOO_SOCKET_IFNAME": LOOPBACK, "PATH": f"{PROGRAMS}{os.pathsep}{os.environ['PATH']}"}


def run(command, **variables):
    """Returns the exit status."""
    with subprocess.Popen(list(map(str, command)), env=ENVIRONMENT | variables, cwd=ROOT) as job:
        try:
            return job.wait(300)
        except subprocess.TimeoutExpired:
            for process in (*psutil.Process(job.pid).children(recursive=True), job):
                process.kill()
            raise


def in_a_fresh_process(function):
    return run_ranks(function, 1, {"ACCELERATE_USE_FSDP": "false"}).values[0]


def test_a_short_soak(tmp_path):
    # This seed draws each kind of kill once.
    assert run([sys.executable, "-m", "benchmarks.soak", 4, 31, tmp_path, tmp_path / "result.json"]) == 0
    result = json.loads((tmp_path / "result.json").read_text())
    assert result["bitwise equal"] and result["times gone back past a commit"] == 0
    assert len(result["kills"]) == 4 and result["starts of training"] > 4
    assert result["left in the folder"] == [f"checkpoint-{result['steps']}"]


def test_trls_command_line_resumes_when_it_is_run_again(tmp_path):
    in_a_fresh_process(
        lambda: [each.save_pretrained(tmp_path / "model") for each in (models.llama(), tokenizer())] and None
    )
    (tmp_path / "data").mkdir()
    rows = (json.dumps({"text": " ".join(f"w{(row * word) % 31}" for word in range(9))}) for row in range(40))
    (tmp_path / "data/train.jsonl").write_text("\n".join(rows))

    options = ["--model_name_or_path", tmp_path / "model", "--dataset_name", tmp_path / "data", "--use_cpu", "true"]
    options += ["--max_steps", 10, "--save_steps", 5, "--per_device_train_batch_size", 2, "--disable_tqdm", "true"]
    variables = {"FSDP2_EXT_AUTO_RESUME": "1", "HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(tmp_path / "cache")}

    def unbroken():
        """The script that the command launches, with its config. These libraries have read their variables already."""
        datasets.config.HF_DATASETS_CACHE = tmp_path / "cache"
        datasets.config.HF_HUB_OFFLINE = huggingface_hub.constants.HF_HUB_OFFLINE = True
        run_script(importlib.util.find_spec("trl.scripts.sft").origin, *options, "--output_dir", tmp_path / "whole")

    run_ranks(unbroken, env=variables | {"ACCELERATE_MIXED_PRECISION": "bf16"}, timeout=120).assert_succeeded()
    shutil.copytree(tmp_path / "whole/checkpoint-5", tmp_path / "run/checkpoint-5")
    first = (tmp_path / "run/checkpoint-5/fsdp2_ext_manifest.json").read_bytes()
    command = ["fsdp2-ext", "run", "trl", "sft", "--config_file", ROOT / "examples/fsdp2.yaml", "--num_processes", 2]
    assert (
        run([*command, "--main_process_port", free_port(), *options, "--output_dir", tmp_path / "run"], **variables)
        == 0
    )
    assert (tmp_path / "run/checkpoint-5/fsdp2_ext_manifest.json").read_bytes() == first
    assert (
        in_a_fresh_process(
            lambda: main(["diff", *(str(tmp_path / each / "checkpoint-10") for each in ("whole", "run"))])
        )
        == 0
    )


def test_the_example_of_sharded_experts(tmp_path):
    in_a_fresh_process(lambda: (publish(tmp_path), tokenizer().save_pretrained(tmp_path / "qwen3_moe-0"))[0])
    (tmp_path / "text").write_text(" ".join(f"w{number * number % 31}" for number in range(400)))
    command = ["torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command += ["examples/train_experts.py", "--model", tmp_path / "qwen3_moe-0", "--text", tmp_path / "text"]
    assert run([*command, "--ep_size", 2, "--length", 8, "--output_dir", tmp_path / "run", "--max_steps", 2]) == 0
    assert in_a_fresh_process(lambda: main(["diff", str(tmp_path / "run/checkpoint-2"), str(tmp_path / "run")])) == 0
