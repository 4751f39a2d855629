"""Megatron's protocol for adding straight to the gradient bucket."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from pytriton_ops import RMSNorm
from tests.nn.running import HIDDEN, norm_launches, randomised
from tests.norm.inputs import BF16, FP32, MANY_ROWS, normal
from tests.support.accuracy import FP32_NOISE, assert_accurate, reference, relative_rms_error
from tests.support.device import record


def fused_norm(backend=None, main_grad_dtype=FP32, **options):
    options = {"fuse_wgrad_accumulation": True, **options}
    norm = randomised(RMSNorm(HIDDEN, dtype=BF16, backend=backend, **options))
    norm.weight.main_grad = torch.zeros(HIDDEN, device="cuda", dtype=main_grad_dtype)
    return norm


def with_ddp_hook(norm):
    """Does to the weight what Megatron's DDP does; test_ranks.py uses the real one."""

    def hook(weight):
        assert weight.grad is not None
        if not weight.grad_added_to_main_grad or getattr(weight, "zero_out_wgrad", False):
            weight.main_grad.add_(weight.grad)
        weight.grad = None

    norm.weight.grad_added_to_main_grad = False
    norm.weight.register_post_accumulate_grad_hook(hook)
    return norm


def batch(rows=6, seed=0):
    x, dy = (normal(rows, HIDDEN, dtype=BF16, seed=seed + offset) for offset in (10, 20))
    return x.requires_grad_(), dy


def assert_holds_the_sum(norm, *batches):
    """To fp32 accuracy, which one rounding to bf16 would miss."""
    x, dy = (torch.cat(tensors) for tensors in zip(*batches, strict=True))
    assert_accurate(norm.weight.main_grad, reference(x, norm.weight, dy).dweight)


@pytest.mark.parametrize(("rows", "launches"), [(6, 1), (MANY_ROWS, 2)])
def test_microbatches_add_up_in_fp32_with_no_extra_launch(backend, rows, launches):
    norm, batches = with_ddp_hook(fused_norm(backend)), [batch(rows, seed) for seed in range(3)]
    for x, dy in batches:
        y = norm(x)
        with record() as seen:
            y.backward(dy)
        assert len(seen.launches) == launches and seen.torch_ops == []
    assert norm.weight.grad_added_to_main_grad
    assert_holds_the_sum(norm, *batches)


def test_without_megatrons_flag_there_is_no_placeholder(any_backend):
    norm, (x, dy) = fused_norm(any_backend), batch()
    norm(x).backward(dy)
    assert norm.weight.grad is None and not hasattr(norm.weight, "grad_added_to_main_grad")
    assert_holds_the_sum(norm, (x, dy))


def test_two_passes_add_once(any_backend):
    norm, (x, dy) = with_ddp_hook(fused_norm(any_backend)), batch()
    y = norm(x)
    (dx,) = torch.autograd.grad(y, x, dy, retain_graph=True)
    assert_accurate(dx, reference(x, norm.weight, dy).dx)
    assert not norm.weight.main_grad.any() and not norm.weight.grad_added_to_main_grad
    y.backward(dy, inputs=[norm.weight])
    assert_holds_the_sum(norm, (x, dy))


def test_autograd_grad_returns_the_gradient_and_leaves_the_buffer(any_backend):
    norm, (x, dy) = with_ddp_hook(fused_norm(any_backend)), batch()
    (returned,) = torch.autograd.grad(norm(x), norm.weight, dy)
    assert_accurate(returned, reference(x, norm.weight, dy).dweight)
    assert not norm.weight.main_grad.any() and not norm.weight.grad_added_to_main_grad


def test_torchs_zero_bubble_passes_add_once(backend):
    from torch.distributed.pipelining._backward import stage_backward_input, stage_backward_weight

    norm, (x, dy) = fused_norm(backend), batch()
    norm.weight.grad_added_to_main_grad = False
    # torch 2.11 frees a Python function's node between the passes unless something holds it, as a
    # later layer does in a real stage.
    y = norm(x * 1)
    output = y * 1
    with record() as seen:
        _, groups = stage_backward_input([output], [dy], [x], norm.parameters())
        assert not norm.weight.main_grad.any()
        stage_backward_weight(norm.parameters(), groups)
    assert norm_launches(seen) == (0, 2)
    assert not norm.weight.grad.any()
    assert_holds_the_sum(norm, (x, dy))


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_adds_once(reentrant):
    norm, (x, dy) = with_ddp_hook(fused_norm()), batch()
    checkpoint(norm, x, use_reentrant=reentrant).backward(dy)
    assert_holds_the_sum(norm, (x, dy))


def test_a_norm_used_twice_in_one_pass():
    norm, batches = with_ddp_hook(fused_norm()), [batch(seed=0), batch(seed=1)]
    torch.autograd.backward([norm(x) for x, _ in batches], [dy for _, dy in batches])
    assert_holds_the_sum(norm, *batches)


def test_the_buffer_is_the_one_at_the_time_of_the_backward():
    norm, (x, dy) = with_ddp_hook(fused_norm()), batch()
    y = norm(x)
    stale, norm.weight.main_grad = norm.weight.main_grad, torch.zeros(HIDDEN, device="cuda")
    y.backward(dy)
    assert not stale.any()
    assert_holds_the_sum(norm, (x, dy))


@pytest.mark.parametrize("when", ["same pass", "earlier pass", "later pass", "outer pass"])
def test_another_use_of_the_weight_counts(when):
    norm, (x, dy) = with_ddp_hook(fused_norm()), batch()
    penalty = 100 * norm.weight.sum()
    y = checkpoint(norm, x, use_reentrant=True) if when == "outer pass" else norm(x)
    passes = {"earlier pass": [[penalty], [y]], "later pass": [[y], [penalty]]}
    for roots in passes.get(when, [[y, penalty]]):
        torch.autograd.backward(roots, [dy if root is y else None for root in roots])
    exact = reference(x, norm.weight, dy).dweight
    assert_accurate(norm.weight.main_grad, type(exact)(exact.value + 100, exact.terms + 100))


def test_a_gradient_penalty_counts():
    def penalised(norm):
        x, dy = batch()
        y = norm(x)
        (dx,) = torch.autograd.grad(y, x, dy.float(), create_graph=True)
        (dx.square().sum() + y.sum()).backward()

    fused = with_ddp_hook(fused_norm("torch").float())
    plain = fused_norm("torch", fuse_wgrad_accumulation=False).float()
    penalised(fused), penalised(plain)
    assert relative_rms_error(fused.weight.main_grad, plain.weight.grad) < FP32_NOISE


def test_anomaly_detection_finds_no_nan_in_the_placeholder():
    norm, (x, dy) = with_ddp_hook(fused_norm()), batch()
    with torch.autograd.set_detect_anomaly(True):
        norm(x).backward(dy)
    assert_holds_the_sum(norm, (x, dy))


@pytest.mark.parametrize("case", ["off", "no buffer", "bf16 buffer", "Megatron-FSDP"])
def test_otherwise_the_gradient_is_an_ordinary_one(case):
    dtype = BF16 if case == "bf16 buffer" else FP32
    norm, (x, dy) = fused_norm(None, dtype, fuse_wgrad_accumulation=case != "off"), batch()
    buffer, norm.weight.grad_added_to_main_grad = norm.weight.main_grad, False
    if case == "no buffer":
        del norm.weight.main_grad
    if case == "Megatron-FSDP":
        norm.weight.get_main_grad = lambda: buffer
    norm(x).backward(dy)
    assert not buffer.any() and not norm.weight.grad_added_to_main_grad
    assert_accurate(norm.weight.grad, reference(x, norm.weight, dy).dweight)


@pytest.mark.parametrize("dtype", [None, BF16])
def test_a_buffer_that_is_taken_away_or_narrowed_after_the_forward(backend, dtype):
    norm, (x, dy) = fused_norm(backend), batch()
    old, norm.weight.grad_added_to_main_grad = norm.weight.main_grad, False
    y = norm(x)
    # The second half shows a write of fp32 values past the end.
    memory = torch.zeros(2 * HIDDEN, device="cuda", dtype=BF16)
    norm.weight.main_grad = dtype and memory[:HIDDEN]
    y.backward(dy)
    assert not old.any() and not memory.any() and not norm.weight.grad_added_to_main_grad
    assert_accurate(norm.weight.grad, reference(x, norm.weight, dy).dweight)


def test_a_frozen_weight_gets_nothing():
    norm, (x, dy) = fused_norm().requires_grad_(False), batch()
    norm(x).backward(dy)
    assert x.grad is not None and not norm.weight.main_grad.any()


def test_a_buffer_of_another_shape_is_refused_in_the_forward():
    norm = fused_norm()
    norm.weight.main_grad = torch.zeros(HIDDEN + 1, device="cuda")
    with pytest.raises(ValueError, match=r"has shape \(129,\)"):
        norm(batch()[0])


def test_eager_and_compiled_microbatches_in_one_step():
    torch.compiler.reset()
    norm = with_ddp_hook(fused_norm().float())
    compiled = torch.compile(norm, fullgraph=True, backend="aot_eager")
    batches = [batch(seed=seed) for seed in range(4)]
    for module, (x, dy) in zip((norm, compiled) * 2, batches, strict=True):
        module(x).backward(dy.float())
    assert_holds_the_sum(norm, *batches)
