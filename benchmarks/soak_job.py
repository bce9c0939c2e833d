"""The soak's training script, which every attempt runs alike: `OUTPUT JOURNAL STEPS`."""

import logging
import os
import re
import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments

import accelerate_fsdp2_ext


class RandomRows(torch.utils.data.Dataset):
    def __len__(self):
        return 88

    def __getitem__(self, index):
        tokens = torch.cat([torch.tensor([index]), torch.randint(100, (11,))])
        return {"input_ids": tokens, "labels": tokens}


class Journal(TrainerCallback, logging.Handler):
    """Rank 0 notes where each attempt began, its steps, and each commit."""

    def __init__(self, path):
        super().__init__()
        self.path = path

    def note(self, event, step):
        if os.environ["RANK"] == "0":
            with open(self.path, "a") as journal:
                journal.write(f"{event} {step}\n")

    def emit(self, record):
        if saved := re.match(r"saved .*checkpoint-(\d+):", record.getMessage()):
            self.note("committed", saved[1])

    def on_train_begin(self, args, state, control, **_):
        self.note("began", state.global_step)

    def on_step_end(self, args, state, control, **_):
        self.note("stepped", state.global_step)


def main(output, journal, steps):
    journal = Journal(journal)
    logging.getLogger("accelerate_fsdp2_ext").addHandler(journal)
    accelerate_fsdp2_ext.configure(auto_resume=True, async_save=True)
    arguments = TrainingArguments(
        output,
        max_steps=int(steps),
        save_steps=1,
        save_total_limit=1,
        logging_steps=5,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        enable_jit_checkpoint=True,
        disable_tqdm=True,
        fsdp=True,
        fsdp_config={"state_dict_type": "SHARDED_STATE_DICT"},
    )
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=100, attention_dropout=0.1, **sizes))
    Trainer(model, arguments, train_dataset=RandomRows(), callbacks=[journal]).train()
    sys.exit(75 if accelerate_fsdp2_ext.stop_reason() else 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
