"""Comparing the steps that a resumed run takes with those that the run took before it was killed."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ..errors import CheckpointError, some
from ..log import logger
from ..ranks import Ranks

# After each of so many steps the ranks put their findings together, and from then on at the powers of two.
_EVERY_STEP_UP_TO = 8
CAUSES = {
    "batch": "a collator, dataset or sampler with a generator that no checkpoint holds (pass it to "
    "register_generator), or data that has been rebuilt or reordered",
    "loss": "state that the model or a callback keeps outside of state_dict(), or a generator that no checkpoint holds",
}
_OF_THE_MACHINE = {"loss": "other devices or releases, or kernels whose forward pass does not repeat"}
HOW_TO_REPEAT = "pass full_determinism=True to TrainingArguments, or call torch.use_deterministic_algorithms(True)"


class Step(NamedTuple):
    """One step on one rank. `batch` and `loss` are hashes, which omit the objects of `skipped_types`."""

    number: int
    batch: str
    loss: str
    skipped_types: frozenset[str] = frozenset()


class Findings(NamedTuple):
    """On one rank. `batch` and `loss` are the first steps at which each has differed."""

    first: int | None = None
    last: int | None = None
    batch: int | None = None
    loss: int | None = None
    skipped_types: tuple[str, ...] = ()

    def after(self, then: Step, now: Step) -> "Findings":
        return Findings(
            now.number if self.first is None else self.first,
            now.number,
            now.number if self.batch is None and then.batch != now.batch else self.batch,
            now.number if self.loss is None and then.loss != now.loss else self.loss,
            tuple(sorted(now.skipped_types.union(self.skipped_types))),
        )


class Difference(NamedTuple):
    kind: str
    step: int
    ranks: list[int]

    @classmethod
    def first(cls, kind: str, findings: Mapping[int, Findings]) -> "Difference | None":
        steps = {rank: step for rank, each in findings.items() if (step := getattr(each, kind)) is not None}
        step = min(steps.values(), default=None)
        return None if step is None else cls(kind, step, [rank for rank, each in steps.items() if each == step])

    def __str__(self) -> str:
        what = "the batch differs" if self.kind == "batch" else "only the loss differs"
        return f"at step {self.step}, {what} on {some(f'rank {rank}' for rank in self.ranks)}"


class Verification:
    """It has the ranks to itself, which all expect as many steps. Only rank 0 learns the result."""

    def __init__(self, everyone: Ranks, expected: Sequence[Step], changed: Collection[str]) -> None:
        self._everyone, self._expected, self._changed = everyone, expected, changed
        self._count, self._own, self._is_aligned = 0, Findings(), True
        # On rank 0, what the ranks had found when they last said.
        self._found: dict[int, Findings] = {}

    def compare(self, step: Step) -> bool:
        """Returns whether there is nothing more to find out."""
        then = self._expected[self._count]
        self._count += 1
        # They part where `skip_steps` has dropped a step from only one of the two.
        self._is_aligned &= then.number == step.number
        if self._is_aligned:
            self._own = self._own.after(then, step)
        is_last = self._count == len(self._expected)
        if self._count > _EVERY_STEP_UP_TO and self._count.bit_count() > 1 and not is_last:
            return False
        try:
            return self._everyone.consult((self._own, self._is_aligned), self._gather) or is_last
        except CheckpointError as error:
            logger.info(f"The resume is not compared any further. {error}")
            return True

    def _gather(self, reports: dict[int, tuple[Findings, bool]]) -> bool:
        self._found = {rank: findings for rank, (findings, _) in reports.items()}
        return self._fault() is not None or not all(is_aligned for _, is_aligned in reports.values())

    def _fault(self) -> Difference | None:
        batch, loss = (Difference.first(kind, self._found) for kind in ("batch", "loss"))
        is_at_once = loss is not None and loss.step == self._found[loss.ranks[0]].first
        return loss if loss and is_at_once and (batch is None or loss.step < batch.step) else batch

    def report(self) -> str | None:
        """Log what was found, and return it in a word or two. None if nothing could be compared."""
        changes = f"the script's changes to {some(self._changed)}" if self._changed else ""
        skipped_types = sorted({name for findings in self._found.values() for name in findings.skipped_types})
        caveat = f" (objects of type {some(skipped_types)} were not compared)" if skipped_types else ""
        if fault := self._fault():
            causes = ", or ".join(filter(None, [changes, CAUSES[fault.kind], _OF_THE_MACHINE.get(fault.kind)]))
            logger.warning(
                f"The resume is not bitwise: compared with the run before it, {fault}{caveat}. Training goes on. "
                f"Likely causes are {causes}."
            )
            return "not bitwise"
        ends = [(each.first, each.last) for each in self._found.values() if each.first and each.last]
        if not ends or len(ends) < self._everyone.size:
            return None
        first, last = min(ends)
        steps = f"step {first}" if first == last else f"steps {first} to {last}"
        if (drift := Difference.first("loss", self._found)) is None:
            logger.info(f"resume verified: every rank had the same batches and losses as before in {steps}{caveat}")
            return "verified"
        cause = f"That follows from {changes}" if changes else f"Backward kernels often do not repeat: {HOW_TO_REPEAT}"
        logger.info(
            f"The resume has repeated the batches of {steps}, and the losses before step {drift.step}, from which on "
            f"they drift{caveat}. {cause}."
        )
        return "batches verified"
