"""The norms of current models as transformers writes them, and the options that match each."""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

import pytest
import torch

from tests.norm.inputs import normal

EPS, WIDTH, GROUP = 1e-6, 256, 128


class Model(NamedTuple):
    norm: str  # its folder and class
    arguments: dict
    options: dict
    is_gated: bool = True
    has_weight: bool = True
    out_dtype: Callable = lambda x, weight: x

    def module(self, weight):
        pytest.importorskip("transformers")
        folder, name = self.norm.split(".")
        if not find_spec(f"transformers.models.{folder}"):
            pytest.skip(f"needs a transformers that has {folder}")
        kind = getattr(import_module(f"transformers.models.{folder}.modeling_{folder}"), name)
        module = kind(*[WIDTH] * self.has_weight, eps=EPS, **self.arguments)
        if self.has_weight:
            module.weight = torch.nn.Parameter(weight)
        return module

    def inputs(self, dtype, weight_dtype, device):
        """x, the gate, the weight and dy."""
        x, gate, dy = (normal(2, 32, WIDTH, seed=seed) for seed in range(3))
        weight = (1 + normal(WIDTH, seed=3) / 2).to(device, weight_dtype)
        return (
            x.to(device, dtype),
            (2 * gate).to(device, dtype) if self.is_gated else None,
            weight if self.has_weight else None,
            dy.to(device, self.out_dtype(dtype, weight_dtype)),
        )


MODELS = {
    "Qwen3.5": Model("qwen3_5.Qwen3_5RMSNormGated", {}, {"rounding": "before_weight_and_gate"}),
    "Kimi-Linear": Model("kimi_linear.KimiLinearRMSNormGated", {}, {"activation": "sigmoid"}),
    "Zamba2": Model(
        "zamba2.Zamba2RMSNormGated",
        {"group_size": GROUP},
        {"gate_first": True, "group_size": GROUP, "rounding": "before_weight"},
        out_dtype=torch.promote_types,
    ),
    "Falcon-H1": Model("falcon_h1.FalconH1RMSNormGated", {"n_groups": 2}, {"group_size": GROUP}),
    "Falcon-H1 gated first": Model(
        "falcon_h1.FalconH1RMSNormGated",
        {"n_groups": 2, "norm_before_gate": False},
        {"gate_first": True, "group_size": GROUP},
    ),
    "Qwen4 hc_norm": Model(
        "qwen4.Qwen4TextRMSNorm",
        {"group_size": GROUP},
        {"group_size": GROUP, "zero_centered_gamma": True},
        is_gated=False,
    ),
    "DeepSeek V4": Model(
        "deepseek_v4.DeepseekV4UnweightedRMSNorm",
        {},
        {"rounding": "rstd"},
        is_gated=False,
        has_weight=False,
    ),
    "T5": Model(
        "t5.T5LayerNorm",
        {},
        {"rounding": "to_weight_dtype"},
        is_gated=False,
        out_dtype=lambda x, weight: weight,
    ),
}
