"""Run the benchmarks and print their tables: `python -m benchmarks [SECTION ...]`."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from . import report

HERE = Path(__file__).parent
RESULTS = HERE / "results.json"
# Short calls vary most, and are cheap to repeat.
LOADER_ROUNDS, ROUNDS = 5, {"large": 7, "many": 3}
TIMEOUT_SECONDS = 3600


def run(command, variables=(), folder=None):
    """`command(scratch, result)` gives the arguments. The scratch folder is on the disk of `TMPDIR`."""
    with contextlib.nullcontext(folder) if folder else tempfile.TemporaryDirectory() as scratch:
        result = Path(scratch, "result.json")
        loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
        environment = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback, **dict(variables)}
        with subprocess.Popen(
            [sys.executable, *map(str, command(scratch, result))], cwd=HERE.parent, env=environment
        ) as job:
            try:
                job.wait(TIMEOUT_SECONDS)
            finally:
                job.terminate()
        if job.returncode:
            sys.exit(job.returncode)
        return json.loads(result.read_text())


def launch(name, workload, *extra, ranks=None, **options):
    ranks = ranks or torch.accelerator.device_count() or 2
    launcher = ["-m", "accelerate.commands.launch", "--config_file", HERE.parent / "examples/fsdp2.yaml"]
    launcher += ["--num_processes", ranks, "--mixed_precision", "no", "--main_process_port", 0]
    return run(
        lambda scratch, result: [*launcher, "-m", f"benchmarks.{name}", workload, scratch, result, *extra], **options
    )


def traffic():
    gpus = torch.accelerator.device_count()
    sizes = [size for size in (2, 4, 8) if size <= (gpus or size)]
    real = {f"{size // 2} x 2": launch("traffic", "large", ranks=size) for size in sizes}
    layouts = [layout for size in (64, 512, 4096) for layout in ((size // 8, 8), (1, size))]
    simulated = {
        "{} x {}".format(*layout): run(
            lambda _, result, layout=layout: ["-m", "benchmarks.simulated_traffic", *layout, result]
        )
        for layout in layouts
    }
    return {"real": real, "simulated": simulated}


def exports():
    with tempfile.TemporaryDirectory() as folder:
        found = launch("exports", "large", 5, folder=folder)
        found["seconds"] |= run(lambda *places: ["-m", "benchmarks.exports", "command", *places, 5], folder=folder)
    return found


def native():
    ranks = torch.accelerator.device_count() or 2
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    return run(lambda *places: [*launcher, "-m", "benchmarks.native", *places, 5])


def measure_gpu():
    size = "13GB" if torch.cuda.device_count() else "tiny"
    # The jobs are forked, so their parent must look for a GPU without initializing CUDA.
    return run(lambda *paths: ["-m", "benchmarks.gpu", size, *paths], {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"})


def remote():
    from . import minio  # which needs boto3

    with tempfile.TemporaryDirectory() as folder, minio.serving(Path(folder)) as variables:
        minio.client(variables).create_bucket(Bucket="bench")
        return launch("remote", "large", 3, variables=variables)


SECTIONS = {
    "speed": lambda: {
        each: launch("loader", each, LOADER_ROUNDS) | launch("speed", each, rounds) for each, rounds in ROUNDS.items()
    },
    "memory": lambda: launch("memory", "large"),
    "growth": lambda: {each: launch("growth", each) for each in ("many", "many-x10", "large", "large-x8")},
    "scale": lambda: {
        size: run(lambda _, result, size=size: ["-m", "benchmarks.scale", size, result]) for size in (64, 512, 4096)
    },
    "history": lambda: launch("history", "tiny"),
    "record": lambda: launch("record", "tiny"),
    "paper": lambda: run(lambda _, result: ["-m", "benchmarks.paper", result]),
    "traffic": traffic,
    "exports": exports,
    "native": native,
    "start": lambda: run(lambda *places: ["-m", "benchmarks.start", *places]),
    "remote": remote,
    "gpu": measure_gpu,
    "soak": lambda: run(lambda *places: ["-m", "benchmarks.soak", 200, 0, *places]),
}

if __name__ == "__main__":
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    for section in sys.argv[1:] or SECTIONS:
        results[section] = SECTIONS[section]()
        RESULTS.write_text(json.dumps(results, indent=1))
        print(getattr(report, section)(results[section]), end="\n\n", flush=True)
