"""Users' and libraries' functions may have annotations whose types are imported only under `TYPE_CHECKING`."""

import sys
from typing import TYPE_CHECKING

import pytest
import torch
import transformers

import accelerate_fsdp2_ext as ext
from tests.support.runs import assert_trainer_is_exact

if TYPE_CHECKING:
    from pathlib import Path

    from torch import Tensor


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are deferred since Python 3.14")
def test_trainer_resumes_with_unresolvable_annotations(tmp_path):
    class Scheduler(torch.optim.lr_scheduler.StepLR):
        def step(self, epoch: Tensor | None = None):
            super().step(epoch)

    class Subclass(transformers.Trainer):
        def create_scheduler(self, num_training_steps, optimizer=None):
            self.lr_scheduler = Scheduler(self.optimizer, 3)
            return self.lr_scheduler

        def _load_from_checkpoint(self, resume_from_checkpoint: Path, model=None):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def patch_trainer():
        """Replace a method as another library would, before the package wraps it."""
        ext.uninstall()
        original = transformers.Trainer._save_checkpoint

        def save_checkpoint(self, model, trial: Path):
            return original(self, model, trial)

        transformers.Trainer._save_checkpoint = save_checkpoint
        ext.install()
        return {}

    assert_trainer_is_exact(tmp_path, trainer_class=Subclass, trainer=patch_trainer)
