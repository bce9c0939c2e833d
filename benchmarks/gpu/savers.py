"""The contenders' ways to save a checkpoint at the end of a Trainer's step."""

import threading

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

import accelerate_fsdp2_ext as ext


class TrainerSaver:
    """Trainer's own save, with or without the patch."""

    def __init__(self, trainer):
        self.trainer = trainer

    def start_save(self, directory):
        self.directory = directory
        self.trainer.control.should_save = True

    def is_complete(self):
        """A background save gives its directory this name last. If it has failed, this raises its error."""
        if not any(thread.name == "fsdp2-ext-save" for thread in threading.enumerate()):
            ext.wait_for_saves()
        return self.directory.exists()


class DcpSaver:
    """`async_save` with pinned, asynchronous staging. The next optimizer step waits for the staging."""

    def __init__(self, trainer, checkpointer_type):
        self.trainer = trainer
        self.checkpointer_type = checkpointer_type
        self.process_group = dist.new_group(backend="gloo")
        self.response = None
        has_gpu = torch.accelerator.is_available()
        options = StagingOptions(
            use_pinned_memory=has_gpu,
            use_shared_memory=checkpointer_type is AsyncCheckpointerType.PROCESS,
            use_async_staging=True,
            use_non_blocking_copy=has_gpu,
        )
        self.stager = DefaultStager(options)
        # torch 2.11 frees the pinned memory after each save. Later releases reuse it, which is the fair comparison.
        self.stager._state_dict_stager.close = lambda: None
        trainer.optimizer.optimizer.register_step_pre_hook(self.wait_for_staging)

    def start_save(self, directory):
        model_state, optimizer_state = get_state_dict(self.trainer.model, self.trainer.optimizer.optimizer)
        self.response = dcp.async_save(
            {"model": model_state, "optimizer": optimizer_state},
            storage_writer=dcp.FileSystemWriter(directory, thread_count=2),
            planner=dcp.DefaultSavePlanner(enable_plan_caching=True),
            process_group=self.process_group,
            async_checkpointer_type=self.checkpointer_type,
            async_stager=self.stager,
        )

    def wait_for_staging(self, *hook_arguments):
        if self.response is not None:
            self.response.staging_completion.result()

    def is_complete(self):
        upload = self.response.upload_completion
        return upload.done() and upload.result() is not None
