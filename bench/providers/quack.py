"""quack's CuTe DSL kernels."""

from typing import Any

import torch
from quack.rmsnorm import QuackRMSNorm, rmsnorm

from bench.cases import EPS, Case
from bench.providers.implementation import Implementation, require_real_gpu


def build(_variant: None, case: Case, _sm_margin: int) -> Implementation:
    require_real_gpu()
    if case.operation == "add":
        return Implementation(lambda x, r, w: rmsnorm(x, w, residual=r, eps=EPS, prenorm=True))
    return Implementation(lambda x, w: rmsnorm(x, w, eps=EPS))


def layer(_variant: None, hidden: int, dtype: torch.dtype) -> Any:
    require_real_gpu()
    return QuackRMSNorm(hidden, EPS, device="cuda", dtype=dtype)
