"""What the step log adds to a step on text, images and video, on the rank's device: `WORKLOAD SCRATCH RESULT`."""

import statistics
import sys
import time
from pathlib import Path

import torch

import accelerate_fsdp2_ext as ext

from . import common

ROUNDS = 30
TOKENS = (4, 256)
# Samples, frames, channels, height and width, in fp32. A token is a patch of 16 x 16 pixels, in video of two frames.
PIXEL_SHAPES = {"images": (4, 1, 3, 224, 224), "video": (1, 16, 3, 224, 224)}
PATCH_NUMEL = {"images": 3 * 16 * 16, "video": 2 * 3 * 16 * 16}
ACCELERATOR_BATCH_SCALE = 8


def make_batch(modality, model, device):
    """Return a batch and the function that computes its loss."""
    scale = 1 if device.type == "cpu" else ACCELERATOR_BATCH_SCALE
    if modality == "text":
        tokens = torch.randint(100, (scale * TOKENS[0], TOKENS[1]), device=device)
        batch = {"input_ids": tokens, "labels": tokens, "attention_mask": torch.ones_like(tokens)}
        return batch, lambda: model(**batch).loss
    sample_count, *sample_shape = PIXEL_SHAPES[modality]
    pixels = torch.rand(scale * sample_count, *sample_shape, device=device)
    patches = pixels.view(len(pixels), -1, PATCH_NUMEL[modality])
    projection = torch.rand(PATCH_NUMEL[modality], model.config.hidden_size, device=device)
    labels = torch.randint(100, patches.shape[:2], device=device)
    batch = {"pixel_values": pixels, "labels": labels}
    return batch, lambda: model(inputs_embeds=patches @ projection, labels=labels).loss


def measure_modality(modality, accelerator, model, optimizer):
    batch, compute_loss = make_batch(modality, model, accelerator.device)
    times = {"step": [], "recorded step": [], "call": []}
    for round_index in range(ROUNDS):
        for kind in common.shuffled(["step", "recorded step"], round_index):
            started = time.perf_counter()
            loss = compute_loss()
            accelerator.backward(loss)
            if kind == "recorded step":
                ext.record_step(accelerator, batch, loss)
            optimizer.step()
            optimizer.zero_grad()
            common.settle()
            times[kind].append(time.perf_counter() - started)
        # On an idle device and with its kernels included, so nothing hides a part of the call.
        started = time.perf_counter()
        ext.record_step(accelerator, batch, loss)
        common.settle()
        times["call"].append(time.perf_counter() - started)
    medians = {kind: common.largest(statistics.median(seconds)) for kind, seconds in times.items()}
    return {
        "MiB": sum(tensor.nbytes for tensor in batch.values()) / 2**20,
        **{f"{kind}, ms": 1000 * seconds for kind, seconds in medians.items()},
        "call, % of a step": 100 * medians["call"] / medians["step"],
    }


def main(workload, scratch, result):
    accelerator, model, optimizer = common.trained(workload)
    accelerator.save_state(Path(scratch, "state"))
    modalities = ("text", *PIXEL_SHAPES)
    results = {modality: measure_modality(modality, accelerator, model, optimizer) for modality in modalities}
    common.report(result, results)
    accelerator.end_training()


if __name__ == "__main__":
    main(*sys.argv[1:])
