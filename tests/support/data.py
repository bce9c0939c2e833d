"""Datasets and collators, random and not."""

import random

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from .models import VOCABULARY


def row(index):
    """The first token tells which sample this is."""
    tokens = torch.randint(VOCABULARY, (12,), generator=torch.Generator().manual_seed(index))
    tokens[0] = index % VOCABULARY
    return {"input_ids": tokens, "labels": tokens.clone()}


def noisy(sample):
    """Draws from all three global generators."""
    tokens = sample["input_ids"].clone()
    tokens[1:4] = torch.tensor([random.randrange(9), np.random.randint(9), int(torch.randint(9, ()))])
    return {"input_ids": tokens, "labels": tokens.clone()}


def masking(samples):
    tokens = torch.stack([sample["input_ids"] for sample in samples])
    masked = tokens.clone()
    masked[:, 4:][torch.rand(len(tokens), 8) < 0.3] = 0
    return {"input_ids": masked, "labels": tokens}


class Rows(Dataset):
    def __init__(self, length=20, is_random=False):
        self.length, self.is_random, self.reads = length, is_random, []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.reads.append(range(self.length)[index])
        return noisy(row(index)) if self.is_random else row(index)


class Stream(IterableDataset):
    """Shuffles itself if random, and divides itself unevenly among workers."""

    def __init__(self, length=19, is_random=False):
        self.length, self.is_random, self.reads = length, is_random, []

    def share(self):
        worker = get_worker_info()
        return (
            list(range(self.length)) if worker is None else [i for i in range(self.length) if (i % 3 > 0) == worker.id]
        )

    def __iter__(self):
        indices = self.share()
        if self.is_random:
            random.shuffle(indices)
        for index in indices:
            self.reads.append(index)
            yield noisy(row(index)) if self.is_random else row(index)


class StatefulStream(Stream):
    position = 0

    def __iter__(self):
        indices = self.share()
        while self.position < len(indices):
            self.position += 1
            self.reads.append(indices[self.position - 1])
            yield noisy(row(self.reads[-1])) if self.is_random else row(self.reads[-1])
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def hub_stream(shuffled=False, row_count=20, shard_count=4):
    import datasets

    tokens = [row(index)["input_ids"].tolist() for index in range(row_count)]
    stream = datasets.Dataset.from_dict({"input_ids": tokens, "labels": tokens}).to_iterable_dataset(
        num_shards=shard_count
    )
    return (stream.shuffle(seed=1, buffer_size=6) if shuffled else stream).with_format("torch")
