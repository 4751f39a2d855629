"""torch.compile with Inductor, and the registered operators."""

import math

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from pytriton_ops import __version__, add_rms_norm, rms_norm, rms_norm_backward, rms_norm_forward
from tests.norm.inputs import BF16, FP32, MANY_ROWS, Worked, assert_equals, normal, random_inputs
from tests.support.accuracy import assert_same_bits
from tests.support.device import record
from tests.support.long import long_except


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def test_one_graph_gives_eagers_bits_at_every_sequence_length(backend):
    def block(x, residual, first, second):
        y, stream = add_rms_norm(x, residual, first, residual_dtype=FP32, backend=backend)
        return rms_norm(y.transpose(0, 1), second, 1e-6, backend=backend), stream

    def results(function, length):
        x, weight, dy = random_inputs(length, 2, 128)
        leaves = [t.clone().requires_grad_() for t in (x, dy, weight, weight.flip(0))]
        torch._dynamo.mark_dynamic(leaves[0], 0)
        torch._dynamo.mark_dynamic(leaves[1], 0)
        gradients = normal(2, length, 128, dtype=BF16, seed=5), normal(length, 2, 128, seed=6)
        with record() as seen:
            outputs = function(*leaves)
            values = *outputs, *torch.autograd.grad(outputs, leaves, gradients)
        return values, [name for name in seen.kernel_names if name.startswith("rms_norm")]

    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(block, backend=counter, fullgraph=True)
    for length in (7, 16, MANY_ROWS):
        (actual, kernels), (expected, eager_kernels) = (
            results(compiled, length),
            results(block, length),
        )
        assert kernels == eager_kernels != []
        for pair in zip(actual, expected, strict=True):
            assert_same_bits(*pair)
    assert counter.frame_count == 1


def test_megatrons_form_with_everything_dynamic(any_backend):
    @torch.compile(fullgraph=True, dynamic=True)
    def block(x, weight, eps):
        y, residual = add_rms_norm(x, None, weight, eps, backend=any_backend)
        return y + residual

    x, weight, dy = Worked.inputs()
    block(x, weight, Worked.eps).backward(dy)
    assert_equals(x.grad, Worked.dx, plus=1)
    assert_equals(weight.grad, Worked.dweight)


def compiled_with_a_buffer(weight, backend):
    buffer = torch.zeros(4, device="cuda")

    @torch.compile(fullgraph=True)
    def block(x):
        return rms_norm(x, weight, Worked.eps, weight_grad_into=buffer, backend=backend)

    return block, buffer


def test_the_buffer_with_two_microbatches_in_flight(backend):
    x, weight, dy = Worked.inputs()
    block, buffer = compiled_with_a_buffer(weight, backend)
    for y in [block(x), block(x)]:
        y.backward(dy)
    assert_equals(buffer, Worked.dweight, times=2)
    assert_equals(x.grad, Worked.dx, times=2)
    assert not weight.grad.any()


def test_a_compiled_pass_for_dx_alone_leaves_the_buffer(backend):
    x, weight, dy = Worked.inputs()
    block, buffer = compiled_with_a_buffer(weight, backend)
    assert_equals(torch.autograd.grad(block(x), x, dy)[0], Worked.dx)
    assert not buffer.any()


def test_the_functions_outside_autograd(backend):
    @torch.compile(fullgraph=True, backend="aot_eager")
    def both(x, weight, dy):
        _, rstd = rms_norm_forward(x, weight, Worked.eps, backend=backend)
        return rms_norm_backward(dy, x, rstd, weight, add=dy, backend=backend)

    dx, dweight = both(*Worked.inputs())
    assert_equals(dx, Worked.dx, plus=1)
    assert_equals(dweight, Worked.dweight)


@pytest.mark.parametrize("bad", [-0.5, math.inf])
def test_an_eps_that_changes_to_a_bad_one_gives_nan(bad):
    norm, x = torch.compile(rms_norm, fullgraph=True, backend="aot_eager"), torch.ones(4, 8).cuda()
    for eps in (0.1, 0.2):
        assert norm(x, None, eps).isfinite().all()
    assert norm(x, None, bad).isnan().all()


def test_torchs_cache_is_keyed_on_our_version():
    from torch._inductor.codecache import FxGraphHashDetails

    graph = torch.fx.symbolic_trace(lambda x: x)
    assert f"pytriton_ops {__version__}" in FxGraphHashDetails(graph, [], {}, []).cache_key_tag


def test_bad_input_is_still_named():
    x, weight, _ = Worked.inputs()
    with pytest.raises(Exception, match=r"weight has shape \(3,\); expected"):
        torch.compile(rms_norm, fullgraph=True, backend="aot_eager")(x, weight[:3])


@pytest.mark.parametrize("fused_add", long_except([False, True], True))
def test_opcheck(backend, fused_add):
    operators = torch.ops.pytriton_ops
    x, weight, dy = random_inputs(3, 2, 128)
    other = dy.flip(0) if fused_add else None
    _, rstd = rms_norm_forward(x, weight, backend=backend)
    backward, wanted = (dy, x, rstd, weight, other), (BF16, None, True)
    buffer = torch.zeros(128, device="cuda")
    leaves = x.clone().requires_grad_(), other, weight.clone().requires_grad_()
    for operator, arguments in (
        (operators.rms_norm_forward, (*leaves, None)),
        (operators.rms_norm_backward, (*backward, *wanted)),
        (operators.rms_norm_backward_into, (*backward, buffer, *wanted)),
    ):
        verdicts = torch.library.opcheck(operator, (*arguments, 1e-5), {"backend": backend})
        assert set(verdicts.values()) == {"SUCCESS"}
