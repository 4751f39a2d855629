"""GatedRMSNorm, and the groups and roundings of RMSNorm."""

import pickle

import pytest
import torch

from pytriton_ops import GatedRMSNorm, RMSNorm, gated_rms_norm, rms_norm
from tests.norm.gated.running import FORMS, reference
from tests.support.accuracy import assert_accurate, assert_same_bits

FORM = FORMS["gate last"]


def with_weight(norm, weight):
    norm.weight = torch.nn.Parameter(weight)
    return norm


def test_the_modules_pass_their_options_on():
    x, gate, weight, _ = (tensor.cpu() for tensor in FORM.inputs(9))
    shared = {"group_size": 128, "rounding": "rstd", "zero_centered_gamma": True}
    gating = {"activation": "sigmoid", "gate_first": True}
    plain = with_weight(RMSNorm(FORM.width, 0.5, **shared), weight)
    gated = with_weight(GatedRMSNorm(FORM.width, 0.5, **shared, **gating), weight)
    gated = pickle.loads(pickle.dumps(gated))
    assert_same_bits(plain(x), rms_norm(x, weight, 0.5, **shared))
    assert_same_bits(gated(x), plain(x))
    assert_same_bits(gated(x, gate), gated_rms_norm(x, gate, weight, 0.5, **shared, **gating))
    assert "group_size=128, rounding='rstd'" in repr(gated) and "'sigmoid'" in repr(gated)
    assert list(gated.state_dict()) == ["weight"]


def test_the_output_has_the_inputs_dtype_unless_asked():
    x = torch.ones(2, 8, dtype=torch.bfloat16)
    assert GatedRMSNorm(8, device="cpu")(x, x).dtype == torch.bfloat16
    assert GatedRMSNorm(8, device="cpu", output_dtype="promoted")(x, x).dtype == torch.float32


def test_without_a_weight():
    x, gate = torch.randn(2, 3, 2, 4, generator=torch.Generator().manual_seed(0))
    norm = GatedRMSNorm((2, 4), elementwise_affine=False)
    assert_same_bits(norm(x, gate), gated_rms_norm(x, gate, torch.ones(2, 4)))
    with pytest.raises(ValueError, match=r"gate has shape \(3, 4, 2\); expected \(3, 2, 4\)"):
        norm(x, gate.view(3, 4, 2))


def test_the_gradient_goes_straight_to_main_grad(backend):
    x, gate, weight, dy = inputs = FORM.inputs(9)
    norm = GatedRMSNorm(FORM.width, fuse_wgrad_accumulation=True, backend=backend, **FORM.options)
    with_weight(norm, weight).weight.main_grad = torch.zeros(FORM.width, device="cuda")
    norm(x.requires_grad_(), gate.requires_grad_()).backward(dy)
    assert norm.weight.grad is None
    assert_accurate(norm.weight.main_grad, reference(*inputs, **FORM.options)["dweight"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group_size": 3}, "group_size is 3; expected a divisor of the hidden size, 8"),
        ({"rounding": "twice"}, "rounding is 'twice'"),
        ({"activation": "gelu"}, "activation is 'gelu'"),
        ({"returns_residual": True}, "returns_residual is True; expected False"),
    ],
)
def test_the_constructor_refuses_what_a_call_would(options, message):
    with pytest.raises(ValueError, match=message):
        GatedRMSNorm(8, **options)
