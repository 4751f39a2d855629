"""Beside TE's own kernel, and the plain-torch references that TE and torchao ship."""

import pytest
import torch

from peers import te_library
from pytriton_ops import quantized_rms_norm, rms_norm
from tests.norm.quantized.running import inputs, state_for
from tests.oracles import fp8_peers
from tests.oracles.fp8_recipes import E4M3, E5M2
from tests.support.accuracy import assert_same_bits
from tests.support.processes import run_in_process


def needs(reason):
    return pytest.mark.skipif(reason is not None, reason=reason or "")


def ours(backend, x, weight, **options):
    return quantized_rms_norm(x, weight, columnwise=True, backend=backend, **options)


@needs(te_library.unavailable_reason())
def test_tes_delayed_scaling_kernel():
    check_against_tes_kernel(*inputs())


def check_against_tes_kernel(x, weight, **options):
    """TE sums a row in another order. Where that gives the same rstd, every byte is the same."""
    x[5] = torch.nan
    state = state_for("delayed")
    data, scale_inv, rstd = te_library.rmsnorm_forward_fp8(x, weight, 1e-5, **state, **options)
    theirs = data.view(torch.uint8).cpu().int()
    for backend in ("cuda", "triton", "torch"):
        own = state_for("delayed")
        q = ours(backend, x, weight, scaling="delayed", **own, **options)
        steps = (q.data.view(torch.uint8).cpu().int() - theirs).abs()
        same_rstd = (q.rstd == rstd).cpu()
        assert same_rstd.sum() > len(x) / 8 and not steps[same_rstd].any()
        assert steps.max() <= 1 and steps.sum() <= steps.numel() / 10_000
        assert_same_bits(q.scale_inv, scale_inv)
        assert own["amax"].item() == pytest.approx(state["amax"].item(), rel=2**-21)


@needs(fp8_peers.why_not_te())
def test_tes_reference_for_current_scaling(any_backend):
    x, weight = inputs()
    y = rms_norm(x, weight, backend=any_backend).cpu()
    q = ours(any_backend, x, weight, scaling="current")
    for found, expected in zip(q, fp8_peers.te_current(y, E4M3), strict=False):
        assert_same_bits(found, expected)


@needs(fp8_peers.why_not_te())
@pytest.mark.parametrize("fp8_dtype", [E4M3, E5M2])
@pytest.mark.parametrize("power_of_two", [False, True])
@pytest.mark.parametrize("amax_epsilon", [0.0, 1e-4])
def test_tes_reference_for_the_scale_of_every_finite_amax(fp8_dtype, power_of_two, amax_epsilon):
    """With x and rstd of 1, each value of the weight is a column's amax."""
    amax = torch.arange(0x7F80).short().view(torch.bfloat16)
    options = {"power_of_two_scales": power_of_two, "amax_epsilon": amax_epsilon}
    q = ours(
        "torch", torch.ones_like(amax), amax, eps=0, scaling="block", fp8_dtype=fp8_dtype, **options
    )
    assert_same_bits(q.columnwise_scale_inv[0], fp8_peers.te_scale_inv(amax, fp8_dtype, **options))


def compare_with_torchao():
    """In a process of its own, since transformers imports torchao wherever it can."""
    fp8_peers.add_torchao_to_path()
    from torchao.prototype.blockwise_fp8_training import kernels
    from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx
    from torchao.prototype.mx_formats.utils import to_blocked

    x, weight = inputs()
    x[7], x[40, 3], weight[32:64] = 0, torch.nan, 0
    for backend in ("cuda", "triton", "torch"):
        y = rms_norm(x, weight, backend=backend).cpu()
        q = ours(backend, x, weight, scaling="mxfp8")
        swizzled = ours("torch", x, weight, scaling="mxfp8", swizzled_scales=True)
        for lines, data, scales, in_tiles in (
            (y, q.data, q.scale_inv, swizzled.scale_inv),
            (y.T, q.columnwise_data.T, q.columnwise_scale_inv.T, swizzled.columnwise_scale_inv),
        ):
            exponents, values = to_mx(lines.contiguous(), E4M3, 32, ScaleCalculationMode.RCEIL)
            exponents = exponents.view(torch.uint8)
            torch.testing.assert_close(
                data.cpu().float(), values.float(), rtol=0, atol=0, equal_nan=True
            )
            assert_same_bits(scales[: len(exponents), : exponents.shape[1]], exponents)
            if backend == "torch":
                assert_same_bits(in_tiles.flatten(), to_blocked(exponents))

    x, weight = inputs(256, 256)
    y = rms_norm(x, weight, backend="torch").cpu()
    q = ours("torch", x, weight, scaling="block", power_of_two_scales=False)
    data, scale_inv = kernels.torch_blockwise_scale_act_quant_lhs(y)
    assert_same_bits(q.data, data), assert_same_bits(q.scale_inv.T, scale_inv)
    data, scale_inv = kernels.torch_blockwise_scale_act_quant_rhs(y)
    assert_same_bits(q.columnwise_data.T, data), assert_same_bits(q.columnwise_scale_inv, scale_inv)


@needs(fp8_peers.why_not_torchao())
def test_torchaos_references_for_both_block_recipes():
    run_in_process(compare_with_torchao)
