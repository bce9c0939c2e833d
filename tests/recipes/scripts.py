"""The training scripts of the recipes. Each trains for two epochs, and saves a checkpoint within or after the first."""

from pathlib import Path
from typing import NamedTuple

import datasets
import torch
import trl
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch.utils.data import DataLoader, default_collate
from transformers import Trainer, TrainingArguments, get_scheduler

from tests.support.ranks import rank
from tests.support.text import tokenizer

from . import models

BATCH_SIZE = 2
STEP_COUNT = 4
SAVED_STEP = 2
LEARNING_RATE = 1e-2
PREFERENCES = [
    {"prompt": f"w{4 + index} w{30 - index}", "chosen": f" w{5 + index} w7", "rejected": f" w9 w{6 + index}"}
    for index in range(models.SAMPLE_COUNT)
]


class Job(NamedTuple):
    recipe: object
    base_directory: Path
    output_directory: Path
    # What stands for the entropy with which a new process seeds its generators.
    entropy: int
    checkpoint: Path | None = None
    saves: bool = True


class Result(NamedTuple):
    accelerator: Accelerator
    model: torch.nn.Module
    optimizer: torch.optim.Optimizer
    losses: list
    save_model: object


def get_checkpoint_name(recipe):
    return {"epoch_loop": "epoch_0", "step_loop": f"step_{SAVED_STEP}"}.get(recipe.loop, f"checkpoint-{SAVED_STEP}")


def run_script(job):
    set_seed(job.entropy + rank())
    return (run_custom_loop if job.recipe.loop.endswith("_loop") else run_trainer)(job)


def build_model(job, **options):
    if job.recipe.seeding == "seeded":
        set_seed(42)
    return models.build_model(job.recipe, job.base_directory, **options)


def run_trainer(job):
    options = {"max_steps": STEP_COUNT, "save_steps": SAVED_STEP, "logging_steps": 1, "learning_rate": LEARNING_RATE}
    options |= {"per_device_train_batch_size": BATCH_SIZE, "report_to": [], "disable_tqdm": True}
    options |= {"output_dir": str(job.output_directory), "dataloader_pin_memory": False}
    options["save_strategy"] = "steps" if job.saves else "no"
    if job.recipe.loop == "trainer":
        arguments = TrainingArguments(**options, remove_unused_columns=False, label_names=["labels"])
        trainer = Trainer(build_model(job), arguments, train_dataset=models.build_samples(job.recipe))
    else:
        trainer = build_trl_trainer(job, options | {"bf16": False, "gradient_checkpointing": False})
    trainer.train(job.checkpoint and str(job.checkpoint))
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return Result(trainer.accelerator, trainer.model, trainer.optimizer, losses, trainer.save_model)


def build_trl_trainer(job, options):
    recipe = job.recipe
    extras = {"processing_class": tokenizer(), "peft_config": models.build_peft_config(recipe)}
    rows = datasets.Dataset.from_list(PREFERENCES)
    if recipe.loop == "sft":
        arguments = trl.SFTConfig(**options, dataset_kwargs={"skip_prepare_dataset": True}, remove_unused_columns=False)
        rows = datasets.Dataset.from_list(models.build_samples(recipe)).with_format("torch")
        extras["data_collator"] = default_collate
    elif recipe.loop == "dpo":
        arguments = trl.DPOConfig(**options)
        if extras["peft_config"] is None:
            extras["ref_model"] = build_model(job)
    else:
        arguments = trl.RewardConfig(**options)
    trainer_class = {"sft": trl.SFTTrainer, "dpo": trl.DPOTrainer, "reward": trl.RewardTrainer}[recipe.loop]
    return trainer_class(build_model(job, adds_adapter=False), args=arguments, train_dataset=rows, **extras)


def run_custom_loop(job):
    """Train as accelerate's examples and transformers' `no_trainer` examples do."""
    saves_each_step = job.recipe.loop == "step_loop"
    accelerator = Accelerator()
    model = build_model(job)
    set_seed(42)

    def collate_fn(samples):
        dtype = torch.bfloat16 if accelerator.mixed_precision == "bf16" else models.get_dtype(job.recipe)
        batch = default_collate(samples)
        return {name: tensor.to(dtype) if tensor.is_floating_point() else tensor for name, tensor in batch.items()}

    samples = models.build_samples(job.recipe)
    train_loader = DataLoader(samples, shuffle=True, collate_fn=collate_fn, batch_size=BATCH_SIZE)
    eval_loader = DataLoader(samples[:3], collate_fn=collate_fn, batch_size=BATCH_SIZE)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=LEARNING_RATE)
    scheduler = get_scheduler("linear", optimizer, num_warmup_steps=1, num_training_steps=20)
    prepared = accelerator.prepare(model, optimizer, train_loader, eval_loader, scheduler)
    model, optimizer, train_loader, eval_loader, scheduler = prepared

    step = 0
    if job.checkpoint:
        accelerator.load_state(str(job.checkpoint))
        step = SAVED_STEP if saves_each_step else len(train_loader)
    first_epoch, skipped_batches = divmod(step, len(train_loader))
    losses = []
    for epoch in range(first_epoch, 2):
        model.train()
        is_partial = epoch == first_epoch and skipped_batches
        for batch in accelerator.skip_first_batches(train_loader, skipped_batches) if is_partial else train_loader:
            with accelerator.accumulate(model):
                loss = model(**batch).loss
                accelerator.backward(loss)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            losses.append(loss.item())
            step += 1
            if saves_each_step and step % 4 == SAVED_STEP and job.saves:
                accelerator.save_state(str(job.output_directory / f"step_{step}"))
        model.eval()
        for batch in eval_loader:
            with torch.no_grad():
                accelerator.gather_for_metrics(model(**batch).logits.argmax(-1))
        if job.saves and not saves_each_step:
            accelerator.save_state(str(job.output_directory / f"epoch_{epoch}"))

    def save_model(directory):
        accelerator.wait_for_everyone()
        accelerator.unwrap_model(model).save_pretrained(
            directory, is_main_process=accelerator.is_main_process, save_function=accelerator.save
        )

    return Result(accelerator, model, optimizer, losses, save_model)


def get_last_checkpoint_name(recipe):
    return {"epoch_loop": "epoch_1", "step_loop": "step_6"}.get(recipe.loop, f"checkpoint-{STEP_COUNT}")
