"""Seconds for each contender to save and load, interleaved: `WORKLOAD SCRATCH RESULT ROUNDS`."""

import os
import sys
import time
from collections import defaultdict
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from olmo_core.distributed import checkpoint as olmo
from torch.distributed.checkpoint import state_dict as dcp_state
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch_checkpointing import CheckpointManager as Manager
from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

import accelerate_fsdp2_ext as ext

from . import common
from .common import clear, seconds
from .report import PEER


def _peer(config):
    # ext4 refuses its unaligned direct writes.
    config.storage_config = LocalFileSystemStorageConfig(use_direct_io=False)
    return config.build()


class Contenders:
    def __init__(self, workload):
        self.accelerator, self.model, prepared = common.trained(workload)
        self.optimizer, self.side_group = prepared.optimizer, dist.new_group(backend="gloo")
        self.copies = [torch.empty_like(each, device="cpu", pin_memory=not each.is_cpu) for each in self.shards()]
        on_gpu = self.accelerator.device.type != "cpu"
        self.stager = DefaultStager(StagingOptions(on_gpu, False, False, on_gpu))
        self.peer, self.background_peer = map(
            _peer, (Manager.Config.with_sync_save(), Manager.Config.with_async_save())
        )

    def shards(self):
        return common.shards(self.model, self.optimizer)

    def dcp_state(self):
        return dict(zip(("model", "optimizer"), dcp_state.get_state_dict(self.model, self.optimizer), strict=True))

    def dcp_options(self, folder):
        planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
        planner._cached_plans_key = "tuned"  # the cache is shared by the class, and OLMo-core uses it too
        return {"storage_writer": dcp.FileSystemWriter(folder, thread_count=2), "planner": planner}

    def save(self, name, folder):
        """Seconds until its files are on the disk, which not every contender sees to."""
        returned = seconds(self.saver(name, folder))
        started = time.perf_counter()
        sync(folder)
        return returned + common.largest(time.perf_counter() - started)

    def saver(self, name, folder):
        if name == "raw":
            tensors = self.shards()
            return lambda: common.write_raw(tensors, folder)
        if name == PEER:
            return lambda: self.peer.save(str(folder), self.dcp_state())
        if name == "DCP":
            return lambda: dcp.save(self.dcp_state(), **self.dcp_options(folder))
        if name == "OLMo-core":
            options = {"thread_count": 2, "enable_plan_caching": True}
            return lambda: olmo.save_model_and_optim_state(folder, self.model, self.optimizer, **options)
        return lambda: self.accelerator.save_state(str(folder))

    def load(self, name, folder):
        def read():
            with open(folder / str(dist.get_rank()), "rb", buffering=2**20) as stream:
                for copy in self.copies:
                    stream.readinto(copy.numpy().data)

        def load_dcp():
            state = self.dcp_state()
            if name == PEER:
                state = self.peer.load(str(folder), into=state)
            else:
                dcp.load(state, checkpoint_id=folder)
            dcp_state.set_state_dict(
                self.model, self.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
            )

        if name == "raw":
            return seconds(read)
        if name in ("DCP", PEER):
            return seconds(load_dcp)
        if name == "OLMo-core":
            return seconds(lambda: olmo.load_model_and_optim_state(folder, self.model, self.optimizer, thread_count=2))
        return seconds(lambda: self.accelerator.load_state(str(folder)))

    def stall(self, name, folder):
        def wait(future):
            future.result()

        if name == "raw":
            tensors = self.shards()
            return seconds(lambda: torch._foreach_copy_(self.copies, tensors, non_blocking=True))

        def until_it_may_step():
            future = self.background_peer.save(str(folder), self.dcp_state())
            with self.background_peer.lock():
                return future

        if name == PEER:
            return seconds(until_it_may_step, wait)
        if name == "DCP":
            options = {"process_group": self.side_group, "async_stager": self.stager, **self.dcp_options(folder)}
            return seconds(lambda: dcp.async_save(self.dcp_state(), **options), wait)
        if name == "OLMo-core":
            options = {"process_group": self.side_group, "thread_count": 2, "enable_plan_caching": True}
            return seconds(
                lambda: olmo.async_save_model_and_optim_state(folder, self.model, self.optimizer, **options), wait
            )
        ext.configure(async_save=True)
        elapsed = seconds(lambda: self.accelerator.save_state(str(folder)), lambda _: ext.wait_for_saves())
        ext.configure(async_save=False)
        return elapsed


def sync(folder):
    """The ranks divide the files."""
    for path in sorted(filter(Path.is_file, folder.rglob("*")))[dist.get_rank() :: dist.get_world_size()]:
        with open(path, "rb") as stream:
            os.fsync(stream.fileno())


def evict(folder):
    for path in filter(Path.is_file, folder.rglob("*")):
        with open(path, "rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main(workload, scratch, result, rounds):
    contenders, folder = Contenders(workload), Path(scratch) / "checkpoint"
    times = defaultdict(lambda: defaultdict(list))
    for turn in range(int(rounds) + 1):
        for name in common.shuffled(["stock", "ours", "DCP", "OLMo-core", PEER, "raw"], turn):

            def measure(row, method, name=name, turn=turn):
                with common.running(name):
                    times[row][name] += [method(name, folder)][: bool(turn)]  # the first round warms up

            measure("save", contenders.save)
            if turn:
                measure("load, warm cache", contenders.load)
                evict(folder)
                measure("load, cold cache", contenders.load)
            clear(folder)
            if name != "stock":
                measure("background stall", contenders.stall)
                clear(folder)
    contenders.background_peer.close()
    common.report(result, common.medians(times))


if __name__ == "__main__":
    main(*sys.argv[1:])
