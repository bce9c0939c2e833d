"""Seconds for each contender to load a full state dict, interleaved: `WORKLOAD SCRATCH RESULT ROUNDS`."""

import sys
import time
from collections import defaultdict

import accelerate.utils
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict

from accelerate_fsdp2_ext.tensors import host

from . import common
from .counting import release_memory

CONTENDERS = ("stock", "ours", "DCP")
# A virtual machine's host may take back pages that stay free this long. Touching one then costs several times as much.
IDLE_SECONDS = 5


def renew_free_pages(model):
    """Touch and free as much as the hungriest contender needs, so that none gets pages that the host has taken back."""
    nbytes = int(1.75 * sum(common.local(each).nbytes for each in model.parameters()))
    host.empty(nbytes).zero_()


def load(name, accelerator, model, source, *, after_idling):
    release_memory()
    if after_idling:
        time.sleep(IDLE_SECONDS)
    else:
        renew_free_pages(model)
    if name == "DCP":
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        return common.seconds(lambda: set_model_state_dict(model, dict(source), options=options))
    with common.running(name):
        return common.seconds(lambda: accelerate.utils.fsdp2_load_full_state_dict(accelerator, model, source))


def main(workload, scratch, result, rounds):
    accelerator = accelerate.Accelerator()
    source = common.llama(workload).state_dict() if accelerator.is_main_process else {}
    times = defaultdict(lambda: defaultdict(list))
    for turn in range(int(rounds)):
        for name in common.shuffled(CONTENDERS, turn):
            for row, after_idling in (("full state dict", False), ("full state dict, after idling", True)):
                model, _ = common.sharded_on_meta(accelerator, workload)
                accelerator.free_memory()
                times[row][name].append(load(name, accelerator, model, source, after_idling=after_idling))
    common.report(result, common.medians(times))


if __name__ == "__main__":
    main(*sys.argv[1:])
