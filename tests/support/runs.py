"""A Trainer run and a plain loop, and the comparison of unbroken, saving and resumed runs."""

import functools

import torch
from accelerate import Accelerator
from accelerate.utils import DataLoaderConfiguration, set_seed
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments

from . import models
from .compare import assert_same, frozen, run_state
from .data import Rows
from .ranks import rank, run_ranks

_NOT_RESULTS = ("runtime", "per_second", "total_flos")


def make_trainer(output, model=models.Net, data=Rows, seed=0, trainer=None, trainer_class=Trainer, **arguments):
    defaults = {"max_steps": 6, "save_steps": 2, "logging_steps": 1, "per_device_train_batch_size": 2}
    defaults |= {"learning_rate": 1e-2, "report_to": [], "disable_tqdm": True, "remove_unused_columns": False}
    arguments = TrainingArguments(str(output), **{**defaults, **arguments})
    return trainer_class(model=model(seed), args=arguments, train_dataset=data(), **(trainer() if trainer else {}))


def outcome_of(trainer):
    logs = [
        {key: value for key, value in entry.items() if not key.endswith(_NOT_RESULTS)}
        for entry in trainer.state.log_history
    ]
    return {**run_state(trainer.model, trainer.optimizer), "logs": frozen(logs), "step": trainer.state.global_step}


def train(output, resume=None, **options):
    """A resumed run starts from other weights."""
    trainer = make_trainer(output, **{"seed": int(bool(resume)), **options})
    trainer.train(resume_from_checkpoint=resume if resume in (None, True) else str(resume))
    return outcome_of(trainer)


def train_on(output, resume=None, size=2, env=(), stock=False, **options):
    return run_ranks(lambda: train(output, resume, **options), size, env, stock=stock)


def _assert_exact(unbroken, saving, resumed, size, env, resume_env=None):
    """The resumed runs take turns in a second set of processes, which have seen nothing of the first two."""
    first = run_ranks(lambda: [unbroken(), saving()], size, env).values
    second = run_ranks(lambda: [each() for each in resumed], size, env if resume_env is None else resume_env)
    for (expected, saved), outcomes in zip(first, second.values, strict=True):
        assert_same([expected] * (1 + len(outcomes)), [saved, *outcomes])
    assert not second.warnings


def assert_trainer_is_exact(folder, steps=(2,), size=2, env=(), resume_env=None, unbroken=None, **options):
    """`unbroken` is each rank's outcome of the run that does not save, where several tests share it."""
    run = functools.partial(train, **options)
    resumed = [functools.partial(run, folder / f"from{step}", folder / f"saving/checkpoint-{step}") for step in steps]

    def baseline():
        return run(folder / "unbroken", save_strategy="no") if unbroken is None else unbroken[rank()]

    _assert_exact(baseline, functools.partial(run, folder / "saving"), resumed, size, env, resume_env)


def adamw(model):
    return [torch.optim.AdamW(model.parameters(), lr=1e-2)]


class Loop:
    """A script in the style of accelerate's examples, which counts its own steps and skips on resume."""

    def __init__(self, seed=0, model=models.Net, optimizers=adamw, data=Rows, loader=(), config=(), **accelerator):
        self.accelerator = Accelerator(dataloader_config=DataLoaderConfiguration(**dict(config)), **accelerator)
        module, self.dataset = model(seed), data()
        set_seed(100 + seed)
        made = optimizers(module)
        schedulers = [torch.optim.lr_scheduler.StepLR(each, 3, 0.9) for each in made]
        batches = DataLoader(self.dataset, **{"batch_size": 2, **dict(loader)})
        self.model, self.loader, *rest = self.accelerator.prepare(module, batches, *made, *schedulers)
        self.optimizers, self.schedulers = rest[: len(made)], rest[len(made) :]
        self.epoch, self.batches, self.losses, self.pending = 0, 0, [], None
        self.accelerator.register_for_checkpointing(self)

    def state_dict(self):
        return {name: getattr(self, name) for name in ("epoch", "batches", "losses")}

    def load_state_dict(self, state):
        vars(self).update(state, pending=None)

    def step(self, batch):
        with self.accelerator.accumulate(self.model):
            loss = self.model(**batch)["loss"]
            self.accelerator.backward(loss)
            for optimizer, scheduler in zip(self.optimizers, self.schedulers, strict=True):
                optimizer.step()
                scheduler.step()
            for optimizer in self.optimizers:
                optimizer.zero_grad()
        self.losses.append(self.accelerator.gather(loss.detach()).tolist())

    def run(self, steps, after_step=lambda number: None, after_epoch=lambda number: None):
        """Goes on where the last call stopped."""
        while len(self.losses) < steps:
            if self.pending is None:
                skips = self.batches and not self.accelerator.use_stateful_dataloader
                self.pending = iter(
                    self.accelerator.skip_first_batches(self.loader, self.batches) if skips else self.loader
                )
            if (batch := next(self.pending, None)) is None:
                self.epoch, self.batches, self.pending = self.epoch + 1, 0, None
                after_epoch(self.epoch)
                continue
            self.step(batch)
            self.batches += 1
            after_step(len(self.losses))
        return self

    def state(self):
        return run_state(self.model, *self.optimizers)

    def outcome(self):
        return {
            **self.state(),
            "losses": frozen(self.losses),
            "rates": frozen([each.get_last_lr() for each in self.schedulers]),
        }


def loop(steps=4, save=None, resume=None, **options):
    """With `save`, a checkpoint is made before the first step, after each step and after each epoch."""
    run = Loop(**{"seed": int(resume is not None), **options})
    if resume is not None:
        run.accelerator.load_state(str(resume))
    if save is None:
        return run.run(steps).outcome()

    def save_as(kind, number):
        if run.accelerator.sync_gradients:
            run.accelerator.save_state(str(save / f"{kind}{number}"))

    save_as("step", 0)
    return run.run(steps, functools.partial(save_as, "step"), functools.partial(save_as, "epoch")).outcome()


def loop_on(size=2, env=(), stock=False, **options):
    return run_ranks(lambda: loop(**options), size, env, stock=stock)


def assert_loop_is_exact(folder, points=("step2",), size=2, env=(), **options):
    run = functools.partial(loop, **options)
    resumed = [functools.partial(run, resume=folder / point) for point in points]
    _assert_exact(run, functools.partial(run, save=folder), resumed, size, env)


def snapshot_copies(accelerator):
    """The host tensors into which this accelerator's background saves copy the state."""
    from accelerate_fsdp2_ext.training.run import Run

    return [copy for snapshot in Run.of(accelerator).checkpointer._snapshots.values() for copy in snapshot.copies]
