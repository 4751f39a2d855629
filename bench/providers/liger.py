"""Liger's Triton kernels. By default they overwrite dy, which is wrong if dy has another reader."""

from typing import Any

import torch
from liger_kernel.ops.fused_add_rms_norm import LigerFusedAddRMSNormFunction
from liger_kernel.ops.rms_norm import LigerRMSNormFunction
from liger_kernel.transformers import LigerCrossEntropyLoss, LigerFusedLinearCrossEntropyLoss

from bench.cases import EPS, Case
from bench.providers.implementation import Implementation

_OFFSET, _CASTING, _IN_PLACE = 0.0, "llama", False


def build(_variant: None, case: Case, _sm_margin: int) -> Implementation:
    if case.operation == "ce":  # it has no form that spares the logits
        return Implementation(
            LigerCrossEntropyLoss(reduction="none"), overwrites_inputs=True, synchronises=True
        )
    if case.operation == "linear-ce":
        loss = LigerFusedLinearCrossEntropyLoss(reduction="none", accum_dtype=torch.float32)
        return Implementation(
            lambda hidden, weight, labels: loss(weight, hidden, labels), synchronises=True
        )
    function = LigerFusedAddRMSNormFunction if case.operation == "add" else LigerRMSNormFunction
    return Implementation(
        lambda *inputs: function.apply(*inputs, EPS, _OFFSET, _CASTING, _IN_PLACE)
    )


def layer(_variant: None, hidden: int, dtype: torch.dtype) -> Any:
    from liger_kernel.transformers.rms_norm import LigerRMSNorm

    return LigerRMSNorm(hidden, EPS, in_place=_IN_PLACE).to("cuda", dtype)
