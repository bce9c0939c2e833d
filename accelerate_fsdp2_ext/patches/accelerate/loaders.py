"""Prepared data loaders: accelerate still shards, dispatches and looks ahead, but a `Cursor` supplies the batches."""

import itertools
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from typing import Any

import wrapt
from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard, IterableDatasetShard, SkipBatchSampler
from accelerate.state import AcceleratorState
from accelerate.utils import send_to_device
from torch.utils.data import IterDataPipe, MapDataPipe

from ... import device, settings
from ...ranks import world
from ...ranks.topology import Topology
from ...signatures import get_signature
from ...state import rng
from ...state.data.cursor import BatchSplit, Cursor, Pass
from ...state.data.processes import manage_workers
from ...state.data.sampling import index_sampler
from ...swaps import swapped
from .call_sites import CallSite

# Attributes that we give a loader.
_CURSOR = "_fsdp2_ext_cursor"
_SKIPPING = "_fsdp2_ext_skipping"  # on what `skip_first_batches` returns: the loader, and the batches to skip
RNG_BEFORE = "_fsdp2_ext_rng_before"  # the random state from before it was prepared
_CALL_SITE = "_fsdp2_ext_call_site"  # where the script has prepared it
IS_TAKEN_FOR_NEW = "_fsdp2_ext_is_taken_for_new"  # after a load, on the evidence of its call site alone
HAS_UNUSED_POSITION = "_fsdp2_ext_has_unused_position"  # its successor's, from a load until it is iterated
RESTORE_ON_SKIP = "_fsdp2_ext_restore_on_skip"  # a function that gives a loader the position that it was denied


def cursor_of(loader: Any) -> Cursor | None:
    """A loader that was prepared before the run was known to be sharded gets its cursor here."""
    if not issubclass(type(loader), DataLoaderShard | DataLoaderDispatcher):
        return None
    is_skipping = (
        loader.skip_batches or isinstance(index_sampler(loader), SkipBatchSampler) or _SKIPPING in vars(loader)
    )
    if vars(loader).get(_CURSOR) is None and _is_tracked(loader) and not is_skipping:
        vars(loader)[_CURSOR] = _new_cursor(loader, AcceleratorState._shared_state.get("device_mesh"))
    return vars(loader).get(_CURSOR)


def _is_tracked(loader: Any) -> bool:
    """torch shards and seeds datapipes inside its own iterator."""
    dataset = loader.dataset.dataset if isinstance(loader.dataset, IterableDatasetShard) else loader.dataset
    return settings.current().exact_data and not isinstance(dataset, IterDataPipe | MapDataPipe)


def prepare(original: Any, *args: Any, **kwargs: Any) -> Any:
    given = get_signature(original).bind(*args, **kwargs).arguments
    if not _is_tracked(given["dataloader"]):
        return original(*args, **kwargs)
    before = rng.states_of(rng.host_generators())
    with ExitStack() as stack:
        if given.get("use_stateful_dataloader"):
            from torchdata.stateful_dataloader import StatefulDataLoader

            # accelerate asks for the state at once, which would start the workers and shuffle behind our back.
            stack.enter_context(swapped(StatefulDataLoader, state_dict=lambda self: {}))
        loader = original(*args, **kwargs)
    cursor = _new_cursor(loader, given.get("torch_device_mesh"))
    vars(loader).update({_CURSOR: cursor, RNG_BEFORE: before, _CALL_SITE: CallSite()})
    if cursor.is_stateful:
        cursor.draw_worker_seed()
    return loader


def _new_cursor(loader: Any, mesh: Any) -> Cursor:
    topology, everyone, base = Topology.of(mesh), world(), loader.base_dataloader
    is_dispatched = issubclass(type(loader), DataLoaderDispatcher)
    reads_whole_stream = isinstance(base.dataset, IterableDatasetShard)
    batching = base.dataset if reads_whole_stream else index_sampler(base)
    if getattr(loader if is_dispatched else batching, "split_batches", False):
        batches_per_step = 1
    elif is_dispatched:
        batches_per_step = 1 if loader.submesh_tp else everyone.size
    else:
        batches_per_step = topology.data_size
    split = BatchSplit(
        data_rank=topology.coordinate["dp"],
        data_size=topology.data_size,
        workers=base.num_workers,
        samples_per_step=(getattr(batching, "batch_size", None) or 1) * batches_per_step,
        fetches_per_step=batches_per_step * everyone.leads if is_dispatched else 1,
        is_dispatched=is_dispatched,
        reads_whole_stream=reads_whole_stream,
    )
    # Trainer's own function only makes the workers differ, which the seeds of the batches do already.
    init = getattr(base.worker_init_fn, "func", base.worker_init_fn)
    return Cursor(base, split, heeds_worker_init=getattr(init, "__module__", None) != "transformers.trainer_utils")


def skip_first_batches(original: Any, dataloader: Any, num_batches: int = 0) -> Any:
    skipping = original(dataloader, num_batches)
    loader, skipped = vars(dataloader).get(_SKIPPING, (dataloader, 0))
    if num_batches and RESTORE_ON_SKIP in vars(loader):
        vars(loader).pop(RESTORE_ON_SKIP)()
    if (cursor := cursor_of(loader)) is not None:
        skipping.iteration = dataloader.iteration
        vars(skipping)[_SKIPPING] = loader, skipped + num_batches
        if cursor.interrupted is not None and skipped + num_batches:
            # If it seeds, it did so before the save too.
            vars(skipping)["set_epoch"] = rng.preserved()(skipping.set_epoch)
    return skipping


class _Fed(wrapt.ObjectProxy):
    """The base loader, with its batches coming from elsewhere."""

    def __init__(self, base: Any, start: Any) -> None:
        super().__init__(base)
        self._self_start = start

    def __iter__(self) -> Iterator[Any]:
        return self._self_start()


def iterate(original: Any, self: Any) -> Iterator[Any]:
    loader, skip = vars(self).get(_SKIPPING, (self, 0))
    cursor = cursor_of(loader)
    if cursor is not None:
        return _one_pass(original, self, loader, cursor, skip)
    return _iterate_with_managed_workers(original(self), self.base_dataloader) if self.num_workers else original(self)


def _iterate_with_managed_workers(batches: Generator[Any, None, None], loader: Any) -> Iterator[Any]:
    """The workers start when the first batch is asked for."""
    with closing(batches):
        with manage_workers(loader):
            first = list(itertools.islice(batches, 1))
        yield from first
        yield from batches


def _one_pass(original: Any, front: Any, loader: Any, cursor: Cursor, skip: int) -> Iterator[Any]:
    """Go through `loader`. `front` is the object that the user holds, which may be a skipping copy of it."""
    loader.iteration = front.iteration
    vars(loader).pop(RESTORE_ON_SKIP, None)
    vars(loader).pop(HAS_UNUSED_POSITION, None)
    if cursor.current is not None and vars(loader).pop(IS_TAKEN_FOR_NEW, False):
        world().warn(
            "A loader that is prepared in a loop after load_state was taken for a new one for each epoch, but the "
            "script uses it again, so the resume is not bitwise. Prepare it before load_state."
        )
    saved, skip = cursor.resumption(loader.iteration, skip, is_skipping=front is not loader)
    if saved is not None and saved.exhausted and skip >= saved.consumed:
        front.iteration = loader.iteration = saved.epoch + 1
        cursor.epoch_boundary.enter()
        return
    cursor.epoch_boundary.leave(is_new_pass=saved is None)
    started: list[Pass] = []
    preserving = ExitStack()

    def start() -> Iterator[Any]:
        preserving.close()
        this, batches = cursor.begin(loader.iteration, skip, saved)
        started.append(this)
        return batches

    batches, end = original(loader), object()
    try:
        with ExitStack() as stack:
            stack.enter_context(swapped(loader, base_dataloader=_Fed(cursor.loader, start)))
            if cursor.split.is_dispatched and not loader._drop_last:
                stack.enter_context(swapped(loader, slice_fn=_keeping_padding(loader, started)))
            if saved is not None:  # accelerate may synchronize the global generators before it starts, or seed them
                stack.enter_context(preserving).enter_context(rng.preserved())
            batch = next(batches, end)
        while batch is not end:
            cursor.advance(started[0], last=loader.end_of_dataloader)
            front.end_of_dataloader, front.remainder = loader.end_of_dataloader, loader.remainder
            if started[0].consumed > skip:
                yield batch
            batch = next(batches, end)
        front.iteration = loader.iteration
        cursor.epoch_boundary.enter()
    finally:
        batches.close()
        for this in started:
            cursor.close(this)


def _keeping_padding(loader: Any, started: list[Pass]) -> Any:
    """A dispatcher's first slice is what it pads the last batch with. A resumed pass needs that of the real start."""
    slice_fn, calls = loader.slice_fn, iter([True])

    def slice_batch(*args: Any, **kwargs: Any) -> Any:
        sliced = slice_fn(*args, **kwargs)
        if next(calls, False):
            if started[0].padding is not None:
                return send_to_device(started[0].padding, loader.state.device)
            started[0].padding = send_to_device(dict(sliced) if isinstance(sliced, Mapping) else sliced, device.HOST)
        return sliced

    return slice_batch


def positions(loaders: list[Any]) -> list[dict[str, Any] | None]:
    """A collective. Some scripts prepare a new loader for each epoch, so each position names its successor."""
    states, cursors = [position(loader) for loader in loaders], [cursor_of(loader) for loader in loaders]
    for index, (state, old) in enumerate(zip(states, cursors, strict=True)):
        if state is not None and old is not None:
            later = (
                number for number in range(index + 1, len(cursors)) if (new := cursors[number]) and new.replaces(old)
            )
            state["successor"] = next(later, None)
            call_site = vars(loaders[index]).get(_CALL_SITE)
            state["loops"] = call_site.list_running_loops() if call_site and state["count"] == 1 else []
    return states


def position(loader: Any) -> dict[str, Any] | None:
    """A collective."""
    if (cursor := cursor_of(loader)) is None:
        return None
    # On its last batch a loader has not yet counted the epoch.
    on_last_batch = cursor.current is not None and cursor.current.exhausted and cursor.current.is_open
    epoch = cursor.current.epoch + 1 if cursor.current and on_last_batch else loader.iteration
    return {"epoch": epoch, **cursor.state_dict()}


def accepts(loader: Any, state: dict[str, Any] | None, otherwise: str = "") -> bool:
    """Whether the state is of this data. `otherwise` tells the user what happens if the length has changed."""
    if (cursor := cursor_of(loader)) is None or state is None:
        return False
    lengths = state["length"], cursor.length()
    if otherwise and lengths[0] != lengths[1]:
        then, now = ("a stream" if each is None else f"{each} samples" for each in lengths)
        world().warn(f"A loader had {then} at the save and has {now} now. {otherwise}")
    return bool(lengths[0] == lengths[1])


def keep_shuffling_alike(loaders: Iterable[Any], entropy: int | None) -> None:
    """Once the ranks are reseeded, data that draws its order from the global generators would differ between them."""
    for cursor in filter(None, map(cursor_of, loaders)) if entropy is not None else ():
        cursor.order_seed, alike, cursor.alike = entropy, cursor.alike, []
        rng.seed_all({name: rng.host_generators()[name] for name in alike}, entropy or 0)


def restore(loader: Any, state: dict[str, Any]) -> Cursor:
    """A collective, for a loader that `accepts` the state."""
    cursor: Cursor = vars(loader)[_CURSOR]
    if cursor.split.is_dispatched and state["pass"]:
        state = {**state, "pass": {**state["pass"], "padding": world().broadcast(state["pass"]["padding"])}}
    cursor.load_state_dict(state)
    loader.iteration = state["epoch"]
    return cursor
