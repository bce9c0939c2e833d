"""The pytest plugin for `--sample-cases`, which runs one case of each test that writes files.

The cases of other tests cost little, and all run. `TEST_CASE_SEED` picks the cases. Without it, the last ones run.
"""

import os
import random
from collections import defaultdict

import pytest

SEED = os.environ.get("TEST_CASE_SEED")


def pytest_addoption(parser):
    parser.addoption("--sample-cases", action="store_true", help="run one case of each test that writes files")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if not config.getoption("--sample-cases"):
        return
    cases_by_test = defaultdict(list)
    for item in items:
        if "tmp_path" in item.fixturenames and not item.get_closest_marker("common"):
            cases_by_test[item.nodeid.partition("[")[0]].append(item)
    deselected = set()
    for name, cases in cases_by_test.items():
        marker = cases[0].get_closest_marker("sample_size")
        if SEED:
            random.Random(f"{SEED} {name}").shuffle(cases)
        deselected.update(cases[: -(marker.args[0] if marker else 1)])
    config.hook.pytest_deselected(items=list(deselected))
    items[:] = [item for item in items if item not in deselected]


def pytest_terminal_summary(terminalreporter, config):
    if SEED and config.getoption("--sample-cases"):
        terminalreporter.line(f"For the same cases: TEST_CASE_SEED={SEED}")
