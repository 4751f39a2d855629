"""Every function and module hands each option that it takes to the operators."""

import inspect

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import pytriton_ops as ops
from pytriton_ops.norm.problem import Options

UNUSUAL = {
    "zero_centered_gamma": True,
    "out_dtype": torch.float16,
    "residual_dtype": torch.float64,
    "sm_margin": 3,
    "backend": "torch",
    "rounding": "before_weight",
    "group_size": 4,
    "activation": "sigmoid",
    "gate_first": True,
}
GATING = {"activation", "gate_first"}
# Each one's call, and the options that it does not offer.
CALLS = {
    ops.rms_norm: (lambda f, x, w, **o: f(x, w, **o), {"residual_dtype", *GATING}),
    ops.add_rms_norm: (lambda f, x, w, **o: f(x, x, w, **o), GATING),
    ops.gated_rms_norm: (lambda f, x, w, **o: f(x, x, w, **o), {"residual_dtype"}),
    ops.rms_norm_forward: (lambda f, x, w, **o: f(x, w, **o), {"residual_dtype", *GATING}),
    ops.rms_norm_backward: (
        lambda f, x, w, **o: f(x, x, torch.ones(3, 2), w, **o),
        {"out_dtype", "residual_dtype", *GATING},
    ),
    ops.quantized_rms_norm: (
        lambda f, x, w, **o: f(x, w, scaling="current", **o),
        {"sm_margin", "group_size", *GATING},
    ),
    ops.RMSNorm: (
        lambda f, x, w, **o: f(8, device="cpu", **o)(x),
        {"out_dtype", "residual_dtype", *GATING},
    ),
    ops.GatedRMSNorm: (
        lambda f, x, w, **o: f(8, device="cpu", **o)(x, x),
        {"out_dtype", "residual_dtype"},
    ),
}


class OurArguments(TorchDispatchMode):
    def __torch_dispatch__(self, operator, _types, arguments=(), keywords=None):
        if operator.namespace == "pytriton_ops":
            names = [argument.name for argument in operator._schema.arguments]
            self.by_name = dict(zip(names, arguments, strict=False))
        return operator(*arguments, **(keywords or {}))


def test_every_option_that_a_user_can_set_is_tried():
    assert {*UNUSUAL, "layout_independent"} == set(Options._fields)


@pytest.mark.parametrize("subject", CALLS, ids=lambda subject: subject.__name__)
def test_no_option_is_lost_on_the_way(subject):
    call, not_offered = CALLS[subject]
    assert not_offered.isdisjoint(inspect.signature(subject).parameters)
    options = {name: value for name, value in UNUSUAL.items() if name not in not_offered}
    with OurArguments() as seen:
        call(subject, torch.ones(3, 8), torch.ones(8), **options)
    assert {name: seen.by_name[name] for name in options} == options
