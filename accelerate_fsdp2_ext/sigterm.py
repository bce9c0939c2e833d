"""Noting SIGTERM instead of dying of it. That holds for the rank and its loaders' workers, and for no other child."""

import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import nullcontext, suppress
from multiprocessing import resource_tracker
from multiprocessing.process import BaseProcess
from typing import Any

import psutil

from .fork_servers import PrivateForkServer

CAN_PROTECT_WORKERS = sys.platform == "linux"


class Handler:
    """A forked child gets the handler back that this one has displaced."""

    def __init__(self) -> None:
        self._on_signal: Callable[[], None] = lambda: None
        self._displaced: Any = signal.SIG_DFL
        self._forking = threading.local()
        os.register_at_fork(
            before=self._before_fork,
            after_in_parent=lambda: self._after_fork(in_child=False),
            after_in_child=lambda: self._after_fork(in_child=True),
        )

    def __call__(self, number: int, frame: Any) -> None:
        self._on_signal()

    def listen(self, on_signal: Callable[[], None]) -> Any:
        """Install the handler, and return the one that it replaces."""
        self._on_signal, before = on_signal, signal.signal(signal.SIGTERM, self)
        if before is not self:
            self._displaced = signal.SIG_DFL if before is None else before
        return before

    def is_listening(self) -> bool:
        return signal.getsignal(signal.SIGTERM) is self

    def _before_fork(self) -> None:
        """A child may be terminated before it has put the old handler back, so the signal has to wait until then."""
        self._forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM}) if self.is_listening() else None

    def _after_fork(self, *, in_child: bool) -> None:
        if self._forking.mask is not None:
            if in_child:
                signal.signal(signal.SIGTERM, self._displaced)
            signal.pthread_sigmask(signal.SIG_SETMASK, self._forking.mask)


_handler = Handler()
listen, is_listening = _handler.listen, _handler.is_listening


# A fork server's children inherit its signal mask, and count as dead once it has died. So the workers have a server of
# their own, which blocks SIGTERM, and the user's other children keep the default one.
_fork_server = PrivateForkServer()


def start_protected_worker(worker: BaseProcess, start_method: str) -> None:
    """Start `worker` so that it survives a SIGTERM to the whole job. It must call `initialize_protected_worker`.

    Its death would end the rank before its save. It starts with the signal blocked, since a spawned worker takes
    seconds to get to its own code.
    """
    if start_method != "fork":
        resource_tracker.ensure_running()  # starting it unblocks the signal
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGRTMAX})
    try:
        with _fork_server.replace_default_server() if start_method == "forkserver" else nullcontext():
            worker.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    _terminate_by_another_signal(worker)


def _terminate_by_another_signal(worker: Any) -> None:
    """The loader, and Python as it exits, end workers with SIGTERM, which these no longer hear."""
    process = psutil.Process(worker.pid)

    def terminate() -> None:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGRTMAX)

    worker._popen.terminate = terminate


def initialize_protected_worker() -> None:
    """Make the current worker exit on SIGRTMAX. Death by a signal would make torch raise in the rank."""
    threading.Thread(target=_exit_on_request, daemon=True).start()
    # Other children of this worker would inherit the blocked signal.
    os.register_at_fork(after_in_child=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM}))


def unblock_in_protected_worker() -> None:
    """Replace the current worker's blocked SIGTERM by a handler, since a subprocess inherits a signal mask.

    Call this after torch's worker loop and `worker_init_fn` have installed their handlers, which may end the worker.
    """
    listen(lambda: None)
    signal.siginterrupt(signal.SIGTERM, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})


def _exit_on_request() -> None:
    signal.sigwait({signal.SIGRTMAX})
    os._exit(0)
