"""Lets autograd differentiate a backward half, which is what a second derivative takes."""

from typing import Any

import torch
from torch import Tensor

from pytriton_ops.runtime.autocast import without_autocast

_REASON = "its kernels have no second derivative"


class DifferentiatedInTorch(torch.autograd.Function):
    """Runs an operator as usual. Its derivative, if that is ever needed, is its torch form's."""

    @classmethod
    def of(cls, operator: Any, *arguments: Any) -> tuple[Any, ...]:
        if any(isinstance(each, Tensor) and each.requires_grad for each in arguments):
            return cls.apply(operator, *arguments)
        with torch.no_grad():
            return operator(*arguments)

    @staticmethod
    def forward(ctx: Any, operator: Any, *arguments: Any) -> tuple[Any, ...]:
        kept = operator.without_writes(arguments)
        ctx.save_for_backward(*[each if isinstance(each, Tensor) else None for each in kept])
        ctx.others = [None if isinstance(each, Tensor) else each for each in kept]
        ctx.operator = operator
        ctx.set_materialize_grads(False)
        return operator(*arguments)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        is_needed, goes_higher = ctx.needs_input_grad[1:], torch.is_grad_enabled()
        with torch.enable_grad():
            # Fresh views, since one argument may have been computed from another.
            arguments = [
                other if tensor is None else tensor.view_as(tensor)
                for tensor, other in zip(ctx.saved_tensors, ctx.others, strict=True)
            ]
            results = ctx.operator.in_torch_operators(arguments, _REASON)
        used = [i for i, grad in enumerate(grads) if grad is not None and results[i].requires_grad]
        inputs = [each for each, needed in zip(arguments, is_needed, strict=True) if needed]
        with without_autocast(inputs[0].device):
            found = iter(
                torch.autograd.grad(
                    [results[i] for i in used],
                    inputs,
                    [grads[i] for i in used],
                    create_graph=goes_higher,
                    allow_unused=True,
                )
            )
        return None, *[next(found) if needed else None for needed in is_needed]
