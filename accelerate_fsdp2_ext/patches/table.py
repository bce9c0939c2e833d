"""Everything upstream that is wrapped or relied on."""

from collections.abc import Callable
from dataclasses import dataclass

from .detect import (
    always,
    has_fsdp_arguments,
    is_fsdp2_launch,
    is_fsdp2_plugin,
    is_fsdp2_run,
    is_given_fsdp2,
    is_sharded_or_checked,
    is_sharded_run,
    is_tensor_parallel_on_host,
    loads_on_first_rank,
    may_ask_for_fsdp2,
    may_build_native,
    may_load_base_model,
    may_shard_later,
    may_shield_ranks,
    may_train_sharded,
    prepares_sharded,
    prepares_sharded_or_in_vain,
    reads_late,
    saves_sharded_model,
    trains_sharded,
    trains_sharded_or_checked,
)


@dataclass(frozen=True)
class Patch:
    """An upstream function, the parameters that we count on, and what runs in its place.

    The adapter is `module.function` in this package. It gets the function that it replaces, then `self`, and the other
    arguments by name. It runs when `when` holds for those. A patch with no adapter is only checked.
    """

    module: str
    name: str
    parameters: str
    adapter: str | None = None
    when: Callable[..., bool] = is_sharded_run
    # Keyword arguments that the adapter adds to the signature.
    adds: tuple[tuple[str, object], ...] = ()
    # A run goes on without it, and the code that uses it looks whether it is there.
    optional: bool = False


@dataclass(frozen=True)
class Names:
    """Attributes of a class or its instances, or with no `owner`, of the module itself."""

    module: str
    owner: str
    names: str
    # Before this release of their library, they need not be there.
    since: str = ""
    optional: bool = False


_FSDP, _ACCELERATOR, _DATA = "accelerate.utils.fsdp_utils", "accelerate.accelerator", "accelerate.data_loader"
_STATE, _TRAINER, _MODELS = "accelerate.checkpointing", "transformers.trainer", "transformers.modeling_utils"
_ELASTIC = "torch.distributed.elastic.multiprocessing.subprocess_handler"

# Modules that bind upstream's functions by name, where another library may have put its own.
BINDERS = (_FSDP, "accelerate.utils", _ACCELERATOR, "accelerate", _TRAINER, "trl.models")

# fmt: off
# Keyed by the module after whose import they are patched.
PATCHES: dict[str, tuple[Patch, ...]] = {
    "torch.distributed": (
        Patch("torch.distributed", "destroy_process_group", "group", "lifecycle.destroy_process_group", always),
    ),
    _ELASTIC: (
        Patch(_ELASTIC, "SubprocessHandler.__init__", "", "lifecycle.start_rank", may_shield_ranks),
    ),
    "torch.nn.modules.module": (
        Patch("torch.nn.modules.module", "Module.load_state_dict", "state_dict", "pretrained.load_state_dict", may_load_base_model),
    ),
    "accelerate": (
        Patch("accelerate.state", "PartialState.__init__", "cpu", "cpu_ranks.partial_state_init", is_fsdp2_launch),
        Patch("accelerate.state", "AcceleratorState.__init__", "cpu fsdp_plugin", "cpu_ranks.accelerator_state_init", is_given_fsdp2),
        Patch("accelerate.parallelism_config", "ParallelismConfig._validate_accelerator", "accelerator", "cpu_ranks.validate_parallelism", is_tensor_parallel_on_host),
        Patch(_FSDP, "fsdp2_load_full_state_dict", "accelerator model full_sd", "accelerate.prepare.load_full_state_dict", always, (("cpu_offload", False), ("strict", True))),
        Patch(_FSDP, "fsdp2_prepare_model", "accelerator model", "accelerate.prepare.prepare_model", is_fsdp2_run),
        Patch(_FSDP, "fsdp2_apply_ac", "accelerator model", "accelerate.prepare.apply_activation_checkpointing", is_fsdp2_run),
        Patch(_FSDP, "get_parameters_from_modules", "modules model device"),
        Patch(_FSDP, "save_fsdp_model", "fsdp_plugin accelerator model output_dir model_index adapter_only", "accelerate.parts.save_model", is_fsdp2_plugin),
        Patch(_FSDP, "load_fsdp_model", "fsdp_plugin accelerator model input_dir model_index adapter_only", "accelerate.parts.load_model", is_fsdp2_plugin),
        Patch(_FSDP, "save_fsdp_optimizer", "fsdp_plugin accelerator optimizer model output_dir optimizer_index", "accelerate.parts.save_optimizer", is_fsdp2_plugin),
        Patch(_FSDP, "load_fsdp_optimizer", "fsdp_plugin accelerator optimizer model input_dir optimizer_index", "accelerate.parts.load_optimizer", is_fsdp2_plugin),
        Patch(_STATE, "save_accelerator_state", "output_dir schedulers dataloaders process_index scaler", "accelerate.state.save_small_files"),
        Patch(_STATE, "save_custom_state", "obj path index", "accelerate.registered.save_custom_state"),
        Patch(_STATE, "load_custom_state", "obj path index", "accelerate.registered.load_custom_state"),
        Patch(_ACCELERATOR, "Accelerator.prepare", "args", "accelerate.prepare.prepare", prepares_sharded_or_in_vain),
        Patch(_ACCELERATOR, "Accelerator.prepare_model", "model device_placement evaluation_mode", "accelerate.prepare.prepare_one", prepares_sharded),
        Patch(_ACCELERATOR, "Accelerator._prepare_fsdp2", "args", "accelerate.prepare.prepare_all"),
        Patch(_ACCELERATOR, "Accelerator.save_state", "output_dir", "accelerate.state.save_state"),
        Patch(_ACCELERATOR, "Accelerator.load_state", "input_dir", "accelerate.state.load_state"),
        Patch(_ACCELERATOR, "Accelerator.backward", "loss", "accelerate.steps.backward", is_sharded_or_checked),
        Patch(_ACCELERATOR, "Accelerator.prepare_optimizer", "optimizer", "accelerate.state.note_hyperparameters"),
        Patch(_ACCELERATOR, "Accelerator.prepare_scheduler", "scheduler", "accelerate.state.note_hyperparameters"),
        Patch(_ACCELERATOR, "Accelerator.register_for_checkpointing", "objects", "accelerate.state.note_hyperparameters"),
        Patch(_ACCELERATOR, "Accelerator.get_state_dict", "model", "lifecycle.unless_stopped"),
        Patch(_ACCELERATOR, "Accelerator.save_model", "model", "lifecycle.unless_stopped"),
        Patch(_ACCELERATOR, "Accelerator.end_training", "", "lifecycle.end_training"),
        Patch("accelerate.state", "PartialState.wait_for_everyone", "", "lifecycle.wait_for_everyone"),
        Patch("accelerate.optimizer", "AcceleratedOptimizer.step", "", "accelerate.steps.step"),
        Patch(_DATA, "prepare_data_loader", "dataloader split_batches use_stateful_dataloader torch_device_mesh", "accelerate.loaders.prepare"),
        Patch(_DATA, "skip_first_batches", "dataloader num_batches", "accelerate.loaders.skip_first_batches"),
        Patch(_DATA, "DataLoaderShard.__iter__", "", "accelerate.loaders.iterate"),
        Patch(_DATA, "DataLoaderDispatcher.__iter__", "", "accelerate.loaders.iterate"),
    ),
    "transformers.training_args": (
        Patch("transformers.training_args", "TrainingArguments.__post_init__", "", "cpu_ranks.training_arguments_init", may_ask_for_fsdp2),
        Patch("transformers.training_args", "TrainingArguments._process_fsdp_args", "", "pretrained.announce_fsdp2", has_fsdp_arguments),
    ),
    _MODELS: (
        Patch(_MODELS, "PreTrainedModel._load_pretrained_model", "", "pretrained.load_weights", may_shard_later, optional=True),
        Patch(_MODELS, "PreTrainedModel.save_pretrained", "save_directory is_main_process state_dict", "save_pretrained.save_model", saves_sharded_model),
        Patch(_MODELS, "PreTrainedModel._move_missing_keys_from_meta_to_device", "", "pretrained.move_missing_keys", loads_on_first_rank, optional=True),
        Patch(_MODELS, "PreTrainedModel._initialize_missing_keys", "", "pretrained.initialize_missing_keys", loads_on_first_rank, optional=True),
    ),
    "transformers.trainer_utils": (
        Patch("transformers.trainer_utils", "get_last_checkpoint", "folder", "lifecycle.get_last_checkpoint", always),
    ),
    "transformers.trainer_jit_checkpoint": (
        Patch("transformers.trainer_jit_checkpoint", "CheckpointManager.setup_signal_handler", "", "lifecycle.listen_for_sigterm"),
    ),
    "trl.models.utils": (
        Patch("trl.models.utils", "prepare_fsdp", "model accelerator", "accelerate.prepare.prepare_trl_model", is_fsdp2_run),
    ),
    "trl.trainer.callbacks": (
        Patch("trl.trainer.callbacks", "SyncRefModelCallback.sync_target_model", "model target_model", "trl.sync_reference_model", is_fsdp2_run, optional=True),
    ),
    "diffusers.models.modeling_utils": (
        Patch("diffusers.models.modeling_utils", "ModelMixin.save_pretrained", "save_directory", "save_pretrained.save_model", saves_sharded_model, optional=True),
    ),
    "peft": (
        Patch("peft.peft_model", "PeftModel.save_pretrained", "save_directory is_main_process", "save_pretrained.save_adapter", is_fsdp2_run),
        Patch("peft.utils.save_and_load", "set_peft_model_state_dict", "model peft_model_state_dict", "peft.set_state_dict", always),
        Patch("peft.tuners.tuners_utils", "BaseTuner.merge_adapter", "", "peft.merge"),
        Patch("peft.tuners.tuners_utils", "BaseTuner.unmerge_adapter", "", "peft.merge"),
    ),
    _TRAINER: (
        Patch(_TRAINER, "Trainer.__init__", "model model_init", "native.build_trainer", may_build_native),
        Patch(_TRAINER, "Trainer._load_best_model", "", "trainer.load.load_best_model", trains_sharded),
        Patch(_TRAINER, "Trainer.create_accelerator_and_postprocess", "", "trainer.save.create_accelerator", may_train_sharded),
        Patch(_TRAINER, "Trainer._save_checkpoint", "model trial", "trainer.save.save_checkpoint", trains_sharded),
        Patch(_TRAINER, "Trainer.save_model", "output_dir _internal_call", "trainer.save.save_model", trains_sharded),
        Patch(_TRAINER, "Trainer.train", "resume_from_checkpoint", "trainer.loop.train", trains_sharded_or_checked),
        Patch(_TRAINER, "Trainer.set_initial_training_values", "args dataloader", "trainer.loop.set_initial_training_values", trains_sharded),
        Patch(_TRAINER, "Trainer._init_training_state", "max_steps num_update_steps_per_epoch num_train_epochs", "trainer.loop.init_training_state", trains_sharded),
        Patch(_TRAINER, "Trainer._prepare_for_training", "max_steps train_dataloader resume_from_checkpoint", "pretrained.prepare_for_training", reads_late),
        Patch(_TRAINER, "Trainer._run_epoch", "epoch train_dataloader steps_in_epoch steps_trained_in_current_epoch", "trainer.loop.run_epoch", trains_sharded),
        Patch(_TRAINER, "Trainer._maybe_log_save_evaluate", "tr_loss grad_norm model trial learning_rate", "trainer.loop.log_save_evaluate", trains_sharded),
        Patch(_TRAINER, "Trainer._finalize_training", "", "trainer.loop.finalize", trains_sharded),
        Patch(_TRAINER, "Trainer._get_dataloader", "dataloader_key", "trainer.loop.get_dataloader", trains_sharded),
        Patch(_TRAINER, "Trainer._load_from_checkpoint", "resume_from_checkpoint model", "trainer.load.load_model", trains_sharded),
        Patch(_TRAINER, "Trainer._load_optimizer_and_scheduler", "checkpoint", "trainer.load.load_optimizer_and_scheduler", trains_sharded),
        Patch(_TRAINER, "Trainer._load_scaler", "checkpoint", "trainer.load.load_scaler", trains_sharded),
        Patch(_TRAINER, "Trainer._load_rng_state", "checkpoint", "trainer.load.load_rng_state", trains_sharded),
        Patch(_TRAINER, "Trainer._get_output_dir", "trial"),
        Patch(_TRAINER, "Trainer._push_from_checkpoint", "checkpoint_folder"),
        Patch(_TRAINER, "Trainer._save", "output_dir state_dict"),
        Patch(_TRAINER, "sort_checkpoints", "output_dir"),
    ),
}

# Every name that `swaps.swapped` replaces for the length of one call, keyed like the patches. `make lint` holds the
# list complete.
SWAPS: dict[str, tuple[Names, ...]] = {
    "accelerate": (
        Names("multiprocessing.forkserver", "", "connect_to_new_process"),
        Names("torch.distributed.fsdp", "", "fully_shard"),
        Names("torch.nn", "Module", "_parameters _buffers _call_impl _compiled_call_impl"),
        Names("torch.utils.data", "DataLoader", "collate_fn worker_init_fn generator sampler batch_sampler"),
        Names("torch.utils.data", "RandomSampler", "generator"),
        Names(_DATA, "IterableDatasetShard", "dataset"),
        Names(_ACCELERATOR, "Accelerator", "_models _optimizers _schedulers _dataloaders _custom_objects scaler multi_device _get_named_parameters"),
        Names("accelerate.optimizer", "AcceleratedOptimizer", "step _is_overflow"),
        Names("accelerate.state", "AcceleratorState", "distributed_type fsdp_plugin"),
        Names("torch.optim.lr_scheduler", "LRScheduler", "load_state_dict"),
        Names("accelerate.utils", "FullyShardedDataParallelPlugin", "cpu_ram_efficient_loading"),
        Names("accelerate.utils", "ProjectConfiguration", "automatic_checkpoint_naming iteration"),
        Names(_DATA, "DataLoaderAdapter", "base_dataloader"),
        Names(_DATA, "DataLoaderDispatcher", "slice_fn"),
    ),
    _MODELS: (
        Names(_MODELS, "", "is_local_dist_rank_0", optional=True),
        Names(_MODELS, "PreTrainedModel", "get_input_embeddings"),
    ),
    "peft": (
        Names("peft.config", "PeftConfig", "base_model_name_or_path"),
    ),
    "torchdata.stateful_dataloader": (
        Names("torchdata.stateful_dataloader", "StatefulDataLoader", "state_dict"),
    ),
    _TRAINER: (
        Names(_TRAINER, "", "sort_checkpoints rotate_checkpoints"),
        Names(_TRAINER, "Trainer", "model create_optimizer save_model store_flos log _get_output_dir _push_from_checkpoint"),
        Names(_TRAINER, "Trainer", "is_fsdp_enabled _validate_args _load_from_checkpoint _load_optimizer_and_scheduler"),
        Names(_TRAINER, "Trainer", "training_step floating_point_ops _clip_grad_norm _get_grad_norm _track_num_input_tokens"),
        Names(_TRAINER, "CallbackHandler", "on_init_end on_train_begin"),
        Names(_TRAINER, "TrainerState", "load_from_json best_model_checkpoint"),
        Names(_TRAINER, "TrainingArguments", "save_only_model save_on_each_node eval_on_start __reduce_ex__"),
    ),
}

# Every private name that is only read or called, besides those above. `make lint` holds this list complete too.
READS: dict[str, tuple[Names, ...]] = {
    "accelerate": (
        Names("torch.optim.lr_scheduler", "SequentialLR", "_schedulers _last_lr _step_count"),
        Names("accelerate.state", "AcceleratorState", "_shared_state _mixed_precision"),
        Names(_ACCELERATOR, "Accelerator", "_save_model_state_pre_hook _load_model_state_pre_hook"),
        Names(_DATA, "DataLoaderDispatcher", "_drop_last"),
    ),
    "datasets.iterable_dataset": (
        Names("datasets.iterable_dataset", "IterableDataset", "_ex_iterable"),
    ),
    _MODELS: (
        Names(_MODELS, "PreTrainedModel", "_auto_class _hf_peft_config_loaded _init_weights"),
        Names(_MODELS, "PreTrainedModel", "_keys_to_ignore_on_save _keys_to_ignore_on_load_unexpected"),
        Names(_MODELS, "PreTrainedModel", "is_distributed_loading_by_transformers _mesh_manager", since="5.19"),
        Names(_MODELS, "PreTrainedModel", "_is_hf_initialized _weight_conversions", optional=True),
        Names(_MODELS, "PreTrainedConfig", "_name_or_path"),
    ),
    _TRAINER: (
        Names(_TRAINER, "Trainer", "_tr_loss _total_loss_scalar _globalstep_last_logged _eval_dataloaders"),
        Names(_TRAINER, "Trainer", "_save_optimizer_and_scheduler _save_scaler _save_rng_state"),
        Names(_TRAINER, "Trainer", "_initial_global_step", since="5.19"),
        Names(_TRAINER, "TrainingArguments", "_setup_devices"),
    ),
    "huggingface_hub.hub_mixin": (
        Names("huggingface_hub.hub_mixin", "ModelHubMixin", "_hub_mixin_config"),
    ),
    "trl.trainer.sft_trainer": (
        Names("trl.trainer.sft_trainer", "SFTTrainer", "_metrics _total_train_tokens"),
    ),
    "trl.trainer.grpo_trainer": (
        Names("trl.trainer.grpo_trainer", "GRPOTrainer", "_metrics _step _buffered_inputs"),
        Names("trl.trainer.grpo_trainer", "GRPOTrainer", "_last_world_entropy", since="1.9"),
    ),
}

# A method that another library replaces after our import is wrapped again. These are not, since our adapter would
# either never call the replacement, or run twice. The run is told if a call does not reach ours.
LOST_WITHOUT = {
    **dict.fromkeys(("fsdp2_prepare_model", "fsdp2_load_full_state_dict", "prepare_fsdp"), "our shard-wise first load of the weights, which has no bearing on checkpoints"),
    **dict.fromkeys(("save_fsdp_model", "save_fsdp_optimizer", "save_accelerator_state", "save_custom_state"), "checksums and background saves for what that function writes"),
    **dict.fromkeys(("load_fsdp_model", "load_fsdp_optimizer", "load_custom_state", "Trainer._load_from_checkpoint"), "an exact resume of what that function reads"),
    **dict.fromkeys(("prepare_data_loader", "skip_first_batches"), "an exact position in the data"),
    **dict.fromkeys(("Accelerator.save_state", "Accelerator.load_state"), "atomic checkpoints and an exact resume"),
    **dict.fromkeys(("Trainer.train", "Trainer._save_checkpoint"), "atomic checkpoints and an exact resume"),
    "fsdp2_apply_ac": "the right gradients of dropout under activation checkpointing",
    "Trainer.save_model": "a final model that is written shard by shard, and whole or not at all",
    "get_last_checkpoint": "the passing over of unfinished checkpoints, unless FSDP2_EXT_AUTO_RESUME=1 is set",
    "set_peft_model_state_dict": "the carrying over of base weights that came with a loaded adapter",
    "destroy_process_group": "a wait for the last background save, unless it calls wait_for_saves()",
}
# fmt: on

# Of those, the methods that are wrapped again if their replacement does not refer to ours. One that does may change
# the checkpoint's directory first, so ours must stay inside it.
WRAPPED_UNLESS_CALLED = ("Trainer.train", "Trainer._save_checkpoint")

# The attributes by which transformers' integrations know whether to log checkpoints. Without one, they are taken to.
LOGS_CHECKPOINTS = ("_log_model", "_log_artifacts", "_should_upload_checkpoint", "sync_checkpoints")

# The attributes of TRL's trainers that a checkpoint carries. TRL is optional, so they are looked for on each trainer.
TRL_COUNTERS = ("_total_train_tokens", "entropy_coef", "_last_world_entropy")
TRL_METRICS = "_metrics"
TRL_ROLLOUTS = ("_step", "_buffered_inputs")
