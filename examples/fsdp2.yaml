# One node with one rank. Pass --num_processes for one rank on each GPU. With no GPU, the ranks shard over the CPU.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_processes: 1
mixed_precision: bf16
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_cpu_ram_efficient_loading: true
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: SHARDED_STATE_DICT
