"""Tiny models. Each takes a seed, so that a resumed run can start from other weights."""

import torch
import transformers
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM, T5Config, T5ForConditionalGeneration

from accelerate_fsdp2_ext.cli.demo_job import tiny_deepseek_v4

VOCABULARY = 31


def llama(seed=0, **overrides):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 22, "num_hidden_layers": 2, "num_attention_heads": 2}
    options = {"vocab_size": VOCABULARY, "attention_dropout": 0.2, "use_cache": False}
    return LlamaForCausalLM(LlamaConfig(**{**sizes, **options, **overrides}))


def tied_llama(seed=0):
    return llama(seed, tie_word_embeddings=True)


def deepseek(seed=0):
    """Older releases lack it, and get another MoE whose experts are stacked in memory and apart on disk."""
    if hasattr(transformers, "DeepseekV4Config"):
        return tiny_deepseek_v4(seed)
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "moe_intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    routing = {"num_key_value_heads": 2, "num_experts": 5, "num_experts_per_tok": 2}
    return transformers.Qwen3MoeForCausalLM(
        transformers.Qwen3MoeConfig(vocab_size=211, use_cache=False, **sizes, **routing)
    )


def t5(seed=0):
    torch.manual_seed(seed)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 20, "num_layers": 1, "num_heads": 2}
    return T5ForConditionalGeneration(
        T5Config(vocab_size=VOCABULARY, decoder_start_token_id=0, use_cache=False, **sizes)
    )


def lora(base, **options):
    """The base model is the same whatever the seed, as it is when it comes from the Hub."""
    import peft

    def build(seed=0):
        model = base(0)
        model.load_state_dict(model.state_dict())  # or the checkpoint would contain it, since no file gives it
        torch.manual_seed(seed)
        config = {"r": 3, "lora_dropout": 0.1, "init_lora_weights": False, "target_modules": ["q_proj", "v_proj"]}
        return peft.get_peft_model(model, peft.LoraConfig(**{**config, **options}))

    return build


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear, self.dropout = nn.Linear(width, width), nn.Dropout(0.2)

    def forward(self, hidden):
        return hidden + self.dropout(self.linear(hidden).tanh())


class Net(nn.Module):
    """Seven wide, so that shards are uneven. `unused` never gets a gradient, and its bias leaves a rank empty."""

    _no_split_modules = ["Block"]

    def __init__(self, seed=0, blocks=2, width=7):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(blocks)))
        self.head, self.unused = nn.Linear(width, VOCABULARY, bias=False), nn.Linear(width, 1)
        self.register_buffer("table", torch.randint(2**40, (5, 2)))
        self.register_buffer("flags", torch.rand(9) > 0.5)
        self.register_buffer("scale", torch.rand(()) + 1)

    def hidden(self, input_ids):
        return self.blocks(self.embed(input_ids))

    def forward(self, input_ids, labels=None):
        logits = self.head(self.hidden(input_ids)).float() * self.scale
        return {"loss": nn.functional.cross_entropy(logits.flatten(0, 1), input_ids.flatten())}


class SharingNet(Net):
    """Shares weights across FSDP groups, and has no `tie_weights`."""

    def __init__(self, seed=0):
        super().__init__(seed, blocks=3)
        self.head.weight = self.embed.weight
        self.blocks[2].linear.weight = self.blocks[0].linear.weight


class StatefulNet(Net):
    """Has buffers that differ by rank, and extra state that does too and that grows."""

    def __init__(self, seed=0):
        super().__init__(seed)
        self.norm = nn.BatchNorm1d(7)
        self.history = {"sums": [], "calls": (0, "calls"), 7: torch.zeros(0)}

    def hidden(self, input_ids):
        if self.training:
            self.history["sums"].append(int(input_ids.sum()))
            self.history["calls"] = (self.history["calls"][0] + 1, "calls")
            self.history[7] = torch.cat([self.history[7], input_ids.float().mean().cpu().view(1)])
        hidden = self.norm(super().hidden(input_ids).transpose(1, 2)).transpose(1, 2)
        return hidden * (1 + self.norm.running_mean.clone() + sum(self.history["sums"]) % 3)

    def get_extra_state(self):
        return self.history

    def set_extra_state(self, state):
        self.history = state
