"""The edges of a run: finding its last checkpoint, SIGTERM, and shutting down."""

import os
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist

from ..checkpoint.process import process
from ..fs import layout
from ..fs.paths import PathLike, folders_in, is_folder, local_path
from ..ranks.group import announce_barrier
from ..supervision import is_supervised
from .detect import is_fsdp2_launch, is_sharded_run


def destroy_process_group(original: Callable[..., None], group: "dist.ProcessGroup | None" = None) -> None:
    """Finish pending saves before the default group is destroyed. Destroying a subgroup does not end the run."""
    if group is None or group is dist.group.WORLD:
        process.close()
    original(group)


def end_training(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    from ..training.run import Run

    Run.of(self).close()
    return original(self, *args, **kwargs)


def wait_for_everyone(original: Callable[..., None], self: Any) -> None:
    """Announce the barrier, so that a save under `if accelerator.is_main_process` raises and does not hang."""
    with announce_barrier():
        original(self)


def get_last_checkpoint(original: Any, folder: PathLike) -> str | None:
    """Scripts call this on any ranks and before there is a process group, so it talks to nobody."""
    typed = os.path.expanduser(folder)
    if not (is_sharded_run() or is_fsdp2_launch() or _has_ours(Path(typed).absolute())):
        return original(folder)
    from ..checkpoint.folder import why_incomplete
    from ..fs.view import holds_nothing
    from ..training.disk import history_in

    process.wait_for_commit()
    parent = local_path(folder)
    names = [each.name for each in history_in(parent, layout.TRAINER_PREFIX).newest_first()]
    # With None, the script would start afresh. Resuming a damaged checkpoint says what is wrong with it.
    whole = (name for name in names if not why_incomplete(parent / name))
    newest = next(whole, None) or next((name for name in names if not holds_nothing(parent / name)), None)
    if newest is None:
        return None
    process.last_checkpoints.append(os.path.join(typed, newest))
    return process.last_checkpoints[-1]


def _has_ours(folder: Path) -> bool:
    checkpoints = (name for name in folders_in(folder) if name.startswith(layout.TRAINER_PREFIX))
    return any(is_folder(folder / name / layout.EXTRAS) for name in checkpoints)


def listen_for_sigterm(original: Any, self: Any) -> None:
    """With our handler in place of stock's timer, stock's callback never fires. The training loop saves instead."""
    from ..training import decisions

    if not is_supervised():  # under a parent, a rank listens from its first step to its exit
        self._original_sigterm_handler = decisions.listen()


def start_rank(original: Any, *args: Any, **kwargs: Any) -> None:
    """torchrun may start a shell around each rank, whose death by a SIGTERM to the whole job would end torchrun."""
    handler = signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        original(*args, **kwargs)
    finally:
        signal.signal(signal.SIGTERM, handler)


def unless_stopped(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Around the calls by which all ranks of a plain loop begin to write its final model."""
    process.leave_before_a_final_model()
    return original(*args, **kwargs)
