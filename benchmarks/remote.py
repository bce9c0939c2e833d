"""To and from the MinIO that the environment names: `WORKLOAD SCRATCH RESULT ROUNDS`."""

import importlib.util
import logging
import os
import re
import sys
from collections import defaultdict
from pathlib import Path

import obstore.store
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as dcp_state

import accelerate_fsdp2_ext as ext
from accelerate_fsdp2_ext.checkpoint.opening import open_verified
from accelerate_fsdp2_ext.fs import bucket

from . import common
from .common import clear, seconds

BUCKET = "bench"


class Uploads(logging.Handler):
    """The time that the mirror itself reports, from its first request to the commit."""

    last = 0.0

    def emit(self, record):
        if found := re.fullmatch(r"uploaded .* in (\S+) s", record.getMessage()):
            self.last = float(found[1])


class Contenders:
    def __init__(self, workload, scratch):
        self.accelerator, self.model, prepared = common.trained(workload)
        self.optimizer, self.scratch, self.uploads = prepared.optimizer, Path(scratch), Uploads()
        self.store = obstore.store.from_url(f"s3://{BUCKET}", client_options={"allow_http": True, "timeout": "10m"})
        ext.log.logger.handlers[:], ext.log.logger.propagate = [self.uploads], False
        ext.log.logger.setLevel(logging.INFO)
        self.accelerator.save_state(self.scratch / "local")
        self.files = list(self.scratch.glob(f"local/*/__{dist.get_rank()}_0.distcp"))

    def empty(self):
        clear(self.scratch / "checkpoints")
        if dist.get_rank() == 0 and (keys := [each["path"] for each in self.store.list().collect()]):
            self.store.delete(keys)
        clear(self.scratch / "downloads")

    def raw(self):
        def upload():
            for path in self.files:
                self.store.put(str(path.relative_to(self.scratch)), path)

        def download():
            (self.scratch / "downloads").mkdir(exist_ok=True)
            for path in self.files:
                with open(self.scratch / f"downloads/{path.parent.name}{path.name}", "wb") as file:
                    file.writelines(self.store.get(str(path.relative_to(self.scratch))))

        return {"upload": seconds(upload), "download": seconds(download)}

    def dcp(self):
        from s3torchconnector import S3ClientConfig
        from s3torchconnector.dcp import S3StorageReader, S3StorageWriter

        def state():
            return dict(zip(("model", "optimizer"), dcp_state.get_state_dict(self.model, self.optimizer), strict=True))

        def load():
            dcp.load(loaded := state(), storage_reader=S3StorageReader(path=url, **s3_options))
            dcp_state.set_state_dict(
                self.model, self.optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
            )

        url = f"s3://{BUCKET}/dcp"
        s3_options = {"region": os.environ["AWS_REGION"], "s3client_config": S3ClientConfig(force_path_style=True)}
        writer = S3StorageWriter(path=url, thread_count=2, **s3_options)
        return {
            "save to a URL": seconds(lambda: dcp.save(state(), storage_writer=writer)),
            "load from a URL": seconds(load),
        }

    def ours(self):
        url, opened = f"s3://{BUCKET}/ours", []
        found = {"save to a URL": seconds(lambda: self.accelerator.save_state(url))}
        found["download"] = seconds(lambda: opened.append(open_verified(url, lambda file: True)))
        opened.pop().view.drop_downloads()
        found["load from a URL"] = seconds(lambda: self.accelerator.load_state(url))
        self.empty()
        found["background stall"] = self.mirrored(f"s3://{BUCKET}/run")
        return found | {"upload": common.largest(self.uploads.last)}

    def mirrored(self, remote):
        project = self.accelerator.project_configuration
        project.project_dir, project.automatic_checkpoint_naming = str(self.scratch), True
        ext.configure(remote=remote, async_save=True)
        stall = seconds(self.accelerator.save_state, lambda _: ext.wait_for_saves())
        ext.configure(remote=None, async_save=None)
        project.automatic_checkpoint_naming = False
        return stall


def main(workload, scratch, result, rounds):
    contenders, times = Contenders(workload, scratch), defaultdict(lambda: defaultdict(list))
    turns = {"ours": contenders.ours, "raw": contenders.raw}
    if importlib.util.find_spec("s3torchconnector"):  # It has no build for Python 3.15.
        turns["DCP"] = contenders.dcp
    turns["without remote"] = lambda: {"background stall": contenders.mirrored(None)}
    for turn in range(int(rounds) + 1):
        for name in common.shuffled(list(turns), turn):
            contenders.empty()
            for row, elapsed in turns[name]().items():
                times[row][name] += [elapsed] * bool(turn)
    status = "".join(Path(f"/proc/{each.process.pid}/status").read_text() for each in bucket._Helper.idle)
    peak = common.largest(max(map(int, re.findall(r"VmHWM:\s+(\d+)", status))) / 1024)
    common.report(result, {"seconds": common.medians(times), "helper MiB": peak})


if __name__ == "__main__":
    main(*sys.argv[1:])
