"""The pretrained model of each recipe, what its script does to it, and its data."""

import contextlib
from typing import NamedTuple

import peft
import torch
import transformers as hf

from tests.support.models import VOCABULARY

NEW_TOKEN_COUNT = 5
IMAGE_TOKEN = 3
SEQUENCE_LENGTH = 8
SAMPLE_COUNT = 12


class Architecture(NamedTuple):
    pretrained_class: type
    trained_class: type
    task_type: str | None
    # The layers that adapters wrap, and those that `modules_to_save` names.
    target_modules: list[str]
    saved_modules: list[str]


ATTENTION = ["q_proj", "v_proj"]
EMBEDDINGS = ["embed_tokens", "lm_head"]
# transformers cannot quantize a layer that is tied, or that the files lack.
UNQUANTIZED_MODULES = ["lm_head", "proj_out", "classifier", "score", "bert.pooler.dense"]
ARCHITECTURES = {
    "causal": Architecture(hf.LlamaForCausalLM, hf.LlamaForCausalLM, "CAUSAL_LM", ATTENTION, EMBEDDINGS),
    "moe": Architecture(hf.Qwen3MoeForCausalLM, hf.Qwen3MoeForCausalLM, "CAUSAL_LM", ATTENTION, EMBEDDINGS),
    # The files have neither the pooler nor the classifier.
    "encoder": Architecture(
        hf.BertForMaskedLM, hf.BertForSequenceClassification, "SEQ_CLS", ["query", "value"], ["word_embeddings"]
    ),
    "seq2seq": Architecture(
        hf.BartForConditionalGeneration, hf.BartForConditionalGeneration, "SEQ_2_SEQ_LM", ATTENTION, ["lm_head"]
    ),
    "vision": Architecture(hf.ViTModel, hf.ViTForImageClassification, None, ATTENTION, ["classifier"]),
    "audio": Architecture(
        hf.WhisperForConditionalGeneration, hf.WhisperForConditionalGeneration, None, ATTENTION, ["proj_out"]
    ),
    "vlm": Architecture(
        hf.LlavaForConditionalGeneration,
        hf.LlavaForConditionalGeneration,
        "CAUSAL_LM",
        ATTENTION,
        ["multi_modal_projector"],
    ),
}
REWARD_CLASSES = {"causal": hf.LlamaForSequenceClassification, "moe": hf.Qwen3MoeForSequenceClassification}


def get_architecture(recipe):
    architecture = ARCHITECTURES[recipe.model]
    if recipe.loop == "reward" and recipe.model in REWARD_CLASSES:
        trained_class = REWARD_CLASSES[recipe.model]
        return architecture._replace(trained_class=trained_class, task_type="SEQ_CLS", saved_modules=["embed_tokens"])
    return architecture


def build_config(recipe):
    width = 1024 if recipe.size == "large" else 64
    sizes = {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": 2, "num_attention_heads": 2}
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "use_cache": False}
    tokens["tie_word_embeddings"] = recipe.vocabulary == "tied"
    decoder = sizes | tokens | {"num_key_value_heads": 2, "attention_dropout": 0.1}
    image = sizes | {"image_size": 8, "patch_size": 4}
    stack = {"layers": 2, "attention_heads": 2, "ffn_dim": width}
    stacks = {f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in stack.items()}
    stacks |= tokens | {"d_model": width, "dropout": 0.1, "decoder_start_token_id": 1}
    match recipe.model:
        case "causal":
            return hf.LlamaConfig(**decoder)
        case "moe":
            return hf.Qwen3MoeConfig(**decoder, moe_intermediate_size=64, num_experts=4, num_experts_per_tok=2)
        case "encoder":
            return hf.BertConfig(**sizes, **tokens, max_position_embeddings=32)
        case "seq2seq":
            return hf.BartConfig(**stacks, max_position_embeddings=32)
        case "vision":
            return hf.ViTConfig(**image, hidden_dropout_prob=0.1)
        case "audio":
            positions = {"max_source_positions": 4, "max_target_positions": 32, "begin_suppress_tokens": None}
            return hf.WhisperConfig(**stacks, **positions, num_mel_bins=4)
        case "vlm":
            parts = {"text_config": hf.LlamaConfig(**decoder), "vision_config": hf.CLIPVisionConfig(**image)}
            options = {"image_token_id": IMAGE_TOKEN, "image_seq_length": 4, "vision_feature_layer": -1}
            return hf.LlavaConfig(**parts, **options, tie_word_embeddings=tokens["tie_word_embeddings"])


def write_pretrained_model(recipe, directory):
    torch.manual_seed(0)
    model = ARCHITECTURES[recipe.model].pretrained_class(build_config(recipe))
    model.to(get_dtype(recipe)).save_pretrained(directory)


def get_dtype(recipe):
    return torch.bfloat16 if (recipe.trains, recipe.size) == ("qlora", "large") else torch.float32


def load_base_model(recipe, directory):
    """Return the model as the script has it before it adds an adapter."""
    options = {"num_labels": 1} if recipe.loop == "reward" else {}
    if recipe.trains == "qlora":
        options["quantization_config"] = hf.BitsAndBytesConfig(
            load_in_4bit=True,
            llm_int8_skip_modules=UNQUANTIZED_MODULES,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=get_dtype(recipe),
            bnb_4bit_quant_storage=get_dtype(recipe),
        )
    model = get_architecture(recipe).trained_class.from_pretrained(directory, use_kernels=False, **options)
    for module in model.modules():  # On such a CPU, bitsandbytes would repack its weights for evaluation.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    if recipe.vocabulary == "resized":
        model.resize_token_embeddings(VOCABULARY + NEW_TOKEN_COUNT, mean_resizing=False)
    return model


def build_peft_config(recipe):
    """Return None for a recipe without an adapter."""
    architecture = get_architecture(recipe)
    task = {"task_type": architecture.task_type}
    targets = task | {"target_modules": architecture.target_modules}
    lora = targets | {"r": 4, "lora_dropout": 0.1}
    match recipe.trains:
        case "lora" | "qlora":
            return peft.LoraConfig(**lora)
        case "lora_modules":
            return peft.LoraConfig(**lora, modules_to_save=architecture.saved_modules, bias="lora_only")
        case "lora_tokens":
            return peft.LoraConfig(**lora, trainable_token_indices=[5, 6, get_vocabulary_size(recipe) - 1])
        case "dora":
            return peft.LoraConfig(**lora, use_dora=True, use_rslora=True, rank_pattern={"v_proj": 2, "value": 2})
        case "pissa":
            return peft.LoraConfig(**lora, init_lora_weights="pissa_niter_2")
        case "ia3":
            return peft.IA3Config(**targets, feedforward_modules=[])
        case "vera":
            return peft.VeraConfig(**targets, r=4)
        case "prompt":
            return peft.PromptTuningConfig(**task, num_virtual_tokens=2)
    return None


def build_model(recipe, directory, *, adds_adapter=True):
    """Return the model that the script trains. TRL's trainers add the adapter themselves."""
    model = load_base_model(recipe, directory)
    if recipe.trains == "layers":
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(".1." in name or "classifier" in name or "score" in name)
    peft_config = build_peft_config(recipe)
    return peft.get_peft_model(model, peft_config) if peft_config and adds_adapter else model


def get_vocabulary_size(recipe):
    return VOCABULARY + NEW_TOKEN_COUNT * (recipe.vocabulary == "resized")


def build_samples(recipe):
    generator = torch.Generator().manual_seed(0)
    samples = []
    for index in range(SAMPLE_COUNT):
        tokens = torch.randint(IMAGE_TOKEN + 1, get_vocabulary_size(recipe), [SEQUENCE_LENGTH], generator=generator)
        image = torch.randn(3, 8, 8, generator=generator)
        match recipe.model:
            case "encoder":
                samples.append({"input_ids": tokens, "labels": torch.tensor(index % 2)})
            case "vision":
                samples.append({"pixel_values": image, "labels": torch.tensor(index % 2)})
            case "audio":
                samples.append({"input_features": image[0, :4], "labels": tokens})
            case "vlm":
                tokens[:4] = IMAGE_TOKEN
                labels = tokens.masked_fill(tokens == IMAGE_TOKEN, -100)
                samples.append({"input_ids": tokens, "pixel_values": image, "labels": labels})
            case _:
                samples.append({"input_ids": tokens, "labels": tokens})
        if "input_ids" in samples[-1]:
            samples[-1]["attention_mask"] = torch.ones_like(tokens)
    return samples


@torch.no_grad()
def predict(recipe, model, device="cpu"):
    """Return the logits for the first samples, without those of a learned prompt."""
    batch = torch.utils.data.default_collate(build_samples(recipe)[:4])
    if recipe.model not in ("seq2seq", "audio"):  # whose decoder takes the labels
        del batch["labels"]
    with contextlib.ExitStack() as stack:
        stack.callback(model.train, model.training)
        logits = model.eval()(**{name: tensor.to(device) for name, tensor in batch.items()}).logits
    return logits.float().cpu()[:, -SEQUENCE_LENGTH:]
