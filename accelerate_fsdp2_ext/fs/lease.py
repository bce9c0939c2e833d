"""One writer at a time under a prefix in a bucket.

The writer makes one object with a conditional write, and its helper process rewrites that every few seconds. A lease
that stays unchanged for several such beats is a dead job's. No two clocks are compared.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from ..errors import CheckpointError
from ..ranks import heartbeat
from . import bucket, workspace
from .paths import Url

_SECONDS_A_BEAT, _BEATS_OF_SILENCE = 5.0, 4


class Lease:
    def __init__(self, prefix: Url) -> None:
        self._prefix, self._url = prefix, prefix / bucket.LEASE
        self._holder, self._is_held = f"{_identity(os.getpid())}/{workspace.new_id()}", False
        self.was_left_behind = False

    def acquire(self) -> None:
        first: tuple[object, float] | None = None
        tag = None
        while not bucket.take_lease(self._url, self._holder, tag, _SECONDS_A_BEAT):
            holder, tag = bucket.lease_at(self._url)
            while holder and holder != self._holder and not _is_gone(holder):
                first = first or (tag, time.monotonic())
                if tag != first[0] or holder.startswith(f"{workspace.machine()}."):
                    raise self._refusal()
                if time.monotonic() - first[1] > _BEATS_OF_SILENCE * _SECONDS_A_BEAT:
                    break
                heartbeat.tick()
                time.sleep(_SECONDS_A_BEAT / 10)
                holder, tag = bucket.lease_at(self._url)
        self._is_held, self.was_left_behind = True, tag is not None

    def check(self) -> None:
        """A job that was cut off from the bucket for long may have been taken for dead."""
        if bucket.lease_at(self._url)[0] != self._holder:
            self._is_held = False
            raise self._refusal()

    def release(self) -> None:
        if self._is_held:
            self._is_held = False
            bucket.release_lease(self._url)

    def _refusal(self) -> CheckpointError:
        return CheckpointError(f"Another job is uploading to {self._prefix}. Give each job a prefix of its own.")


@contextmanager
def leasing(prefix: Url) -> Iterator[Lease]:
    """The block acquires it."""
    lease = Lease(prefix)
    try:
        yield lease
    except CheckpointError:
        with suppress(CheckpointError):  # the first error says more, and this process can take the lease again
            lease.release()
        raise
    lease.release()


def _identity(pid: int) -> str:
    return f"{workspace.machine()}.{pid}.{int(psutil.Process(pid).create_time())}"


def _is_gone(holder: str) -> bool:
    """Whether it was an earlier attempt of this process, or a process of this machine that has ended."""
    identity = holder.partition("/")[0]
    machine, _, rest = identity.partition(".")
    if machine != workspace.machine() or not (pid := rest.partition(".")[0]).isdigit():
        return False
    try:
        is_dead = psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE or _identity(int(pid)) != identity
    except psutil.NoSuchProcess:
        return True
    return is_dead or int(pid) == os.getpid()
