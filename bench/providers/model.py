"""The models' own code for gated and grouped norms, from transformers, eager and compiled."""

import torch
from torch import Tensor
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5RMSNormGated
from transformers.models.zamba2.modeling_zamba2 import Zamba2RMSNormGated

from bench.cases import EPS, Case
from bench.providers.implementation import Implementation
from bench.providers.pytorch import compiled


def build(settings: str | None, case: Case, _sm_margin: int) -> Implementation:
    if case.operation == "gated":
        module = Qwen3_5RMSNormGated(case.width, eps=EPS)
    else:
        module = Zamba2RMSNormGated(case.width, case.group_size, eps=EPS)

    def norm(*tensors: Tensor) -> Tensor:
        return torch.func.functional_call(module, {"weight": tensors[-1]}, tensors[:-1])

    return Implementation(norm) if settings is None else compiled(norm, settings)
