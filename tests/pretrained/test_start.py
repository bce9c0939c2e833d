"""An unchanged script starts from pretrained files, of which each rank reads only its slices."""

import functools
import os
import shutil
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator, FullyShardedDataParallelPlugin, ParallelismConfig
from torch.distributed.fsdp import fully_shard
from transformers import Trainer, TrainingArguments, initialization

import accelerate_fsdp2_ext
from accelerate_fsdp2_ext.cli.main import main
from accelerate_fsdp2_ext.pretrained import lazy
from accelerate_fsdp2_ext.tensors import transfer
from accelerate_fsdp2_ext.tensors.chunks import local_data
from tests.pretrained.late import OFF, counting_reads, everything, load, matrix_bytes
from tests.support import models, pretrained_files
from tests.support.compare import assert_same, frozen
from tests.support.ranks import FSDP2, SIMULATED_DEVICE, error_of, mesh, rank, run_ranks
from tests.support.runs import make_trainer, outcome_of

CLASSIFIER = transformers.AutoModelForSequenceClassification
QUERY, KEY = (f"model.layers.0.self_attn.{name}_proj.weight" for name in "qk")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    models.tied_llama().bfloat16().save_pretrained(path := tmp_path_factory.mktemp("llama"), max_shard_size="4KB")
    return path


def prepare(model, accelerator=None):
    trained = [each for each in model.parameters() if each.requires_grad]
    return (accelerator or Accelerator()).prepare(model, torch.optim.AdamW(trained))[0]


def record_sent_matrices():
    """Returns the keys of the matrices that rank 0 has sent."""
    keys = set()

    def record_and_send(send, ranks, full_tensors, destinations):
        keys.update(key for key, tensor in full_tensors.items() if tensor.ndim > 1 and tensor.is_floating_point())
        send(ranks, full_tensors, destinations)

    transfer.scatter = functools.partial(record_and_send, transfer.scatter)
    transfer.broadcast = functools.partial(record_and_send, transfer.broadcast)
    return keys


def like_llama_factory(model):
    for parameter in model.parameters():
        parameter.data = parameter.data.to(torch.float32)
    return model


def with_lora(model):
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))


@pytest.mark.core
def test_each_rank_reads_its_slices_and_gets_the_weights_of_a_plain_process(folder, tmp_path):
    moe = pretrained_files.qwen3_moe_config(hidden_size=16, moe_intermediate_size=8, num_experts=4, vocab_size=32)
    transformers.AutoModelForCausalLM.from_config(moe).save_pretrained(tmp_path)
    scripts = [
        lambda: load(folder),
        lambda: like_llama_factory(load(tmp_path, dtype=torch.float16).bfloat16()),
        lambda: with_lora(load(folder, dtype=torch.float32)),
    ]

    def run():
        sent, found = record_sent_matrices(), []
        for script in scripts:  # the first comes before there is a process group
            model = script()
            with counting_reads() as reads:
                model = prepare(model)
            found.append((everything(model), sum(reads)))
        assert model.lm_head.weight is model.get_input_embeddings().weight
        assert not [key for key in sent if "lora" not in key]
        return found

    for (first, read_first), (second, read_second), script, source in zip(
        *run_ranks(run, env={"FSDP_AUTO_WRAP_POLICY": "NO_WRAP"}).values,
        scripts,
        (folder, tmp_path, folder),
        strict=True,
    ):
        assert_same([everything(script())] * 2, [first, second])
        expected_bytes = matrix_bytes(load(source))
        other_bytes = sum(path.stat().st_size for path in source.glob("*.safetensors")) - expected_bytes
        # Under an adapter, each rank reads the headers again, to compare its slices of the vectors with the files.
        assert 0 <= read_first + read_second - expected_bytes <= 2 * other_bytes * (script is scripts[2])
        assert read_first + read_second < 2.1 * min(read_first, read_second)


@pytest.mark.core
def test_a_new_head_is_that_of_a_plain_process_and_the_random_state_that_of_stock(folder):
    class Drawing(transformers.LlamaForSequenceClassification):
        """As some models do, it draws numbers for weights that were loaded."""

        def _init_weights(self, module):
            super()._init_weights(module)
            if isinstance(module, torch.nn.Linear):
                initialization.copy_(module.weight, torch.empty_like(module.weight).uniform_())

    Drawing.__module__ = transformers.LlamaForSequenceClassification.__module__

    def loaded(kind):
        torch.manual_seed(3)
        return load(folder, kind), frozen(torch.get_rng_state())

    def run():
        accelerator, found = Accelerator(), []
        torch.use_deterministic_algorithms(True)  # uninitialized memory is then NaN
        for is_lazy in (True, False):
            accelerate_fsdp2_ext.configure(lazy_weights=is_lazy)
            for kind in (CLASSIFIER, Drawing):
                (model, state), (unprepared, _) = loaded(kind), loaded(kind)
                assert any(map(lazy.is_unread, model.parameters())) == is_lazy
                found.append([everything(prepare(model, accelerator)), everything(unprepared), state])
        accelerate_fsdp2_ext.uninstall()
        return found, loaded(CLASSIFIER)[1]

    expected = [everything(loaded(kind)[0]) for kind in (CLASSIFIER, Drawing)] * 2
    (first, first_stock), (second, second_stock) = run_ranks(run).values
    for found, stock in ((first, first_stock), (second, second_stock)):
        assert_same([[each, each] for each in expected], [each[:2] for each in found])
        assert found[0][2] == found[2][2] == stock and found[1][2] == found[3][2]
    assert first_stock != second_stock


def test_what_rank_0_alone_did_wins(folder, tmp_path):
    models.tied_llama(seed=1).bfloat16().save_pretrained(tmp_path / "other", max_shard_size="4KB")

    def edit(model, as_rank):
        weights = dict(model.named_parameters())
        if as_rank == 0:
            weights[QUERY].data.mul_(2)
            weights[KEY].data = weights[KEY].data.half().bfloat16()
            model.model.layers[1].mlp.up_proj.weight = torch.nn.Parameter(model.model.layers[1].mlp.gate_proj.weight)
        else:
            weights["model.embed_tokens.weight"].data.zero_()
        return model

    def run():
        sent = record_sent_matrices()
        model = load(own := shutil.copytree(folder, tmp_path / f"copy of rank {rank()}"))
        shutil.rmtree(own)
        edited = everything(prepare(edit(model, rank())))
        assert sent == ({QUERY} if rank() == 0 else set())
        return [edited, everything(prepare(load(tmp_path / "other" if rank() else folder)))]

    assert_same([[everything(edit(load(folder), 0)), everything(load(folder))]] * 2, run_ranks(run).values)


@pytest.mark.filterwarnings("ignore:To copy construct")
def test_no_placeholders_values_are_trained(folder):
    def aliased(model):
        model.get_parameter(QUERY).data = torch.ones(16, 16, dtype=torch.bfloat16)
        model.get_parameter(QUERY).data = model.get_parameter(KEY).data
        return model

    def run():
        student = models.llama()
        if rank() == 0:
            student.get_parameter(QUERY).data.copy_(torch.tensor(load(folder).get_parameter(KEY)))
        assert QUERY in error_of(prepare, student)
        return everything(prepare(aliased(load(folder))))

    assert_same([everything(aliased(load(folder)))] * 2, run_ranks(run).values)


@pytest.mark.core
@pytest.mark.parametrize("env", [OFF, {}], ids=["off", "on"])
def test_a_model_that_accelerate_does_not_prepare_is_true_on_every_rank(folder, env):
    def logits(model):
        with torch.no_grad():
            return frozen(model(torch.tensor([[3, 4, 5]])).logits)

    def run():
        Accelerator()
        sharded, broadcast = fully_shard(load(folder), mesh=mesh(2)), load(folder)
        dist.broadcast(broadcast.get_parameter(QUERY).data, 0)
        return [logits(each) for each in (load(folder), sharded, broadcast)]

    assert_same([[logits(load(folder))] * 3] * 2, run_ranks(run, env=env).values)


@pytest.mark.parametrize("damage", [os.remove, lambda path: os.truncate(path, os.path.getsize(path) - 1)])
def test_a_file_that_one_node_lacks_is_named_on_every_rank(folder, tmp_path, damage):
    damage(file := sorted(shutil.copytree(folder, tmp_path / "node").glob("*.safetensors"))[1])

    def run():
        accelerator = Accelerator()
        if rank():
            assert str(file) in error_of(load(file.parent), torch.tensor([[3]]))
        prepare(load(file.parent if rank() else folder), accelerator)

    run_ranks(run).assert_all_raise(str(file))


def test_replicas_offloading_mixed_precision_and_ignored_modules(folder):
    def run():
        options = {"cpu_offload": True, "activation_checkpointing": True, "ignored_modules": r".*layers\.0\.mlp"}
        accelerator = Accelerator(
            mixed_precision="bf16",
            fsdp_plugin=FullyShardedDataParallelPlugin(**options),
            parallelism_config=ParallelismConfig(dp_replicate_size=2, dp_shard_size=2),
        )
        sent, model = record_sent_matrices(), load(folder)
        return everything(prepare(model, accelerator)), sent

    for found, sent in run_ranks(run, 4).values:
        assert_same(everything(load(folder, dtype=torch.float32)), found)
        assert not sent


@pytest.mark.slow
def test_on_a_device(folder):
    def run():
        accelerator = Accelerator()
        moved, prepared = load(folder).to(accelerator.device), prepare(load(folder), accelerator)
        assert {each.device.type for each in (*moved.parameters(), *prepared.parameters())} != {"cpu"}
        return [everything(moved), everything(prepared)]

    assert_same([[everything(load(folder))] * 2] * 2, run_ranks(run, env=SIMULATED_DEVICE).values)


def test_weights_that_torchao_wraps_stay_unread(tmp_path):
    models.llama(intermediate_size=32).save_pretrained(tmp_path)

    def run():
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        sent, model = record_sent_matrices(), load(tmp_path)
        convert_to_float8_training(model.model, config=Float8LinearConfig(enable_fsdp_float8_all_gather=True))
        shard = local_data(prepare(model).get_parameter(QUERY))
        assert not sent
        return frozen(shard)

    assert run_ranks(run).values == list(map(frozen, load(tmp_path).get_parameter(QUERY).chunk(2)))


def test_a_release_without_the_seam_goes_the_old_way(folder):
    def run():
        accelerate_fsdp2_ext.uninstall()
        loader = transformers.PreTrainedModel._load_pretrained_model
        transformers.PreTrainedModel._load_pretrained_model = staticmethod(lambda *given: loader(*given))
        accelerate_fsdp2_ext.install()
        return everything(prepare(load(folder)))

    job = run_ranks(run)
    assert_same([everything(load(folder))] * 2, job.values)
    assert [sum("_load_pretrained_model" in line for line in outcome.logs) for outcome in job] == [1, 0]


# Quantized files


def an_h100():
    return mock.patch.multiple(torch.cuda, is_available=lambda: True, get_device_capability=lambda *_: (9, 0))


def test_a_cpu_always_dequantizes_and_an_h100_when_asked(tmp_path):
    pretrained_files.write_fp8(tmp_path)
    quantizer = transformers.quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer

    def load_on_an_h100(**options):
        def validate(*args, call=quantizer.validate_environment, **kwargs):
            with an_h100():
                call(*args, **kwargs)

        with mock.patch.object(quantizer, "validate_environment", validate):
            return load(tmp_path, **options)

    def run():
        accelerator, sent, kept = Accelerator(), record_sent_matrices(), load_on_an_h100()
        assert kept.get_parameter(QUERY).dtype == torch.float8_e4m3fn and not any(
            map(lazy.is_unread, kept.parameters())
        )
        asked = load_on_an_h100(quantization_config=transformers.FineGrainedFP8Config(dequantize=True))
        found = [everything(prepare(each, accelerator)) for each in (load(tmp_path), asked)]
        assert not sent
        return found

    job = run_ranks(run)
    assert_same([[everything(load(tmp_path))] * 2] * 2, job.values)
    assert [sum("the quantizer fp8" in line for line in outcome.logs) for outcome in job] == [1, 0]


@pytest.mark.parametrize("name", ["write_gpt_oss", "write_deepseek_v4", "write_fp8"])
def test_a_run_from_quantized_files_saves_and_exports_a_model_that_loads(tmp_path, name):
    base = getattr(pretrained_files, name)(tmp_path / "base")

    def run():
        sent, started = record_sent_matrices(), everything(prepare(load(base)))
        trainer = make_trainer(tmp_path, lambda seed: like_llama_factory(load(base)), max_steps=1)
        trainer.train()
        trainer.save_model(str(tmp_path / "final"))
        assert not sent
        return started, everything(trainer.model)

    started, trained = run_ranks(run).values[0]
    assert_same(everything(load(base)), started)
    assert not main(["export", str(tmp_path / "checkpoint-1"), str(tmp_path / "exported")])
    assert_same([trained] * 2, [everything(load(tmp_path / each)) for each in ("final", "exported")])


# Resuming


class Anchored(Trainer):
    """Keeps the weights from which the run first started."""

    def create_optimizer(self, *args):
        self.anchor = self.model.get_parameter(QUERY).detach().clone()
        return super().create_optimizer(*args)


@pytest.mark.parametrize(
    "env",
    [pytest.param(SIMULATED_DEVICE, marks=pytest.mark.slow, id="device"), pytest.param({}, marks=pytest.mark.core)],
)
def test_a_resume_reads_only_what_its_checkpoint_does_not_give(folder, tmp_path, env):
    def pretrained(seed):
        return load(folder, dtype=torch.float32, use_kernels=False)

    def with_another_weight(seed):
        model = pretrained(seed)
        model.model.extra = torch.nn.Parameter(model.get_parameter(KEY))
        return model

    def resume(name, model=pretrained, **options):
        trainer = make_trainer(tmp_path / name, model, max_steps=3, **options)
        return trainer, lambda: trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))

    def unbroken():
        (trainer := make_trainer(tmp_path, pretrained, max_steps=3)).train()
        return outcome_of(trainer)

    def resumed():
        trainer, train = resume("whole")
        with counting_reads() as reads:
            train()
        assert not reads
        found = [outcome_of(trainer)]

        trainer, train = resume("anchored", trainer_class=Anchored)
        train()
        found.append(frozen(trainer.anchor)[1:])

        trainer, train = resume("refused", with_another_weight)
        assert "model.extra" in error_of(train)
        found.append(everything(trainer.model))

        accelerate_fsdp2_ext.configure(strict=False)
        trainer, train = resume("lacking", with_another_weight)
        with counting_reads() as reads:
            train()
        assert sum(reads) == 16 * 16  # half of one weight in bf16
        return [*found, everything(trainer.model)["model.extra"]]

    start = everything(with_another_weight(0))
    expected = [[each, start[QUERY], start, start[KEY]] for each in run_ranks(unbroken, env=env).values]
    assert_same(expected, run_ranks(resumed, env=env).values)


@pytest.mark.core
def test_under_torchrun_the_arguments_alone_tell_a_framework_to_pass_no_device_map(folder, tmp_path):
    def run():
        for name in FSDP2:
            del os.environ[name]
        config = {"version": 2, "cpu_ram_efficient_loading": True}
        TrainingArguments(tmp_path, fsdp="full_shard auto_wrap", fsdp_config=config)
        model = load(folder, device_map=None if transformers.modeling_utils.is_fsdp_enabled() else "cpu")
        return lazy.is_unread(model.get_parameter(QUERY))

    assert run_ranks(run).values == [True, True]
