"""Each series of TE: its own modules, patched against unpatched, over the stand-in binding."""

import warnings

import pytest
import torch

from tests.oracles import te_stand_in
from tests.support.accuracy import relative_rms_error
from tests.support.install_releases import TABLE
from tests.support.long import long_except
from tests.support.processes import run_in_process
from tests.support.releases import why_missing

SERIES = TABLE["transformer-engine"]
SHAPE = 64, 2, 128  # sequence, batch, hidden
RECIPES = {
    "delayed": "DelayedScaling",
    "current": "Float8CurrentScaling",
    "block": "Float8BlockScaling",
    "mxfp8": "MXFP8BlockScaling",
}
FOLDED = ("LayerNormLinear", "LayerNormMLP")
CASES = [
    ("RMSNorm", "bf16"),
    ("RMSNorm with a residual", "bf16"),
    *((module, precision) for module in FOLDED for precision in ("bf16", *RECIPES)),
    # These get a whole tensor, and not a bare storage. The early series refuse block scaling here.
    *(("RMSNorm before Quantize", precision) for precision in ("delayed", "current", "mxfp8")),
]


@pytest.mark.parametrize("version", long_except(SERIES["ci"] + SERIES["long"], *SERIES["ci"]))
def test_tes_modules_give_their_own_results_on_our_kernels(version):
    if reason := why_missing("transformer-engine", version):
        pytest.skip(reason)
    run_in_process(compare_every_case, version, timeout=900)


def compare_every_case(version):
    te_stand_in.install(version)
    import transformer_engine

    from pytriton_ops.integrations.transformer_engine import patch
    from tests.oracles.te_stand_in.binding import NORM_CALLS, QUANTIZED_NORMS

    assert transformer_engine.__version__ == version
    warnings.filterwarnings("error", ".*pytriton_ops")
    stock = {case: step(*case) for case in CASES}
    calls, quantized = dict(NORM_CALLS), QUANTIZED_NORMS.total()
    with patch(backend="cuda") as patched:
        for case in CASES:
            # A last bit of the norm's output can move an FP8 value by a step, but seldom does.
            dtype, steps = (torch.bfloat16, 1) if case[1] == "bf16" else (torch.float8_e4m3fn, 0.1)
            for name, ours in step(*case).items():
                expected = stock[case][name]
                assert (ours.shape, ours.dtype) == (expected.shape, expected.dtype)
                error = relative_rms_error(ours, expected)
                assert error < steps * torch.finfo(dtype).eps, (case, name, error)
    report = patched.report
    assert {name: report.parts[name].on_kernels for name in calls} == calls and len(calls) == 3
    assert set(report.fused) == set(RECIPES) and report.fused.total() == quantized
    assert not report.fell_back, report
    assert [part.check for part in report.parts.values()] == 4 * ["passed"]


def build(name):
    import transformer_engine.pytorch as te

    width, dtype = SHAPE[-1], torch.bfloat16
    folded = {"bias": False, "normalization": "RMSNorm", "params_dtype": dtype}
    if name == "LayerNormLinear":
        return te.LayerNormLinear(width, width, **folded)
    if name == "LayerNormMLP":
        return te.LayerNormMLP(width, width, activation="swiglu", **folded)
    norm = te.RMSNorm(width, dtype=dtype, zero_centered_gamma=name == "RMSNorm")
    if name == "RMSNorm with a residual":
        return te.ops.Sequential(te.ops.MakeExtraOutput(), norm)
    return norm if name == "RMSNorm" else te.ops.Sequential(norm, te.ops.Quantize())


def step(name, precision):
    """The output and the gradients."""
    import transformer_engine.pytorch as te
    from transformer_engine.common import recipe as recipes
    from transformer_engine.pytorch.quantization import FP8GlobalStateManager

    generator = torch.Generator().manual_seed(0)

    def normal(shape):
        return torch.randn(shape, generator=generator).bfloat16().cuda()

    module, x = build(name), normal(SHAPE).requires_grad_()
    for parameter in module.parameters():
        parameter.data.copy_(normal(parameter.shape) / (8 if parameter.dim() == 2 else 1))
    recipe = None if precision == "bf16" else getattr(recipes, RECIPES[precision])()
    with te.autocast(enabled=recipe is not None, recipe=recipe):
        outputs = module(x)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    results = {"the output": outputs[0].dequantize() if "Quantize" in name else outputs[0]}
    torch.autograd.backward(outputs, [normal(SHAPE) for _ in outputs])
    FP8GlobalStateManager.reset()
    results |= {"dx": x.grad, **{key: each.grad for key, each in module.named_parameters()}}
    return results
