"""Everything else that a script does with a model that transformers has sharded."""

import functools
import os
import signal

import peft
import pytest
import torch
from accelerate import Accelerator, ParallelismConfig, PartialState
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.placement_types import _StridedShard
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

import accelerate_fsdp2_ext as ext
from accelerate_fsdp2_ext.fs.layout import MANIFEST
from tests.support import data, models
from tests.support.compare import assert_same, bits
from tests.support.files import checkpoints_in, contents, flip
from tests.support.native import NATIVE, PACKED, loaded, whole_state
from tests.support.ranks import BACKGROUND, mesh, rank, run_ranks
from tests.support.runs import Loop, assert_loop_is_exact, assert_trainer_is_exact, make_trainer, train, train_on

EXPERTS = {"fsdp_size": 2, "ep_size": 2}


def opened(folder):
    return run_ranks(lambda: bits(AutoModelForCausalLM.from_pretrained(folder).state_dict()), 1, NATIVE).values[0]


def forbid_gathering():
    def refuse(*args, **kwargs):
        raise AssertionError("a whole tensor was gathered on every rank")

    DTensor.redistribute = DTensor.full_tensor = refuse


@pytest.mark.parametrize("layout", [EXPERTS, {"tp_size": 2}], ids=["ep", "tp"])
def test_save_model_and_model_only_checkpoints_hold_what_stock_writes(hub, tmp_path, layout):
    def run(folder, is_ours):
        trainer = make_trainer(
            folder, loaded(hub, "qwen3_moe", **layout), max_steps=2, save_only_model=True, use_cpu=True
        )
        trainer.train()
        if is_ours:
            forbid_gathering()
        trainer.save_model(folder / "final")

    run_ranks(lambda: run(tmp_path / "ours", True), env=NATIVE).assert_succeeded()
    run_ranks(lambda: run(tmp_path / "stock", False), env=NATIVE, stock=True).assert_succeeded()
    for name in ("final", "checkpoint-2"):
        assert set(os.listdir(tmp_path / "stock" / name)) <= set(os.listdir(tmp_path / "ours" / name))
        assert_same(opened(tmp_path / "stock" / name), opened(tmp_path / "ours" / name))


@pytest.mark.parametrize("layout", [EXPERTS, {"tp_size": 2}], ids=["ep", "tp"])
def test_a_saved_adapter_opens_in_peft(hub, tmp_path, layout):
    def run():
        model = models.lora(loaded(hub, "qwen3_moe", **layout), target_modules=["q_proj", "o_proj"], r=4)
        trainer = make_trainer(tmp_path, model, max_steps=2, save_only_model=True)
        trainer.train()
        trainer.save_model(tmp_path / "final")
        return bits(trainer.model.state_dict())

    def reopen():
        folders = (tmp_path / "final", tmp_path / "checkpoint-2")
        return [bits(peft.PeftModel.from_pretrained(loaded(hub, "qwen3_moe")(), each).state_dict()) for each in folders]

    assert_same([run_ranks(run, env=NATIVE).values[0]] * 2, run_ranks(reopen, 1, NATIVE).values[0])


def test_an_overridden_save_is_called_on_every_rank_as_on_stock(hub, tmp_path):
    class Signing(Trainer):
        def _save(self, output_dir=None, state_dict=None):
            super()._save(output_dir, state_dict)
            torch.save(rank(), os.path.join(output_dir, f"signed{rank()}"))

    def run():
        trainer = make_trainer(tmp_path, loaded(hub, "qwen3_moe", **EXPERTS), trainer_class=Signing)
        trainer.save_model()
        return bits(trainer.model.state_dict())

    assert_same(run_ranks(run, env=NATIVE).values[0], opened(tmp_path))
    assert {"signed0", "signed1"} <= set(os.listdir(tmp_path))


@pytest.mark.parametrize("only_model", [False, True])
def test_the_best_model_is_loaded_at_the_end(hub, tmp_path, only_model):
    def run():
        options = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "loss", "max_steps": 4}
        options |= {"load_best_model_at_end": True, "greater_is_better": True, "save_only_model": only_model}
        seen = {}

        class Notes(TrainerCallback):
            def on_save(self, args, state, control, model, **_):
                seen[state.global_step] = bits(model.state_dict())

        def extras():
            return {"eval_dataset": data.Rows(20), "callbacks": [Notes()]}

        trainer = make_trainer(tmp_path, loaded(hub, "qwen3_moe", **EXPERTS), trainer=extras, **options)
        trainer.train()
        return trainer.state.best_global_step, seen[2] == bits(trainer.model.state_dict()) != seen[4]

    assert run_ranks(run, env=NATIVE).values == [(2, True)] * 2


def test_sigterm_rotation_and_fallback(hub, tmp_path):
    class Terminates(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if (rank(), state.global_step) == (1, 4):
                os.kill(os.getpid(), signal.SIGTERM)

    options = {"model": loaded(hub, "qwen3_moe", **EXPERTS), "save_total_limit": 2, "enable_jit_checkpoint": True}

    def both():
        whole = train(tmp_path / "whole", **options)  # first, since no Trainer trains after a stop
        return whole, train(tmp_path / "run", trainer=lambda: {"callbacks": [Terminates()]}, **options)["step"]

    expected, step = run_ranks(both, env=NATIVE | BACKGROUND).values[0]
    assert (step, checkpoints_in(tmp_path / "run")) == (5, ["checkpoint-4", "checkpoint-5"])
    flip(tmp_path / "run/checkpoint-5/optimizer_0/__1_0.distcp")
    resumed = train_on(tmp_path / "run", True, env=NATIVE, **options)
    assert resumed.warned("checkpoint-4, since the newer ones are unusable")
    assert_same(expected, resumed.values[0])


def test_model_init(hub, tmp_path):
    def run(folder, resume=None):
        arguments = TrainingArguments(folder, max_steps=3, save_steps=2, use_cpu=True, per_device_train_batch_size=2)
        build = loaded(hub, "qwen3_moe", **EXPERTS)
        trainer = Trainer(args=arguments, model_init=lambda: build(int(bool(resume))), train_dataset=data.Rows())
        trainer.train(resume)
        return whole_state(trainer.model, trainer.optimizer)

    expected = run_ranks(lambda: run(tmp_path), env=NATIVE).values
    assert_same(expected, run_ranks(lambda: run(tmp_path / "b", str(tmp_path / "checkpoint-2")), env=NATIVE).values)


def test_pipeline_stages_are_refused_when_the_trainer_is_built(hub, tmp_path):
    job = run_ranks(lambda: make_trainer(tmp_path, loaded(hub, "deepseek_v4", pp_size=2)), env=NATIVE)
    job.assert_all_raise("pp_size=2", "each stage has an optimizer")


@pytest.mark.slow
def test_packed_rows_that_fsdp_shards_again_are_refused(hub, tmp_path):
    model = loaded(hub, "phi3", fsdp_size=2, tp_size=2, tp_plan=PACKED)
    run_ranks(lambda: make_trainer(tmp_path, model), 4, NATIVE).assert_all_raise("gate_up_proj.weight", "tp_plan packs")


def test_a_plain_loop_through_save_state(hub, tmp_path):
    def one_by_one(model):
        return [torch.optim.AdamW(model.parameters(), lr=1e-2, foreach=False)]

    assert_loop_is_exact(
        tmp_path,
        env=NATIVE,
        model=loaded(hub, "qwen3_moe", tp_size=2),
        optimizers=one_by_one,
        data=functools.partial(data.Rows, is_random=True),
        loader={"shuffle": True},
        parallelism_config=ParallelismConfig(tp_size=2),
        cpu=True,
    )


def test_a_plain_loop_through_save_checkpoint(hub, tmp_path):
    def save():
        ext.save_checkpoint(loaded(hub, "qwen3_moe", **EXPERTS)().state_dict(), tmp_path)

    def load():
        return bits(ext.load_checkpoint(loaded(hub, "qwen3_moe", tp_size=2)(1).state_dict(), tmp_path))

    run_ranks(save, env=NATIVE).assert_succeeded()
    assert_same([opened(hub / "qwen3_moe-0")] * 2, run_ranks(load, env=NATIVE).values)


@pytest.mark.parametrize("dim", [1, -1])
def test_interleaved_columns_come_back_whole(tmp_path, dim):
    whole = torch.arange(48.0).view(3, 16)

    def save():
        local = torch.cat([half.chunk(2, 1)[rank()] for half in whole.chunk(2, 1)], 1)
        packed = DTensor.from_local(local, mesh(2), [_StridedShard(dim, split_factor=2)])
        ext.save_checkpoint({"packed": packed}, tmp_path)
        module = torch.nn.Module()
        module.packed = torch.nn.Parameter(packed)
        ext.save_sharded_model(module, tmp_path / "model")

    run_ranks(save, group=True).assert_succeeded()
    loaded_back = run_ranks(lambda: bits(ext.load_checkpoint({"packed": torch.zeros(3, 16)}, tmp_path)), 1).values[0]
    assert loaded_back == contents(tmp_path / "model") == bits({"packed": whole})


def test_mistakes_in_a_plain_loop_are_named(hub, tmp_path):
    def run():
        accelerator = Accelerator()
        accelerator.prepare(torch.utils.data.DataLoader(data.Rows()))
        accelerator.prepare_model(loaded(hub, "qwen3_moe", **EXPERTS)(), evaluation_mode=True)
        accelerator.save_state(tmp_path)

    job = run_ranks(run, env=NATIVE)
    job.assert_all_raise("cpu=True")


def test_a_data_parallel_run_beside_such_a_model_is_left_to_stock(hub, tmp_path):
    def run():
        first = make_trainer(tmp_path / "first", loaded(hub, "qwen3_moe", **EXPERTS), max_steps=2)
        train(tmp_path, model=models.llama, max_steps=2, use_cpu=True)
        first.train()

    run_ranks(run, env=NATIVE).assert_succeeded()
    assert {"optimizer.pt", MANIFEST} & set(os.listdir(tmp_path / "checkpoint-2")) == {"optimizer.pt"}
    assert {"optimizer.pt", MANIFEST} & set(os.listdir(tmp_path / "first/checkpoint-2")) == {MANIFEST}


def test_groups_are_divided_anew_only_where_no_setting_is_lost(tmp_path):
    def groups(*rates):
        """A rate for the embedding, one for the blocks and one for the rest. None joins the group before."""

        def make(model):
            made = []
            for rate, modules in zip(rates, ([model.embed], [model.blocks], [model.head, model.unused]), strict=True):
                made += [{"params": [], "lr": rate}] if rate else []
                made[-1]["params"] += [each for module in modules for each in module.parameters()]
            return [torch.optim.AdamW(made)]

        return make

    def run():
        first = Loop(optimizers=groups(0.1, 0.01, None)).run(2)
        first.accelerator.save_state(tmp_path)
        split = Loop(1, optimizers=groups(0.1, 0.01, 0.01))
        split.accelerator.load_state(tmp_path)
        rates = [group["lr"] for group in split.run(3).optimizers[0].param_groups]
        assert (
            rates
            == split.schedulers[0].get_last_lr()
            == [first.run(3).schedulers[0].get_last_lr()[each] for each in (0, 1, 1)]
        )
        for lossy in (groups(0.1, None, None), groups(0.1, 0.01, 0.02)):
            with pytest.raises(ext.CheckpointError, match="parameter groups there"):
                Loop(optimizers=lossy).accelerator.load_state(tmp_path)

    run_ranks(run).assert_succeeded()


@pytest.mark.skipif(torch.__version__ < "2.12", reason="the comparison needs `full_tensor` of a strided shard")
def test_exact_resume_of_tensor_parallelism_on_a_device(hub, devices, tmp_path):
    def model(seed):
        PartialState()
        return loaded(hub, "phi3", tp_size=2, tp_plan=PACKED)(seed)

    assert_trainer_is_exact(
        tmp_path, env=devices.env | NATIVE | BACKGROUND, model=model, full_determinism=True, max_steps=3
    )
