"""Extra peak RSS in MiB on each rank, ours beside stock's: `WORKLOAD SCRATCH RESULT`."""

import sys
from pathlib import Path

import accelerate.utils
import torch
import torch.distributed as dist
from transformers import LlamaForCausalLM

import accelerate_fsdp2_ext as ext

from . import common
from .counting import extra_mib


def on_each_rank(work):
    dist.barrier()
    peaks = [None] * dist.get_world_size()
    dist.all_gather_object(peaks, extra_mib(work))
    return peaks


def main(workload, scratch, result):
    accelerator, model, optimizer = common.trained(workload)
    folder, rows = Path(scratch), {}
    shard_mib = sum(each.nbytes for each in common.shards(model, optimizer)) / 2**20
    weight_mib = sum(common.local(each).nbytes for each in model.parameters()) / 2**20

    def both(row, work):
        for name in ("ours", "stock"):
            with common.running(name):
                rows.setdefault(row, {})[name] = on_each_rank(lambda name=name: work(name))

    for kind in ("FULL", "SHARDED"):
        plugin = accelerator.state.fsdp_plugin
        plugin.state_dict_config = plugin.optim_state_dict_config = None
        plugin.set_state_dict_type(f"{kind}_STATE_DICT")
        both(f"save_state, {kind}", lambda name, kind=kind: accelerator.save_state(str(folder / name / kind)))
        both(f"load_state, {kind}", lambda name, kind=kind: accelerator.load_state(str(folder / name / kind)))
    ext.configure(async_save=True)
    rows["background save_state"] = {
        "ours": on_each_rank(lambda: (accelerator.save_state(folder / "a"), ext.wait_for_saves()))
    }
    rows["save_sharded_model, 50MB files"] = {
        "ours": on_each_rank(lambda: ext.save_sharded_model(model, folder / "model", "50MB"))
    }

    source = common.llama(workload).state_dict() if accelerator.is_main_process else {}
    empty = {name: common.sharded_on_meta(accelerator, workload)[0] for name in ("ours", "stock")}
    both(
        "fsdp2_load_full_state_dict into meta",
        lambda name: accelerate.utils.fsdp2_load_full_state_dict(accelerator, empty[name], source),
    )

    def from_files(name):
        if name == "ours":
            ext.load_sharded_model(common.sharded_on_meta(accelerator, workload)[0], folder / "model")
        else:
            whole = LlamaForCausalLM.from_pretrained(folder / "model")
            accelerator.prepare(whole, torch.optim.AdamW(whole.parameters()))

    both("load_sharded_model; from_pretrained and prepare", from_files)
    common.report(result, {"shards": shard_mib, "weights": weight_mib, "rows": rows})


if __name__ == "__main__":
    main(*sys.argv[1:])
