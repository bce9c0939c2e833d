"""Run the tests on other releases: `python -m tests.matrix [ROW ...]`.

Each row has a virtual environment under `.environments/`, which is created on first use.
"""

import hashlib
import json
import os
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import filelock

ROOT = Path(__file__).parent.parent
PRINT_VERSIONS = "import torch, accelerate as a, transformers as t; print(*(m.__version__ for m in (torch, a, t)))"


@dataclass(frozen=True)
class Row:
    requirements: list[str]
    python: str = "python3.12"
    extras: str = "[test]"
    markers: str = "core and not gpu and not mounts"
    variables: dict[str, str] = field(default_factory=dict)


ROWS = {
    # The pins of LLaMA-Factory 0.9.5, with the oldest supported torch.
    "oldest": Row(
        """
        torch==2.11.* accelerate==1.11.0 transformers==5.6.0 peft==0.18.1 trl==0.24.0 datasets==4.0.0 kernels<0.13
        torchao<0.16
        """.split()
    ),
    # The pins of axolotl 0.21.0.
    "axolotl": Row(
        """
        torch==2.13.0 accelerate==1.15.0 transformers==5.20.1 peft==0.21.2 trl==1.14.1 datasets==5.0.1 kernels<0.18
        bitsandbytes==0.50.2
        """.split()
    ),
    "accelerate-1.14": Row(["accelerate==1.14.*"], python=sys.executable),
    # A GPU image, which lacks the optional libraries. It runs the tests of `make test-gpu` on the simulated device.
    "gpu-image": Row(
        "torch==2.11.* accelerate==1.15.* transformers==5.17.* coverage hypothesis peft pytest".split(),
        extras="",
        markers="not gpu",
        variables={"TEST_DEVICE": "simulated"},
    ),
}


def _get_directory(name, *inputs):
    """Return a directory whose name depends on `inputs`, so that changed requirements are installed again."""
    digest = hashlib.sha256(repr(inputs).encode()).hexdigest()[:8]
    return ROOT / ".environments" / f"{name}-{digest}"


def _run_once(directory, *commands):
    """Run the `commands` that fill `directory`, unless an earlier call has completed them."""
    marker = directory / ".complete"
    with filelock.FileLock(f"{directory}.lock"):  # CI creates an environment while the tests run.
        if not marker.exists():
            for command in commands:
                # pyenv's `python3.12` runs only if that version is selected.
                subprocess.run(command, check=True, env=os.environ | {"PYENV_VERSION": "3.12"})
            marker.touch()


def _build_install_command(interpreter, *arguments):
    return [interpreter, "-m", "pip", "install", "--quiet", *arguments]


def get_interpreter(row_name):
    """Return the interpreter of a row's environment, in which this checkout is installed."""
    row = ROWS[row_name]
    directory = _get_directory(row_name, row.python, row.extras, row.requirements)
    interpreter = directory / "bin" / "python"
    install_command = _build_install_command(interpreter, "--editable", f"{ROOT}{row.extras}", *row.requirements)
    _run_once(directory, [row.python, "-m", "venv", "--clear", directory], install_command)
    return interpreter


def get_overlay(name, interpreter, requirements):
    """Return a directory for `PYTHONPATH` that contains `requirements` without their dependencies."""
    directory = _get_directory(f"{name}-overlay", str(interpreter), requirements)
    options = ["--no-deps", "--upgrade", "--target", directory]
    _run_once(directory, _build_install_command(interpreter, *options, *requirements))
    return directory


def resolve_missing_releases(interpreter, requirements):
    """Return the releases that pip would add to the environment of `interpreter` to satisfy `requirements`."""
    command = _build_install_command(interpreter, "--dry-run", "--report", "-", *requirements)
    report = json.loads(subprocess.check_output(command))
    return ["{name}=={version}".format(**package["metadata"]) for package in report["install"]]


def main(row_names):
    statuses = {}
    for row_name in row_names:
        interpreter = get_interpreter(row_name)
        versions = subprocess.check_output([interpreter, "-c", PRINT_VERSIONS], text=True).strip()
        row = ROWS[row_name]
        command = [interpreter, "-m", "pytest", "-q", "-m", row.markers]
        status = subprocess.call(command, cwd=ROOT, env=os.environ | row.variables)
        statuses[f"{row_name} (torch, accelerate, transformers: {versions})"] = status
    for description, status in statuses.items():
        print(f"{description}: {'failed' if status else 'passed'}")
    return int(any(statuses.values()))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or ROWS))
