"""Loading a stream's state without undoing the loader's `set_epoch` call."""

import functools
import operator
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from ...swaps import swapped
from ..held_generators import HeldGenerators


def ignore_states_of_other_epochs(dataset: Any, *, is_initial_state: bool) -> ExitStack:
    """Make the `datasets` streams in `dataset` ignore a state of another epoch, until the result is closed.

    Their `load_state_dict` sets the epoch, which the rank and all workers share. The state that such a stream reports
    before its first sample is that of an earlier iteration. A `dataset` may count the epochs itself, if it has no
    `set_epoch` or within a pass, so there only the state of an earlier epoch is ignored. `is_initial_state` is for the
    state with which a pass begins.
    """
    stack = ExitStack()
    stream_type = getattr(sys.modules.get("datasets"), "IterableDataset", None)
    if stream_type is not None:
        is_current = operator.eq if is_initial_state and hasattr(dataset, "set_epoch") else operator.ge
        for stream in HeldGenerators(dataset=dataset).list_owners():
            if isinstance(stream, stream_type):
                load = functools.partial(_load_state_of_current_epoch, stream, stream.load_state_dict, is_current)
                stack.enter_context(swapped(stream, load_state_dict=load))
    return stack


def _load_state_of_current_epoch(
    stream: Any, load: Callable[[dict[str, Any]], None], is_current: Callable[[int, int], bool], state: dict[str, Any]
) -> None:
    if is_current(state.get("epoch", stream.epoch), stream.epoch):
        load(state)
