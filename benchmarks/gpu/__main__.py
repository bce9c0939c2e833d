"""Run each contender's jobs in turn: `SIZE SCRATCH RESULT [CONTENDER ...]`."""

import functools
import json
import multiprocessing
import os
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import transformers
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

import accelerate_fsdp2_ext as ext
from tests.support.ranks import FSDP2, become_stock, free_port

from . import jobs
from .savers import DcpSaver, TrainerSaver
from .workload import SIZES, Workload

TIMEOUT_SECONDS = 300


def export_sharded(trainer, directory):
    trainer.save_model(directory)


def export_gathered(trainer, directory):
    """Stock's `save_model` writes nothing under SHARDED_STATE_DICT."""
    trainer.model.save_pretrained(directory, state_dict=trainer.accelerator.get_state_dict(trainer.model))


def run_job(contender, job, *arguments):
    """Set this process up as the only rank, and return the result of `job`."""
    os.environ.update(FSDP2, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    os.environ.update(RANK="0", WORLD_SIZE="1", LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    ext.configure(async_save=contender == "background")
    if contender not in ("foreground", "background"):
        become_stock()
    torch.zeros(1, device=torch.accelerator.current_accelerator(check_available=True))  # Creates the context.
    try:
        return job(*arguments)
    finally:
        for child in multiprocessing.active_children():  # DCP's checkpoint process
            child.kill()


def run_in_process(contender, job, *arguments):
    executor = ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
    try:
        return executor.submit(run_job, contender, job, *arguments).result(TIMEOUT_SECONDS)
    finally:
        for child in multiprocessing.active_children():
            child.kill()
        executor.shutdown()


def list_jobs(workload):
    """Return each contender's jobs with their arguments. Only background saves are repeated, to save time."""
    resume = (jobs.measure_resume, workload)
    contenders = {
        "raw": [(jobs.measure_raw_copies, workload)],
        "background": [(jobs.measure_training, workload, TrainerSaver, 3)],
        "foreground": [(jobs.measure_training, workload, TrainerSaver, 2, export_sharded), resume],
        "stock": [(jobs.measure_training, workload, TrainerSaver, 2, export_gathered), resume],
    }
    for checkpointer_type in AsyncCheckpointerType:
        create_saver = functools.partial(DcpSaver, checkpointer_type=checkpointer_type)
        contenders[f"DCP-{checkpointer_type.value}"] = [(jobs.measure_training, workload, create_saver, 3)]
    return contenders


def main(size, scratch, result, *selected):
    results = {}
    for contender, contender_jobs in list_jobs(Workload(Path(scratch), *SIZES[size])).items():
        if selected and contender not in ("raw", *selected):
            continue
        try:
            job_results = [run_in_process(contender, *job) for job in contender_jobs]
        except Exception:  # The other contenders' results are still of use, and the report names this one.
            traceback.print_exc()
            results[contender] = None
            continue
        results[contender] = {
            name: result for results_by_name in job_results for name, result in results_by_name.items()
        }
        print(contender, json.dumps(results[contender]), file=sys.stderr, flush=True)
    Path(result).write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
