"""Models that transformers shards as it loads them."""

import torch
import transformers

from .compare import bits
from .models import VOCABULARY

# Launched by torchrun, with no FSDP config.
NATIVE = {"ACCELERATE_USE_FSDP": "false", "FSDP_CPU_RAM_EFFICIENT_LOADING": "false"}

_COMMON = {"vocab_size": VOCABULARY + 1, "hidden_size": 16, "num_attention_heads": 4, "use_cache": False}
_COMMON |= {"attention_dropout": 0.2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
CONFIGS = {
    "qwen3_moe": {
        "num_hidden_layers": 1, "num_key_value_heads": 2, "head_dim": 8, "num_experts": 4, "num_experts_per_tok": 2,
        "moe_intermediate_size": 8,
    },
    "deepseek_v4": {
        "num_hidden_layers": 4, "moe_intermediate_size": 8, "head_dim": 32, "q_lora_rank": 8, "o_lora_rank": 8,
        "o_groups": 2, "index_n_heads": 2, "index_head_dim": 16, "index_topk": 4, "sliding_window": 8,
        "max_position_embeddings": 64, "n_routed_experts": 4, "num_experts_per_tok": 2,
    },
    # Its gate and up projections are one matrix, which a plan can shard by halves.
    "phi3": {"num_hidden_layers": 1, "intermediate_size": 16},
}  # fmt: skip
PACKED = {"model.layers.*.mlp.gate_up_proj": "packed_colwise", "model.layers.*.mlp.down_proj": "rowwise"}


def publish(folder):
    """Each model, with two sets of weights."""
    for name, sizes in CONFIGS.items():
        for seed in (0, 1):
            torch.manual_seed(seed)
            config = transformers.AutoConfig.for_model(name, **_COMMON, **sizes)
            model = transformers.AutoModelForCausalLM.from_config(config)
            for key, buffer in model.named_buffers():
                if key.endswith("tid2eid"):
                    buffer.copy_(torch.multinomial(torch.ones(len(buffer), 4), 2))
            model.save_pretrained(folder / f"{name}-{seed}")


def loaded(hub, name, **layout):
    """What `make_trainer` takes as its `model`. With no layout, it is not sharded yet."""

    def build(seed=0):
        options = {"distributed_config": transformers.distributed.DistributedConfig(**layout)} if layout else {}
        folder = hub / f"{name}-{seed}"
        return transformers.AutoModelForCausalLM.from_pretrained(folder, use_kernels=False, **options).train()

    return build


def ranks_for(layout):
    return layout.get("dp_replicate_size", 1) * layout.get("fsdp_size", 1) * layout.get("tp_size", 1)


def whole_state(model, optimizer):
    """By parameter name, so that it compares across layouts."""
    state = bits(model.state_dict())
    for name, parameter in model.named_parameters():
        state |= bits({f"{name}/{key}": value for key, value in optimizer.state.get(parameter, {}).items()})
    return state
