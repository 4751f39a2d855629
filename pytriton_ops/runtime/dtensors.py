"""What an operation needs to run on the local tensors inside DTensors."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pytriton_ops.runtime.problem import dense_strides


def has_dtensor(*tensors: object) -> bool:
    # Importing DTensor takes most of a second, and none can exist before someone has.
    if "torch.distributed.tensor" not in sys.modules:
        return False
    from torch.distributed.tensor import DTensor

    return any(isinstance(tensor, DTensor) for tensor in tensors)


def check_same_mesh(**tensors: Any) -> None:
    """Each is None, or a DTensor on the mesh of the first."""
    first = next(iter(tensors))
    for name, tensor in tensors.items():
        if tensor is None:
            continue
        if not has_dtensor(tensor):
            raise TypeError(f"{name} is a plain tensor; expected a DTensor, as another argument is")
        if tensor.device_mesh != tensors[first].device_mesh:
            raise ValueError(
                f"{name} is on {tensor.device_mesh}; "
                f"expected {first}'s {tensors[first].device_mesh}"
            )


def shard_lengths(length: int, ranks: int) -> list[int]:
    """As `Shard` cuts a dimension."""
    full = (length + ranks - 1) // ranks
    return [max(0, min(full, length - rank * full)) for rank in range(ranks)]


def placed(tensor: Any, placements: Sequence[Any]) -> Any:
    # Even a redistribution that changes nothing would all-reduce a partial gradient.
    if list(tensor.placements) == list(placements):
        return tensor
    return tensor.redistribute(placements=placements)


def to_local(tensor: Any, grad_placements: Sequence[Any] | None = None) -> Tensor:
    if torch.compiler.is_compiling():
        return tensor.to_local(grad_placements=grad_placements)
    return _ToLocal.apply(tensor, grad_placements or tensor.placements)


def from_local(local: Tensor, mesh: Any, placements: Sequence[Any], shape: Sequence[int]) -> Any:
    """For a contiguous tensor. Shards may be uneven, so the global shape cannot be inferred."""
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(
        local, mesh, placements, shape=torch.Size(shape), stride=dense_strides(shape)
    )


class _ToLocal(torch.autograd.Function):
    """`to_local`, which in torch 2.11 gives an uneven shard's gradient wrong global strides."""

    @staticmethod
    def forward(ctx: Any, tensor: Any, grad_placements: Sequence[Any]) -> Tensor:
        ctx.whole = tensor.device_mesh, grad_placements, tensor.shape
        return tensor.to_local().detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return from_local(gradient.contiguous(), *ctx.whole), None
