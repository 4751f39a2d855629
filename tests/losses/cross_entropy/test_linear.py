"""`linear_cross_entropy` against float64, and the matrix products that it spends."""

import math
from unittest import mock

import pytest
import torch

from pytriton_ops import linear_cross_entropy
from pytriton_ops.nn.main_grad import main_grad_of
from tests.losses.cross_entropy.reference import (
    OPTIONS,
    assert_linear_right,
    linear_expected,
    linear_inputs,
    linear_step,
)
from tests.support.accuracy import assert_accurate, assert_same_bits, relative_rms_error
from tests.support.device import record

WORDS, SLICES = 4500, 3
EVERYTHING = {**OPTIONS, "return_argmax": True}


def products_in(seen):
    return sum(name.removeprefix("aten::").startswith(("mm", "addmm")) for name in seen.torch_ops)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_several_slices(any_backend, dtype):
    arguments = linear_inputs((2, 5), 16, WORDS + 1, dtype)
    with record() as seen:
        found = linear_step(*arguments, backend=any_backend, max_kept_bytes=0, **EVERYTHING)
    assert_linear_right(found, *arguments, **OPTIONS)
    assert [each.dtype for each in found] == [torch.float32, torch.int64, dtype, dtype]
    kernels = ["scan"] * SLICES + ["finish"] + ["backward"] * SLICES
    assert seen.kernel_names == [f"cross_entropy_{k}" for k in kernels if any_backend != "torch"]


@pytest.mark.parametrize(("rows", "words"), [((), 3), ((7,), 2048), ((3,), 2049)])
def test_other_sizes(any_backend, rows, words):
    arguments = linear_inputs(rows, 5, words, torch.bfloat16)
    assert_linear_right(linear_step(*arguments, backend=any_backend), *arguments)


@pytest.mark.parametrize("words", [248_320, 262_144], ids=["Qwen3.5", "Gemma"])
def test_the_largest_real_vocabularies(backend, words):
    arguments = linear_inputs((3,), 4, words, torch.bfloat16)
    assert_linear_right(linear_step(*arguments, backend=backend), *arguments)


def test_strided_inputs(any_backend):
    hidden, weight, labels, loss_grad = linear_inputs((3, 4), 16, WORDS, torch.bfloat16)
    arguments = hidden.transpose(0, 1), weight.T.contiguous().T, labels.T, loss_grad.T
    assert_linear_right(linear_step(*arguments, backend=any_backend), *arguments)


def test_no_rows(any_backend):
    losses, hidden_grad, weight_grad = linear_step(*linear_inputs((0,), 8, 40), backend=any_backend)
    assert (losses.shape, hidden_grad.shape, weight_grad.shape) == ((0,), (0, 8), (40, 8))
    assert not weight_grad.any()


def test_padding_and_ignored_tokens_may_hold_nan(any_backend):
    hidden, weight, labels, loss_grad = arguments = linear_inputs((6,), 16, WORDS, torch.bfloat16)
    loss_grad[4] = 0
    spoiled = hidden.index_fill(0, torch.tensor([1, 4], device="cuda"), math.nan)
    padded = torch.nn.functional.pad(weight, (0, 0, 0, 108), value=math.nan)
    losses, hidden_grad, weight_grad = linear_step(
        spoiled, padded, labels, loss_grad, vocab_size=WORDS, backend=any_backend
    )
    assert losses.isnan().tolist() == [False] * 4 + [True, False] and losses[1] == 0
    _, true_hidden_grad, true_weight_grad = linear_expected(*arguments)
    assert_accurate(hidden_grad, true_hidden_grad)
    assert_accurate(weight_grad[:WORDS], true_weight_grad)
    assert not weight_grad[WORDS:].any()


def test_fp16_loss_scaling(any_backend):
    *arguments, loss_grad = linear_inputs((6,), 16, WORDS, torch.float16)
    arguments.append(loss_grad.sign() * 2.0**12)
    assert_linear_right(linear_step(*arguments, backend=any_backend), *arguments)


def test_the_hidden_states_gradient_is_rounded_once(any_backend):
    """The first slice gives 256 and the seven others 1 each, which bf16 would drop one by one."""
    words = 2**14
    hidden = torch.zeros(1, 1, dtype=torch.bfloat16, device="cuda")
    weight = torch.ones(words, 1, dtype=torch.bfloat16, device="cuda")
    weight[:2048], weight[-1] = 256, 0
    labels, loss_grad = torch.tensor([words - 1]).cuda(), torch.tensor([8.0]).cuda()
    _, hidden_grad, _ = linear_step(hidden, weight, labels, loss_grad, backend=any_backend)
    assert hidden_grad.item() == 262  # 263 - 2^-11, rounded


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_weights_gradient_is_added_to_a_buffer(any_backend, dtype):
    hidden, weight, labels, loss_grad = arguments = linear_inputs((6,), 16, WORDS, dtype)
    into = torch.zeros(weight.shape, device="cuda")
    weight.requires_grad_()
    for _ in range(2):
        losses = linear_cross_entropy(
            hidden, weight, labels, weight_grad_into=into, backend=any_backend
        )
        losses.backward(loss_grad)
    assert weight.grad is None and not torch.equal(into, into.bfloat16().float())
    assert_accurate(into / 2, linear_expected(*arguments)[2])


def test_megatrons_main_grad_is_told_of_it(backend):
    hidden, weight, labels, loss_grad = arguments = linear_inputs((6,), 16, 40, torch.bfloat16)
    weight = torch.nn.Parameter(weight)
    weight.main_grad, weight.grad_added_to_main_grad = torch.zeros(40, 16, device="cuda"), False
    options = {"weight_grad_into": main_grad_of(weight), "backend": backend}
    linear_cross_entropy(hidden, weight, labels, **options).backward(loss_grad)
    assert weight.grad_added_to_main_grad and weight.grad is not None
    assert_accurate(weight.main_grad, linear_expected(*arguments)[2])


@pytest.mark.parametrize("wanted", [["hidden"], ["weight"], ["hidden", "weight"]])
@pytest.mark.parametrize(
    ("is_frozen", "budget"), [(False, 0), (True, 0), (False, None), (True, None)]
)
def test_a_gradient_that_is_not_wanted_costs_no_product(backend, wanted, is_frozen, budget):
    hidden, weight, labels, loss_grad = arguments = linear_inputs((6,), 16, WORDS, torch.bfloat16)
    leaves = {"hidden": hidden, "weight": weight}
    for name, leaf in leaves.items():
        leaf.requires_grad_(name in wanted or not is_frozen)
    with record() as seen:
        losses = linear_cross_entropy(
            hidden, weight, labels, max_kept_bytes=budget, backend=backend
        )
        losses.backward(loss_grad, inputs=None if is_frozen else [leaves[name] for name in wanted])
    assert products_in(seen) == (1 + len(wanted) if budget is None else SLICES * (2 + len(wanted)))
    true = dict(zip(leaves, linear_expected(*arguments)[1:], strict=True))
    for name in wanted:
        assert_accurate(leaves[name].grad, true[name], name)


def test_a_pass_that_does_not_want_the_weight_leaves_the_buffer(backend):
    hidden, weight, labels, loss_grad = linear_inputs((6,), 16, 40)
    options = {"weight_grad_into": torch.zeros_like(weight), "backend": backend}
    leaves = hidden.requires_grad_(), weight.requires_grad_()
    (grad,) = torch.autograd.grad(
        linear_cross_entropy(*leaves, labels, **options), hidden, loss_grad
    )
    assert grad.any() and not options["weight_grad_into"].any()


@pytest.mark.parametrize(
    ("device", "backend"), [("cpu", None), ("cuda", "torch"), ("cuda", "cuda")]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_autocast_around_the_backward_alone_changes_nothing(device, backend, dtype):
    hidden, weight, labels, loss_grad = (
        t.to(device) for t in linear_inputs((6,), 16, WORDS, dtype)
    )
    leaves = hidden.requires_grad_(), weight.requires_grad_()
    losses = linear_cross_entropy(*leaves, labels, backend=backend)
    with torch.autocast(device, torch.bfloat16):
        grads = torch.autograd.grad(losses, leaves, loss_grad)
    assert_linear_right([losses, *grads], hidden, weight, labels, loss_grad)


def test_nor_does_autocast_around_a_second_derivative():
    def second_derivative(under_autocast):
        hidden, weight, labels, _ = (t.cpu() for t in linear_inputs((6,), 16, 40, torch.float32))
        loss = linear_cross_entropy(hidden.requires_grad_(), weight, labels).sum()
        (first,) = torch.autograd.grad(loss, hidden, create_graph=True)
        with torch.autocast("cpu", torch.bfloat16, enabled=under_autocast):
            return torch.autograd.grad(first, hidden, first.detach())[0]

    assert second_derivative(False).any()
    assert torch.equal(second_derivative(True), second_derivative(False))


def test_fp16_accumulation(backend):
    """A GPU refuses the fp32 result of such a product, and the simulator has no such setting."""
    arguments = linear_inputs((6,), 16, WORDS, torch.float16)
    into, refusal = torch.zeros(WORDS, 16, device="cuda"), RuntimeError("an fp32 out_dtype")
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    try:
        with mock.patch.object(torch, "addmm", side_effect=refusal):
            _, hidden_grad, _ = linear_step(*arguments, weight_grad_into=into, backend=backend)
    finally:
        torch.backends.cuda.matmul.allow_fp16_accumulation = False
    _, *true = linear_expected(*arguments)
    for found, exact in zip((hidden_grad, into), true, strict=True):
        assert relative_rms_error(found, exact.value) < 2.0**-10  # two roundings to fp16


def test_autocast_casts_both_as_for_a_linear_layer(any_backend):
    hidden, weight, *rest = linear_inputs((6,), 16, WORDS, torch.bfloat16)
    expected = linear_step(hidden, weight, *rest, backend=any_backend)

    def under_autocast(*arguments):
        with torch.autocast("cuda", torch.bfloat16):
            return linear_cross_entropy(*arguments, backend=any_backend)

    for dtype in torch.float32, torch.float16:
        *found, weight_grad = linear_step(hidden, weight.to(dtype), *rest, under_autocast)
        for ours, same in zip(found, expected, strict=False):
            assert_same_bits(ours, same)
        assert weight_grad.dtype == dtype
        if dtype == torch.float16 and any_backend != "torch":  # a bf16 product, as in F.linear
            assert_same_bits(weight_grad, expected[-1].half())
        else:
            assert_accurate(weight_grad, linear_expected(hidden, weight, *rest)[2])


def test_under_autocast_no_copy_of_the_weight_is_kept(any_backend):
    hidden, weight, labels, _ = linear_inputs((6,), 16, WORDS)
    saved = []
    with (
        torch.autocast("cuda", torch.bfloat16),
        torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None),
    ):
        linear_cross_entropy(hidden, weight.requires_grad_(), labels, backend=any_backend)
    assert [each.data_ptr() for each in saved if each.shape == weight.shape] == [weight.data_ptr()]
