"""Where to kill a save.

`TEST_KILL_STRIDE=N` takes one point in N. Which ones depends on `TEST_KILL_SEED`, which may be any text.
"""

import contextlib
import itertools
import os
import random
import sys
import threading

import psutil

from .ranks import until

STRIDE, SEED = int(os.environ.get("TEST_KILL_STRIDE", "1")), os.environ.get("TEST_KILL_SEED", "0")
_CHANGES = {"open", "os.rename", "os.remove", "os.rmdir"}


def watch_changes(folder, action):
    """Call `action(number, event)` before each change below `folder`, whichever library makes it."""
    numbers, one_at_a_time = itertools.count(), threading.RLock()

    def hook(event, args):
        if event not in _CHANGES or (event == "open" and not args[2] & os.O_CREAT):
            return
        is_relative_to_descriptor = event in ("os.remove", "os.rmdir") and args[1] not in (None, -1)
        if is_relative_to_descriptor or str(args[0]).startswith(str(folder)):
            with one_at_a_time:
                action(next(numbers), event)

    sys.addaudithook(hook)


def kill_points(events, stride=STRIDE, seed=SEED):
    """Every step of the protocol: the first, middle and last of each run of like changes.

    Any stride keeps the two ends, so that there is a point on each side of the commit.
    """
    points = []
    for _, run in itertools.groupby(enumerate(events), key=lambda pair: pair[1]):
        numbers = [number for number, _ in run]
        points += sorted({numbers[0], numbers[len(numbers) // 2], numbers[-1]})
    return sorted({points[0], *thinned(points, stride, seed), points[-1]})


def thinned(points, stride=STRIDE, seed=SEED):
    return points[random.Random(f"{seed} {points}").randrange(min(stride, len(points))) :: stride]


@contextlib.contextmanager
def stopped(pid):
    process = psutil.Process(pid)
    process.suspend()
    try:
        until(lambda: process.status() == psutil.STATUS_STOPPED)
        yield
    finally:
        process.resume()
