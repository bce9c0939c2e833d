"""Real ranks for a test: fresh processes, forked after the slow imports, that meet over loopback."""

import contextlib
import faulthandler
import gc
import importlib
import logging
import multiprocessing
import os
import pickle
import runpy
import signal
import socket
import sys
import tempfile
import time
import traceback
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import coverage
import torch
import torch.distributed as dist

import accelerate_fsdp2_ext
from accelerate_fsdp2_ext.patches import installer, table
from tests.simulated import accelerator, nfs
from tests.support import gpus, start_methods

LOOPBACK = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))

# What `accelerate launch` exports for examples/fsdp2.yaml.
FSDP2 = {
    "ACCELERATE_USE_FSDP": "true",
    "FSDP_VERSION": "2",
    "FSDP_AUTO_WRAP_POLICY": "TRANSFORMER_BASED_WRAP",
    "FSDP_CPU_RAM_EFFICIENT_LOADING": "true",
    "FSDP_RESHARD_AFTER_FORWARD": "true",
    "FSDP_STATE_DICT_TYPE": "SHARDED_STATE_DICT",
}
FULL = {"FSDP_STATE_DICT_TYPE": "FULL_STATE_DICT"}
SHARDED = {}
BACKGROUND = {"FSDP2_EXT_ASYNC_SAVE": "1"}
SIMULATED_DEVICE = {"TEST_SIMULATED_DEVICE": "1"}


def on_nfs(folder):
    """Each rank is a node of its own, which has mounted `folder`."""
    return {"TEST_NFS": str(folder), "LOCAL_WORLD_SIZE": "1"}


@dataclass
class Outcome:
    value: object = None
    error: str | None = None  # "Type: message"
    trace: str = ""
    warnings: list = field(default_factory=list)
    logs: list = field(default_factory=list)
    died: bool = False


class Job(list):
    """The ranks' outcomes."""

    def assert_succeeded(self):
        for rank, outcome in enumerate(self):
            assert outcome.error is None, f"rank {rank} failed:\n{outcome.trace}"
        assert not any(outcome.died for outcome in self), "a rank died"

    @property
    def values(self):
        self.assert_succeeded()
        return [outcome.value for outcome in self]

    @property
    def warnings(self):
        assert not all(outcome.died for outcome in self), "a killed job leaves no record of its warnings"
        return [message for outcome in self for message in outcome.warnings]

    def warned(self, text):
        return [message for message in self.warnings if text in message]

    def assert_all_raise(self, *texts):
        for rank, outcome in enumerate(self):
            assert outcome.error is not None, f"rank {rank} did not raise"
            assert "CheckpointError" in outcome.error.partition(":")[0], outcome.trace
            for text in texts:
                assert text in outcome.error, outcome.trace


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def become_stock():
    """Keep only the patches that let FSDP2 run on CPU ranks."""
    accelerate_fsdp2_ext.uninstall()
    for trigger, patches in table.PATCHES.items():
        table.PATCHES[trigger] = tuple(patch for patch in patches if (patch.adapter or "").startswith("cpu_ranks."))
    installer.install()


def _connect_promptly():
    """torch sleeps for about half a second if it finds that rank 0 is not listening yet."""
    rendezvous = importlib.import_module("torch.distributed.rendezvous")
    create = rendezvous._create_c10d_store

    def once_it_listens(host, port, *args, **kwargs):
        for _ in range(500):
            with contextlib.suppress(ConnectionError), socket.create_connection((host, port)):
                break
            time.sleep(0.002)
        return create(host, port, *args, **kwargs)

    rendezvous._create_c10d_store = once_it_listens


def _rank_main(function, environment, stock, group, path):
    os.setpgid(0, 0)
    gc.freeze()  # a collection would copy every page that is shared with the parent
    gc.set_threshold(50_000)
    stacks = path.with_suffix(".stacks").open("w")
    faulthandler.register(signal.SIGUSR1, stacks)
    os.environ.update(environment)
    start_methods.configure_rank()
    if rank():
        _connect_promptly()
    # A deprecated call of ours is an error. Those of other libraries are shown with a test's output.
    for kind in (DeprecationWarning, FutureWarning):
        warnings.filterwarnings("error", category=kind, module="accelerate_fsdp2_ext")
    outcome = Outcome()

    class Collect(logging.Handler):
        def emit(self, record):
            (outcome.warnings if record.levelno >= logging.WARNING else outcome.logs).append(record.getMessage())

    logging.getLogger("accelerate_fsdp2_ext").addHandler(Collect())
    try:
        if SIMULATED_DEVICE.keys() & environment:
            accelerator.plug_in()
        if "TEST_NFS" in environment:
            os.environ["LOCAL_RANK"] = "0"
            nfs.mount(environment["TEST_NFS"])
        if stock:
            become_stock()
        if group:
            dist.init_process_group("gloo")
        outcome.value = function()
        accelerate_fsdp2_ext.wait_for_saves()
    except BaseException as error:
        outcome.error, outcome.trace = f"{type(error).__name__}: {error}", traceback.format_exc()
    if measuring := coverage.Coverage.current():
        measuring.save()
    path.with_suffix(".part").write_bytes(pickle.dumps(outcome))
    path.with_suffix(".part").rename(path)
    if outcome.error is None:
        time.sleep(600)  # keeps this rank's sockets open until the others are done with them
    os._exit(0)


def run_ranks(function, size=2, env=(), **options):
    """Run `function` on each rank, and return the `Job`. The options are those of `started`."""
    with started(function, size, env, **options) as finish:
        return finish()


def side_by_side(jobs):
    """Run several `started(...)` at once, and return their `Job`s. This is for jobs that spend their time waiting."""
    with contextlib.ExitStack() as stack:
        return [finish() for finish in list(map(stack.enter_context, jobs))]


@contextlib.contextmanager
def started(function, size=2, env=(), *, stock=False, group=False, timeout=60, stuck=None):
    """Yields a function that waits for the ranks, except the `stuck` one, and returns the `Job`.

    With `group`, a plain gloo group is made instead of leaving that to accelerate.
    """
    common = {**FSDP2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": LOOPBACK}
    common |= {"WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(size), **dict(env)}
    if SIMULATED_DEVICE.keys() & common:
        accelerator.library()
    if start_methods.get_start_method(common) == "forkserver":
        start_methods.start_shared_fork_server()
    with tempfile.TemporaryDirectory() as scratch:
        paths = [Path(scratch, f"{rank}.pkl") for rank in range(size)]
        processes = []
        for rank, path in enumerate(paths):
            environment = {**common, "RANK": str(rank), "LOCAL_RANK": str(rank)}
            if gpus.REAL_DEVICE.keys() <= common.keys():
                environment |= gpus.get_rank_environment(rank, size, LOOPBACK)
            arguments = (function, environment, stock, group, path)
            processes.append(multiprocessing.get_context("fork").Process(target=_rank_main, args=arguments))
            processes[-1].start()
        deadline = time.monotonic() + timeout
        awaited = [number for number in range(size) if number != stuck]

        def finish():
            while any(processes[number].is_alive() and not paths[number].exists() for number in awaited):
                if time.monotonic() > deadline:
                    for process in filter(multiprocessing.Process.is_alive, processes):
                        os.kill(process.pid, signal.SIGUSR1)
                    time.sleep(0.5)
                    traces = [pickle.loads(path.read_bytes()).trace for path in paths if path.exists()]
                    traces += [path.with_suffix(".stacks").read_text() for path in paths]
                    raise AssertionError(f"the ranks hung\n{''.join(traces)}")
                time.sleep(0.005)
            return Job(pickle.loads(path.read_bytes()) if path.exists() else Outcome(died=True) for path in paths)

        try:
            yield finish
        finally:
            for process in processes:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # the rank and its data workers
                process.kill()  # it may not have made its process group yet
            for process in processes:
                process.join()


def until(condition):
    deadline = time.monotonic() + 40
    while not condition():
        assert time.monotonic() < deadline, "it did not happen"
        time.sleep(0.01)


def run_script(path, *arguments):
    """In a rank, this does what a launch does, without the seconds of importing."""
    sys.argv = list(map(str, [path, *arguments]))
    runpy.run_path(sys.argv[0], run_name="__main__")


def rank():
    return int(os.environ["RANK"])


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def hasten_clock(factor):
    """Python's waits in this process end that much sooner."""
    clock = time.monotonic
    time.monotonic = lambda: clock() * factor


def error_of(function, *args, **kwargs):
    """The message of the CheckpointError that a call must raise, for ranks that go on afterwards."""
    try:
        function(*args, **kwargs)
    except accelerate_fsdp2_ext.CheckpointError as error:
        return str(error)
    raise AssertionError("no CheckpointError")


def mesh(*shape, names=None):
    return torch.distributed.device_mesh.init_device_mesh("cpu", shape, mesh_dim_names=names)
