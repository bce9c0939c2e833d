"""The start method of the loader workers of test ranks, which would inherit "fork" from the way they are started."""

import functools
import multiprocessing
import os
from multiprocessing import forkserver, spawn

START_METHODS = ("forkserver", "spawn", "fork")
DEFAULT_START_METHOD = multiprocessing.get_all_start_methods()[0]

# A script's fork server imports the script. These are the slow imports of the tests.
_PRELOADED_MODULES = [
    "tests.state.test_streams",
    "accelerate_fsdp2_ext.state.data.stateful",
    "datasets",
    "torchdata.stateful_dataloader",
]


def get_start_method(environment):
    return environment.get("TEST_START_METHOD", DEFAULT_START_METHOD)


def start_shared_fork_server():
    """Start one fork server for the ranks of all tests, since each new one would import for seconds."""
    forkserver.set_forkserver_preload(_PRELOADED_MODULES)
    forkserver.ensure_running()


def configure_rank():
    """Set the start method of this rank, and make children of the shared fork server join its process group."""
    start_method = get_start_method(os.environ)
    multiprocessing.set_start_method(start_method, force=True)
    if start_method == "forkserver":
        forkserver._forkserver.ensure_running = _skip_server_check
        spawn.get_preparation_data = functools.partial(_add_rank_context, spawn.get_preparation_data)
    else:
        forkserver._forkserver.__init__()  # a fork server of this rank must not be mistaken for the shared one


def _skip_server_check():
    """The check calls `waitpid`, and the server is no child of the rank."""


def _add_rank_context(get_preparation_data, name):
    return {**get_preparation_data(name), "rank_context": _RankContext()}


class _RankContext:
    def __reduce__(self):
        return _enter_rank_context, (os.getpgid(0), dict(os.environ))


def _enter_rank_context(process_group, environment):
    os.setpgid(0, process_group)
    os.environ.update(environment)
