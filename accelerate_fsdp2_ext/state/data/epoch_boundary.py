"""Noticing a resumed script that leaves out what it does between two epochs, such as an evaluation."""

from ...ranks import world
from .. import rng


class EpochBoundary:
    """Observes the global generators from the end of one pass over a loader to the start of the next.

    A script that is resumed from an epoch's last batch often goes straight to the next epoch. What it would have drawn
    in between is unknown, so it cannot be drawn in its place.
    """

    def __init__(self) -> None:
        # Whether the script drew between the latest two passes. None until it has begun a second.
        self.has_draws: bool | None = None
        self._digest_at_entry: int | None = None
        self._digest_at_load: int | None = None

    def expect_entry(self, *, has_other_loaders: bool) -> None:
        """Call this after a load on the last batch of a pass. Each iteration over a loader draws its workers' seed."""
        if self.has_draws or (self.has_draws is None and has_other_loaders):
            self._digest_at_load = _digest_generators()

    def enter(self) -> None:
        """Call this when the script has asked for a batch after the last one."""
        self._digest_at_entry = _digest_generators()
        self._digest_at_load = None

    def leave(self, *, is_new_pass: bool) -> None:
        """Call this before an iteration draws anything."""
        digest = _digest_generators()
        if is_new_pass and digest == self._digest_at_load:
            world().warn(
                "The checkpoint was saved on the last batch of an epoch, and the script has gone straight to the next "
                "epoch. If it evaluates after each epoch, it has left out random draws, so the resume is not bitwise. "
                "Resume in the saved epoch with skip_first_batches(loader, len(loader)), or save after the evaluation."
            )
        if self._digest_at_entry is not None:
            self.has_draws = digest != self._digest_at_entry
        self._digest_at_entry = None
        self._digest_at_load = None


def _digest_generators() -> int:
    return rng.digest(rng.states_of(rng.host_generators()))
