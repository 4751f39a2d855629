"""Logits that the forward keeps spare the backward a matrix product, and change no result."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from pytriton_ops import linear_cross_entropy
from pytriton_ops.losses.cross_entropy import products as linear_products
from pytriton_ops.runtime.operator import forget_prepared_calls
from tests.losses.cross_entropy.every_option import FORMULA, Layer
from tests.losses.cross_entropy.reference import (
    assert_linear_right,
    draw,
    linear_inputs,
    linear_step,
)
from tests.losses.cross_entropy.test_linear import products_in
from tests.losses.cross_entropy.watching import products
from tests.support.accuracy import assert_same_bits
from tests.support.device import record
from tests.support.long import long_except
from tests.support.processes import run_in_process

BF16, FP32 = torch.bfloat16, torch.float32
ROWS, CLASSES = 6, 4501  # slices of 2048, and a last one that ends in part of a vector
KEPT_COLUMNS = [0, 640, 2048, 4200, CLASSES]


def saved_by(function, *arguments, **options):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        function(*arguments, **options)
    return sum(each.nbytes for each in saved if not any(each is given for given in arguments))


@pytest.mark.parametrize("classes", [4480, CLASSES])
def test_three_products_in_at_most_eight_launches(backend, classes):
    arguments = linear_inputs((2, 3), 16, classes, BF16)
    with record() as seen:
        found = linear_step(*arguments, backend=backend)
    assert_linear_right(found, *arguments)
    assert products_in(seen) == len(seen.launches) == 3
    assert len(seen.launches) + len(seen.torch_ops) == (7 if classes == 4480 else 8)


@pytest.mark.parametrize("columns", KEPT_COLUMNS)
def test_only_the_excess_is_made_again_and_the_losses_keep_their_bits(any_backend, columns):
    hidden, weight, labels, _ = arguments = linear_inputs((ROWS,), 16, CLASSES, BF16)
    options = {"max_kept_bytes": ROWS * columns * 2, "backend": any_backend}
    with products() as made:
        found = linear_step(*arguments, **options)
    assert_linear_right(found, *arguments)
    assert_same_bits(found[0], linear_cross_entropy(hidden, weight, labels, backend=any_backend))
    kept = columns if columns == CLASSES else columns // 2048 * 2048
    assert made.multiplications == ROWS * 16 * (4 * CLASSES - kept)

    saved = saved_by(linear_cross_entropy, hidden, weight.requires_grad_(), labels, **options)
    assert 0 <= saved - 8 * ROWS - ROWS * kept * 2 < ROWS * 64 * 2


@pytest.mark.parametrize("columns", KEPT_COLUMNS)
def test_logits_are_made_again_in_the_products_that_first_made_them(backend, columns, monkeypatch):
    """On a GPU, a product of another shape may round differently."""
    made, project = [], linear_products.project
    monkeypatch.setattr(linear_products, "project", lambda *a: made.append(a[0]) or project(*a))
    forget_prepared_calls()
    hidden, weight, labels, loss_grad = linear_inputs((ROWS,), 16, CLASSES, BF16)
    options = {"max_kept_bytes": ROWS * columns * 2, "backend": backend}
    losses = linear_cross_entropy(hidden.requires_grad_(), weight, labels, **options)
    passes = [made.copy()]
    for _ in range(2):
        made.clear()
        torch.autograd.grad(losses, hidden, loss_grad, retain_graph=True)
        passes.append(made.copy())
    forget_prepared_calls()
    forward, first, second = passes
    assert forward and second == forward and first == forward[columns >= 2048 :]


@pytest.mark.parametrize(
    ("dtype", "logits_dtype", "columns"),
    long_except(
        [(d, w, c) for d, w in ((BF16, None), (BF16, FP32), (FP32, None)) for c in KEPT_COLUMNS],
        (BF16, None, 4200),
        (BF16, None, CLASSES),
    ),
    ids=str,
)
def test_with_every_option(any_backend, dtype, logits_dtype, columns):
    layer, budget = Layer.draw(ROWS, CLASSES, dtype), (logits_dtype or dtype).itemsize * ROWS
    options = {"logits_dtype": logits_dtype, "max_kept_bytes": budget * columns}
    layer.assert_right(layer.step(**options, **FORMULA, backend=any_backend), **FORMULA)


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize("has_bias", [False, True])
def test_logits_in_fp32_are_not_rounded(any_backend, dtype, has_bias):
    small = 0.125 if dtype == BF16 else 2.0**-6
    hidden = torch.ones(1, 2, dtype=dtype, device="cuda", requires_grad=True)
    weight = torch.tensor([[32, small * (not has_bias)], [32, 0]], dtype=dtype, device="cuda")
    bias = torch.tensor([small, 0], dtype=dtype, device="cuda") if has_bias else None
    given, options = (
        (hidden, weight, torch.tensor([0]).cuda()),
        {"bias": bias, "backend": any_backend},
    )
    exact = 0.632599 if dtype == BF16 else 0.685365
    assert linear_cross_entropy(*given, **options).item() == pytest.approx(0.693147, abs=1e-6)
    loss = linear_cross_entropy(*given, **options, logits_dtype=FP32)
    assert loss.item() == pytest.approx(exact, abs=1e-6)
    assert torch.autograd.grad(loss, hidden)[0].dtype == dtype


def test_the_default_budget_follows_the_weight():
    def kept_bytes(rows, classes, features):
        hidden, weight = (torch.empty(n, features, device="meta") for n in (rows, classes))
        labels = torch.empty(rows, dtype=torch.int64, device="meta")
        return saved_by(linear_cross_entropy, hidden, weight.requires_grad_(), labels) - 8 * rows

    assert kept_bytes(2**12, 2**14, 64) == 32 * 2**20
    assert kept_bytes(2**12, 2**14, 2**10) == 4 * 2**14 * 2**10


def peak_without_gradients():
    hidden, weight, labels, _ = linear_inputs((64,), 16, 32000, BF16)
    peaks = []
    for is_frozen in True, False:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        with torch.set_grad_enabled(is_frozen):
            linear_cross_entropy(hidden, weight.requires_grad_(not is_frozen), labels)
        peaks.append(torch.cuda.max_memory_allocated() - before)
    return max(peaks)


def test_nothing_is_kept_when_no_gradient_is_wanted():
    assert 0 < run_in_process(peak_without_gradients, caching_allocator=True) < 64 * 32000 * 2 / 4


@pytest.mark.parametrize("columns", [4200, CLASSES])
@pytest.mark.parametrize("way", ["eager", "compiled", "watched", "checkpointed"])
def test_later_passes_with_other_incoming_gradients_are_right(way, columns):
    torch.compiler.reset()
    hidden, weight, labels, _ = linear_inputs((ROWS,), 16, CLASSES, BF16)
    leaves = hidden.requires_grad_(), weight.requires_grad_()

    def function(*given):
        return linear_cross_entropy(*given, max_kept_bytes=ROWS * columns * 2)

    if way == "checkpointed":
        losses = checkpoint(function, *leaves, labels, use_reentrant=False)
    else:
        run = torch.compile(function, backend="aot_eager") if way == "compiled" else function
        losses = run(*leaves, labels)
    for seed in range(3):
        loss_grad = draw(ROWS, seed=seed)
        with FlopCounterMode(display=False) if way == "watched" else torch.no_grad():
            grads = torch.autograd.grad(losses, leaves, loss_grad, retain_graph=True)
        assert_linear_right([losses, *grads], hidden, weight, labels, loss_grad)


def test_a_zero_bubble_backward_takes_one_gradient_at_a_time(backend):
    hidden, weight, labels, loss_grad = arguments = linear_inputs((ROWS,), 16, CLASSES, BF16)
    leaves = hidden.requires_grad_(), weight.requires_grad_()
    losses = linear_cross_entropy(*leaves, labels, backend=backend)
    grads = [torch.autograd.grad(losses, each, loss_grad, retain_graph=True)[0] for each in leaves]
    assert_linear_right([losses, *grads], *arguments)


def replay_a_backward_twice():
    hidden, weight, labels, loss_grad = arguments = linear_inputs((ROWS,), 16, CLASSES, BF16)
    leaves, graph = (hidden.requires_grad_(), weight.requires_grad_()), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        linear_step(*arguments)
        losses = linear_cross_entropy(*leaves, labels)
    with torch.cuda.graph(graph, stream=stream):
        grads = torch.autograd.grad(losses, leaves, loss_grad, retain_graph=True)
    for _ in range(2):
        graph.replay()
        assert_linear_right([losses, *grads], *arguments)
        eager = torch.autograd.grad(losses, leaves, loss_grad, retain_graph=True)
        assert_linear_right([losses, *eager], *arguments)


def test_a_captured_backward_leaves_the_logits_for_its_next_replay():
    run_in_process(replay_a_backward_twice, caching_allocator=True)


def test_a_compiled_step_has_three_products_for_any_number_of_rows():
    torch.compiler.reset()
    compiled = torch.compile(
        linear_cross_entropy, fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for rows, columns in (6, CLASSES), (9, CLASSES), (20, 2048):
        arguments = linear_inputs((rows,), 16, CLASSES, BF16)
        stance = "default" if rows == 6 else "fail_on_recompile"
        with torch.compiler.set_stance(stance), products() as made:
            found = linear_step(*arguments, compiled, max_kept_bytes=20 * 2048 * 2)
        assert_linear_right(found, *arguments)
        assert made.multiplications == rows * 16 * (4 * CLASSES - columns)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("budget", [0, None])
def test_what_is_not_finite_reaches_the_weight_only_from_a_token_that_counts(backend, bad, budget):
    hidden, weight, labels, loss_grad = arguments = linear_inputs((ROWS,), 16, CLASSES, BF16)
    spoiled, options = hidden.clone(), {"max_kept_bytes": budget, "backend": backend}
    spoiled[1, 3] = bad
    assert_linear_right(linear_step(spoiled, weight, labels, loss_grad, **options), *arguments)
    spoiled[2, 3] = bad
    assert linear_step(spoiled, weight, labels, loss_grad, **options)[2].isnan().all()


def test_a_cap_does_not_hide_an_overflow_from_a_loss_scaler(any_backend):
    hidden, weight, labels, loss_grad = linear_inputs((ROWS,), 16, 300, BF16)
    loss_grad[3] = 0
    for row, counts in (1, False), (3, False), (2, True):
        hidden[row, 3] = torch.inf
        found = linear_step(hidden, weight, labels, loss_grad, softcap=30.0, backend=any_backend)
        assert found[2].any() and found[2].isfinite().all() != counts
