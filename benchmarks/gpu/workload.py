"""The model and the Trainer of the GPU benchmark."""

from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments


@dataclass(frozen=True)
class Workload:
    directory: Path
    hidden_size: int
    layer_count: int
    sequence_length: int

    @property
    def pretrained_directory(self):
        return self.directory / "pretrained"

    @property
    def output_directory(self):
        return self.directory / "run"

    def build_model(self, device):
        config = LlamaConfig(
            hidden_size=self.hidden_size,
            intermediate_size=self.hidden_size * 11 // 4,
            num_hidden_layers=self.layer_count,
            num_attention_heads=16,
            vocab_size=self.hidden_size * 8,
            use_cache=False,
        )
        with torch.device(device):
            return LlamaForCausalLM(config)

    def build_trainer(self, callback):
        """Return a Trainer that saves only when `callback` requests it."""
        arguments = TrainingArguments(
            self.output_directory,
            use_cpu=not torch.accelerator.is_available(),
            bf16=torch.accelerator.is_available(),
            per_device_train_batch_size=8,
            gradient_accumulation_steps=2,
            max_steps=100_000,
            save_steps=100_000,
            logging_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        model = AutoModelForCausalLM.from_pretrained(self.pretrained_directory, dtype=torch.float32)
        tokens = torch.randint(model.config.vocab_size, (4096, self.sequence_length))
        rows = [{"input_ids": row, "labels": row} for row in tokens]
        return Trainer(model, arguments, train_dataset=rows, callbacks=[callback])


# The first has 1.09 billion parameters, which are 13 GB with AdamW's moments. The second tests the benchmark on a CPU.
SIZES = {"13GB": (2048, 20, 2048), "tiny": (64, 2, 16)}
