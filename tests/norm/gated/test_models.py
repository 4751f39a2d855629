"""Each model's norm, against that model's own code."""

import pytest
import torch

from pytriton_ops import gated_rms_norm
from tests.norm.gated.models import EPS, MODELS
from tests.norm.gated.running import reference, run
from tests.norm.inputs import BF16, FP16, FP32
from tests.support.accuracy import assert_same_bits, relative_rms_error


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
@pytest.mark.parametrize("dtypes", [(BF16, BF16), (BF16, FP32), (FP32, FP16), (FP16, FP16)])
def test_plain_operators_give_the_bits_of_the_models_code(model, dtypes):
    x, gate, weight, dy = model.inputs(*dtypes, "cpu")
    expected = model.module(weight)(x, *[gate] * model.is_gated)
    y = gated_rms_norm(x, gate, weight, EPS, out_dtype=dy.dtype, **model.options)
    assert_same_bits(y, expected)


def share_that_differs(found, expected):
    return float((found.cpu() != expected).float().mean())


ONE_FOR_EACH_ROUNDING = ["Kimi-Linear", "Zamba2", "Qwen3.5", "T5", "DeepSeek V4"]


@pytest.mark.parametrize("name", ONE_FOR_EACH_ROUNDING)
def test_kernels_round_as_the_model_does_and_err_no_more(backend, name):
    check_kernels(backend, MODELS[name])


def check_kernels(backend, model):
    """T5's order shows only where the weight's dtype is not the input's."""
    dtypes = (FP32, BF16) if model is MODELS["T5"] else (BF16, BF16)
    x, gate, weight, dy = inputs = model.inputs(*dtypes, "cpu")
    module = model.module(weight)
    leaves = [tensor.clone().requires_grad_() for tensor in (x, gate) if tensor is not None]
    y = module(*leaves)
    theirs = y, *torch.autograd.grad(y, [*leaves, *module.parameters()], dy)

    on_gpu = [tensor if tensor is None else tensor.cuda() for tensor in inputs]
    ours = run(*on_gpu, backend, EPS, **model.options)
    # Another order of summation moves rstd by an fp32 ulp, and so a rare element across a tie.
    assert share_that_differs(ours.y, y) < 0.002
    other = "before_weight" if model.options.get("rounding") != "before_weight" else "once"
    options = model.options | {"rounding": other, "out_dtype": dy.dtype}
    assert share_that_differs(gated_rms_norm(x, gate, weight, EPS, **options), y) > 0.1

    exact = reference(*inputs, EPS, **model.options)
    for name, their in zip(exact, theirs, strict=True):
        true = exact[name].value
        error, their_error = (relative_rms_error(t, true) for t in (getattr(ours, name), their))
        assert error <= 1.001 * their_error, name  # the rare ties again
