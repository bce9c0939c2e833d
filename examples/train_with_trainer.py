"""Fine-tune a causal language model on a text file. Run the same command again to resume.

accelerate launch --config_file examples/fsdp2.yaml examples/train_with_trainer.py --text README.md --output_dir run

With `--from_shards`, no rank ever holds the whole model: it is built on the meta device and each rank reads its slices.
"""

import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    HfArgumentParser,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

import accelerate_fsdp2_ext


@dataclass
class Job:
    text: str
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    length: int = 64
    from_shards: bool = False
    final_model: str | None = None  # a folder or a bucket's URL, if not output_dir


class LoadShards(TrainerCallback):
    """By now the model is sharded. A resumed run has its weights from the checkpoint."""

    def __init__(self, source):
        self.source = source

    def on_train_begin(self, args, state, control, model, **kwargs):
        if state.global_step == 0:
            accelerate_fsdp2_ext.load_sharded_model(model, self.source)


def main():
    job, arguments = HfArgumentParser((Job, TrainingArguments)).parse_args_into_dataclasses()
    tokenizer = AutoTokenizer.from_pretrained(job.model)
    tokens = tokenizer(Path(job.text).read_text(encoding="utf-8"), return_tensors="pt")["input_ids"][0]
    rows = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, job.length, job.length).tolist()]
    if job.from_shards:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(job.model), dtype=torch.float32)
    else:
        model = AutoModelForCausalLM.from_pretrained(job.model, dtype=torch.float32)

    callbacks = [LoadShards(job.model)] if job.from_shards else []
    trainer = Trainer(model, arguments, train_dataset=rows, processing_class=tokenizer, callbacks=callbacks)
    accelerate_fsdp2_ext.configure(auto_resume=True)
    trainer.train()
    if accelerate_fsdp2_ext.stop_reason():
        sys.exit(75)  # for the scheduler to start it again
    trainer.save_model(job.final_model)


if __name__ == "__main__":
    main()
