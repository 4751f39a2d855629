"""Transformer Engine. Most of its kernels need only its library, and not its torch binding."""

from typing import Any

import torch
from torch import Tensor

from bench.cases import AUX_COEFF, EPS, TOPK, Z_COEFF, Case
from bench.providers import Unavailable
from bench.providers.fp8 import Quantizing, delayed_state
from bench.providers.implementation import (
    Implementation,
    Outputs,
    require_real_gpu,
    with_output_layer,
)
from peers import te_cross_entropy, te_library, te_losses


def build(_variant: None, case: Case, sm_margin: int) -> Implementation:
    if case.is_cross_entropy:
        if reason := te_cross_entropy.unavailable_reason():
            raise Unavailable(reason)
        loss = with_output_layer(case, te_cross_entropy.CrossEntropy.apply)
        return Implementation(loss, own_host_code=False)
    if not (case.is_norm or case.fp8):
        require_real_gpu()
    if case.operation == "router":
        return _build_router(case)
    if reason := te_library.unavailable_reason():
        raise Unavailable(reason)
    if case.fp8:
        return _build_delayed(case.fp8.copies)
    if case.operation == "balance":
        return Implementation(_Balance.apply, own_host_code=False)
    function = _AddNorm if case.operation == "add" else _Norm
    return Implementation(lambda *inputs: function.apply(*inputs, sm_margin), own_host_code=False)


def layer(_variant: None, hidden: int, dtype: torch.dtype) -> Any:
    return _binding().RMSNorm(hidden, EPS, device="cuda", dtype=dtype)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, sm_margin: int) -> Tensor:
        x = x.contiguous()  # as TE's module does, which keeps the copy for backward
        y, rstd = te_library.rmsnorm_forward(x, weight, EPS)
        ctx.save_for_backward(x, rstd, weight)
        ctx.sm_margin = sm_margin
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        return *te_library.rmsnorm_backward(dy, *ctx.saved_tensors, sm_margin=ctx.sm_margin), None


class _AddNorm(torch.autograd.Function):
    """TE fuses the add into its backward only."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Tensor, weight: Tensor, sm_margin: int) -> Outputs:
        total = x + residual
        return _Norm.forward(ctx, total, weight, sm_margin), total

    @staticmethod
    def backward(ctx: Any, dy: Tensor, dtotal: Tensor) -> Any:
        dx, dweight = te_library.rmsnorm_backward(
            dy, *ctx.saved_tensors, add=dtotal, sm_margin=ctx.sm_margin
        )
        return dx, dx, dweight, None


class _Balance(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, probs: Tensor, counts: Tensor) -> Tensor:
        ctx.rows, experts = probs.shape
        loss, constants = te_losses.moe_aux_loss_forward(
            probs, counts, ctx.rows, experts, TOPK, AUX_COEFF
        )
        ctx.save_for_backward(constants, counts)
        return loss

    @staticmethod
    def backward(ctx: Any, loss_grad: Tensor) -> Any:
        constants, counts = ctx.saved_tensors
        return te_losses.moe_aux_loss_backward(constants, counts, ctx.rows, loss_grad), None


def _build_delayed(copies: int) -> Implementation:
    """TE's binding also launches a reciprocal of the scale, which is left out here."""
    state = delayed_state()

    def quantize(x: Tensor, weight: Tensor) -> Outputs:
        data, scale_inv, _ = te_library.rmsnorm_forward_fp8(x, weight, EPS, **state)
        if copies == 1:
            return data, scale_inv
        return data, scale_inv, te_library.transposed(data), scale_inv

    return Quantizing(quantize, own_host_code=False)


def _build_router(case: Case) -> Implementation:
    """As Megatron-Core runs it with `moe_router_fusion`. TE has no z loss."""
    _binding()
    from transformer_engine.pytorch import router

    def losses(logits: Tensor) -> Outputs:
        chosen, scores = router.fused_compute_score_for_moe_aux_loss(logits, TOPK, "softmax")
        aux = router.fused_moe_aux_loss(scores, chosen.sum(0), *case.shape, TOPK, AUX_COEFF)
        return aux, logits.logsumexp(-1).square().mean() * Z_COEFF

    return Implementation(losses)


def _binding() -> Any:
    try:
        import transformer_engine.pytorch
    except (ImportError, OSError, RuntimeError) as error:
        raise Unavailable(f"TE's torch binding cannot be imported: {error}") from error
    return transformer_engine.pytorch
