"""The result shares its original's memory, so a change to one is a change to both."""

import pytest
import torch

from pytriton_ops import attach_loss, keep_in_graph

ORIGINALS = {"tensor": lambda a: a + 0, "view": lambda a: (a + 0).view(2)}


@pytest.fixture(params=[attach_loss, keep_in_graph])
def attach(request):
    return lambda h: request.param(h, torch.ones((), device="cuda", requires_grad=True))


@pytest.fixture
def a():
    return torch.ones(2, device="cuda", requires_grad=True)


def result_changed_and_original_used(h, attach):
    attach(h).mul_(2)
    return h.sum()


def result_changed_and_both_used(h, attach):
    return (attach(h).mul_(2) + h).sum()


def original_changed_and_result_used(h, attach):
    result = attach(h)
    h.mul_(2)
    return result.sum()


def both_changed(h, attach):
    result = attach(h).mul_(2)
    h.mul_(2)
    return result.sum()


@pytest.mark.parametrize("original", ORIGINALS)
@pytest.mark.parametrize(
    "program",
    [
        result_changed_and_original_used,
        result_changed_and_both_used,
        original_changed_and_result_used,
        both_changed,
    ],
)
def test_a_gradient_that_would_not_fit_the_value_is_refused(program, original, attach, a):
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        program(ORIGINALS[original](a), attach).backward()


@pytest.mark.parametrize("original", ORIGINALS)
def test_the_result_may_be_changed_freely_once_the_original_is_gone(original, attach, a):
    h = ORIGINALS[original](a)
    side = h.sum()
    h = attach(h)
    (h.mul_(2).mul_(3).sum() + side).backward()
    assert a.grad.tolist() == [7, 7]


def test_the_result_may_be_changed_if_the_original_has_no_other_use(attach, a):
    def layer():
        h = a * 2
        result = attach(h)
        result += a
        return result

    layer().sum().backward()
    assert a.grad.tolist() == [3, 3]


def test_a_compiled_result_is_a_copy(a):
    @torch.compile(fullgraph=True, backend="aot_eager")
    def program():
        return result_changed_and_both_used(a + 0, lambda h: attach_loss(h, a.sum(), 0.5))

    value = program()
    value.backward()
    assert (value.item(), a.grad.tolist()) == (6, [3.5, 3.5])
