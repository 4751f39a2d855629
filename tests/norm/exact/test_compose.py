"""The exact sum under recomputation, torch.compile and CUDA graphs."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from pytriton_ops import ExactSum, RMSNorm, finish_exact_weight_grads, rms_norm
from tests.norm.exact.rational import HIDDEN
from tests.support.accuracy import assert_same_bits
from tests.support.processes import run_in_process


def microbatches():
    torch.manual_seed(0)
    return torch.randn(2, 3, 20, HIDDEN).cuda()


def eager_sum(xs, dys, backend="cuda"):
    total = ExactSum(HIDDEN, device="cuda")
    weight = torch.ones(HIDDEN, device="cuda", requires_grad=True)
    rms_norm(xs, weight, weight_grad_into=total, backend=backend).backward(dys)
    assert total.value().all()
    return total.value()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputed_norm_is_counted_once(reentrant):
    xs, dys = microbatches()
    norm = RMSNorm(HIDDEN, exact_weight_grad=True)
    checkpoint(norm, xs.clone().requires_grad_(), use_reentrant=reentrant).backward(dys)
    finish_exact_weight_grads(norm)
    assert_same_bits(norm.weight.grad, eager_sum(xs, dys))


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_compiled_with_every_forward_before_any_backward(compiler):
    xs, dys = microbatches()
    total = ExactSum(HIDDEN, device="cuda")
    weight = torch.ones(HIDDEN, device="cuda", requires_grad=True)

    @torch.compile(fullgraph=True, backend=compiler)
    def norm(x):
        return rms_norm(x, weight, weight_grad_into=total)

    outputs = [norm(x.clone().requires_grad_()) for x in xs]
    for y, dy in zip(outputs, dys, strict=True):
        y.backward(dy)
    assert_same_bits(total.value(), eager_sum(xs, dys))
    assert not weight.grad.any()  # a compiled graph gives zeros where eager gives None


@pytest.mark.parametrize("built_on", ["cuda", "meta"])
def test_layers_that_share_compiled_code_keep_their_own_sums(built_on):
    xs, dys = microbatches()
    torch.compiler.reset()
    norms = [RMSNorm(HIDDEN, exact_weight_grad=True, device=built_on) for _ in xs]
    with torch._dynamo.config.patch(error_on_recompile=True):
        for norm, x, dy in zip(norms, xs, dys, strict=True):
            norm.to_empty(device="cuda").reset_parameters()
            norm.compile(fullgraph=True, backend="aot_eager")
            norm(x.clone()).backward(dy)
    finish_exact_weight_grads(norms)
    for norm, x, dy in zip(norms, xs, dys, strict=True):
        assert_same_bits(norm.weight.grad, eager_sum(x, dy))


def test_a_switch_that_is_set_late_costs_only_a_graph_break():
    xs, dys = microbatches()
    norm = RMSNorm(HIDDEN)
    norm.exact_weight_grad = True
    norm.compile(backend="aot_eager")
    for x, dy in zip(xs, dys, strict=True):
        norm(x.clone()).backward(dy)
    finish_exact_weight_grads(norm)
    assert_same_bits(norm.weight.grad, eager_sum(xs, dys))


def replayed_steps(backend):
    xs, dys = microbatches()
    norm = RMSNorm(HIDDEN, exact_weight_grad=True, backend=backend)
    x, dy = xs[0].clone(), dys[0].clone()
    stream, microbatch, finish = torch.cuda.Stream(), torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        norm(x).backward(dy)
        finish_exact_weight_grads(norm)
    with torch.cuda.graph(microbatch, stream=stream):
        norm(x).backward(dy)
    with torch.cuda.graph(finish, stream=stream):
        finish_exact_weight_grads(norm)

    for factor in (1, 3):
        norm.zero_grad(set_to_none=False)
        for index in range(len(xs)):
            x.copy_(xs[index]), dy.copy_(factor * dys[index])
            microbatch.replay()
        finish.replay()
        assert_same_bits(norm.weight.grad, eager_sum(xs, factor * dys, backend))


def test_cuda_graphs_of_a_microbatch_and_of_the_finish(backend):
    run_in_process(replayed_steps, backend, caching_allocator=True)
