"""`axolotl train`, at its own pins."""

import json
import shutil

import pytest

from tests.matrix import get_interpreter, get_overlay, resolve_missing_releases
from tests.support.ranks import free_port

from .commands import Framework, is_same, write_llama

pytestmark = [pytest.mark.slow, pytest.mark.frameworks]
OWN = ["axolotl==0.21.0", "axolotl-contribs-lgpl==0.0.7", "axolotl-contribs-mit==0.0.6"]
# Of its many requirements, those that it imports to train.
IMPORTED = """
    addict art colorama evaluate fastcore fire numba pillow posthog pydantic python-dotenv
    termcolor triton wandb
""".split()
# axolotl assumes CUDA devices when it builds its device mesh and when it probes for peer-to-peer access.
CPU_PATCHES = """
import wrapt

@wrapt.when_imported("accelerate.parallelism_config")
def move(module):
    build = module.ParallelismConfig.build_device_mesh
    module.ParallelismConfig.build_device_mesh = lambda self, device_type: build(self, "cpu")

@wrapt.when_imported("axolotl.utils.environment")
def skip_peer_access_probe(module):
    module.check_cuda_p2p_support = lambda: True
"""


class Axolotl(Framework):
    def __init__(self, folder):
        interpreter = get_interpreter("axolotl")
        overlay = get_overlay("axolotl", interpreter, [*OWN, *resolve_missing_releases(interpreter, IMPORTED)])
        super().__init__(folder, interpreter, [overlay], write_llama, AXOLOTL_DO_NOT_TRACK="1", WANDB_MODE="disabled")
        (self.modules / "sitecustomize.py").write_text(CPU_PATCHES)

    def train(self, output, state_dict_type="SHARDED_STATE_DICT", **options):
        defaults = {
            "base_model": self.folder / "model", "output_dir": self.folder / output, "sequence_len": 16,
            "datasets": [{"path": self.folder / "rows.jsonl", "type": "completion", "field": "output"}],
            "dataset_prepared_path": self.folder / "prepared", "dataset_num_proc": 1, "max_steps": 8, "save_steps": 4,
            "logging_steps": 1, "micro_batch_size": 2, "gradient_accumulation_steps": 1, "learning_rate": 0.001,
            "optimizer": "adamw_torch", "bf16": False, "dataloader_num_workers": 0, "include_tkps": True,
            "fsdp_version": 2,
            "fsdp_config": {
                "auto_wrap_policy": "TRANSFORMER_BASED_WRAP", "transformer_layer_cls_to_wrap": "LlamaDecoderLayer",
                "reshard_after_forward": True, "state_dict_type": state_dict_type,
            },
        }  # fmt: skip
        launcher = "--launcher", "torchrun", "--", "--nproc-per-node", 2, "--master-port", free_port()
        return "axolotl", "train", self.config(output, defaults | options), *launcher


def tokens(checkpoint):
    return json.loads((checkpoint / "tokens_state.json").read_text())


def test_a_stop_and_an_unfinished_folder_end_in_the_unbroken_runs_bits(tmp_path):
    axolotl, run = Axolotl(tmp_path), tmp_path / "run"
    log = axolotl.run(*axolotl.train("unbroken"))
    assert f"saved {tmp_path}/unbroken/checkpoint-4" in log
    options = {"auto_resume_from_checkpoints": True}
    axolotl.run("--unattended", *axolotl.train("run", **options), status=75, FSDP2_EXT_STOP_AFTER="1")
    assert [each.name for each in run.glob("checkpoint-*")] == ["checkpoint-1"] and not list(run.glob("*.safetensors"))
    (run / "checkpoint-4").mkdir()
    shutil.copy(tmp_path / "unbroken/checkpoint-4/tokens_state.json", run / "checkpoint-4")
    log = axolotl.run("--unattended", *axolotl.train("run", **options))
    assert f"loaded {run}/checkpoint-1" in log and f"and not from {run}/checkpoint-4" in log
    assert tokens(run / "checkpoint-8") == tokens(tmp_path / "unbroken/checkpoint-8")
    assert is_same(tmp_path / "unbroken/checkpoint-8", run / "checkpoint-8")


def test_lora_resumes_bitwise(tmp_path):
    axolotl = Axolotl(tmp_path)
    options = {"adapter": "lora", "lora_r": 4, "lora_alpha": 8, "lora_dropout": 0.1, "lora_target_linear": True}
    options |= dict.fromkeys(("lora_mlp_kernel", "lora_qkv_kernel", "lora_o_kernel", "lora_embedding_kernel"), False)
    axolotl.run(*axolotl.train("unbroken", **options))
    shutil.copytree(tmp_path / "unbroken/checkpoint-4", tmp_path / "run/checkpoint-4")
    log = axolotl.run(*axolotl.train("run", **options, auto_resume_from_checkpoints=True))
    assert f"loaded {tmp_path}/run/checkpoint-4" in log
    assert is_same(tmp_path / "unbroken/checkpoint-8", tmp_path / "run/checkpoint-8")


@pytest.mark.parametrize("optimizer", ["adamw_torch", "adamw_torch_8bit"])
def test_full_checkpoints_resume_bitwise_and_the_run_is_told_where_axolotl_saves_by_itself(tmp_path, optimizer):
    axolotl = Axolotl(tmp_path)
    # torchao compiles its step, and the cache would give one rank the code for the other's uneven shard.
    axolotl.variables["TORCHINDUCTOR_FORCE_DISABLE_CACHES"] = "1"
    options = {"optimizer": optimizer, "state_dict_type": "FULL_STATE_DICT"}
    log = axolotl.run(*axolotl.train("unbroken", **options))
    assert ("its own save_fsdp_optimizer in the place of ours" in log) == (optimizer == "adamw_torch_8bit")
    assert "its own save_fsdp_model" not in log
    shutil.copytree(tmp_path / "unbroken/checkpoint-4", tmp_path / "run/checkpoint-4")
    log = axolotl.run(*axolotl.train("run", **options, auto_resume_from_checkpoints=True))
    assert f"loaded {tmp_path}/run/checkpoint-4" in log
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("unbroken", "run")}) == 1
