"""Reduces the per-token losses of multi-token prediction (MTP) to one loss."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pytriton_ops.losses.backends import backend_for
from pytriton_ops.losses.backends.interface import arithmetic_dtype
from pytriton_ops.losses.checks import FLOATS, check_number, check_tensor, refuse_second_derivative
from pytriton_ops.losses.mtp.targets import MtpTargets
from pytriton_ops.losses.tracing import operator_when_traced
from pytriton_ops.runtime.backends import check_backend_name


class MtpLoss(NamedTuple):
    """What `mtp_loss` returns. Under context parallelism, both are this rank's share."""

    loss: Tensor
    per_depth: Tensor  # [depth]: each depth's mean, without the factor and without a gradient


def mtp_loss(
    token_losses: Tensor | Sequence[Tensor],
    targets: MtpTargets,
    factor: float = 0.1,
    *,
    per_token: bool = False,
    backend: str | None = None,
) -> MtpLoss:
    """The mean over depths of each depth's mean loss, times `factor`.

        per_depth[d] = sum(token_losses[d] where targets.mask[d]) / max(targets.counts[d], 1)
        loss         = factor / depth * sum_d per_depth[d]

    Both are float32, or float64 for float64 input.

    Args:
        token_losses: [depth, b, s], or one [b, s] tensor per depth. Masked ones may be NaN.
        targets: From `mtp_targets`.
        factor: The loss's coefficient.
        per_token: Multiply `loss` by `targets.main_count`, for a trainer that divides every
            gradient by the step's token count: Megatron's `calculate_per_token_loss`.
        backend: "cuda", "triton" or "torch"; by default the best that serves.
    """
    _check_targets(targets)
    losses = _checked_losses(token_losses, targets.mask)
    check_number("factor", factor)
    check_backend_name(backend)
    main_count = targets.main_count if per_token else None
    loss, per_depth = _MtpLoss.apply(
        targets.mask, targets.counts, main_count, float(factor), backend, *losses
    )
    return MtpLoss(loss, per_depth)


def _check_targets(targets: MtpTargets) -> None:
    if not isinstance(targets, MtpTargets):
        raise TypeError(
            f"targets is of type {type(targets).__name__}; expected what mtp_targets returns"
        )
    mask = targets.mask
    check_tensor("targets.mask", mask, (torch.bool,))
    if mask.dim() != 3 or mask.shape[0] == 0:
        raise ValueError(f"targets.mask has shape {tuple(mask.shape)}; expected (depth, b, s)")
    check_tensor("targets.counts", targets.counts, (torch.int64,), mask.device, mask.shape[:1])
    check_tensor("targets.main_count", targets.main_count, (torch.int64,), mask.device, ())


def _checked_losses(token_losses: Tensor | Sequence[Tensor], mask: Tensor) -> Sequence[Tensor]:
    if isinstance(token_losses, (list, tuple)):
        if len(token_losses) != mask.shape[0]:
            raise ValueError(
                f"token_losses holds {len(token_losses)} tensors; "
                f"expected {mask.shape[0]}, one per depth"
            )
        for depth, losses in enumerate(token_losses):
            dtypes = (token_losses[0].dtype,) if depth else FLOATS
            check_tensor(f"token_losses[{depth}]", losses, dtypes, mask.device, mask.shape[1:])
        return token_losses
    check_tensor("token_losses", token_losses, FLOATS, mask.device, mask.shape)
    assert isinstance(token_losses, Tensor)
    return [token_losses]


class _MtpLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        mask: Tensor,
        counts: Tensor,
        main_count: Tensor | None,
        factor: float,
        backend: str | None,
        *losses: Tensor,
    ) -> tuple[Tensor, Tensor]:
        loss, per_depth = _mtp_forward(list(losses), mask, counts, main_count, factor, backend)
        ctx.save_for_backward(mask, counts, main_count)
        ctx.options = factor, losses[0].dtype, backend
        ctx.is_stacked = losses[0].dim() == 3
        ctx.mark_non_differentiable(per_depth)
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        return loss, per_depth

    @staticmethod
    def backward(ctx: Any, loss_grad: Tensor | None, _: Any) -> Any:
        refuse_second_derivative("mtp_loss")
        if loss_grad is None:
            return (None,) * len(ctx.needs_input_grad)
        mask, counts, main_count = ctx.saved_tensors
        grad = _mtp_backward(loss_grad, mask, counts, main_count, *ctx.options)
        return None, None, None, None, None, *([grad] if ctx.is_stacked else grad.unbind())


def _forward_outputs(losses: list[Tensor], mask: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    dtype = arithmetic_dtype(losses[0].dtype)
    return mask.new_empty((), dtype=dtype), mask.new_empty(mask.shape[0], dtype=dtype)


@operator_when_traced(_forward_outputs)
def _mtp_forward(
    losses: list[Tensor],
    mask: Tensor,
    counts: Tensor,
    main_count: Tensor | None,
    factor: float,
    backend: str | None,
) -> tuple[Tensor, Tensor]:
    return backend_for(backend, mask.device, losses[0].dtype).mtp_forward(
        losses, mask, counts, main_count, factor
    )


def _backward_output(
    _grad: Tensor, mask: Tensor, _counts: Any, _main: Any, _factor: Any, dtype: torch.dtype, *_: Any
) -> Tensor:
    return mask.new_empty(mask.shape, dtype=dtype)


@operator_when_traced(_backward_output)
def _mtp_backward(
    loss_grad: Tensor,
    mask: Tensor,
    counts: Tensor,
    main_count: Tensor | None,
    factor: float,
    dtype: torch.dtype,
    backend: str | None,
) -> Tensor:
    return backend_for(backend, mask.device, dtype).mtp_backward(
        loss_grad, mask, counts, main_count, factor, dtype
    )
