"""`fsdp2-ext run`."""

import os
import signal
import subprocess
import sys

import pytest

RUN = [sys.executable, "-m", "accelerate_fsdp2_ext.cli", "run"]


def under_run(*command, **options):
    return subprocess.run([*RUN, *command], capture_output=True, text=True, timeout=60, **options)


def test_a_grandchild_is_patched_and_keeps_its_own_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("WORD = 'theirs'")
    code = "import sys, sitecustomize; print(sitecustomize.WORD, sys.modules['accelerate_fsdp2_ext'].is_installed())"
    path = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    result = under_run("sh", "-c", '"$0" -c "$1"; exit 7', sys.executable, code, env={**os.environ, "PYTHONPATH": path})
    assert (result.stdout, result.stderr, result.returncode) == ("theirs True\n", "", 7)


@pytest.mark.parametrize("before", [[], ["--"]])
def test_the_arguments_stay_as_typed(before):
    words = ["--help", "a b", "$HOME", "é", "--", "-h"]
    assert under_run(*before, "printf", "%s\\n", *words).stdout.splitlines() == words


def test_signals_reach_the_command():
    script = "trap 'exit 9' TERM; echo ready; while :; do sleep 0.05; done"
    with subprocess.Popen([*RUN, "sh", "-c", script], stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        job.send_signal(signal.SIGTERM)
        assert job.wait(30) == 9


def test_wrong_calls():
    assert under_run().returncode == 2
    result = under_run("no-such-program")
    assert result.returncode == 127 and "no-such-program" in result.stderr
