"""What the tests add to gloo, so that it can stand in for NCCL with every rank on one GPU."""

import warnings
from functools import cache

import torch
import torch.distributed as dist


@cache
def add_coalesced_all_reduce():
    """Megatron-Core sums its gradients with this collective, which gloo has only for the CPU."""
    library = torch.library.Library("c10d", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library.impl("allreduce_coalesced_", _through_the_host, "CUDA")
    return library  # the cache keeps it alive


def share_groups():
    """Megatron makes dozens of groups of the same few ranks, and each has a thread that polls."""
    new_group = cache(dist.new_group)
    dist.new_group = lambda ranks, *_, **__: new_group(tuple(ranks))
    dist.destroy_process_group = lambda group: None


def _through_the_host(tensors, *args, **kwargs):
    copies = [tensor.cpu() for tensor in tensors]
    work = torch.ops.c10d.allreduce_coalesced_(copies, *args, **kwargs)
    dist.Work.unbox(work).wait()
    for tensor, copy in zip(tensors, copies, strict=True):
        tensor.detach().copy_(copy)
    return work
