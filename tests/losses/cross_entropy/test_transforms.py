"""The logits' scale and cap, and the entropy."""

import math

import pytest
import torch

from pytriton_ops import cross_entropy, linear_cross_entropy
from tests.losses.cross_entropy.every_option import FORMULA, Layer, expected, step, transformed
from tests.losses.cross_entropy.reference import OPTIONS, draw, inputs
from tests.support.accuracy import assert_accurate, assert_same_bits, wide
from tests.support.device import record
from tests.support.long import long_except

BF16, FP32 = torch.bfloat16, torch.float32
CASES = {
    "everything in two parts": (40001, BF16, FORMULA),
    "the entropy alone": (300, FP32, {}),
    "a scale": (8200, torch.float16, {"logit_scale": 1 / 0.7, **OPTIONS}),
    "a cap": (16390, FP32, {"softcap": 30.0}),
    "a cap that is never near": (300, FP32, {"softcap": 1e4, "logit_scale": 2.0}),
}


def with_entropy(*shape, dtype=FP32):
    logits, labels, loss_grad = inputs(*shape, dtype=dtype)
    return logits, labels, [loss_grad, draw(*shape[:-1], seed=3)]


def assert_right(found, *arguments, **options):
    names = "the losses", "the entropy", "the gradient"
    for result, exact, name in zip(found, expected(*arguments, **options), names, strict=True):
        assert_accurate(result, exact, name)


@pytest.mark.parametrize("case", long_except(CASES, *list(CASES)[:2]))
def test_matches_float64(any_backend, case):
    classes, dtype, options = CASES[case]
    arguments = with_entropy(5, classes, dtype=dtype)
    with record() as seen:
        found = step(*arguments, **options, backend=any_backend)
    assert_right(found, *arguments, **options)
    assert len(seen.launches) == (0 if any_backend == "torch" else 3)
    assert not any(each[1].any() for each in found)  # its label is ignored


def test_the_worked_example(any_backend):
    logits = torch.tensor([[100.0, 60, -100]], device="cuda", requires_grad=True)
    loss = cross_entropy(logits, torch.tensor([1]).cuda(), softcap=30.0, backend=any_backend)
    (grad,) = torch.autograd.grad(loss, logits)
    assert loss.item() == pytest.approx(1.315391, abs=4e-6)
    assert grad[0].tolist() == pytest.approx([0.0037149, -0.051690, 0], rel=2e-5, abs=1e-12)


def test_the_tanh_is_accurate_to_fp32_at_every_size(backend):
    """Beside a logit of -z, the loss is 2z and a remainder that vanishes under a large cap."""
    cap = 2.0**40
    x = torch.cat([torch.logspace(-6, 1.2, 1500), torch.linspace(0.4, 0.7, 500)]) * cap
    logits, labels = torch.stack([x, -x], 1).cuda(), torch.ones(len(x), dtype=torch.int64).cuda()
    loss = cross_entropy(logits.requires_grad_(), labels, softcap=cap, backend=backend)
    (grad,) = torch.autograd.grad(loss.sum(), logits)
    a = wide(x) / cap
    assert (wide(loss) / (2 * cap * a.tanh()) - 1).abs().max() < 4 * 2.0**-24
    assert ((wide(grad[:, 0]) * a.cosh() ** 2 - 1).abs() / (1 + a)).max() < 8 * 2.0**-24


def test_padding_stays_out_though_a_cap_would_lift_it(any_backend):
    logits, labels, grads = with_entropy(5, 40001, dtype=BF16)
    logits[:, 39990:], labels = torch.nan, labels.clamp(max=39989)
    *found, grad = step(logits, labels, grads, vocab_size=39990, **FORMULA, backend=any_backend)
    assert_right([*found, grad[:, :39990]], logits[:, :39990], labels, grads, **FORMULA)
    assert not grad[:, 39990:].any()


@pytest.mark.parametrize(("dtype", "options"), [(FP32, {}), (BF16, FORMULA)], ids=["", "capped"])
def test_masked_logits(any_backend, dtype, options):
    """Whole threads and a whole part see only -inf."""
    logits, labels, grads = with_entropy(5, 40001, dtype=dtype)
    logits[:, 3:39000] = -math.inf
    labels[3:] = 1
    found = step(logits, labels, grads, **options, backend=any_backend)
    assert_right(found, logits.clamp(min=-1e30) if options else logits, labels, grads, **options)


def test_the_argmax_is_that_of_the_logits_where_the_cap_ties_them(any_backend):
    logits, labels, _ = inputs(4, 300)
    logits[0, 7], logits[0, 200], logits[2], logits[3, 5] = 1e3, 2e3, -math.inf, math.nan
    assert transformed(logits, softcap=8.0)[0, [7, 200]].tolist() == [8, 8]
    options = {"return_argmax": True, "return_entropy": True, "backend": any_backend}
    losses, argmax, entropy = cross_entropy(logits, labels, softcap=8.0, **options)
    assert argmax.tolist() == [200, logits[1].argmax(), -1, -1]
    assert [losses[2].item(), entropy[2].item()] == pytest.approx([math.log(300)] * 2)
    assert losses[3].isnan() and entropy[3].isnan()


@pytest.mark.parametrize("used", [0, 1], ids=["losses", "entropy"])
def test_either_result_alone_has_its_gradient(any_backend, used):
    logits, labels, grads = with_entropy(5, 300)
    results = cross_entropy(
        logits.requires_grad_(), labels, return_entropy=True, backend=any_backend
    )
    (grad,) = torch.autograd.grad(results[used], logits, grads[used])
    grads[1 - used].zero_()
    assert_right([*results, grad], logits, labels, grads)
    assert_same_bits(results[0], cross_entropy(logits, labels, backend=any_backend))


def test_incoming_gradients_of_any_strides(backend):
    logits, labels, (loss_grad, _) = with_entropy(3, 4, 300)
    grads = [loss_grad[0].expand(3, 4), draw(4, 6, seed=3).T[::2]]
    assert_right(step(logits, labels, grads, backend=backend), logits, labels, grads)


def test_second_derivatives():
    layer = Layer.draw(4, 7, torch.float64)
    hidden, weight, bias = (each.cpu().requires_grad_() for each in layer[:3])
    labels, options = layer.labels.cpu(), {**FORMULA, "return_entropy": True}

    def through_layer(hidden, weight, bias):
        return linear_cross_entropy(hidden, weight, labels, bias=bias, **options)

    def from_logits(logits):
        return cross_entropy(logits, labels, **options)

    for function, leaves in (through_layer, (hidden, weight, bias)), (from_logits, hidden[:, :7]):
        assert torch.autograd.gradcheck(function, leaves)
        assert torch.autograd.gradgradcheck(function, leaves)


def test_a_compiled_temperature_may_change_on_every_step():
    torch.compiler.reset()
    compiled = torch.compile(cross_entropy, fullgraph=True, backend="aot_eager")
    arguments = with_entropy(5, 300)
    for step_number, scale in enumerate([0.5, 0.7, 1.3, 2.0]):
        options = {"logit_scale": scale, "softcap": 8 * scale}
        with torch.compiler.set_stance("fail_on_recompile" if step_number > 1 else "default"):
            assert_right(step(*arguments, compiled, **options), *arguments, **options)
