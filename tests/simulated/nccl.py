"""NCCL's rules for the simulated accelerator's process groups. Where NCCL may hang or mix up bytes, these raise.

NCCL launches a group of point-to-point calls as one unit. If it has a pair that is new in that direction, the host
first does a handshake with each new peer, one after the other, and a second one when all are connected
(`ncclTransportP2pSetup`). A rank answers only from within the group that has the other end of the message. So a group
waits for the whole group of each peer, and that one for those of its own peers. Together they are a round.

Here the host waits in every call, as if all pairs were new, until the whole round has come. A round must have

- one call of each rank in it, with the same kind, sizes and dtypes at both ends of every pair;
- one place in every rank's order of calls, across all process groups;
- every rank, if it is its process group's first, since that call creates the communicator;
- each rank on a device of its own, which is the same in all its calls;
- room on the device for the buffers of its new pairs, which NCCL cannot take from torch's cache.

A pair's buffers stay allocated until its process group is destroyed. NCCL's `scatter` connects pairs too.

A message arrives only at its `wait()`, and its source must not change before.
"""

import os
import pickle
import time
import weakref
from collections import Counter
from typing import NamedTuple

import psutil
import torch

from accelerate_fsdp2_ext.ranks.heartbeat import is_alive

# The device memory of one direction of a pair, within a node of eight H100s (NCCL's `transport/p2p.cc`).
SENDER_BYTES = 64 * 2**20
RECEIVER_BYTES = 320 * 2**20

_live_rounds = weakref.WeakSet()


class Call(NamedTuple):
    rank: int
    number: int
    device: tuple[int, int] | None  # the node, and the index there
    # For each peer: how many earlier calls involved it, the kind of this one, what goes there, and what comes back.
    peers: dict[int, tuple[int, str, list[str], list[str]]]

    def toward(self, peer):
        _, kind, sent, received = self.peers[peer]
        return f"rank {self.rank}'s {kind} sends {sent} to rank {peer} and receives {received}"


class Rounds:
    """One rank's view of the job. The ranks publish their calls in the store."""

    def __init__(self, store, rank, size, timeout):
        self._store, self._rank, self._size, self._timeout = store, rank, size, timeout.total_seconds()
        self._calls, self._calls_with, self._device = 0, Counter(), None
        self.connection_bytes = 0  # of all process groups
        _live_rounds.add(self)
        store.set(f"process/{rank}", str(os.getpid()))

    def join(self, peers, indices):
        """Wait for the round of a call, and return its ranks."""
        for index in indices:
            self._device = self._device or (self._rank // int(os.environ.get("LOCAL_WORLD_SIZE", self._size)), index)
            if index != self._device[1]:
                self.refuse(f"rank {self._rank} has used device {self._device[1]}, and now uses device {index}")
        numbered = {peer: (self._calls_with[peer], *what) for peer, what in peers.items()}
        own = Call(self._rank, self._calls, self._device, numbered)
        self._calls += 1
        self._calls_with.update(peers.keys())
        for peer, (count, *_) in numbered.items():
            self._store.set(f"call/{self._rank}/{peer}/{count}", pickle.dumps(own))

        found, unchecked = {self._rank: own}, [own]
        while unchecked:
            call = unchecked.pop()
            for peer, (count, kind, sent, received) in call.peers.items():
                if peer not in found:
                    found[peer] = pickle.loads(self._wait_for(peer, f"call/{peer}/{call.rank}/{count}"))
                    unchecked.append(found[peer])
                other = found[peer]
                if call.rank not in other.peers or other.peers[call.rank][0] != count:
                    self.refuse(f"a round needs two groups of rank {peer}, since {call.toward(peer)}")
                if other.peers[call.rank] != (count, kind, received, sent):
                    self.refuse(f"the ends of a pair differ: {call.toward(peer)}, but {other.toward(call.rank)}")
        devices = [call.device for call in found.values() if call.device]
        if len(set(devices)) < len(devices):
            self.refuse("two ranks use the same device")
        return found.keys()

    def refuse(self, reason):
        """Every rank that waits for this one raises too."""
        self._store.set("refused", reason)
        raise RuntimeError(f"NCCL would fail or hang: {reason}")

    def _wait_for(self, peer, key):
        started = looked = time.monotonic()
        while not self._store.check([key]):
            time.sleep(min((time.monotonic() - started) / 8 + 1e-4, 5e-3))
            if time.monotonic() - looked < 0.1:
                continue
            looked = time.monotonic()
            if self._store.check(["refused"]):
                self.refuse(self._store.get("refused").decode())
            self._store.set(f"waits/{self._rank}", pickle.dumps((peer, key)))
            if circle := self._circle():
                self.refuse(f"ranks {circle} wait for each other, since their calls have no common order")
            if (looked - started > self._timeout or self._is_gone(peer)) and not self._store.check([key]):
                self.refuse(f"rank {peer} never came to the call that rank {self._rank} waits in")
        return self._store.get(key)

    def _circle(self):
        waits, rank = {}, self._rank
        while rank not in waits and self._store.check([f"waits/{rank}"]):
            waits[rank] = pickle.loads(self._store.get(f"waits/{rank}"))
            rank = waits[rank][0]
        # A rank whose key has come since has moved on.
        is_stuck = rank == self._rank and not any(self._store.check([key]) for _, key in waits.values())
        return sorted(waits) if is_stuck else []

    def _is_gone(self, peer):
        try:
            return not is_alive(psutil.Process(int(self._store.get(f"process/{peer}"))))
        except psutil.NoSuchProcess:
            return True


class Communicator:
    """One process group. `members` has the job's rank for each of its own, and `gloo` carries the bytes."""

    def __init__(self, rounds, gloo, name, members, free_bytes):
        self._rounds, self._gloo, self._name, self._members, self._free_bytes = rounds, gloo, name, members, free_bytes
        self._exists, self._connected = False, set()

    def announce(self, collective, tensors):
        if collective == "shutdown":
            self._rounds.connection_bytes -= _count_bytes(self._connected)
            self._connected = set()
            return
        if collective.startswith("scatter from "):
            root = int(collective.split()[-1])
            is_root = root == self._gloo.rank()
            peers = set(range(len(self._members))) - {root} if is_root else {root}
            self._connect({(True, is_root, peer) for peer in peers})
        forms, own = list(map(_form, tensors)), self._members[self._gloo.rank()]
        what = f"{collective} in process group {self._name}", forms, forms
        self._rounds.join({peer: what for peer in self._members if peer != own}, [t.device.index for t in tensors])
        self._exists = True

    def post(self, messages, is_group):
        """torch gives a call outside a group a communicator of the two ranks alone, so it meets no group."""
        kind, peers = f"{'group' if is_group else 'single call'} in process group {self._name}", {}
        for is_sent, peer, memory, _ in messages:
            _, sent, received = peers.setdefault(self._members[peer], (kind, [], []))
            (sent if is_sent else received).append(_form(memory))
        self._connect({(is_group, is_sent, peer) for is_sent, peer, *_ in messages})
        ranks = self._rounds.join(peers, [index for *_, index in messages])
        if is_group and not self._exists and len(ranks) < len(self._members):
            self._rounds.refuse("a process group's first call must involve all of its ranks")
        self._exists |= is_group

        transfers = []
        for is_sent, peer, memory, _ in messages:
            data = memory.view(-1).view(torch.uint8)
            wire = data.clone()
            request = (self._gloo.send if is_sent else self._gloo.recv)([wire], peer, 0)
            transfers.append((is_sent, data, wire, request))

        def wait():
            for is_sent, data, wire, request in transfers:
                request.wait()
                if not is_sent:
                    data.copy_(wire)
                elif not torch.equal(data, wire):
                    self._rounds.refuse("a tensor was changed while it was being sent")

        return wait

    def _connect(self, connections):
        required_bytes = _count_bytes(connections - self._connected)
        if required_bytes and self._rounds.connection_bytes + required_bytes > self._free_bytes():
            self._rounds.refuse("the device has no memory for a new connection outside torch's cache")
        self._rounds.connection_bytes += required_bytes
        self._connected |= connections


def get_connection_bytes():
    """Return the device memory that this process's point-to-point connections hold."""
    return sum(rounds.connection_bytes for rounds in _live_rounds)


def _count_bytes(connections):
    return sum(SENDER_BYTES if is_sent else RECEIVER_BYTES for _, is_sent, _ in connections)


def _form(tensor):
    return f"{tensor.numel()} of {tensor.dtype}"
