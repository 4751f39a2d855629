"""Every byte and scale equals that of our plain norm followed by the recipe."""

import pytest
import torch

from pytriton_ops import quantized_rms_norm, rms_norm_backward
from tests.norm.inputs import BF16, FP16, FP32, laid_out, normal
from tests.norm.quantized.running import inputs, run_and_check, state_for
from tests.oracles.fp8_recipes import E5M2
from tests.support.accuracy import assert_accurate, assert_same_bits, reference
from tests.support.device import no_synchronisation
from tests.support.processes import run_in_process


def test_both_copies(any_backend, scaling):
    run_and_check(*inputs(), any_backend, scaling)


def test_the_rowwise_copy_alone_is_the_default(any_backend, scaling):
    x, weight = inputs()
    q = run_and_check(x, weight, any_backend, scaling, columnwise=False)
    state = state_for(scaling)
    with no_synchronisation():
        default = quantized_rms_norm(x, weight, scaling=scaling, backend=any_backend, **state)
    assert default.columnwise_data is None
    assert_same_bits(default.data, q.data)


def with_residual(x, **options):
    return {"residual": normal(*x.shape, dtype=x.dtype, seed=5), **options}


# Each case compiles kernels of its own, so each covers several options. tests/long crosses them.
def test_delayed_in_e5m2_with_a_residual_and_the_columnwise_copy_alone(any_backend):
    x, weight = inputs(7, 3, 77)
    options = with_residual(x, fp8_dtype=E5M2, zero_centered_gamma=True, rowwise=False)
    run_and_check(x, weight, any_backend, "delayed", **options)


def test_current_in_powers_of_two_with_an_fp32_sum(any_backend):
    x, weight = inputs(132, 72, dtype=FP16)
    options = with_residual(x, residual_dtype=FP32, power_of_two_scales=True, amax_epsilon=3e4)
    run_and_check(x, weight, any_backend, "current", rounding="before_weight", **options)


def test_block_in_any_scales_on_strided_heads(any_backend):
    x, weight = inputs(45, 3, 128)
    heads = laid_out(x, (5 * 128, 128, 1))
    options = {"power_of_two_scales": False, "amax_epsilon": 2.0, "zero_centered_gamma": True}
    run_and_check(heads, weight, any_backend, "block", fp8_dtype=E5M2, **options)


def test_mxfp8_swizzled_from_fp32_without_a_weight(any_backend):
    x, _ = inputs(160, 64, dtype=FP32)
    options = {"swizzled_scales": True, "out_dtype": BF16, "fp8_dtype": E5M2}
    run_and_check(x, None, any_backend, "mxfp8", **options)


@pytest.mark.parametrize(("scaling", "rounding"), [("block", "before_weight"), ("current", "rstd")])
def test_the_norms_orders_of_rounding(any_backend, scaling, rounding):
    rounded = run_and_check(*inputs(), any_backend, scaling, rounding=rounding)
    once = quantized_rms_norm(*inputs(), scaling=scaling, backend="torch")
    assert not torch.equal(rounded.data.view(torch.uint8), once.data.view(torch.uint8))


class Stream(torch.nn.Module):
    def forward(self, x, residual):
        options = {"scaling": "current", "residual": residual, "residual_dtype": FP32}
        return quantized_rms_norm(x, backend="torch", **options).residual


@pytest.mark.parametrize("way", ["eager", "compiled", "exported", "transformed"])
@pytest.mark.parametrize("has_residual", [False, True])
def test_the_sum_carries_its_gradient(way, has_residual):
    x, residual, dsum = (normal(4, 32, dtype=BF16, seed=seed) for seed in range(3))
    residual = residual if has_residual else None
    stream = (
        torch.export.export(Stream(), (x, residual)).module() if way == "exported" else Stream()
    )
    if way == "compiled":
        stream = torch.compile(stream, fullgraph=True, backend="aot_eager")
    terms = [each.requires_grad_() for each in (x, residual) if each is not None]
    if way == "transformed":
        summed, pull_back = torch.func.vjp(lambda x, r=None: stream(x, r), *terms)
        gradients = pull_back(dsum.float())
    else:
        gradients = torch.autograd.grad(summed := stream(x, residual), terms, dsum.float())
    assert_same_bits(summed, sum(term.float() for term in terms))
    for gradient in gradients:
        assert_same_bits(gradient, dsum)


def test_triton_sums_a_row_in_the_norms_order_even_where_it_stores_no_y():
    run_and_check(*inputs(160, 64, dtype=FP32), "triton", "current", out_dtype=BF16)


def just_above_a_tie():
    """Going by way of fp16 would land on the tie, and round down."""
    x, weight = torch.ones(2, 8).cuda(), torch.full((8,), 1.0625001).cuda()
    for backend in ("cuda", "triton"):
        state = state_for("delayed", scale=1.0)
        q = quantized_rms_norm(x, weight, 0, scaling="delayed", backend=backend, **state)
        assert (q.data.cpu().float() == 1.125).all(), backend


def test_sm_89_rounds_once():
    run_in_process(just_above_a_tie, profile="l40s")


def test_input_that_must_be_copied(any_backend, scaling):
    x, weight = inputs()
    run_and_check(x.T.contiguous().T, weight.repeat_interleave(2)[::2], any_backend, scaling)


def test_no_rows(any_backend, scaling):
    q = run_and_check(*inputs(0, 224), any_backend, scaling)
    assert q.data.shape == (0, 224)


@pytest.mark.parametrize("value", [0.0, torch.nan, torch.inf, -torch.inf, 1e-38, 3e38])
@pytest.mark.parametrize("where", ["x", "weight"])
def test_unusual_values(any_backend, scaling, where, value):
    """In whole blocks of both copies, and alone in a block of ordinary values."""
    x, weight = inputs()
    if where == "x":
        x[128:], x[3, 40] = value, value
    else:
        weight[:128], weight[200] = value, value
    run_and_check(x, weight, any_backend, scaling)


def test_a_tensor_of_zeros_has_a_scale_of_one(any_backend):
    x, weight = inputs()
    q = run_and_check(x * 0, weight.abs(), any_backend, "current")
    assert (q.scale_inv.item(), q.amax.item()) == (1, 0)


def test_a_scale_that_would_overflow(any_backend):
    x, weight = inputs()
    q = run_and_check(x, torch.full_like(weight, 1e-38), any_backend, "current")
    assert q.scale_inv.item() == 2.0**-128


@pytest.mark.parametrize("scaling", ["block", "mxfp8"])
def test_scales_on_both_sides_of_every_step(any_backend, scaling):
    """With x and rstd of 1, y is the weight, and each of its values is a column's amax."""
    values = torch.arange(2**15).short().view(BF16)
    mantissa = torch.arange(2**15) % 128
    values = values[(mantissa < 2) | (mantissa > 126) | ((mantissa - 96).abs() < 2)]
    for weight in torch.nn.functional.pad(values, (0, -len(values) % 224)).view(-1, 224).cuda():
        run_and_check(torch.ones(32, 224, dtype=BF16).cuda(), weight, any_backend, scaling, eps=0)


def test_current_scaling_measures_the_rounded_output(any_backend):
    x = torch.tensor([[3.0, 4.0]], dtype=BF16).cuda()
    q = quantized_rms_norm(x, eps=0, scaling="current", backend=any_backend)
    assert q.amax.item() == 1.1328125  # not 1.13137
    assert q.data.cpu().float().tolist() == [[320, 448]]  # 0.84765625 * 448 / 1.1328125 = 335.2


def test_delayed_scaling_saturates_and_never_lowers_amax(any_backend):
    x, weight = inputs()
    history = torch.tensor([[1.0, 1e9, 2.0]]).cuda()
    state = {"scale": torch.tensor(1e4).cuda(), "amax": history[0, 1]}
    q = quantized_rms_norm(x, weight, scaling="delayed", backend=any_backend, **state)
    assert q.data.cpu().float().abs().max() == 448
    assert history.tolist() == [[1, 1e9, 2]]


def test_rms_norm_backward_is_its_backward(backend):
    x, weight = inputs()
    dy = normal(*x.shape, dtype=BF16, seed=6)
    q = quantized_rms_norm(x.requires_grad_(), weight, scaling="block", backend=backend)
    assert not any(each.requires_grad for each in q if each is not None)
    dx, dweight = rms_norm_backward(dy, x, q.rstd, weight, backend=backend)
    exact = reference(x, weight, dy)
    assert_accurate(dx, exact.dx)
    assert_accurate(dweight, exact.dweight)


def test_on_the_cpu_and_in_float64(scaling):
    x, weight = (each.cpu().double() for each in inputs())
    state = {name: each.cpu() for name, each in state_for(scaling, scale=0.25).items()}
    q = quantized_rms_norm(x, weight, scaling=scaling, **state)
    single = quantized_rms_norm(x.float(), weight.float(), scaling=scaling, **state)
    assert q.rstd.dtype == torch.float64
    assert (q.data.view(torch.uint8) != single.data.view(torch.uint8)).float().mean() < 1e-3
