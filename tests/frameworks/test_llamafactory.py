"""`llamafactory-cli train`, at its own pins and with this environment's transformers."""

import importlib.metadata
import json
import shutil
import signal
import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from transformers import AutoModelForCausalLM

from accelerate_fsdp2_ext.cli.main import main
from tests.matrix import ROWS, get_interpreter, get_overlay
from tests.support import pretrained_files
from tests.support.compare import assert_same, bits

from .commands import Framework, is_same, write_llama

pytestmark = pytest.mark.slow
STEPS = 40
# LLaMA-Factory without what it needs only for its web pages and for other media than text.
REQUIREMENTS = ["llamafactory==0.9.5", "omegaconf", "antlr4-python3-runtime==4.9.3"]


class LlamaFactory(Framework):
    def __init__(self, folder, write_model, interpreter, requirements=(), **variables):
        overlay = get_overlay("llamafactory", interpreter, [*REQUIREMENTS, *requirements])
        super().__init__(
            folder, interpreter, [overlay], write_model, FORCE_TORCHRUN="1", NPROC_PER_NODE="2", **variables
        )
        (self.modules / "torchaudio.py").touch()  # which it imports, and does not use for text
        (folder / "dataset_info.json").write_text(json.dumps({"rows": {"file_name": "rows.jsonl"}}))

    def train(self, output, **options):
        defaults = {
            "model_name_or_path": self.folder / "model", "stage": "sft", "do_train": True, "finetuning_type": "full",
            "dataset": "rows", "dataset_dir": self.folder, "template": "empty", "cutoff_len": 16,
            "output_dir": self.folder / output, "max_steps": STEPS, "save_steps": 4, "logging_steps": 1,
            "per_device_train_batch_size": 2, "learning_rate": 0.001, "report_to": "none", "disable_tqdm": True,
            "fsdp": "full_shard auto_wrap",
            "fsdp_config": {"version": 2, "cpu_ram_efficient_loading": True, "state_dict_type": "SHARDED_STATE_DICT"},
        }  # fmt: skip
        return "llamafactory-cli", "train", self.config(output, defaults | options)


def with_this_transformers(folder, write_model):
    return LlamaFactory(folder, write_model, Path(sys.executable), ["trl==0.24.0"], DISABLE_VERSION_CHECK="1")


@pytest.mark.parametrize("row", ["oldest", "axolotl"])
def test_installing_us_leaves_the_frameworks_pins_alone(row):
    ours = {each.name: each.specifier for each in map(Requirement, importlib.metadata.requires("accelerate-fsdp2-ext"))}
    pins = dict(each.split("==") for each in ROWS[row].requirements if each.startswith(("accelerate", "transformers")))
    assert len(pins) == 2 and all(release in ours[name] for name, release in pins.items())


@pytest.mark.parametrize("kind", ["full", pytest.param("lora", marks=pytest.mark.frameworks)])
def test_a_run_at_its_own_pins_resumes_bitwise(tmp_path, kind):
    factory = LlamaFactory(tmp_path, write_llama, get_interpreter("oldest"))
    options = {"finetuning_type": kind, "lora_dropout": 0.1, "max_steps": 8}
    factory.run(*factory.train("unbroken", **options))
    shutil.copytree(tmp_path / "unbroken/checkpoint-4", tmp_path / "resumed/checkpoint-4")
    log = factory.run(*factory.train("resumed", **options))
    assert f"loaded {tmp_path}/resumed/checkpoint-4" in log and "[fsdp2-ext] warning" not in log
    assert is_same(tmp_path / "unbroken/checkpoint-8", tmp_path / "resumed/checkpoint-8")
    assert is_same(tmp_path / "unbroken", tmp_path / "resumed")


@pytest.mark.frameworks
def test_an_unattended_run_stops_for_the_clock_and_for_sigterm_and_then_ends(tmp_path):
    factory = LlamaFactory(tmp_path, write_llama, get_interpreter("oldest"))
    factory.run(*factory.train("unbroken"))
    command = "--unattended", *factory.train("run")
    factory.run(*command, status=75, FSDP2_EXT_STOP_AFTER="1")
    assert [each.name for each in (tmp_path / "run").glob("checkpoint-*")] == ["checkpoint-1"]
    with factory.started(*command) as job:
        factory.wait_for("checkpoint-4: ", job)
        job.send_signal(signal.SIGTERM)
        assert job.wait(100) == 75, factory.log
    assert not list((tmp_path / "run").glob("*.safetensors"))
    factory.run(*command)
    assert is_same(tmp_path / f"unbroken/checkpoint-{STEPS}", tmp_path / f"run/checkpoint-{STEPS}")
    assert is_same(tmp_path / "unbroken", tmp_path / "run")


@pytest.mark.frameworks
def test_the_check_command_takes_its_command_line(tmp_path):
    factory = LlamaFactory(tmp_path, write_llama, get_interpreter("oldest"))
    log = factory.run(*factory.train("run"), verb="check")
    assert "The resume from step 3 to step 6 is bitwise." in log and not (tmp_path / "run").exists()


@pytest.mark.frameworks
def test_deepseek_v4_is_killed_restarted_and_exported_bitwise(tmp_path):
    """Its files are FP8 and FP4, as it is published."""
    factory = with_this_transformers(tmp_path, pretrained_files.write_deepseek_v4)
    options = {"disable_gradient_checkpointing": True, "save_total_limit": 2}
    factory.run(*factory.train("unbroken", **options))
    command = "--unattended", *factory.train("run", **options)
    with factory.started(*command) as job:
        factory.wait_for("checkpoint-8: ", job)
    assert not (tmp_path / f"run/checkpoint-{STEPS}").exists()
    assert "loaded " in factory.run(*command)
    assert is_same(tmp_path / f"unbroken/checkpoint-{STEPS}", tmp_path / f"run/checkpoint-{STEPS}")
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "export")]) == 0
    opened = [
        bits(AutoModelForCausalLM.from_pretrained(tmp_path / name).state_dict())
        for name in ("unbroken", "run", "export")
    ]
    assert_same(opened[:1] * 2, opened[1:])


# Each rank notes its peak of private memory from the model's load to the first step, in models.
MEASURING = """
import os, threading, time, psutil, wrapt

def sample():
    memory = psutil.Process().memory_info()
    samples.append(memory.rss - memory.shared)

def keep_sampling():
    while True:
        sample()
        time.sleep(0.005)

samples = []

@wrapt.when_imported("llamafactory.train.sft.workflow")
def measure(workflow):
    def load_model(*args, load=workflow.load_model):
        sample()
        threading.Thread(target=keep_sampling, daemon=True).start()
        return load(*args)

    def training_step(self, model, *args, step=workflow.CustomSeq2SeqTrainer.training_step):
        with open("peaks", "a") as file:
            print((max(samples) - samples[0]) / sum(each.nbytes for each in model.parameters()), file=file)
        return step(self, model, *args)

    workflow.load_model, workflow.CustomSeq2SeqTrainer.training_step = load_model, training_step
"""


@pytest.mark.frameworks
def test_a_full_fine_tune_of_an_moe_from_fp8_files_holds_under_half_a_model(tmp_path):
    sizes = {"hidden_size": 1024, "moe_intermediate_size": 512, "num_experts": 24, "num_hidden_layers": 4}
    config = pretrained_files.qwen3_moe_config(num_attention_heads=16, vocab_size=16000, **sizes)
    factory = with_this_transformers(tmp_path, lambda folder: pretrained_files.write_fp8(folder, config))
    (factory.modules / "sitecustomize.py").write_text(MEASURING)
    command = factory.train("run", max_steps=1, save_strategy="no", disable_gradient_checkpointing=True)
    factory.run(*command, NPROC_PER_NODE="4", FSDP2_EXT_MEMORY_BUDGET="32MiB")
    peaks = list(map(float, (tmp_path / "peaks").read_text().split()))
    print(peaks)
    assert len(peaks) == 4 and 0.25 <= min(peaks) <= max(peaks) <= 0.45
    assert main(["verify", str(tmp_path / "run")]) == 0
