"""Gates and groups in every kernel, over more shapes than `make test` has time for."""

import pytest
import torch

from pytriton_ops import ExactSum, gated_rms_norm
from tests.norm.conftest import always_persistent, change_rules  # noqa: F401
from tests.norm.gated.models import MODELS
from tests.norm.gated.running import gated_inputs, leaves_of, reference, run_and_check
from tests.norm.gated.test_models import ONE_FOR_EACH_ROUNDING, check_kernels
from tests.norm.inputs import BF16, FP16, FP32, laid_out, margin_leaving
from tests.support.accuracy import assert_accurate, assert_same_bits

GATES = {"none": None, "first": {"gate_first": True}, "last": {"activation": "sigmoid"}}
# Tokens, groups, the size of a group, the dtype, and the inputs' offset in elements.
SHAPES = [
    (70, 6, 1, FP32, 0),
    (37, 5, 7, FP16, 1),
    (45, 48, 128, BF16, 0),
    (33, 3, 192, BF16, 0),
    (19, 2, 1000, FP32, 3),
    (9, 6, 2880, BF16, 0),
    (9, 1, 8192, FP32, 0),
    (9, 2, 12288, BF16, 0),
    (5, 2, 20001, BF16, 0),
]


def inputs_and_options(shape, gate):
    tokens, groups, size, dtype, offset = shape
    x, g, weight, dy = gated_inputs(tokens, groups * size, dtype=dtype)
    x, g = (laid_out(t, (2 * groups * size + 8 + offset, 1), offset) for t in (x, g))
    options = {"group_size": size, "sm_margin": margin_leaving(7), **(GATES[gate] or {})}
    return (x, GATES[gate] and g, weight, dy), options


@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_both_backward_kernels_are_right_and_agree(backend, shape, gate, request):
    inputs, options = inputs_and_options(shape, gate)
    one_launch = run_and_check(*inputs, backend, **options)
    request.getfixturevalue("always_persistent")
    persistent = run_and_check(*inputs, backend, **options)
    assert_same_bits(persistent.dx, one_launch.dx)
    if GATES[gate]:
        assert_same_bits(persistent.dgate, one_launch.dgate)


@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize("shape", SHAPES[1:5], ids=str)
def test_the_exact_sum(backend, shape, gate):
    inputs, options = inputs_and_options(shape, gate)
    total = ExactSum(len(inputs[2]), device="cuda")
    y = gated_rms_norm(*leaves_of(*inputs[:3]), weight_grad_into=total, backend=backend, **options)
    torch.autograd.backward(y, inputs[3])
    assert_accurate(total.value(), reference(*inputs, **options)["dweight"])


@pytest.mark.parametrize("name", [name for name in MODELS if name not in ONE_FOR_EACH_ROUNDING])
def test_the_other_models(backend, name):
    check_kernels(backend, MODELS[name])
