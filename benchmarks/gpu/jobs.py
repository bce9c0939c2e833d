"""The measured jobs. Each runs in a fresh process, as the only rank."""

import contextlib
import functools
import os
import shutil
import statistics

import torch
from transformers import TrainerCallback

from .meters import evict_page_cache, measure, read_clock, read_device_memory

WARMUP_STEPS = 10
BASELINE_STEPS = 5
RAW_BUFFER_BYTES = 2**26


class EndOfJob(Exception):
    pass


class SaveMeter(TrainerCallback):
    """Saves `save_count` times, and measures how much longer the steps take until each checkpoint is complete."""

    def __init__(self, workload, create_saver, save_count):
        self.create_saver = create_saver
        self.save_count = save_count
        self.output_directory = workload.output_directory
        self.start_results = {}
        self.results = {}
        self.schedule = self.run_schedule()
        self.start = contextlib.ExitStack()
        self.start.enter_context(measure(self.start_results))
        self.trainer = workload.build_trainer(self)

    def on_step_begin(self, *arguments, **details):
        self.start.close()

    def on_step_end(self, *arguments, **details):
        if next(self.schedule, "finished") == "finished":
            raise EndOfJob

    def time_step(self, action=lambda: None):
        """Return the seconds for `action` and the next step. Trainer takes one step at each `yield`."""
        started = read_clock()
        action()
        yield
        return read_clock() - started

    def time_steps(self, step_count):
        durations = []
        for _ in range(step_count):
            durations.append((yield from self.time_step()))
        return durations

    def run_schedule(self):
        saver = self.create_saver(self.trainer)
        warmup = yield from self.time_steps(WARMUP_STEPS)
        read_device_memory()
        baseline = yield from self.time_steps(BASELINE_STEPS)
        initial_memory, baseline_peak = read_device_memory()
        self.results["step"] = statistics.median(baseline)
        self.results["warm-up"] = sum(warmup) - len(warmup) * self.results["step"]
        lost_seconds = []
        for _ in range(self.save_count):
            for checkpoint_directory in self.output_directory.glob("checkpoint-*"):
                shutil.rmtree(checkpoint_directory)
            os.sync()
            yield  # The GPU has idled, so the next step is not typical.
            directory = self.output_directory / f"checkpoint-{self.trainer.state.global_step + BASELINE_STEPS}"
            start_save = functools.partial(saver.start_save, directory)
            lost, step_count = yield from self.time_window(start_save, lambda _: saver.is_complete())
            lost_seconds.append(lost)
        final_memory, peak = read_device_memory()
        noise, _ = yield from self.time_window(lambda: None, lambda count: count >= step_count)
        self.results |= {"first save": lost_seconds[0], "later saves": lost_seconds[1:], "noise": abs(noise)}
        self.results |= {"peak MiB": peak - baseline_peak, "kept MiB": final_memory - initial_memory}

    def time_window(self, action, is_complete):
        """Run `action`, and take steps until `is_complete(step_count)` and then one more.

        Return the seconds lost against the median of the steps just before and after, and that step count.
        """
        baseline = yield from self.time_steps(BASELINE_STEPS)
        durations = [(yield from self.time_step(action))]
        while not is_complete(len(durations)):
            durations.append((yield from self.time_step()))
        step_count = len(durations)
        durations.append((yield from self.time_step()))
        baseline += yield from self.time_steps(BASELINE_STEPS)
        return sum(durations) - len(durations) * statistics.median(baseline), step_count


class ResumeMeter(TrainerCallback):
    def on_step_begin(self, *arguments, **details):
        raise EndOfJob


def measure_training(workload, create_saver, save_count, export_model=None):
    """Measure a start, saves and an export. The last checkpoint stays."""
    evict_page_cache(workload.pretrained_directory)
    meter = SaveMeter(workload, create_saver, save_count)
    results = {"start": meter.start_results, "save": meter.results}
    with contextlib.suppress(EndOfJob):
        meter.trainer.train()
    if export_model is not None:
        os.sync()
        with measure(results.setdefault("export", {})):
            export_model(meter.trainer, workload.directory / "export")
            os.sync()
        shutil.rmtree(workload.directory / "export")
    return results


def measure_resume(workload):
    """Measure from `from_pretrained` to the first step, with a cold page cache."""
    evict_page_cache(workload.directory)
    result = {}
    with measure(result), contextlib.suppress(EndOfJob):
        workload.build_trainer(ResumeMeter()).train(resume_from_checkpoint=True)
    return {"resume": result}


def measure_raw_copies(workload):
    """Write the pretrained model, and measure plain copies of as many bytes as each operation must move."""
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    model = workload.build_model(device)
    weight_bytes = sum(parameter.nbytes for parameter in model.parameters())
    model.bfloat16().save_pretrained(workload.pretrained_directory)
    state = torch.randint(256, (3 * weight_bytes,), dtype=torch.uint8, device=device)
    buffer = torch.empty(RAW_BUFFER_BYTES, dtype=torch.uint8, pin_memory=device.type != "cpu")
    path = workload.directory / "raw"
    results = {name: {} for name in ("copy", "save", "resume", "export", "start")}

    def write_file(source):
        with path.open("wb") as stream:
            for chunk in source.split(len(buffer)):
                stream.write(buffer[: len(chunk)].copy_(chunk).numpy().data)
            stream.flush()
            os.fsync(stream.fileno())

    def read_file(destination):
        with path.open("rb") as stream:
            for chunk in destination.split(len(buffer)):
                stream.readinto(buffer[: len(chunk)].numpy().data)
                chunk.copy_(buffer[: len(chunk)])

    with measure(results["copy"]):
        for chunk in state.split(len(buffer)):
            buffer[: len(chunk)].copy_(chunk, non_blocking=True)
    for write_name, write_bytes, read_name, read_bytes in (
        ("save", len(state), "resume", len(state)),
        ("export", weight_bytes, "start", weight_bytes // 2),
    ):
        os.sync()
        with measure(results[write_name]):
            write_file(state[:write_bytes])
        evict_page_cache(workload.directory)
        with measure(results[read_name]):
            read_file(state[:read_bytes])
        path.unlink()
    return {name: {"seconds": result["seconds"]} for name, result in results.items()}
