"""The choices of a fine-tuning job, and a list of recipes in which every possible pair of choices occurs."""

import itertools
import random
from typing import NamedTuple


class Recipe(NamedTuple):
    model: str
    trains: str
    vocabulary: str
    loop: str
    state_dict: str
    loading: str
    seeding: str
    resume: str
    size: str = "tiny"

    def __str__(self):
        return "-".join(self)


CHOICES = {
    "model": ["causal", "moe", "encoder", "seq2seq", "vision", "audio", "vlm"],
    "trains": [
        "all",
        "layers",
        "lora",
        "lora_modules",
        "lora_tokens",
        "dora",
        "pissa",
        "ia3",
        "vera",
        "prompt",
        "qlora",
    ],
    "vocabulary": ["original", "resized", "tied"],
    "loop": ["trainer", "sft", "dpo", "reward", "epoch_loop", "step_loop"],
    "state_dict": ["sharded", "full"],
    "loading": ["efficient", "eager"],
    "seeding": ["seeded", "unseeded"],
    "resume": ["same_ranks", "other_ranks"],
}

# A recipe cannot run if it has a choice from each of the groups of one of these rows.
EXCLUSIONS = [
    ("vision", "resized tied lora_tokens prompt", "An image classifier has no vocabulary and takes no prompt."),
    ("encoder", "tied", "A classifier has no output embedding to tie."),
    ("reward", "tied", "A reward model has no output embedding to tie."),
    ("sft dpo", "lora_tokens", "tied", "TRL reads the bias of the head, which peft's wrapper for tied tokens lacks."),
    ("audio", "prompt", "peft has no task type that puts a prompt before Whisper's audio features."),
    ("encoder seq2seq vision audio", "sft dpo", "TRL's SFT and DPO train decoder-only language models."),
    ("vlm", "dpo", "TRL's DPO needs a processor for a vision-language model, and those need torchvision."),
    ("seq2seq vision audio vlm", "reward", "TRL's RewardTrainer takes text, and a model with one score for it."),
]

# Stock may raise on these, and then there are no losses and no peak to compare with. The rest is checked.
STOCK_TRAINING_FAILURES = [
    ("lora_modules", "tied", "efficient", "It ties the weights again, which peft's wrapper does not allow."),
    ("lora_tokens", "tied", "It shards the tied trainable tokens twice."),
    ("seq2seq", "tied", "It puts the tied embeddings into different FSDP groups."),
]

# On these, stock's losses are wrong and are not compared.
STOCK_WRONG_RESULTS = [
    ("encoder vision reward", "qlora", "efficient", "On all ranks but the first, it leaves a new head uninitialized."),
]

# On these, stock is run without checkpoints.
STOCK_SAVE_FAILURES = [
    ("prompt", "peft runs the sharded prompt encoder on a plain tensor."),
]

COMMON_RECIPES = [
    Recipe(*line.split())
    for line in """
        causal all original trainer sharded efficient seeded same_ranks
        causal lora original sft sharded efficient unseeded same_ranks
        causal qlora original sft sharded efficient unseeded same_ranks large
        causal lora_modules resized trainer full eager unseeded same_ranks
        causal lora tied dpo full efficient seeded same_ranks
        moe all original sft sharded efficient seeded other_ranks
        encoder lora original reward sharded eager unseeded same_ranks
        encoder all original epoch_loop sharded eager seeded same_ranks
        seq2seq all tied step_loop full efficient seeded same_ranks
        vlm lora resized trainer sharded efficient unseeded same_ranks
    """.strip().splitlines()
]
LARGE_RECIPES = [
    Recipe(*line.split())
    for line in """
        causal all tied trainer sharded eager seeded same_ranks large
        causal qlora resized step_loop full eager unseeded other_ranks large
        moe lora resized trainer sharded eager unseeded same_ranks large
    """.strip().splitlines()
]


def find_reason(rows, choices):
    """Return the reason of the first of `rows` that applies to `choices`, or None."""
    for *groups, reason in rows:
        if all(set(group.split()) & set(choices) for group in groups):
            return reason
    return None


def list_pairs(choices):
    return list(itertools.combinations(choices, 2))


def list_all_pairs():
    return [pair for groups in itertools.combinations(CHOICES.values(), 2) for pair in itertools.product(*groups)]


def generate_recipes():
    """Return the listed recipes, followed by greedily chosen ones until every possible pair is covered."""
    generator = random.Random(0)
    recipes = [*COMMON_RECIPES, *LARGE_RECIPES]
    covered = {pair for recipe in recipes for pair in list_pairs(recipe)}
    for pair in list_all_pairs():
        if pair in covered or find_reason(EXCLUSIONS, pair):
            continue
        groups = [[choice for choice in group if choice in pair] or group for group in CHOICES.values()]
        candidates = [Recipe(*map(generator.choice, groups)) for _ in range(200)]
        candidates = [recipe for recipe in candidates if not find_reason(EXCLUSIONS, recipe)]
        recipes.append(max(candidates, key=lambda recipe: len(set(list_pairs(recipe[:-1])) - covered)))
        covered.update(list_pairs(recipes[-1]))
    return recipes
