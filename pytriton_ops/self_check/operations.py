"""The table of what is checked. Together, its entries launch every kernel."""

from functools import partial
from typing import get_args

import torch
from torch import Tensor

import pytriton_ops as ops
from pytriton_ops.norm.quantized.problem import Scaling, why_no_fp8
from pytriton_ops.self_check import fp8
from pytriton_ops.self_check.comparison import Inputs, Operation, Results

_EPS, _TOPK, _SEQUENCES, _MTP_DEPTH = 1e-5, 8, 3, 2
_GROUP_SIZE = 128


def _leaf(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(shape).to(dtype).requires_grad_()


# The norm.


def _norm_inputs(rows: int, hidden: int, dtype: torch.dtype) -> Inputs:
    return {"x": _leaf(rows, hidden, dtype=dtype), "weight": _leaf(hidden, dtype=dtype)}


def _norm(backend: str, x: Tensor, weight: Tensor) -> Results:
    return {"y": ops.rms_norm(x, weight, _EPS, backend=backend)}


def _norm_definition(x: Tensor, weight: Tensor) -> Results:
    return {"y": x * (x.square().mean(-1, keepdim=True) + _EPS).rsqrt() * weight}


def _norm_in_te(x: Tensor, weight: Tensor) -> Results:
    from transformer_engine.pytorch import RMSNorm

    norm = RMSNorm(len(weight), _EPS, device=x.device, dtype=x.dtype)
    norm.weight = weight
    return {"y": norm(x)}


def _add_inputs() -> Inputs:
    return _norm_inputs(40, 5120, torch.bfloat16) | {"residual": _leaf(40, 5120)}


def _add(backend: str, x: Tensor, residual: Tensor, weight: Tensor) -> Results:
    y, stream = ops.add_rms_norm(
        x, residual, weight, _EPS, residual_dtype=torch.float32, backend=backend
    )
    return {"y": y, "sum": stream}


def _add_definition(x: Tensor, residual: Tensor, weight: Tensor) -> Results:
    return _norm_definition(x + residual, weight) | {"sum": x + residual}


def _gated_inputs(tokens: int, width: int) -> Inputs:
    gate = _leaf(tokens, width, dtype=torch.bfloat16)
    return _norm_inputs(tokens, width, torch.bfloat16) | {"gate": gate}


def _gated(backend: str, x: Tensor, gate: Tensor, weight: Tensor) -> Results:
    return {"y": ops.gated_rms_norm(x, gate, weight, _EPS, backend=backend)}


def _gated_definition(x: Tensor, gate: Tensor, weight: Tensor) -> Results:
    return {"y": _norm_definition(x, weight)["y"] * torch.nn.functional.silu(gate)}


def _grouped(backend: str, x: Tensor, gate: Tensor, weight: Tensor) -> Results:
    y = ops.gated_rms_norm(
        x, gate, weight, _EPS, gate_first=True, group_size=_GROUP_SIZE, backend=backend
    )
    return {"y": y}


def _grouped_definition(x: Tensor, gate: Tensor, weight: Tensor) -> Results:
    groups = (x * torch.nn.functional.silu(gate)).unflatten(1, (-1, _GROUP_SIZE))
    return {"y": _norm_definition(groups, weight.view(-1, _GROUP_SIZE))["y"].flatten(1)}


def _exact_inputs() -> Inputs:
    dy, x = torch.randn(2, 300, 512).bfloat16()
    return {"dy": dy, "x": x, "weight": torch.randn(512).bfloat16()}


def _exact(backend: str, dy: Tensor, x: Tensor, weight: Tensor) -> Results:
    exact_sum = ops.ExactSum(len(weight), device=x.device)
    _, rstd = ops.rms_norm_forward(x, weight, _EPS, backend=backend)
    dx, _ = ops.rms_norm_backward(dy, x, rstd, weight, weight_grad_into=exact_sum, backend=backend)
    return {"dx": dx, "dweight": exact_sum.value()}


def _exact_definition(dy: Tensor, x: Tensor, weight: Tensor) -> Results:
    leaves = x.clone().requires_grad_(), weight.clone().requires_grad_()
    dx, dweight = torch.autograd.grad(_norm_definition(*leaves)["y"], leaves, dy)
    return {"dx": dx, "dweight": dweight}


# The router's losses, with coefficients of 1.


def _router_inputs() -> Inputs:
    favour = torch.randn(256)  # a balanced router would have no gradient
    return {"logits": (torch.randn(200, 256) + favour).requires_grad_()}


def _router(backend: str, logits: Tensor) -> Results:
    aux, z, counts = ops.router_losses(logits, _TOPK, aux_coeff=1, z_coeff=1, backend=backend)
    # z is scaled down, or its gradient would hide that of aux.
    return {"aux": aux, "z": z / 64, "counts": counts}


def _router_definition(logits: Tensor) -> Results:
    counts = logits.topk(_TOPK).indices.flatten().bincount(minlength=logits.shape[1])
    aux = _balance_definition(logits.softmax(1), counts)["aux"]
    return {"aux": aux, "z": logits.logsumexp(1).square().mean() / 64, "counts": counts}


def _router_in_te(logits: Tensor) -> Results:
    """TE has no z loss."""
    from transformer_engine.pytorch.router import fused_compute_score_for_moe_aux_loss

    is_chosen, scores = fused_compute_score_for_moe_aux_loss(logits, _TOPK, "softmax")
    aux = _balance_in_te(scores, is_chosen.sum(0))["aux"]
    return {"aux": aux, "z": logits.logsumexp(1).square().mean() / 64, "counts": is_chosen.sum(0)}


def _sequence_inputs() -> Inputs:
    return _router_inputs() | {"ids": torch.randint(_SEQUENCES, (200,))}


def _by_sequence(backend: str, logits: Tensor, ids: Tensor) -> Results:
    aux, _, counts = ops.router_losses(
        logits, _TOPK, aux_coeff=1, sequence_ids=ids, num_sequences=_SEQUENCES, backend=backend
    )
    return {"aux": aux, "counts": counts}


def _by_sequence_definition(logits: Tensor, ids: Tensor) -> Results:
    each = [_router_definition(logits[ids == sequence]) for sequence in range(_SEQUENCES)]
    aux, counts = (torch.stack([results[name] for results in each]) for name in ("aux", "counts"))
    return {"aux": aux.mean(), "counts": counts}


def _balance_inputs() -> Inputs:
    probs = torch.randn(200, 64).softmax(1).requires_grad_()
    return {"probs": probs, "counts": torch.randint(50, (64,))}


def _balance(backend: str, probs: Tensor, counts: Tensor) -> Results:
    tokens, experts = probs.shape
    aux = ops.fused_moe_aux_loss(probs, counts, tokens, experts, _TOPK, 1.0, backend=backend)
    return {"aux": aux}


def _balance_definition(probs: Tensor, counts: Tensor) -> Results:
    tokens, experts = probs.shape
    return {"aux": experts / (_TOPK * tokens**2) * (probs.sum(0) * counts).sum()}


def _balance_in_te(probs: Tensor, counts: Tensor) -> Results:
    from transformer_engine.pytorch.router import fused_moe_aux_loss

    return {"aux": fused_moe_aux_loss(probs, counts, *probs.shape, _TOPK, 1.0)}


# Multi-token prediction.


def _mtp_inputs() -> Inputs:
    losses = torch.rand(_MTP_DEPTH, 2, 500).requires_grad_()
    labels, mask = torch.randint(50_000, (2, 500)), torch.rand(2, 500) < 0.8
    return {"losses": losses, "labels": labels, "mask": mask}


def _mtp(backend: str, losses: Tensor, labels: Tensor, mask: Tensor) -> Results:
    targets = ops.mtp_targets(labels, mask, _MTP_DEPTH, backend=backend)
    loss = ops.mtp_loss(losses, targets, 1.0, backend=backend).loss
    return {"loss": loss, "labels": targets.labels, "mask": targets.mask}


def _mtp_definition(losses: Tensor, labels: Tensor, mask: Tensor) -> Results:
    def shifted(rows: Tensor) -> Tensor:
        depths = range(1, _MTP_DEPTH + 1)
        return torch.stack([torch.nn.functional.pad(rows[:, d:], (0, d)) for d in depths])

    masks = shifted(mask)
    loss = ((losses * masks).sum((1, 2)) / masks.sum((1, 2))).mean()
    return {"loss": loss, "labels": shifted(labels), "mask": masks}


# The cross entropy, with label smoothing and a z loss.

_SMOOTHING, _Z_COEFF = 0.1, 0.01


def _logit_inputs() -> Inputs:
    return {"logits": _leaf(6, 50257, dtype=torch.bfloat16), "labels": torch.randint(50257, (6,))}


def _cross_entropy(backend: str, logits: Tensor, labels: Tensor) -> Results:
    losses = ops.cross_entropy(
        logits, labels, label_smoothing=_SMOOTHING, z_coeff=_Z_COEFF, backend=backend
    )
    return {"losses": losses}


def _cross_entropy_definition(logits: Tensor, labels: Tensor) -> Results:
    losses = torch.nn.functional.cross_entropy(
        logits, labels, reduction="none", label_smoothing=_SMOOTHING
    )
    return {"losses": losses + _Z_COEFF * logits.logsumexp(1).square()}


def _output_layer_inputs() -> Inputs:
    """Sums of these are exact in bf16, so the logits are those of the definition."""
    hidden, weight = (torch.randint(-2, 3, (rows, 32)) / 2 for rows in (200, 5000))
    leaves = {"hidden": hidden.bfloat16(), "weight": weight.bfloat16()}
    labels = torch.randint(5000, (200,))
    return {name: leaf.requires_grad_() for name, leaf in leaves.items()} | {"labels": labels}


def _output_layer(backend: str, hidden: Tensor, weight: Tensor, labels: Tensor) -> Results:
    losses = ops.linear_cross_entropy(
        hidden, weight, labels, label_smoothing=_SMOOTHING, z_coeff=_Z_COEFF, backend=backend
    )
    return {"losses": losses}


def _output_layer_definition(hidden: Tensor, weight: Tensor, labels: Tensor) -> Results:
    return _cross_entropy_definition(hidden @ weight.T, labels)


OPERATIONS = (
    Operation(
        "rms_norm, many rows",
        partial(_norm_inputs, 1100, 2048, torch.bfloat16),
        _norm,
        _norm_definition,
        _norm_in_te,
    ),
    Operation(
        "rms_norm, few rows",
        partial(_norm_inputs, 33, 1000, torch.float16),
        _norm,
        _norm_definition,
        _norm_in_te,
    ),
    Operation("add_rms_norm", _add_inputs, _add, _add_definition),
    Operation("gated_rms_norm", partial(_gated_inputs, 200, 128), _gated, _gated_definition),
    Operation(
        "gated_rms_norm first, in groups",
        partial(_gated_inputs, 1100, 384),
        _grouped,
        _grouped_definition,
    ),
    Operation("ExactSum", _exact_inputs, _exact, _exact_definition),
    *(
        Operation(
            f"quantized_rms_norm, {scaling}",
            fp8.inputs,
            partial(fp8.ours, scaling),
            fp8.definition,
            obstacle=why_no_fp8,
        )
        for scaling in get_args(Scaling)
    ),
    Operation("router_losses", _router_inputs, _router, _router_definition, _router_in_te),
    Operation("router_losses by sequence", _sequence_inputs, _by_sequence, _by_sequence_definition),
    Operation("fused_moe_aux_loss", _balance_inputs, _balance, _balance_definition, _balance_in_te),
    Operation("mtp_targets, mtp_loss", _mtp_inputs, _mtp, _mtp_definition),
    Operation("cross_entropy", _logit_inputs, _cross_entropy, _cross_entropy_definition),
    Operation(
        "linear_cross_entropy", _output_layer_inputs, _output_layer, _output_layer_definition
    ),
)
