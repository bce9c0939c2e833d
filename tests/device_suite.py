"""The pytest plugin for tests that need an accelerator.

`TEST_DEVICE=cuda` or `TEST_DEVICE=simulated` selects only those tests, on that device. The selection suits a GPU
machine that lacks the optional libraries and limits a command's duration.
"""

import os
import re
import types

import pytest
import torch

from tests.simulated import accelerator
from tests.support import gpus
from tests.support.ranks import SIMULATED_DEVICE

SELECTED_DEVICE = os.environ.get("TEST_DEVICE")
FIRST_MODULE = "test_gpu.py"


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def devices(request):
    """The accelerator's type, the number of ranks to start, and the environment that gives each rank a device."""
    if request.param == "simulated":
        return types.SimpleNamespace(type=accelerator.TYPE, count=2, env=SIMULATED_DEVICE)
    if not torch.cuda.device_count():
        pytest.skip("needs a GPU; run `make test-gpu`")
    rank_count = 4 if torch.cuda.device_count() >= 4 else 2
    return types.SimpleNamespace(type="cuda", count=rank_count, env=gpus.REAL_DEVICE)


@pytest.fixture(autouse=True)
def check_cuda_is_uninitialized():
    yield
    assert not torch.cuda.is_initialized(), "The test initialized CUDA outside its ranks, so forked ranks cannot use it"


def pytest_configure(config):
    if SELECTED_DEVICE not in (None, "cuda", "simulated"):
        raise pytest.UsageError(f"TEST_DEVICE must be cuda or simulated, not {SELECTED_DEVICE!r}.")
    if SELECTED_DEVICE == "cuda" and not torch.cuda.device_count():
        raise pytest.UsageError("TEST_DEVICE=cuda needs a GPU, and torch finds none.")
    if SELECTED_DEVICE:
        config.pluginmanager.register(DeviceSelection(config))


def pytest_collection_finish():
    if torch.cuda.is_initialized():
        raise pytest.UsageError("Collecting the tests initialized CUDA, so forked ranks cannot use it.")


class DeviceSelection:
    """Selects and orders the tests that use `devices`, and prints each failure when it occurs."""

    def __init__(self, config):
        self.config = config

    def pytest_ignore_collect(self, collection_path):
        """Skip modules without such a test before importing them, since they may need an optional library."""
        if collection_path.match("test_*.py") and not re.search(r"\bdevices\b", collection_path.read_text()):
            return True
        return None

    def pytest_collection_modifyitems(self, items):
        selected = []
        deselected = []
        for item in items:
            device = item.callspec.params.get("devices") if hasattr(item, "callspec") else None
            (selected if device == SELECTED_DEVICE else deselected).append(item)
        self.config.hook.pytest_deselected(items=deselected)
        items[:] = sorted(selected, key=lambda item: item.path.name != FIRST_MODULE)

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report):
        if report.failed:
            self.config.get_terminal_writer().line(f"\n{report.longreprtext}")
