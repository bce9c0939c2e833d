"""The generators of streams, datasets and collators: they draw as on stock, and a resume is bitwise."""

import functools
import itertools
import multiprocessing
import random

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from accelerate.utils import DataLoaderConfiguration, set_seed
from torch.utils.data import DataLoader, Dataset, IterableDataset
from transformers import DataCollatorForLanguageModeling
from transformers.trainer_utils import seed_worker

import accelerate_fsdp2_ext as ext
from tests.support import data
from tests.support.ranks import rank, run_ranks
from tests.support.runs import assert_trainer_is_exact

LOADERS = {"0": {}, "2": {"num_workers": 2}, "persistent": {"num_workers": 2, "persistent_workers": True}}
LOADERS["fork"] = {"num_workers": 2, "multiprocessing_context": "fork"}
SHARDING, DISPATCH = {"dispatch_batches": False}, {"dispatch_batches": True}
STATEFUL = SHARDING | {"use_stateful_dataloader": True}


def seed(value=0):
    random.seed(value), np.random.seed(value), torch.manual_seed(value)


def draws(*more):
    shared = [random.randrange(10**6), np.random.randint(10**6), int(torch.randint(10**6, ()))]
    return torch.tensor([*more, *shared])


class Plain(IterableDataset):
    def __iter__(self):
        return (draws(index) for index in random.sample(range(12), 12))


class Split(IterableDataset):
    def __init__(self, is_held_out=False):
        self.is_held_out = is_held_out

    def __iter__(self):
        seed()
        yield from (draws(index) for index in range(24) if (random.random() < 0.5) == self.is_held_out)


class SeedsInSetEpoch(Plain):
    def set_epoch(self, epoch):
        seed(epoch)


class Registered(IterableDataset):
    def __init__(self):
        self.source = np.random.default_rng(0)
        ext.register_generator("source", self.source)

    def __iter__(self):
        return (torch.tensor([self.source.integers(10**6)]) for _ in range(12))


def reseed_generators(order):
    seed()


def shuffle_order(order):
    random.shuffle(order)


class Seeking(IterableDataset):
    def __init__(self, begin=None):
        self.begin, self.position, self.reads = begin, 0, 0

    def __iter__(self):
        order = list(range(12))
        if self.begin is not None:
            self.begin(order)
        while self.position < len(order):
            self.position, self.reads = self.position + 1, self.reads + 1
            yield draws(order[self.position - 1])
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        vars(self).update(state)


class HoldingMethod(Seeking):
    """Refers to its generator only through a built-in method."""

    def __init__(self):
        super().__init__()
        self.draw = random.Random(0).random

    def __iter__(self):
        while self.position < 12:
            self.position += 1
            yield torch.tensor([self.position, self.draw()])
        self.position = 0


class Holding(Dataset):
    """One generator lies deep, and one is made on first use."""

    def __init__(self):
        self.steps = [{"source": random.Random(1)}]

    def __len__(self):
        return 16

    def __getitem__(self, index):
        if not hasattr(self, "late"):
            self.late = np.random.default_rng(2)
        return torch.tensor([index, self.steps[0]["source"].randrange(30), self.late.integers(30), *range(9)])


class Drawing(Holding):
    def __getitem__(self, index):
        return draws(index)


def shuffling():
    class Shuffling(torch.utils.data.Sampler):
        source = random.Random(3)

        def __len__(self):
            return 16

        def __iter__(self):
            return iter(self.source.sample(range(16), 16))

    return Shuffling()


class Tokenizer:
    mask_token, pad_token, pad_token_id, padding_side = "?", "_", 0, "right"

    def __len__(self):
        return 31

    def convert_tokens_to_ids(self, token):
        return 30

    def get_special_tokens_mask(self, ids, **_):
        return [0] * len(ids)

    def save_pretrained(self, folder):
        pass

    def pad(self, samples, **_):
        return {"input_ids": torch.stack([each["input_ids"] for each in samples])}


def seeded_collator():
    multiprocessing.current_process().name = "MainProcess"  # how the collator tells a rank from a worker
    return DataCollatorForLanguageModeling(Tokenizer(), mlm_probability=0.5, seed=5)


def generate_rows(shards):
    for shard in shards:
        seed(shard)
        yield from ({"row": draws(index).tolist()} for index in range(8) if random.random() < 0.7)


def generated():
    import datasets

    stream = datasets.IterableDataset.from_generator(generate_rows, gen_kwargs={"shards": [0, 0, 0, 0]})
    return {"dataset": stream.with_format("torch"), "drop_last": True}


def seeding_collator(samples):
    seed(int(samples[0][0]))
    return torch.stack(samples)


STREAMS = {
    "unseeded": lambda: {"dataset": Plain()},
    "in __iter__": lambda: {"dataset": Split()},
    "in set_epoch": lambda: {"dataset": SeedsInSetEpoch()},
    "in worker_init_fn": lambda: {"dataset": Plain(), "worker_init_fn": seed},
    "in the collator": lambda: {"dataset": Plain(), "collate_fn": seeding_collator},
    "in the script": lambda: {"dataset": Plain()},
    "in a generator function": generated,
    "seeking": lambda: {"dataset": Seeking()},
    "seeking, seeded": lambda: {"dataset": Seeking(reseed_generators)},
    "seeking, shuffled": lambda: {"dataset": Seeking(shuffle_order)},
    "registered": lambda: {"dataset": Registered()},
}
HELD = {
    "dataset and sampler": lambda: {"dataset": Holding(), "sampler": shuffling()},
    "method": lambda: {"dataset": HoldingMethod()},
    "collator": lambda: {"dataset": Holding(), "collate_fn": seeded_collator()},
    "collator of a stream": lambda: {"dataset": data.StatefulStream(24), "collate_fn": seeded_collator()},
}


def as_list(batch):
    return batch.tolist() if torch.is_tensor(batch) else [each.tolist() for each in batch.values()]


def two_passes(name, options, config, folder=None, resume=None, is_late=False):
    """The batches from `resume` on, which is a pass and a number of its batches. Saves after each pass's second."""
    accelerator = Accelerator(dataloader_config=DataLoaderConfiguration(**config))
    set_seed(7 if resume is None else 8)
    source = DataLoader(batch_size=2, **options())
    loader = None if is_late else accelerator.prepare(source)
    first, skip = resume or (0, 0)
    if resume:
        accelerator.load_state(folder / f"{name}{first}{skip}")
    loader, seen = accelerator.prepare(source) if is_late else loader, {}
    for epoch in range(first, 2):
        if name == "in the script" and not skip:
            seed()
        for number, batch in enumerate(accelerator.skip_first_batches(loader, skip) if skip else loader, skip + 1):
            seen[epoch, number] = as_list(batch)
            if folder and not resume and number == 2:
                accelerator.save_state(folder / f"{name}{epoch}2")
        if folder and not resume and not epoch:
            accelerator.save_state(folder / f"{name}10")
        skip = 0
    return seen


def compare(kinds, loader, config, folder, *, with_stock=True):
    import datasets  # noqa: F401

    def run(*arguments):
        def one(name):
            ext.state.rng.registered.clear()
            return two_passes(name, lambda: kinds[name]() | LOADERS[loader], config, *arguments)

        return {name: one(name) for name in kinds}

    unbroken, points = run_ranks(lambda: run(folder), timeout=120).values, [(0, 2), (1, 0), (1, 2)]
    if with_stock:
        stock = run_ranks(run, stock=True, timeout=120).values
        assert [
            name for ours, its in zip(unbroken, stock, strict=True) for name in kinds if ours[name] != its[name]
        ] == []
    job = run_ranks(lambda: [run(folder, point) for point in points], timeout=120)
    wrong = [
        (name, point)
        for whole, resumed in zip(unbroken, job.values, strict=True)
        for (point, rest), name in itertools.product(zip(points, resumed, strict=True), kinds)
        if rest[name] != {place: batch for place, batch in whole[name].items() if place > point}
    ]
    assert not wrong and not job.warnings


CASES = pytest.mark.parametrize(
    ("loader", "config"),
    [
        pytest.param(loader, config, id=f"{loader}-{name}", marks=[pytest.mark.slow] * (loader != "0"))
        for loader in LOADERS
        for name, config in {"sharding": SHARDING, "dispatch": DISPATCH, "stateful": STATEFUL}.items()
        if loader != "fork" or config is SHARDING
    ],
)


@CASES
@pytest.mark.slow
def test_streams_draw_as_on_stock_and_resume_bitwise(tmp_path, loader, config):
    kinds = dict(STREAMS)
    if config is STATEFUL:  # stock begins the first pass in `prepare`, before these seeds are set
        del kinds["in set_epoch"], kinds["in the script"]
    compare(kinds, loader, config, tmp_path)


@CASES
def test_held_generators_draw_as_on_stock_and_resume_bitwise(tmp_path, loader, config):
    compare(HELD, loader, config, tmp_path, with_stock=config is not STATEFUL)


def test_seeding_in_worker_init_fn_holds_for_map_style_data(tmp_path):
    compare({"map": lambda: {"dataset": Drawing(), "worker_init_fn": seed}}, "2", SHARDING, tmp_path)


def test_streams_side_by_side_keep_their_seeds_and_share_no_draws():
    def run():
        accelerator = Accelerator(dataloader_config=DataLoaderConfiguration(**SHARDING))
        sources = Split(), Split(is_held_out=True), Plain(), Plain(), Seeking()
        loaders = [accelerator.prepare(DataLoader(each, batch_size=2)) for each in sources]
        alone = [[batch.tolist() for batch in loader] for loader in loaders[:2]]
        steps = [[*batches, draws(0)[None]] for batches in zip(*loaders, strict=False)]
        assert [[step[each].tolist() for step in steps] for each in (0, 1)] == [each[: len(steps)] for each in alone]
        return torch.cat([batch[:, 1:].flatten() for step in steps for batch in step[2:]]).tolist()

    drawn = run_ranks(lambda: [seed(), run()][1], 1).values[0]
    assert len(set(drawn)) == len(drawn) > 50


def test_a_stream_that_only_draws_for_each_sample_still_seeks(tmp_path):
    def run(resume=None):
        stream = Seeking()
        two_passes("", lambda: {"dataset": stream}, SHARDING, tmp_path, resume)
        return stream.reads

    run_ranks(run, 1).assert_succeeded()
    assert run_ranks(lambda: run((1, 2)), 1).values == [12 - 2]


def test_ranks_that_shuffled_a_stream_alike_still_do_on_another_world_size(tmp_path):
    run = functools.partial(two_passes, "", STREAMS["unseeded"], SHARDING, tmp_path)
    run_ranks(run).assert_succeeded()
    ranks = run_ranks(lambda: run((1, 0)), 3).values
    assert sorted(row[0] for seen in ranks for batch in seen.values() for row in batch) == list(range(12))


def test_ranks_that_drew_differently_still_do_on_another_world_size(tmp_path):
    def stream():
        seed(rank())
        return {"dataset": OneDraw()}

    def noise():
        seen = two_passes("", stream, SHARDING, tmp_path, (0, 2))
        return [row[1:] for batch in seen.values() for row in batch]

    class OneDraw(IterableDataset):
        def __iter__(self):
            noise = draws(0)
            return (noise for _ in range(18))

    run_ranks(lambda: two_passes("", stream, SHARDING, tmp_path)).assert_succeeded()
    assert len({str(row) for rows in run_ranks(noise, 3).values for row in rows}) == 3 * 2


class TorchSeeded(data.Stream):
    def set_epoch(self, epoch):
        seed(epoch)


@pytest.mark.slow
@pytest.mark.parametrize("dataset", [data.Rows, functools.partial(TorchSeeded, 20, True)], ids=["map", "stream"])
def test_trainer_with_one_seeded_collator_for_training_and_evaluation(tmp_path, dataset):
    options = {"eval_strategy": "steps", "eval_steps": 1, "label_names": ["labels"], "prediction_loss_only": True}
    options["trainer"] = lambda: {"data_collator": seeded_collator(), "eval_dataset": data.Rows(4)}
    assert_trainer_is_exact(tmp_path, steps=(3, 5, 7), max_steps=8, save_steps=1, data=dataset, **options)


@pytest.mark.parametrize("config", [SHARDING, STATEFUL], ids=["plain", "stateful"])
def test_a_loader_that_is_prepared_after_the_load_gets_its_position(tmp_path, config):
    run = functools.partial(two_passes, "", lambda: {"dataset": Drawing(), "shuffle": True}, config, tmp_path)
    unbroken, resumed = run_ranks(run).values, run_ranks(lambda: run((0, 2), is_late=True)).values
    assert resumed == [{place: batch for place, batch in each.items() if place > (0, 2)} for each in unbroken]


def test_a_script_that_prepares_a_loader_for_each_epoch_goes_on_with_the_right_one(tmp_path):
    def run(first=0, skip=0):
        accelerator, seen = Accelerator(), []
        set_seed(first)
        if first:
            accelerator.load_state(tmp_path / str(skip))
        for epoch in range(first, 4):
            loader = accelerator.prepare(DataLoader(Drawing(), batch_size=2, shuffle=True))
            for batch in accelerator.skip_first_batches(loader, skip if epoch == first else 0):
                seen.append(batch.tolist())
                if len(seen) == 6 and not first:
                    accelerator.save_state(tmp_path / "2")
            if epoch == 1 and not first:
                accelerator.save_state(tmp_path / "0")
        return seen

    assert [[each[6:], each[8:]] for each in run_ranks(run).values] == run_ranks(lambda: [run(1, 2), run(2)]).values


def test_such_a_script_is_told_if_no_loop_shows_that_it_will_prepare_a_second_loader(tmp_path):
    def run(is_resumed):
        accelerator = Accelerator()
        if is_resumed:
            accelerator.load_state(tmp_path)
        list(accelerator.prepare(DataLoader(Drawing(), batch_size=2)))
        if is_resumed:
            accelerator.prepare(DataLoader(Drawing(), batch_size=2))
        else:
            accelerator.save_state(tmp_path)

    run_ranks(lambda: run(False)).assert_succeeded()
    assert run_ranks(lambda: run(True)).warned("prepares a new loader for each pass")


def test_a_loader_that_was_prepared_before_the_run_was_sharded_is_tracked(tmp_path):
    def run(skip):
        accelerator = Accelerator()
        set_seed(skip + rank())
        ext.uninstall()
        loader = accelerator.prepare(DataLoader(Drawing(), batch_size=2, shuffle=True))
        ext.install()
        if skip:
            accelerator.load_state(tmp_path)
        batches = iter(accelerator.skip_first_batches(loader, skip))
        if not skip:
            next(batches)
            accelerator.save_state(tmp_path)
        return [batch.tolist() for batch in batches]

    assert run_ranks(lambda: run(0)).values == run_ranks(lambda: run(1)).values


def test_map_style_data_draws_what_it_did_in_release_0_3_2():
    def last_row(loader):
        init = functools.partial(seed_worker, num_workers=2, rank=rank())
        options = {"dataset": Drawing(), "shuffle": True, "worker_init_fn": init, **LOADERS[loader]}
        return two_passes("", lambda: options, SHARDING)[1, 4][0]

    assert run_ranks(lambda: last_row("0")).values == [[10, 278144, 376009, 727594], [13, 327863, 637740, 766279]]
    assert run_ranks(lambda: last_row("persistent")).values == [
        [10, 267436, 775800, 303706],
        [13, 796259, 464856, 958567],
    ]


class NoisyRows(data.Rows):
    def __init__(self):
        super().__init__(4)
        self.source = random.Random(3)

    def __getitem__(self, index):
        return data.row(self.source.randrange(100))


@pytest.mark.slow
def test_trainer_with_an_evaluation_set_that_holds_a_generator(tmp_path):
    options = {"eval_strategy": "steps", "eval_steps": 1, "label_names": ["labels"], "prediction_loss_only": True}
    assert_trainer_is_exact(tmp_path, max_steps=4, trainer=lambda: {"eval_dataset": NoisyRows()}, **options)
