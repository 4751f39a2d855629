"""Process groups, which an operator takes by name, and the collectives that plans use.

torch gives a destroyed group's name to a later one. So a name is looked up in every call, and a
plan holds a group's size or rank only where that is an argument of its operator.
"""

import torch
import torch.distributed as dist
from torch import Tensor

from pytriton_ops.runtime import torch_private
from pytriton_ops.runtime.checks import refuse_type


def check_group(name: str, group: object) -> None:
    if group is not None and not isinstance(group, dist.ProcessGroup):
        refuse_type(name, group, "a process group that this rank belongs to, or None")


def name_of(group: "dist.ProcessGroup | None") -> str | None:
    """A group of one rank is no group."""
    if group is None or group.size() == 1:
        return None
    name = group.group_name
    if not torch.compiler.is_compiling() and torch_private.group_named(name) is not group:
        raise ValueError("the process group has been destroyed; expected one that is in use")
    return name


def is_fake(group_name: str) -> bool:
    """torch's backend for dry runs, whose collectives move no data."""
    return dist.get_backend(torch_private.group_named(group_name)) == "fake"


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
    name = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
    getattr(dist, name)(gathered, tensor, group=group)  # torch 2.11 has only the deprecated name
    return gathered
