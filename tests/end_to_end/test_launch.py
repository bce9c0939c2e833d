"""The real `accelerate launch`: the demo, the examples, two nodes, and a real model killed in mid-run."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import accelerate_fsdp2_ext as ext
from accelerate_fsdp2_ext.cli.main import main
from tests.support import models
from tests.support.compare import assert_same, bits
from tests.support.ranks import LOOPBACK, die, free_port, run_ranks, run_script
from tests.support.text import tokenizer

EXAMPLES = Path(__file__).parents[2] / "examples"
TIMEOUT = 400


@contextlib.contextmanager
def launched(*arguments, config="fsdp2.yaml", port=None):
    command = [sys.executable, "-m", "accelerate.commands.launch", "--config_file", EXAMPLES / config]
    command += ["--main_process_port", port or free_port(), "--num_processes", 2, *arguments]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": LOOPBACK}
    with subprocess.Popen(
        list(map(str, command)), env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as job:
        try:
            yield job
        finally:
            if job.poll() is None:
                for process in [*psutil.Process(job.pid).children(recursive=True), psutil.Process(job.pid)]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.send_signal(signal.SIGKILL)


def finished(job):
    output, _ = job.communicate(timeout=TIMEOUT)
    assert job.returncode == 0, output
    return output


def launch(*arguments):
    with launched(*arguments) as job:
        return finished(job)


def losses(output):
    return re.findall(r"step \d+: loss \S+", output)


@pytest.mark.slow
def test_demo(capsys):
    assert main(["demo"]) == 0
    assert "Identical, bit for bit" in capsys.readouterr().out


@pytest.mark.slow
def test_the_loop_example_on_two_nodes_resumes_on_one(tmp_path, capfd):
    def node(number):
        options = ["--machine_rank", number, "--main_process_ip", "127.0.0.1"]
        return launched(*options, EXAMPLES / "train_with_loop.py", tmp_path, config="fsdp2_multi_node.yaml", port=port)

    port = free_port()
    with node(0) as first, node(1) as second:
        unbroken = losses(finished(first))
        finished(second)
    shutil.rmtree(tmp_path / "checkpoints/checkpoint_2")
    assert len(unbroken) == 12
    as_in_the_config = {"ACCELERATE_MIXED_PRECISION": "bf16"}
    run_ranks(lambda: run_script(EXAMPLES / "train_with_loop.py", tmp_path), env=as_in_the_config).assert_succeeded()
    assert losses(capfd.readouterr().out) == unbroken[8:]


@pytest.mark.slow
def test_run_patches_a_script_that_does_not_import_us(tmp_path):
    (tmp_path / "helper.py").write_text("import accelerate, torch")
    (tmp_path / "my script.py").write_text(
        "import sys\n"
        "from helper import accelerate, torch\n"
        "if __name__ == '__main__':\n"
        "    accelerator, model = accelerate.Accelerator(), torch.nn.Linear(4, 4)\n"
        "    accelerator.prepare(model, torch.optim.SGD(model.parameters()))\n"
        "    accelerator.save_state(sys.argv[2])\n"
        "    accelerator.end_training()\n"
    )
    launch("-m", "accelerate_fsdp2_ext.run", tmp_path / "my script.py", "--into", tmp_path / "state")
    assert (tmp_path / "state/fsdp2_ext_manifest.json").exists()
    assert (tmp_path / "state/pytorch_model_fsdp_0/__1_0.distcp").exists()


@pytest.mark.slow
def test_the_trainer_example_from_shards_equals_from_pretrained_and_resumes_on_meta(tmp_path):
    models.tied_llama().save_pretrained(tmp_path / "model")
    tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / "text").write_text(" ".join(f"w{number * 7 % 31}" for number in range(400)))

    def example(output, *flags):
        options = ["--model", tmp_path / "model", "--text", tmp_path / "text", "--length", 8]
        options += ["--output_dir", tmp_path / output, "--max_steps", 4, "--save_steps", 2, *flags]
        run_script(EXAMPLES / "train_with_trainer.py", *options)

    def weights(output):
        return bits(AutoModelForCausalLM.from_pretrained(tmp_path / output).state_dict())

    run_ranks(lambda: [example("whole"), example("shards", "--from_shards")]).assert_succeeded()
    assert_same(weights("whole"), weights("shards"))
    shutil.copytree(tmp_path / "shards/checkpoint-2", tmp_path / "resumed/checkpoint-2")
    run_ranks(lambda: example("resumed", "--from_shards")).assert_succeeded()
    assert_same(weights("whole"), weights("resumed"))


@pytest.mark.hub
@pytest.mark.slow
def test_smollm2_is_killed_resumes_to_the_same_bits_and_generates_from_its_export(tmp_path):
    def job(output, save_steps=1):
        options = ["--text", EXAMPLES.parent / "LICENSE", "--length", 4, "--output_dir", tmp_path / output]
        options += ["--max_steps", 2, "--save_steps", save_steps, "--per_device_train_batch_size", 1]
        return EXAMPLES / "train_with_trainer.py", *options, "--learning_rate", 1e-5, "--save_total_limit", 1

    def die_in_the_second_save():
        while not list(tmp_path.glob("killed/_fsdp2_ext*/checkpoint-2/*/*.distcp")):
            time.sleep(0.02)
        die()

    def killed():
        threading.Thread(target=die_in_the_second_save, daemon=True).start()
        run_script(*job("killed"))

    run_ranks(lambda: run_script(*job("unbroken", save_steps=2)), timeout=TIMEOUT).assert_succeeded()
    assert any(each.died for each in run_ranks(killed, timeout=TIMEOUT))
    assert [path.name for path in tmp_path.glob("killed/checkpoint-*")] == ["checkpoint-1"]
    assert "loaded" in launch("--mixed_precision", "no", *job("killed"))  # most CPUs have to emulate bf16
    assert main(["diff", *(str(tmp_path / name / "checkpoint-2") for name in ("unbroken", "killed"))]) == 0
    assert main(["export", str(tmp_path / "killed/checkpoint-2"), str(tmp_path / "export"), "--dtype", "bfloat16"]) == 0

    def generate():
        words, model = (
            AutoTokenizer.from_pretrained(tmp_path / "killed"),
            AutoModelForCausalLM.from_pretrained(tmp_path / "export"),
        )
        assert model.lm_head.weight is model.model.embed_tokens.weight
        return words.decode(
            model.generate(**words("The capital of France is", return_tensors="pt"), max_new_tokens=4)[0]
        )

    assert "Paris" in run_ranks(generate, 1).values[0]
    shutil.rmtree(tmp_path)  # several GB


@pytest.mark.hub
@pytest.mark.slow
def test_qlora_with_new_tokens_is_killed_resumes_bitwise_and_exports_an_adapter_that_peft_loads(tmp_path):
    def list_arguments(output):
        options = ["--text", EXAMPLES.parent / "LICENSE", "--max_length", 8, "--output_dir", tmp_path / output]
        options += ["--max_steps", 2, "--save_steps", 1, "--per_device_train_batch_size", 1, "--learning_rate", 1e-3]
        options += ["--bf16", False, "--gradient_checkpointing", False, "--report_to", "none"]
        return EXAMPLES / "train_qlora.py", *options

    with launched("--mixed_precision", "no", *list_arguments("killed")) as job:
        assert any("[fsdp2-ext] saved" in line for line in job.stdout)
    assert [path.name for path in tmp_path.glob("killed/checkpoint-*")] == ["checkpoint-1"]
    assert "loaded" in launch("--mixed_precision", "no", *list_arguments("killed"))

    run_ranks(lambda: run_script(*list_arguments("unbroken")), timeout=TIMEOUT).assert_succeeded()
    assert main(["diff", *(str(tmp_path / name / "checkpoint-2") for name in ("unbroken", "killed"))]) == 0
    assert main(["export", str(tmp_path / "killed"), str(tmp_path / "adapter")]) == 0

    def generate():
        import peft

        ext.uninstall()
        words = AutoTokenizer.from_pretrained(tmp_path / "adapter")
        model = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", dtype=torch.float32)
        loaded = peft.get_peft_model_state_dict(model, save_embedding_layers=True)
        trained = load_file(tmp_path / "unbroken/adapter_model.safetensors")
        assert all(torch.equal(loaded[key], tensor) for key, tensor in trained.items()) and len(trained) > 120
        assert model.get_input_embeddings().weight.shape[0] == len(words) == 49154
        prompt = words("The capital of France is", return_tensors="pt")
        return words.decode(model.generate(**prompt, max_new_tokens=4)[0])

    assert "Paris" in run_ranks(generate, 1).values[0]
    shutil.rmtree(tmp_path)


RESTARTED = """
import os, signal, sys, torch, torch.distributed as dist, accelerate_fsdp2_ext as ext
from torch.distributed.distributed_c10d import _get_default_store

attempt, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ["RANK"])
# gloo itself may trip over its old addresses in that store, and these calls need no backend.
import torch.testing._internal.distributed.fake_pg
dist.init_process_group("fake", store=next(dist.rendezvous("env://"))[0], rank=rank, world_size=2)
state = ext.load_checkpoint({"saves": 0}, sys.argv[1]) if attempt else {"saves": 0}
ext.save_checkpoint({"saves": state["saves"] + 1}, sys.argv[1])
if attempt < 2 and rank == attempt:
    os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)
ext.save_checkpoint({"saves": state["saves"] + 101}, sys.argv[1])
if rank == 0:
    print("keys left:", [key for key in _get_default_store().list_keys() if "fsdp2_ext" in key])
"""


@pytest.mark.slow
def test_restarts_by_torchrun_reuse_the_store_that_killed_saves_have_littered(tmp_path):
    (tmp_path / "job.py").write_text(RESTARTED)
    command = [
        "timeout",
        "120",
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--max-restarts=2",
    ]
    command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}", tmp_path / "job.py", tmp_path / "state"]
    result = subprocess.run(
        command, env={**os.environ, "GLOO_SOCKET_IFNAME": LOOPBACK}, capture_output=True, text=True, timeout=TIMEOUT
    )
    assert "keys left: []" in result.stdout, result.stderr
    assert ext.load_checkpoint({"saves": 0}, tmp_path / "state") == {"saves": 103}
