"""Runs the patch's tests in processes of their own, since TE must stay out of this one."""

import contextlib
import io
import os
from pathlib import Path

import pytest
import torch

from tests.oracles import te_stand_in
from tests.support.accuracy import assert_same_bits
from tests.support.processes import run_in_process

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.skipif(
    bool(te_stand_in.unavailable_reason()), reason=str(te_stand_in.unavailable_reason())
)


def _run_the_patchs_tests():
    os.environ["TESTS_TE_STAND_IN"] = "1"
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        code = pytest.main(["-q", str(ROOT / "tests/system/te_modules/test_patch.py")])
    return code, printed.getvalue()


def test_the_patch_over_the_stand_in_for_the_binding():
    code, printed = run_in_process(_run_the_patchs_tests, timeout=900)
    assert code == 0, printed  # it is 5 if the file was skipped


def _captured_after_a_warm_up():
    te_stand_in.install()
    import transformer_engine.pytorch as te
    import transformer_engine_torch as tex

    from pytriton_ops.integrations.transformer_engine import patch

    generator = torch.Generator().manual_seed(0)
    x, later = torch.randn(2, 64, 128, generator=generator).bfloat16().cuda()
    weight, (scale, amax) = x[0].clone(), torch.tensor([3.0, 0.0]).cuda()
    quantizer = te.Float8Quantizer(scale, amax, te.DType.kFloat8E4M3)

    def forward():
        return tex.rmsnorm_fwd(x, weight, 1e-5, None, quantizer, te.DType.kBFloat16, 0, False)[0]

    def state(out):
        return [each.clone() for each in (out._data, out._transpose, out._scale_inv, amax)]

    with patch() as patched:
        forward()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            captured = forward()
        x.copy_(later), scale.fill_(5.0), amax.zero_()
        graph.replay()
        replayed = state(captured)
        amax.zero_()
        return replayed, state(forward()), dict(patched.report.fused)


def test_a_replayed_graph_follows_the_input_and_the_recipes_scale():
    replayed, eager, fused = run_in_process(_captured_after_a_warm_up, caching_allocator=True)
    assert fused == {"delayed": 3} and replayed[2].item() == pytest.approx(1 / 5)
    for pair in zip(replayed, eager, strict=True):
        assert_same_bits(*pair)
