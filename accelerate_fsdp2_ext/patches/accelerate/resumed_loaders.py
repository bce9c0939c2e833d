"""The loaders of a custom loop after `load_state`, which may prepare them before or after that call."""

import functools
import gc
from collections.abc import Callable, Iterable
from typing import Any

from torch.utils.data import DataLoader

from ...ranks import world
from ...state import rng
from ...state.data.cursor import Cursor
from ...state.data.fetching import Worker
from .call_sites import CallSite
from .loaders import (
    HAS_UNUSED_POSITION,
    IS_TAKEN_FOR_NEW,
    RESTORE_ON_SKIP,
    RNG_BEFORE,
    accepts,
    cursor_of,
    keep_shuffling_alike,
    restore,
)

_STARTS_OVER = (
    "It begins a new pass at its first batch. If the script calls skip_first_batches, that many batches of the new "
    "data are left out: drop that call to train on all of it."
)


def _has_other_loader(cursor: Cursor) -> bool:
    """Return whether the process has a loader of other data. One that is not prepared draws a seed too."""
    gc.collect()
    loaders = [value for value in gc.get_objects() if issubclass(type(value), DataLoader)]
    datasets = [vars(loader).get("dataset") for loader in loaders]
    return any(dataset is not cursor.loader.dataset and not isinstance(dataset, Worker | None) for dataset in datasets)


def _may_continue(state: dict[str, Any], successor_state: dict[str, Any]) -> bool:
    """Return whether a successor may be the loader with which the script goes on, unlike one for an evaluation."""
    saved_pass = successor_state["pass"]
    is_finished = saved_pass is not None and not saved_pass["is_open"]
    return not is_finished and state["shuffle"].keys() == successor_state["shuffle"].keys()


class ResumedLoaders(list[Any]):
    """An accelerator's loaders after a load. The n-th gets the n-th position, also if it is prepared only now."""

    def __init__(
        self, loaders: Iterable[Any], positions: list[Any], entropy: int | None, has_stepped: Callable[[], bool]
    ) -> None:
        super().__init__(loaders)
        self._positions = dict(enumerate(positions))
        self._entropy = entropy
        self._has_stepped = has_stepped
        self._load_call_site = CallSite()
        # The cursors of later loaders that were taken to go on from a finished pass.
        self._continued_cursors: list[Cursor] = []
        # By the index of a later loader's position, that of the present loader which has taken it.
        self._predecessors: dict[int, int] = {}
        for index, (loader, state) in enumerate(zip(self, positions, strict=False)):
            if not accepts(loader, state, _STARTS_OVER):
                continue
            # A script that replaces its loader after each epoch goes on with the one that it has prepared first.
            last_index = self._find_last_successor(index)
            is_replaced = last_index != index and state["successor"] >= len(self)
            if is_replaced and _may_continue(state, positions[last_index]):
                self._predecessors[last_index] = index
                vars(loader)[HAS_UNUSED_POSITION] = True
                state = positions[last_index]
            restore(loader, state)

    def __reduce__(self) -> Any:
        return list, (list(self),)

    def finish_load(self) -> None:
        """Call this once the random state has been restored."""
        for cursor in filter(None, map(cursor_of, self)):
            saved_pass = cursor.interrupted
            if saved_pass is not None and saved_pass.exhausted and saved_pass.is_open:
                cursor.epoch_boundary.expect_entry(has_other_loaders=len(self) > 1 or _has_other_loader(cursor))

    def append(self, loader: Any) -> None:
        index = self._find_last_successor(len(self))
        is_successor = index != len(self)
        state = self._take_position(index)
        super().append(loader)
        cursor = cursor_of(loader)
        if cursor is not None and any(cursor.replaces(earlier, 2) for earlier in self._continued_cursors):
            self._continued_cursors.clear()
            world().warn(
                "This script prepares a new loader for each pass, which its checkpoint was too early to show. The "
                "first after the load was taken for the saved one, so the resume is not bitwise. Prepare it only once."
            )
        if state:
            saved_pass = state["pass"] or {"is_open": False}
            # A loader that is prepared anew for each epoch or each evaluation does not go on from a finished one.
            is_new = is_successor or self._has_stepped()
            if not is_new and self._is_prepared_per_pass(state):
                is_new = vars(loader)[IS_TAKEN_FOR_NEW] = True
            if not is_new or (saved_pass["is_open"] and not saved_pass["exhausted"]):
                self._restore(loader, state)
            elif saved_pass["is_open"]:  # saved on its last batch: the script may skip all of them, or the epoch
                vars(loader)[RESTORE_ON_SKIP] = functools.partial(self._restore, loader, state)
        keep_shuffling_alike([loader], self._entropy)

    def _find_last_successor(self, index: int) -> int:
        """Return the index of the last loader that had replaced the one at `index` at the save, or else `index`."""
        while (self._positions.get(index) or {}).get("successor") is not None:
            index = self._positions[index]["successor"]
        return index

    def _take_position(self, index: int) -> dict[str, Any] | None:
        """Return the position at `index` for a new loader, unless another loader has gone on from it."""
        state = self._positions.pop(index, None)
        if index not in self._predecessors:
            return state
        predecessor_index = self._predecessors.pop(index)
        if not vars(self[predecessor_index]).pop(HAS_UNUSED_POSITION, False):
            return None
        restore(self[predecessor_index], self._positions[predecessor_index])
        return state

    def _is_prepared_per_pass(self, state: dict[str, Any]) -> bool:
        """A checkpoint from the end of a loader's first pass does not show whether the script will use it again."""
        entered_loops = self._load_call_site.list_entered_loops()
        return state["count"] == 1 and any(name in state.get("loops", entered_loops) for name in entered_loops)

    def _restore(self, loader: Any, state: dict[str, Any]) -> None:
        if not accepts(loader, state, _STARTS_OVER):
            return
        if RNG_BEFORE in vars(loader):  # the saved run made these draws before its save
            rng.set_states(rng.host_generators(), vars(loader).pop(RNG_BEFORE))
        vars(loader).pop(IS_TAKEN_FOR_NEW, None)
        cursor = restore(loader, state)
        if state["pass"] and not state["pass"]["is_open"]:
            self._continued_cursors.append(cursor)
