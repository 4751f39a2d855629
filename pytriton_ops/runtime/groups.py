"""Process groups, which an operator takes by name, and the collectives that plans use."""

import torch.distributed as dist
from torch import Tensor

from pytriton_ops.runtime import torch_private
from pytriton_ops.runtime.checks import refuse_type


def check_group(name: str, group: object) -> None:
    if group is not None and not isinstance(group, dist.ProcessGroup):
        refuse_type(name, group, "a process group that this rank belongs to, or None")


def name_of(group: "dist.ProcessGroup | None") -> str | None:
    """A group of one rank is no group."""
    return None if group is None or group.size() == 1 else group.group_name


def size_of(group_name: str) -> int:
    return torch_private.group_named(group_name).size()


def rank_in(group_name: str) -> int:
    return torch_private.group_named(group_name).rank()


def all_reduce(tensor: Tensor, group_name: str) -> Tensor:
    """Sums in place."""
    dist.all_reduce(tensor, group=torch_private.group_named(group_name))
    return tensor


def all_reduce_max(tensor: Tensor, group_name: str) -> Tensor:
    """Takes the maximum in place."""
    dist.all_reduce(tensor, dist.ReduceOp.MAX, torch_private.group_named(group_name))
    return tensor


def all_gather(tensor: Tensor, group_name: str) -> Tensor:
    """The ranks' tensors, joined along the first dimension."""
    group = torch_private.group_named(group_name)
    gathered = tensor.new_empty(group.size() * tensor.shape[0], *tensor.shape[1:])
    dist.all_gather_into_tensor(gathered, tensor, group=group)
    return gathered
