"""What `riders` does, in a form that the compiler can trace.

A compiled region is a single autograd node, so here one function takes all the carriers.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pytriton_ops.losses.tracing import operator_when_traced


def attach_traced(
    carriers: Sequence[Tensor], loss: Tensor, scale: float | Tensor
) -> Sequence[Tensor]:
    if not isinstance(scale, Tensor):
        scale = torch.full((), scale, dtype=torch.float64, device=loss.device)
    return _Attach.apply(loss, scale, *carriers)


def keep_traced(carriers: Sequence[Tensor], riders: Sequence[Tensor]) -> Sequence[Tensor]:
    return _Keep.apply(len(riders), *riders, *carriers)


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, scale: Tensor, *carriers: Tensor) -> tuple[Tensor, ...]:
        # Not through save_for_backward, which would refuse the changes that both will see.
        ctx.scale, ctx.is_owed = scale, _new_debt(loss)
        ctx.shape, ctx.dtype = loss.shape, loss.dtype
        return tuple(carrier.detach() for carrier in carriers)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        scale = _settle_debt(ctx.is_owed, ctx.scale, list(grads))
        return scale.to(ctx.dtype).expand(ctx.shape), None, *grads


class _Keep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rider_count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.riders = tensors[:rider_count]
        return tuple(carrier.detach() for carrier in tensors[rider_count:])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return None, *[torch.zeros_like(rider) for rider in ctx.riders], *grads


@operator_when_traced(lambda loss: loss.new_empty((), dtype=torch.bool))
def _new_debt(loss: Tensor) -> Tensor:
    """An operator, so that the compiler keeps the flag in memory and does not fold it."""
    return loss.new_ones((), dtype=torch.bool)


# Or the compiler would put it off to the backward pass, and make a new flag for every call of that.
torch.fx.node.has_side_effect(torch.ops.pytriton_ops.new_debt.default)


@operator_when_traced(lambda _, scale, __: scale.new_empty(()))
def _settle_debt(is_owed: Tensor, scale: Tensor, grads: list[Tensor]) -> Tensor:
    """The scale on the first backward call, and 0 on any later one.

    Taking `grads` keeps the compiler from moving this into the forward pass. The write is not
    declared, or the compiler would apply it to a copy; nothing else reads the flag.
    """
    owed = scale.reshape(()).where(is_owed, 0)
    is_owed.data.fill_(False)
    return owed
