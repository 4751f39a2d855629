"""Which rank of its job this process is. It uses no collective."""

import os

import torch.distributed as dist

_VARIABLES = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK")


def this_rank() -> str:
    """Before there is a process group, and after it, the job's launcher says."""
    if dist.is_available() and dist.is_initialized():
        return str(dist.get_rank())
    return next(filter(None, map(os.environ.get, _VARIABLES)), "0")
