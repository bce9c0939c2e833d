"""The environment that gives real GPUs to the ranks of a test."""

import torch

REAL_DEVICE = {"TEST_REAL_DEVICE": "1", "CUBLAS_WORKSPACE_CONFIG": ":4096:8"}


def get_rank_environment(rank, world_size, loopback_interface):
    """Return the variables that assign a GPU to `rank`, and that keep NCCL on loopback.

    NCCL rejects two ranks with the same GPU and host. With fewer GPUs than ranks, each rank therefore gets its own host
    ID, and NCCL connects the ranks through sockets.
    """
    environment = {"NCCL_SOCKET_IFNAME": loopback_interface}
    if world_size > torch.cuda.device_count():
        environment |= {"NCCL_HOSTID": f"rank-{rank}", "NCCL_IB_DISABLE": "1"}
        environment |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    return environment
