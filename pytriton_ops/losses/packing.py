"""Packed documents, and how context parallelism deals their tokens out to ranks."""

from typing import Literal, NamedTuple

import torch
import torch.distributed as dist

from pytriton_ops.runtime.checks import (
    INDICES,
    check_choice,
    check_info,
    check_integer,
    check_is_local,
)
from pytriton_ops.runtime.groups import check_group
from pytriton_ops.runtime.problem import TensorInfo

CpLayout = Literal["zigzag", "contiguous"]


class Sharding(NamedTuple):
    """Which tokens of a row this rank holds.

    Contiguous: the row is cut into `ranks` runs, and rank r holds run r. Zigzag: each document is
    cut into 2 * ranks chunks, and rank r holds chunks r and 2 * ranks - 1 - r of each.
    """

    length: int  # of this rank's part
    rank: int
    ranks: int
    zigzag: bool

    @property
    def global_length(self) -> int:
        return self.length * self.ranks

    @property
    def granule(self) -> int:
        """Every document boundary is a multiple of this."""
        return 2 * self.ranks if self.zigzag else 1


def sharding_of(length: int, group: dist.ProcessGroup | None, layout: str | None) -> Sharding:
    check_group("cp_group", group)
    if group is not None or layout is not None:
        check_choice("cp_layout", layout, ("zigzag", "contiguous"))
    if group is None or group.size() == 1:
        return Sharding(length, 0, 1, False)
    if layout == "zigzag" and length % 2:
        raise ValueError(f"this rank holds {length} tokens a row; 'zigzag' expects an even number")
    return Sharding(length, group.rank(), group.size(), layout == "zigzag")


def check_cu_seqlens(info: TensorInfo, device: torch.device | None = None) -> None:
    check_info(info, INDICES, device)
    if len(info.shape) != 1 or info.shape[0] < 2:
        raise ValueError(
            f"cu_seqlens has shape {info.shape}; expected (documents + 1,), "
            "for at least one document"
        )


def _check_tensor(cu_seqlens: torch.Tensor) -> None:
    check_is_local("cu_seqlens", cu_seqlens)
    check_cu_seqlens(TensorInfo.of(cu_seqlens, "cu_seqlens"))


def check_boundaries(cu_seqlens: torch.Tensor, sharding: Sharding) -> None:
    """Reads their values, and so synchronises."""
    _check_tensor(cu_seqlens)
    boundaries, total = cu_seqlens.tolist(), sharding.global_length
    for position, value in enumerate(boundaries):
        if position == 0 and value != 0:
            expected = "0"
        elif position > 0 and value < boundaries[position - 1]:
            expected = f"at least {boundaries[position - 1]}, the boundary before it"
        elif value > total:
            expected = f"at most {total}, the tokens of a row over all ranks"
        elif position == len(boundaries) - 1 and value != total:
            expected = f"{total}, the tokens of a row over all ranks, padding included"
        elif value % sharding.granule:
            expected = f"a multiple of {sharding.granule}, for 'zigzag' on {sharding.ranks} ranks"
        else:
            continue
        raise ValueError(f"cu_seqlens[{position}] is {value}; expected {expected}")


def is_malformed(cu_seqlens: torch.Tensor, sharding: Sharding) -> torch.Tensor:
    """The rules of `check_boundaries`, as a boolean that stays on the device."""
    return (
        (cu_seqlens[0] != 0)
        | (cu_seqlens[-1] != sharding.global_length)
        | (cu_seqlens[1:] < cu_seqlens[:-1]).any()
        | (cu_seqlens % sharding.granule != 0).any()
    )


def sequence_ids_from_cu_seqlens(
    cu_seqlens: torch.Tensor,
    num_tokens: int,
    *,
    cp_group: dist.ProcessGroup | None = None,
    cp_layout: CpLayout | None = None,
    check: bool = False,
) -> torch.Tensor:
    """The document of each of this rank's tokens: `sequence_ids` for `router_losses`.

    Args:
        cu_seqlens: The global, padded boundaries, from 0 to the token count of all ranks.
        num_tokens: How many tokens this rank holds.
        cp_group: The context-parallel group. It gives the rank; nothing is sent.
        cp_layout: "zigzag" or "contiguous"; required with a group.
        check: Synchronise, and raise if `cu_seqlens` is malformed. Without it every id is then
            -1, which makes the losses NaN.
    """
    check_integer("num_tokens", num_tokens, 0)
    sharding = sharding_of(num_tokens, cp_group, cp_layout)
    _check_tensor(cu_seqlens)
    if check:
        check_boundaries(cu_seqlens, sharding)

    positions = torch.arange(num_tokens, device=cu_seqlens.device)
    if sharding.zigzag:  # every rank holds an equal part of each document
        positions = positions * sharding.ranks
    else:
        positions = positions + sharding.rank * num_tokens
    ids = torch.searchsorted(cu_seqlens.long().contiguous(), positions, right=True) - 1
    return ids.masked_fill(is_malformed(cu_seqlens, sharding), -1)
