"""The seconds of one save, beside few kept checkpoints and beside many: `WORKLOAD SCRATCH RESULT`."""

import shutil
import statistics
import sys
from pathlib import Path

from . import common

KEPT, ROUNDS = (2, 1000), 15


def main(workload, scratch, result):
    accelerator, _, _ = common.trained(workload)
    config, times = accelerator.project_configuration, {kept: [] for kept in KEPT}
    config.automatic_checkpoint_naming = True

    def save(kept, number):
        config.project_dir, config.total_limit, config.iteration = Path(scratch, str(kept)), kept, number
        return common.seconds(accelerator.save_state)

    for kept in KEPT:
        save(kept, 0)
        folder = Path(scratch, str(kept), "checkpoints")
        for number in range(1, kept) if accelerator.is_main_process else ():
            shutil.copytree(folder / "checkpoint_0", folder / f"checkpoint_{number}")
        save(kept, kept)  # which reads them all, once
    for turn in range(1, ROUNDS + 1):
        for kept in common.shuffled(KEPT, turn):
            times[kept].append(save(kept, kept + turn))
    common.report(result, {kept: statistics.median(each) for kept, each in times.items()})


if __name__ == "__main__":
    main(*sys.argv[1:])
