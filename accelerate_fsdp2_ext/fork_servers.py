"""The modules that multiprocessing's fork server preloads, and a second fork server for processes of our own."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import forkserver
from typing import Any

from .swaps import swapped

_default_server: Any = forkserver._forkserver


def add_preloaded_module(module_name: str) -> None:
    """Make a fork server that starts from now on import `module_name` once, instead of each of its children."""
    if module_name not in _default_server._preload_modules:
        _default_server._preload_modules = [*_default_server._preload_modules, module_name]


class PrivateForkServer:
    """A fork server with the preloaded modules of the default one. It starts with its first child."""

    def __init__(self) -> None:
        self._server = forkserver.ForkServer()
        self._lock = threading.Lock()

    @contextmanager
    def replace_default_server(self) -> Iterator[None]:
        """Fork the processes that the current thread starts in the block from this server."""
        thread_id = threading.get_ident()

        def connect_to_new_process(descriptors: list[int]) -> Any:
            server = self._server if threading.get_ident() == thread_id else _default_server
            return server.connect_to_new_process(descriptors)

        self._server.set_forkserver_preload(_default_server._preload_modules)
        with self._lock, swapped(forkserver, connect_to_new_process=connect_to_new_process):
            yield
