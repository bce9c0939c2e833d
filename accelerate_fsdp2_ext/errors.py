"""The exceptions that this package raises, and help in wording them."""

from collections.abc import Iterable

from .credentials import redact


class CheckpointError(RuntimeError):
    """A save or load cannot go on. When several ranks take part, all of them raise it.

    The message names the file, key or rank at fault and the way out. It ends in `(rank N)` if the trouble began on
    a rank other than 0.

    Example:
        >>> try:
        ...     accelerator.load_state("state")
        ... except accelerate_fsdp2_ext.CheckpointError as error:
        ...     print(error)
    """

    on_every_rank = False

    def __init__(self, message: object = "") -> None:
        super().__init__(redact(str(message)))


class DamagedCheckpointError(CheckpointError):
    """A checkpoint's files are missing or are not what was written, so an older checkpoint may serve instead."""


class LostRankCheckpointError(CheckpointError):
    """A rank has died or gone silent. A silent one may still be writing, so nothing is cleaned up after this."""

    on_every_rank = True


def some(names: Iterable[object], limit: int = 8) -> str:
    """Join the first few names and count the rest."""
    listed = [str(name) for name in names]
    rest = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + rest
