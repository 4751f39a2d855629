"""The same bits eagerly, compiled, replayed from a CUDA graph, and in any order of blocks."""

import subprocess
import sys

import pytest
import torch

import gpusim
from pytriton_ops import attach_loss, router_losses
from tests.losses import steps
from tests.losses.reference import random_logits
from tests.support.accuracy import assert_same_bits
from tests.support.device import no_synchronisation
from tests.support.processes import run_in_process


def assert_all_same(actual, expected):
    for first, second in zip(actual, expected, strict=True):
        assert second.any() and second.isfinite().all()
        assert_same_bits(first, second)


def test_nothing_waits_for_the_device(any_backend):
    inputs = steps.make_inputs()
    with no_synchronisation():
        steps.step(any_backend, inputs)


@pytest.mark.simulator
def test_the_order_of_blocks_and_warps_changes_no_bit(backend):
    expected = steps.step(backend, steps.make_inputs(1100))
    inputs = steps.make_inputs(1100)
    with gpusim.schedule("reverse"):
        assert_all_same(steps.step(backend, inputs), expected)


def test_results_repeat(any_backend):
    assert_all_same(*(steps.step(any_backend, steps.make_inputs(200)) for _ in range(2)))


def replay_on_new_values(backend):
    inputs, stream = steps.make_inputs(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        steps.step(backend, inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        results = steps.step(backend, inputs)
    for seed in 1, 2:
        new = steps.make_inputs(seed=seed)
        for name, tensor in inputs.items():
            tensor.detach().copy_(new[name].detach())
        graph.replay()
        assert_all_same(results, steps.step(backend, new))


def test_a_cuda_graph_follows_new_values(any_backend):
    run_in_process(replay_on_new_values, any_backend, caching_allocator=True)


def test_one_compiled_graph_serves_every_length(any_backend):
    torch.compiler.reset()
    compiled = torch.compile(steps.forward, fullgraph=True, dynamic=True, backend="aot_eager")
    for length, stance in (48, "default"), (77, "fail_on_recompile"):
        with torch.compiler.set_stance(stance):
            actual = steps.step(any_backend, steps.make_inputs(length), compiled)
        assert_all_same(actual, steps.step(any_backend, steps.make_inputs(length)))


def test_inductor_reads_the_scale_late_and_returns_no_view():
    def layer(logits, scale):
        return attach_loss(logits * 0, router_losses(logits, 8, aux_coeff=64.0).aux, scale)

    grads = []
    for function in layer, torch.compile(layer, fullgraph=True):
        logits, scale = random_logits(9, 256, dtype=torch.bfloat16), torch.ones((), device="cuda")
        output = function(logits, scale)
        scale.fill_(8)
        output.backward(torch.ones_like(output))
        assert output._base is None
        grads.append([logits.grad + 0.0])  # adding zero makes -0 and +0 alike
    assert_all_same(*grads)


def test_importing_loads_neither_compiler():
    script = "import sys, pytriton_ops; print({'triton', 'torch._dynamo'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
