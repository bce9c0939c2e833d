"""Our time and memory on one workload, to set beside a larger one's: `WORKLOAD SCRATCH RESULT`."""

import statistics
import sys
from pathlib import Path

from . import common
from .counting import extra_mib


def main(workload, scratch, result):
    accelerator, model, optimizer = common.trained(workload)
    found = {"tensors": len(list(model.parameters()))}
    found["GiB"] = sum(each.nbytes for each in common.shards(model, optimizer)) * accelerator.num_processes / 2**30
    for name, call in (("save", accelerator.save_state), ("load", accelerator.load_state)):
        folders = [Path(scratch) / str(number) for number in range(3)]
        found[f"{name} MiB"] = common.largest(extra_mib(lambda call=call, folder=folders[0]: call(folder)))
        if name == "load":
            folders = [folders[0]] * 3
        found[f"{name} s"] = statistics.mean(
            common.seconds(lambda call=call, folder=folder: call(folder)) for folder in folders[1:]
        )
    common.report(result, found)


if __name__ == "__main__":
    main(*sys.argv[1:])
