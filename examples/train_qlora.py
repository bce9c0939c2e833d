"""TRL's SFT with QLoRA and new tokens. Launch it again after a kill, and it goes on bit for bit.

accelerate launch --config_file examples/fsdp2.yaml examples/train_qlora.py --text README.md --output_dir run
"""

from dataclasses import dataclass
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, HfArgumentParser
from transformers.trainer_utils import get_last_checkpoint
from trl import SFTConfig, SFTTrainer

import accelerate_fsdp2_ext  # noqa: F401

NEW_TOKENS = ["<|line|>", "<|end_line|>"]


@dataclass
class Options:
    text: str
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main():
    options, arguments = HfArgumentParser((Options, SFTConfig)).parse_args_into_dataclasses()
    dtype = torch.bfloat16 if arguments.bf16 else torch.float32
    # FSDP shards 4-bit weights only if they are packed into a floating-point dtype.
    quantization = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype, bnb_4bit_quant_storage=dtype
    )
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype, quantization_config=quantization)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokenizer.add_special_tokens({"additional_special_tokens": NEW_TOKENS})
    torch.manual_seed(arguments.seed)  # of the new embeddings and the adapter
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)

    lines = filter(str.strip, Path(options.text).read_text(encoding="utf-8").splitlines())
    dataset = Dataset.from_list([{"text": line.join(NEW_TOKENS)} for line in lines])
    lora = LoraConfig(
        task_type="CAUSAL_LM",
        target_modules=["q_proj", "v_proj"],
        lora_dropout=0.05,
        modules_to_save=["embed_tokens", "lm_head"],
    )
    trainer = SFTTrainer(model, arguments, train_dataset=dataset, processing_class=tokenizer, peft_config=lora)
    trainer.train(resume_from_checkpoint=get_last_checkpoint(arguments.output_dir))
    trainer.save_model()


if __name__ == "__main__":
    main()
