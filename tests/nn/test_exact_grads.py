"""The module's switch and the finishing call, on one rank."""

import copy

import pytest
import torch
from torch import nn

from pytriton_ops import RMSNorm, finish_exact_weight_grads, rms_norm_forward
from tests.norm.exact.rational import HIDDEN, correctly_rounded_sums, terms_of
from tests.support.accuracy import assert_same_bits
from tests.support.device import no_synchronisation, record


def exact_norm(hidden=HIDDEN, **options):
    return RMSNorm(hidden, exact_weight_grad=True, **options)


def backward(norm, seed=0):
    """Returns the gradient that this pass should give."""
    torch.manual_seed(seed)
    x, dy = torch.randn(2, 30, *norm.weight.shape).to(norm.weight)
    norm(x).backward(dy)
    return correctly_rounded_sums(terms_of(dy, x, rms_norm_forward(x, norm.weight)[1]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_step_gives_each_norm_its_own_gradient(dtype):
    model = nn.ModuleList([exact_norm(dtype=dtype), exact_norm(dtype=dtype)])
    for step in range(2):
        model.zero_grad()
        expected = [backward(norm, 2 * step + index) for index, norm in enumerate(model)]
        with no_synchronisation():
            finish_exact_weight_grads(model)
        for norm, gradient in zip(model, expected, strict=True):
            assert_same_bits(norm.weight.grad, gradient.to(dtype))


def test_other_norms_are_left_alone():
    plain, frozen, unused = RMSNorm(HIDDEN), exact_norm().requires_grad_(False), exact_norm()
    backward(plain)
    before = plain.weight.grad.clone()
    finish_exact_weight_grads([plain, frozen, unused, exact_norm(elementwise_affine=False)])
    assert_same_bits(plain.weight.grad, before)
    assert frozen.weight.grad is None
    assert_same_bits(unused.weight.grad, torch.zeros(HIDDEN))


def test_a_norm_that_is_listed_twice_is_finished_once():
    norm = exact_norm()
    expected = backward(norm)
    finish_exact_weight_grads([norm, nn.Sequential(norm, norm), torch.compile(norm)])
    assert_same_bits(norm.weight.grad, expected)


def test_the_gradient_from_another_use_of_the_weight_is_kept():
    norm = exact_norm()
    expected = backward(norm)
    norm.weight.sum().backward()
    finish_exact_weight_grads(norm)
    assert_same_bits(norm.weight.grad, expected + 1)


@pytest.mark.parametrize("as_tensor", [False, True])
def test_a_main_grad_gets_all_of_fp32_times_the_scale(as_tensor):
    norm = exact_norm(dtype=torch.bfloat16)
    norm.weight.main_grad = torch.zeros(HIDDEN, device="cuda")
    expected = backward(norm)
    finish_exact_weight_grads(norm, scale=torch.tensor([0.3]).cuda() if as_tensor else 0.3)
    assert_same_bits(norm.weight.main_grad, expected * 0.3)
    assert not norm.weight.grad.any()


def test_a_loss_scaler_sees_an_overflow_and_recovers():
    norm, scaler = exact_norm(), torch.amp.GradScaler(init_scale=2.0**127)
    optimizer = torch.optim.SGD(norm.parameters(), lr=1.0)
    x = torch.ones(2, HIDDEN, device="cuda")
    # The sum of two rows is 2^128 in the first step, and fits in the second.
    for expected in (1.0, -1.0):
        optimizer.zero_grad()
        scaler.scale(norm(x).sum() * 1.001).backward()
        finish_exact_weight_grads(norm)
        scaler.step(optimizer)
        scaler.update()
        assert norm.weight.tolist() == pytest.approx([expected] * HIDDEN, abs=0.01)


def test_the_sum_is_no_part_of_a_checkpoint_or_a_copy_and_follows_moves():
    norm = exact_norm(extra_state=False)
    expected = backward(norm)
    assert list(norm.state_dict()) == ["weight"]
    twin = copy.deepcopy(norm)
    finish_exact_weight_grads([twin, norm.cpu()])
    assert not twin.weight.grad.any()
    assert_same_bits(norm.weight.grad, expected)


def test_the_switch_can_be_set_later_and_first_used_in_inference_mode():
    norm = RMSNorm(HIDDEN)
    norm.exact_weight_grad = True
    with torch.inference_mode():
        norm(torch.ones(30, HIDDEN, device="cuda"))
    expected = backward(norm)
    finish_exact_weight_grads(norm)
    assert_same_bits(norm.weight.grad, expected)


def test_a_further_norm_costs_the_finish_one_addition():
    def operators(count):
        norms = [exact_norm() for _ in range(count)]
        for norm in norms:
            backward(norm)
        with record() as activity:
            finish_exact_weight_grads(norms)
        return [name for name in activity.torch_ops if "zero" not in name]

    assert len(operators(5)) - len(operators(2)) == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"scale": "1"}, "scale is '1'; expected"),
        ({"scale": torch.ones(2)}, r"scale has shape \(2,\); expected one element"),
        ({"over": 0}, "over gives 0; expected a process group"),
        ({"over": lambda name, norm: None}, r"over\('', ...\) gives None; expected"),
        ({"model": [torch.ones(1)]}, "model holds a Tensor; expected"),
    ],
)
def test_bad_arguments_are_refused_and_lose_nothing(arguments, message):
    norm = exact_norm()
    expected = backward(norm)
    with pytest.raises((TypeError, ValueError), match=message):
        finish_exact_weight_grads(**{"model": norm, **arguments})
    finish_exact_weight_grads(norm)
    assert_same_bits(norm.weight.grad, expected)
