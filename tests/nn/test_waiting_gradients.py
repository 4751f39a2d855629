"""A gradient that goes around autograd arrives once, or something raises.

With ones of 4 x 8 and an eps of 0, the sum of a norm's result gives its weight a gradient of 4.
"""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch._functorch import config
from torch.func import functional_call
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

import pytriton_ops as ops
from pytriton_ops import finish_exact_weight_grads as finish
from pytriton_ops.runtime import torch_private
from tests.support.device import record
from tests.support.processes import run_in_process

UNFINISHED = "finish_exact_weight_grads"


def ones(*shape):
    return torch.ones(shape or (4, 8), device="cuda", requires_grad=True)


def holds(tensor, value):
    return tensor.flatten().tolist() == pytest.approx([value] * tensor.numel(), rel=2.0**-20)


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")


@pytest.fixture(autouse=True)
def graphs_may_be_retained():
    with config.patch(donated_buffer=False):
        yield


@pytest.fixture(params=["eager", "compiled"])
def convert(request):
    return compiled if request.param == "compiled" else lambda function: function


class Gated(ops.GatedRMSNorm):
    def forward(self, x):
        return super().forward(x, torch.full_like(x, 100.0))  # its sigmoid is 1


@pytest.fixture(params=[ops.RMSNorm, partial(Gated, activation="sigmoid")], ids=["plain", "gated"])
def norm(request):
    exact = request.param(8, 0.0, exact_weight_grad=True)
    yield exact
    finish(exact)


def test_a_step_before_the_finish_raises_and_loses_nothing(norm, convert):
    optimizer = torch.optim.SGD(norm.parameters(), lr=0.5)
    with record() as seen:
        convert(norm)(ones()).sum().backward()
    assert "rms_norm_exact_dweight" in seen.kernel_names
    with pytest.raises(RuntimeError, match=UNFINISHED):
        optimizer.step()
    finish(norm)
    optimizer.step()
    assert holds(norm.weight, 1 - 2)


@pytest.mark.parametrize("by_name", [False, True])
def test_a_closure_is_checked_after_it_has_run(norm, by_name):
    optimizer = torch.optim.SGD(norm.parameters(), lr=0.5)
    step = (lambda closure: optimizer.step(closure=closure)) if by_name else optimizer.step
    with pytest.raises(RuntimeError, match=UNFINISHED):
        step(lambda: norm(ones()).sum().backward())
    step(lambda: finish(norm))
    assert holds(norm.weight, 1 - 2)


def test_an_optimizer_of_master_copies_raises_and_one_of_other_tensors_does_not(norm):
    norm(ones()).sum().backward()
    torch.optim.SGD([*nn.Linear(1, 1).parameters(), ones(8)]).step()
    narrow = ops.RMSNorm(8, dtype=torch.bfloat16, exact_weight_grad=True)
    narrow(ones()).sum().backward()
    with pytest.raises(RuntimeError, match=UNFINISHED):
        torch.optim.SGD([narrow.weight.detach().float()]).step()
    finish(narrow)


def test_the_optimizers_own_hook_may_finish(norm):
    optimizer = torch.optim.SGD(norm.parameters(), lr=0.5)
    optimizer.step()
    optimizer.register_step_pre_hook(lambda *_: finish(norm))
    norm(ones()).sum().backward()
    optimizer.step()
    assert holds(norm.weight, 1 - 2)


def test_a_copy_has_no_gradient_and_so_no_sum(norm):
    norm(ones()).sum().backward()
    twin = copy.deepcopy(norm)
    twin(ones()).sum().backward()
    finish([norm, twin])
    assert holds(norm.weight.grad, 4) and holds(twin.weight.grad, 4)


@pytest.mark.parametrize("option", ["exact_weight_grad", "fuse_wgrad_accumulation"])
def test_a_hook_on_the_weight_gets_its_gradient(option):
    norm = ops.RMSNorm(8, 0.0, **{option: True})
    norm.weight.main_grad = torch.zeros(8, device="cuda")
    norm.weight.register_hook(lambda gradient: gradient / 2)
    norm(ones()).sum().backward()
    finish(norm)
    assert holds(norm.weight.grad + norm.weight.main_grad, 2)


def replayed_without_the_finish():
    norm, x = ops.RMSNorm(8, 0.0, exact_weight_grad=True), ones().detach()
    optimizer, graph = torch.optim.SGD(norm.parameters(), lr=0.5), torch.cuda.CUDAGraph()
    norm.weight.grad = torch.zeros(8, device="cuda")
    with torch.cuda.graph(graph):
        norm(x).sum().backward()
    graph.replay(), finish(norm), optimizer.step()
    assert holds(norm.weight, 1 - 2)
    graph.replay()
    with mock.patch.object(torch_private, "assert_on_device") as asserted:  # it ends a process
        optimizer.step()
    condition, complaint = asserted.call_args.args
    assert not condition and UNFINISHED in complaint


def test_a_replayed_backward_is_checked_on_the_device():
    run_in_process(replayed_without_the_finish, caching_allocator=True)


@pytest.mark.parametrize("kind", ["tensor", "parameter", "parameter of the same memory"])
def test_a_weight_that_functional_call_lends_gets_the_gradient(norm, convert, kind):
    lent = ones(8) if kind != "parameter of the same memory" else norm.weight.detach()
    lent = lent if kind == "tensor" else nn.Parameter(lent)
    convert(lambda x, w: functional_call(norm, {"weight": w}, x))(ones(), lent).sum().backward()
    finish(norm)
    assert holds(lent.grad, 4) and holds(norm.weight.grad, 0)


def test_a_weight_that_is_computed_from_the_norms_own(norm):
    functional_call(norm, {"weight": 3 * norm.weight}, ones()).sum().backward()
    finish(norm)
    assert holds(norm.weight.grad, 12)


def test_a_parametrised_weight_gets_the_gradient(norm, convert):
    parametrize.register_parametrization(norm, "weight", nn.ReLU())
    convert(norm)(ones()).sum().backward()
    finish(norm)
    assert holds(norm.parametrizations.weight.original.grad, 4)


def test_autograd_grad_returns_the_gradient_and_adds_nothing(norm, convert):
    y = convert(norm)(ones()).sum()
    assert holds(torch.autograd.grad(y, norm.weight, retain_graph=True)[0], 4)
    y.backward()
    finish(norm)
    assert holds(norm.weight.grad, 4)


def test_torchs_zero_bubble_passes_still_sum_exactly(norm):
    from torch.distributed.pipelining._backward import stage_backward_input, stage_backward_weight

    for _ in range(3):
        x = ones()
        y = norm(x * 1)
        _, groups = stage_backward_input([y * 1], [ones().detach()], [x], norm.parameters())
        stage_backward_weight(norm.parameters(), groups)
    assert holds(norm.weight.grad, 0)
    finish(norm)
    assert holds(norm.weight.grad, 12)


@pytest.mark.parametrize("owner", ["module", "optimizer"])
def test_zero_grad_discards_the_sum(norm, convert, owner):
    run = convert(norm)
    (run(ones()) * torch.nan).sum().backward()
    (norm if owner == "module" else torch.optim.SGD(norm.parameters())).zero_grad()
    run(ones()).sum().backward()
    finish(norm)
    assert holds(norm.weight.grad, 4)


@pytest.mark.parametrize("when", ["before the forward", "before the backward"])
@pytest.mark.parametrize("how", ["in place", "by hand"])
def test_a_gradient_that_is_cleared_in_another_way_raises(norm, convert, how, when):
    run = convert(norm)
    (run(ones()) * torch.nan).sum().backward()
    next_step = partial(run, ones()) if when == "before the forward" else run(ones()).sum().backward
    norm.zero_grad(set_to_none=False) if how == "in place" else setattr(norm.weight, "grad", None)
    with pytest.raises(RuntimeError, match=rf"{UNFINISHED}.*set_to_none=True"):
        next_step()
    norm.zero_grad()
    run(ones()).sum().backward()
    finish(norm)
    assert holds(norm.weight.grad, 4)


@pytest.mark.parametrize("how", ["replaced", "main_grad", "held elsewhere"])
def test_so_does_one_that_is_replaced_or_cleared_before_the_finish(norm, how):
    if how == "main_grad":
        norm.weight.main_grad = torch.zeros(8, device="cuda")
    norm(ones()).sum().backward()
    held = norm.weight.grad
    if how == "replaced":
        norm.weight.grad = torch.zeros_like(held)
    else:
        norm.weight.main_grad.zero_() if how == "main_grad" else norm.zero_grad()
    with pytest.raises(RuntimeError, match="taken away or changed in place"):
        finish(norm) if how == "held elsewhere" else norm(ones())


def test_microbatches_with_another_use_of_the_weight_between_them(norm):
    for _ in range(2):
        norm.zero_grad(set_to_none=False)
        norm(ones()).sum().backward()
        (100 * norm.weight.sum()).backward()
        norm(ones()).sum().backward()
        finish(norm)
        assert holds(norm.weight.grad, 108)


# Each gives its weight a gradient of 4. The cross entropy's is -4 in the label's row.
def plain(x, weight, into):
    return ops.rms_norm(x, weight, 0.0, weight_grad_into=into).sum()


def gated(x, weight, into):
    gate = torch.full_like(x, 100.0)
    return ops.gated_rms_norm(
        x, gate, weight, 0.0, activation="sigmoid", weight_grad_into=into
    ).sum()


def linear(x, weight, into):
    labels = x.new_zeros(4, dtype=torch.int64)
    return 2 * ops.linear_cross_entropy(x, weight, labels, weight_grad_into=into).sum()


def weight_and_buffer(function):
    weight = nn.Parameter(ones(2, 8) if function is linear else ones(8))
    return weight, torch.zeros_like(weight)


def in_two_passes(loss, x, weight, buffer):
    torch.autograd.grad(loss, x, retain_graph=True)
    assert holds(buffer, 0)
    torch.autograd.grad(loss, weight)
    assert holds(buffer.abs(), 4)


WEIGHTS = {
    "a parameter": lambda weight, other: weight,
    "doubled": lambda weight, other: weight * 2,
    "of two parameters": lambda weight, other: weight * other,
    "a view": lambda weight, other: weight.view_as(weight),
}


@pytest.mark.parametrize("made", WEIGHTS.values(), ids=WEIGHTS)
@pytest.mark.parametrize("function", [plain, gated, linear])
def test_a_compiled_zero_bubble_backward_adds_once(function, made):
    (weight, buffer), x, other = weight_and_buffer(function), ones(), nn.Parameter(ones(8))
    block = compiled(lambda x: function(x, made(weight, other), buffer))
    in_two_passes(block(x), x, weight, buffer)


@pytest.mark.parametrize("where", ["outside", "outside a checkpoint", "inside, for Inductor"])
def test_so_it_does_wherever_the_weight_is_computed(where):
    (weight, buffer), x = weight_and_buffer(plain), ones()
    if where == "outside":
        loss = compiled(plain)(x, weight * 2, buffer)
    elif where == "outside a checkpoint":
        block = compiled(lambda x: plain(x, weight * 2, buffer))
        loss = checkpoint(block, x, use_reentrant=False)
    else:
        loss = torch.compile(lambda x: plain(x, weight * 2, buffer), fullgraph=True)(x)
    in_two_passes(loss, x, weight, buffer)


def test_so_it_does_where_autocast_casts_the_weight():
    (weight, buffer), x = weight_and_buffer(linear), ones()
    with torch.autocast("cuda", torch.bfloat16):
        loss = compiled(linear)(x, weight, buffer)
    in_two_passes(loss, x, weight, buffer)


def test_a_pass_that_cannot_be_told_raises():
    (weight, buffer), x = weight_and_buffer(plain), ones()
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda tensor: tensor):
        loss = compiled(lambda x: plain(x, weight * 2, buffer))(x)
    with pytest.raises(RuntimeError, match="cannot tell whether this backward pass wants"):
        torch.autograd.grad(loss, x)
    assert holds(buffer, 0)


@pytest.mark.parametrize("function", [plain, gated, linear])
def test_a_buffer_must_be_handed_to_torchs_optimizers(function, convert):
    weight, buffer = weight_and_buffer(function)
    optimizer = torch.optim.SGD([weight], lr=0.5)
    convert(function)(ones(), weight, buffer).backward()
    with pytest.raises(RuntimeError, match=r"SGD would step on a weight of shape .* weight\.grad"):
        optimizer.step()
    weight.grad = buffer.clone()
    optimizer.step()
    assert holds((weight - 1).abs(), 2)


@pytest.mark.parametrize("case", ["clipped", "zero-bubble", "another use", "sharded optimizer"])
def test_what_is_no_hand_over(case):
    class Wrapper(torch.optim.Optimizer):
        def step(self):
            inner.step()

    (weight, buffer), x = weight_and_buffer(plain), ones()
    inner, loss = torch.optim.SGD([weight], lr=1.0), plain(x, weight, buffer)
    weight.grad = None if case == "zero-bubble" else torch.zeros_like(weight)
    if case == "zero-bubble":
        (weight.grad,) = torch.autograd.grad(loss, weight)
    else:
        (loss + (100 * weight.sum() if case == "another use" else 0)).backward()
    if case == "clipped":
        nn.utils.clip_grad_norm_(weight, 1.0)
    optimizer = Wrapper([weight], {}) if case == "sharded optimizer" else inner
    with pytest.raises(RuntimeError, match="went to weight_grad_into"):
        optimizer.step()
    weight.grad.data.add_(buffer)
    optimizer.step()
    assert holds(weight, 1 - (104 if case == "another use" else 4))


def test_a_buffer_that_was_emptied_holds_nothing_back():
    weight, buffer = weight_and_buffer(plain)
    plain(ones(), weight, buffer).backward()
    buffer.zero_()
    torch.optim.SGD([weight], lr=1.0).step()
    assert holds(weight, 1)


def test_a_buffer_that_is_the_gradient_or_that_the_optimizer_reads():
    class ReadsMainGrad(torch.optim.Optimizer):
        def step(self):
            norm.weight.data -= norm.weight.main_grad

    norm = ops.RMSNorm(8, 0.0, fuse_wgrad_accumulation=True)
    norm.weight.main_grad = torch.zeros(8, device="cuda")
    norm(ones()).sum().backward()
    with pytest.raises(RuntimeError, match="went to weight_grad_into or main_grad"):
        torch.optim.SGD(norm.parameters()).step()
    ReadsMainGrad(norm.parameters(), {}).step()
    assert holds(norm.weight, 1 - 4)

    norm.weight.grad = norm.weight.main_grad.zero_()
    norm(ones()).sum().backward()
    torch.optim.SGD(norm.parameters(), lr=1.0).step()
    assert holds(norm.weight, 1 - 8)
