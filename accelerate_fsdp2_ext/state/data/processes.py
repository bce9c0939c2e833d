"""Starting a loader's worker processes, under any start method."""

import functools
import multiprocessing
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from multiprocessing.context import BaseContext
from multiprocessing.process import BaseProcess
from typing import Any

import psutil
import wrapt
from torch.utils.data import DataLoader, IterableDataset

from ... import fork_servers, settings, sigterm, supervision
from ...signatures import get_signature
from .pickling_errors import explain_pickling_errors
from .registry_transfer import RegistryTransfer

_POLL_INTERVAL_SECONDS = 1.0
# It imports every module of this package that a worker needs.
_PRELOADED_MODULE = f"{__package__}.stateful"


@contextmanager
def manage_workers(loader: DataLoader[Any], user_loader: DataLoader[Any] | None = None) -> Iterator[None]:
    """Start the workers of `loader` in the block through a `_WorkerContext`.

    `user_loader` has the user's dataset and collator, if `loader` has wrappers of them.
    """
    if not loader.num_workers:
        yield
        return
    source = loader if user_loader is None else user_loader
    user_objects = {name: getattr(source, name) for name in ("dataset", "collate_fn", "worker_init_fn")}
    original_context = loader.multiprocessing_context
    loader.multiprocessing_context = _WorkerContext(original_context or multiprocessing.get_context(), user_objects)
    try:
        yield
    finally:
        loader.multiprocessing_context = original_context


class _WorkerContext(wrapt.ObjectProxy):
    """A multiprocessing context whose processes have the rank's registered generators and exit with the rank.

    If the rank handles SIGTERM, they also survive that signal.
    """

    def __init__(self, context: BaseContext, user_objects: dict[str, object]) -> None:
        super().__init__(context)
        self._self_user_objects = user_objects
        self._self_transfer = None
        if context.get_start_method() != "fork":
            # Map-style data is seeded for each batch. A stream draws the numbers that it would on stock.
            is_seeded = settings.current().exact_data and not isinstance(user_objects["dataset"], IterableDataset)
            self._self_transfer = RegistryTransfer(user_objects, shares_globals=is_seeded)

    def Process(self, target: Callable[..., None], args: tuple[Any, ...]) -> "_WorkerProcess":
        blocks_sigterm = sigterm.CAN_PROTECT_WORKERS and (sigterm.is_listening() or supervision.is_supervised())
        arguments = (target, args, os.getpid(), blocks_sigterm, self._self_transfer)
        process = self.__wrapped__.Process(target=_run_worker, args=arguments)
        return _WorkerProcess(process, lambda: self._start_process(process, args, blocks_sigterm))

    def _start_process(self, process: BaseProcess, arguments: tuple[Any, ...], blocks_sigterm: bool) -> None:
        start_method = self.get_start_method()
        transfer = self._self_transfer
        if start_method == "forkserver":
            fork_servers.add_preloaded_module(_PRELOADED_MODULE)
        with (
            nullcontext() if transfer is None else explain_pickling_errors(self._self_user_objects, start_method),
            nullcontext() if transfer is None else transfer.activate_reducers(),
        ):
            if blocks_sigterm:
                sigterm.start_protected_worker(process, start_method)
            else:
                process.start()
        if transfer is not None:
            transfer.warn_of_untraceable_generators(self._self_user_objects.values())


class _WorkerProcess(wrapt.ObjectProxy):
    """A process with another `start` method."""

    def __init__(self, process: BaseProcess, start: Callable[[], None]) -> None:
        super().__init__(process)
        self._self_start = [start]

    def start(self) -> None:
        self._self_start.pop()()  # which releases the worker's arguments, as `BaseProcess.start` does


def _run_worker(
    target: Callable[..., None], arguments: tuple[Any, ...], rank_pid: int, blocks_sigterm: bool, transfer: object
) -> None:
    """Run torch's worker loop. `transfer` has had its effect when it was unpickled."""
    if blocks_sigterm:
        sigterm.initialize_protected_worker()
        call = get_signature(target).bind(*arguments)
        if "init_fn" in call.arguments:  # another library's worker loop may have no such parameter
            call.arguments["init_fn"] = functools.partial(_initialize_and_unblock, call.arguments["init_fn"])
        arguments = call.args
    threading.Thread(target=_exit_with_rank, args=(rank_pid,), daemon=True).start()
    target(*arguments)


def _initialize_and_unblock(worker_init_fn: Callable[[int], None] | None, worker_id: int) -> None:
    if worker_init_fn is not None:
        worker_init_fn(worker_id)
    sigterm.unblock_in_protected_worker()


def _exit_with_rank(rank_pid: int) -> None:
    """Exit once the rank has died. torch watches only a worker's parent, and a fork server waits for its children."""
    with suppress(psutil.NoSuchProcess):
        rank = psutil.Process(rank_pid)
        while rank.is_running() and rank.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_POLL_INTERVAL_SECONDS)
    os._exit(0)
