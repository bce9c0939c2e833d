import contextlib
import functools
import gc
import importlib
import importlib.metadata
import importlib.util
import linecache
import os
import pkgutil
import sys

# Ranks are forked from this process, which is only safe while it has started no thread pools and no GPU context.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
# No client may find the developer's own buckets, or look for a metadata service.
os.environ.update(AWS_ACCESS_KEY_ID="nobody", AWS_SECRET_ACCESS_KEY="nothing", AWS_ENDPOINT_URL="http://127.0.0.1:9")
os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_CONFIG_FILE=os.devnull, AWS_SHARED_CREDENTIALS_FILE=os.devnull)
if os.environ.get("TEST_DEVICE") != "cuda":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
else:
    # Importing these initializes CUDA, and transformers imports them if it finds them.
    sys.modules.update(bitsandbytes=None, torchao=None)
import accelerate.utils.imports
import hypothesis
import pytest
import torch
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

import accelerate_fsdp2_ext
from accelerate_fsdp2_ext import settings

for name in ("AWS_ENDPOINT", "AWS_ENDPOINT_URL_S3", "AWS_PROFILE", "AWS_SESSION_TOKEN", "FSDP2_EXT_REMOTE"):
    os.environ.pop(name, None)

pytest.register_assert_rewrite("tests.support")
pytest_plugins = ["tests.device_suite", "tests.case_sampling"]

# gloo's network thread spins while another thread holds a connection's lock. Under this policy, which every child
# inherits, waking it does not take the core away from that holder. Some sandboxes allow no choice.
with contextlib.suppress(OSError):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

# Imported once here, these cost the forked ranks nothing.
skipped_modules = ("__main__",) if importlib.util.find_spec("obstore") else ("__main__", "fs.client", "fs.clouds")
for module in pkgutil.walk_packages(accelerate_fsdp2_ext.__path__, "accelerate_fsdp2_ext."):
    if not module.name.endswith(skipped_modules):
        importlib.import_module(module.name)
for name in ("_dynamo", "distributed.checkpoint.state_dict", "multiprocessing.queue", "utils.serialization"):
    importlib.import_module(f"torch.{name}")
for name in ("torchdata.stateful_dataloader", "bitsandbytes"):
    if importlib.util.find_spec(name.partition(".")[0]):
        importlib.import_module(name)
get_checkpoint_conversion_mapping("llama")  # compiles the patterns of all models

# accelerate looks for torchao and parses its metadata anew for each parameter that it prepares.
accelerate.utils.imports._is_package_available = functools.cache(accelerate.utils.imports._is_package_available)
importlib.metadata.version = functools.cache(importlib.metadata.version)
# DTensor takes a stack trace for each new operation, which would stat every source file on the stack.
linecache.checkcache = lambda filename=None: None
# A loader that is freed by the garbage collector waits this long for each of its workers.
torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL = 0.5

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # the imported libraries need no further collections


def pytest_terminal_summary(terminalreporter):
    from tests.support import kills

    if kills.STRIDE > 1:
        terminalreporter.line(f"For the same kill points: TEST_KILL_STRIDE={kills.STRIDE} TEST_KILL_SEED={kills.SEED}")


@pytest.fixture(autouse=True)
def default_settings():
    yield
    settings._configured.clear()


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """The folder of `train_on` with its defaults, to be copied before it is changed, and the ranks' outcomes."""
    from tests.support.runs import train_on

    folder = tmp_path_factory.mktemp("trained")
    return folder, train_on(folder).values
