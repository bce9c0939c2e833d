"""How the ranks agree with each other: through the job's own key-value store, and never through the training group."""

from .group import Ranks, world

__all__ = ["Ranks", "world"]
