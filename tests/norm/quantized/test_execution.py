"""Compiled, in CUDA graphs, and over several ranks."""

import torch
import torch.distributed as dist
from torch._dynamo.testing import CompileCounterWithBackend

from pytriton_ops import quantized_rms_norm, rms_norm
from tests.norm.quantized.running import (
    ROWS,
    SCALINGS,
    TILES,
    assert_copies,
    inputs,
    kernels_of,
    state_for,
)
from tests.oracles import fp8_recipes
from tests.support.accuracy import assert_same_bits
from tests.support.device import record
from tests.support.processes import run_in_process, run_ranks

BACKENDS = ("cuda", "triton", "torch")


def every_recipe(x, weight, state, backend):
    options = {"columnwise": True, "backend": backend}
    return [
        quantized_rms_norm(
            x, weight, scaling=each, **options, **(state if each == "delayed" else {})
        )
        for each in SCALINGS
    ]


def assert_same_results(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        for actual, true in zip(ours, theirs, strict=True):
            assert (actual is None) == (true is None)
            if true is not None:
                assert_same_bits(actual, true)


def test_one_compiled_graph_gives_eagers_bits_at_every_length():
    torch.compiler.reset()
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(every_recipe, backend=counter, fullgraph=True)
    for rows in (160, 256, 416):  # torch compiles apart where a size is 1, as that of one block is
        x, weight = inputs(rows, 224)
        torch._dynamo.mark_dynamic(x, 0)
        state, eager_state = state_for("delayed"), state_for("delayed")
        with record() as seen:
            found = compiled(x, weight, state, "cuda")
        ours = [name for name in seen.kernel_names if name.startswith("quantized")]
        assert ours == [name for each in SCALINGS for name in kernels_of(each, True)]
        assert_same_results(found, every_recipe(x, weight, eager_state, "cuda"))
        assert state["amax"].item() == eager_state["amax"].item() > 0
    assert counter.frame_count == 1


def replay_on_new_values():
    """The second x has the smaller amax, so a measurement that was not cleared would show."""
    for backend in BACKENDS:
        (x, weight), state = inputs(), state_for("delayed")
        every_recipe(x, weight, state, backend)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            captured = every_recipe(x, weight, state, backend)
        for factor in (4, 1 / 64):
            x.copy_(x.flip(0)), weight.mul_(factor), state["scale"].div_(factor)
            state["amax"].zero_()
            eager_state = {name: each.clone() for name, each in state.items()}
            graph.replay()
            assert_same_results(captured, every_recipe(x, weight, eager_state, backend))
            assert state["amax"].item() == eager_state["amax"].item() > 0


def test_cuda_graphs():
    run_in_process(replay_on_new_values, caching_allocator=True)


def shares_one_scale(rank, _ranks):
    """Each rank in turn has the largest value, and then the second has no rows."""
    x, weight = inputs()
    options = {"scaling": "current", "columnwise": True, "amax_group": dist.group.WORLD}
    compiled = torch.compile(quantized_rms_norm, backend="aot_eager", fullgraph=True)
    for backend in BACKENDS:
        for whole, cut, function in (
            (x, 80, quantized_rms_norm),
            (x.flip(0), 80, compiled if backend == "cuda" else quantized_rms_norm),
            (x, 160, quantized_rms_norm),
        ):
            own = slice(cut, None) if rank else slice(cut)
            with record() as seen:
                q = function(whole[own].clone(), weight, backend=backend, **options)
            assert seen.kernel_names == [ROWS, TILES][not len(q.data) :] * (backend != "torch")
            y = rms_norm(whole, weight, backend=backend)
            amax = fp8_recipes.amax_of(y)
            assert_same_bits(q.amax, amax)
            assert_copies(q, fp8_recipes.current(y[own], amax=amax), "current")


def test_current_scaling_over_a_group():
    run_ranks(shares_one_scale, 2)
