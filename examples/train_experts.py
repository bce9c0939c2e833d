"""Fine-tune a mixture of experts that transformers shards as it loads it. Run the same command again to resume.

torchrun --nproc-per-node 8 examples/train_experts.py \\
    --model Qwen/Qwen3-30B-A3B --ep_size 8 --text README.md --output_dir run
"""

import os
from dataclasses import dataclass
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer, HfArgumentParser, Trainer, TrainingArguments
from transformers.distributed import DistributedConfig

import accelerate_fsdp2_ext


@dataclass
class Job:
    model: str
    text: str
    ep_size: int = 1
    length: int = 64


def main():
    job, arguments = HfArgumentParser((Job, TrainingArguments)).parse_args_into_dataclasses()
    tokenizer = AutoTokenizer.from_pretrained(job.model)
    tokens = tokenizer(Path(job.text).read_text(encoding="utf-8"), return_tensors="pt")["input_ids"][0]
    rows = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, job.length, job.length).tolist()]
    layout = DistributedConfig(fsdp_size=int(os.environ["WORLD_SIZE"]), ep_size=job.ep_size)
    model = AutoModelForCausalLM.from_pretrained(job.model, distributed_config=layout)

    accelerate_fsdp2_ext.configure(auto_resume=True)
    trainer = Trainer(model, arguments, train_dataset=rows, processing_class=tokenizer)
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
