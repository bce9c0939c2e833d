"""A script whose loader workers reach registered generators in every way.

Usage: draw_noise.py save|resume DIRECTORY START_METHOD-LOADER...
For each case, it writes the batches of two epochs, or those after the checkpoint in the second.
"""

import functools
import json
import random
import sys
import types
from pathlib import Path

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import DataLoaderConfiguration, set_seed
from torch.utils.data import DataLoader, IterableDataset

import accelerate_fsdp2_ext

UPPER_BOUND = 2**31
PYTHON_GENERATOR = random.Random(0)
NUMPY_GENERATOR = np.random.default_rng(0)
TORCH_GENERATOR = torch.Generator().manual_seed(0)
GLOBAL_AND_HELD = np.random.default_rng(0)
CONFIG = types.SimpleNamespace(generators={"nested": random.Random(0)})
CREATED_IN_MAIN = None
REPLACED_IN_MAIN = np.random.default_rng(0)
draw_bound = functools.partial(random.Random(0).randrange, UPPER_BOUND)


def draw(generator):
    if isinstance(generator, torch.Generator):
        return int(torch.randint(UPPER_BOUND, (), generator=generator))
    if isinstance(generator, random.Random):
        return generator.randrange(UPPER_BOUND)
    return int(generator.random() * UPPER_BOUND)


def make_closure(generator):
    return lambda: generator


def get_default(generator=random.Random(0)):  # noqa: B008
    return generator


get_enclosed = make_closure(np.random.default_rng(0))


class Rows:
    class_generator = random.Random(0)
    assigned_in_main = None

    def __init__(self, generator):
        self.generator = generator

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return [*map(draw, [*get_module_generators().values(), self.generator, GLOBAL_AND_HELD]), draw_bound()]


class Stream(IterableDataset):
    def __init__(self, generator):
        self.rows = Rows(generator)

    def __iter__(self):
        return (self.rows[index] for index in range(len(self.rows)))


def get_module_generators():
    import noise_sources

    return {
        "python": PYTHON_GENERATOR,
        "numpy": NUMPY_GENERATOR,
        "torch": TORCH_GENERATOR,
        "nested": CONFIG.generators["nested"],
        "created in main": CREATED_IN_MAIN,
        "replaced in main": REPLACED_IN_MAIN,
        "class attribute": Rows.class_generator,
        "class attribute from main": Rows.assigned_in_main,
        "closure": get_enclosed(),
        "default argument": get_default(),
        "other module": noise_sources.MODULE_GENERATOR,
        "registered at import": noise_sources.REGISTERED_AT_IMPORT,
    }


def collate(generators, samples):
    return torch.tensor([[*sample, *map(draw, generators)] for sample in samples])


def read_batches(checkpoint_directory, is_resumed, dataset, is_stateful, **options):
    config = DataLoaderConfiguration(dispatch_batches=False, use_stateful_dataloader=is_stateful)
    accelerator = Accelerator(dataloader_config=config)
    set_seed(int(is_resumed))
    loader = accelerator.prepare(DataLoader(dataset, **options))
    if is_resumed:
        accelerator.load_state(checkpoint_directory)
        return [batch.tolist() for batch in (loader if is_stateful else accelerator.skip_first_batches(loader, 1))]
    batches = [batch.tolist() for batch in loader]
    for index, batch in enumerate(loader):
        batches.append(batch.tolist())
        if index == 0:
            accelerator.save_state(checkpoint_directory)
    return batches


def main():
    global CREATED_IN_MAIN, REPLACED_IN_MAIN
    CREATED_IN_MAIN = torch.Generator().manual_seed(0)
    REPLACED_IN_MAIN = np.random.Generator(np.random.Philox(0))
    Rows.assigned_in_main = random.Random(0)
    held = {"dataset": random.Random(0), "collator": torch.Generator().manual_seed(0), "both": GLOBAL_AND_HELD}
    generators = get_module_generators() | held | {"bound": draw_bound.func.__self__, "unused": random.Random(0)}
    for name, generator in generators.items():
        accelerate_fsdp2_ext.register_generator(name, generator)

    mode = sys.argv[1]
    output_directory = Path(sys.argv[2])
    cases = {
        "map": {"dataset": Rows(held["dataset"]), "is_stateful": False, "num_workers": 2},
        "stateful": {"dataset": Rows(held["dataset"]), "is_stateful": True, "num_workers": 1},
        "stream": {"dataset": Stream(held["dataset"]), "is_stateful": False, "num_workers": 1},
    }
    collate_fn = functools.partial(collate, [held["collator"], held["both"]])
    batches = {}
    for case in sys.argv[3:]:
        start_method, loader_name = case.split("-")
        options = {"collate_fn": collate_fn, "multiprocessing_context": start_method, **cases[loader_name]}
        batches[case] = read_batches(output_directory / case, mode == "resume", **options)
    (output_directory / f"{mode}-{torch.distributed.get_rank()}.json").write_text(json.dumps(batches))


if __name__ == "__main__":
    main()
