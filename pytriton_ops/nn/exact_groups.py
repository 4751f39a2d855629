"""Reads the `over` argument of `finish_exact_weight_grads`."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch.distributed as dist
from torch import nn

Ranks: TypeAlias = "dist.ProcessGroup | dist.DeviceMesh | Sequence[Ranks]"
Over: TypeAlias = "Ranks | Callable[[str, nn.Module], Ranks] | None"


def groups_of(over: Over, name: str, norm: nn.Module) -> list["dist.ProcessGroup"]:
    """The groups of more than one rank that this norm's gradient is summed over."""
    if over is None:
        if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            raise ValueError(
                f"over is None but there are {dist.get_world_size()} ranks; expected the group "
                "of those that saw different rows, or [] to keep the sums local"
            )
        return []
    if callable(over):
        groups = _flattened(over(name, norm), f"over({name!r}, ...)")
    else:
        groups = _flattened(over, "over")
    return [group for group in groups if group.size() > 1]


def _flattened(ranks: object, source: str) -> list["dist.ProcessGroup"]:
    if isinstance(ranks, list | tuple):
        return [group for each in ranks for group in _flattened(each, source)]
    if isinstance(ranks, dist.DeviceMesh):
        return ranks.get_all_groups()
    if isinstance(ranks, dist.ProcessGroup):
        return [ranks]
    raise TypeError(
        f"{source} gives {ranks!r}; expected a process group, a DeviceMesh or a list of them"
    )
