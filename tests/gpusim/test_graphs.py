"""CUDA graphs and timing mode, which need torch's caching allocator and so their own process."""

import pytest
import torch

import gpusim
from pytriton_ops import linear_cross_entropy
from tests.gpusim.kernels import floats, run
from tests.support.processes import run_in_process

pytestmark = pytest.mark.simulator


def replays_kernels_copies_and_twins():
    x, side = floats(32), torch.cuda.Stream()
    graph = torch.cuda.CUDAGraph()
    with gpusim.record() as captured, torch.cuda.graph(graph):
        x.add_(1)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            y = run("x[t] *= 2;", x.clone()) % 1000
        torch.cuda.current_stream().wait_stream(side)
        noise = torch.rand(8, device="cuda")
    assert not captured.launches and torch.equal(x, floats(32))

    draws = []
    for step in (1, 2):
        with gpusim.record() as replayed:
            graph.replay()
        assert len(replayed.launches) == 1 and "aten::add_" in replayed.torch_ops
        assert torch.equal(y, 2 * (floats(32) + step))
        draws.append(noise.clone())
    assert not torch.equal(*draws)


def capturing(work):
    x = floats(32)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        work(x + 1)


def reads_back(x):
    x[0].item()


def needs_a_shape(x):
    x.nonzero()


def launches_elsewhere(x):
    with torch.cuda.stream(torch.cuda.default_stream()):
        run("x[t] = 0;", x)


def leaves_a_stream_unjoined(x):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.add_(1)


def synchronises_another_stream(x):
    torch.cuda.Stream().synchronize()


def test_replay():
    run_in_process(replays_kernels_copies_and_twins, caching_allocator=True)


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (reads_back, "synchronising is not permitted"),
        (needs_a_shape, "synchronising is not permitted"),
        (launches_elsewhere, "outside the capture"),
        (leaves_a_stream_unjoined, "not joined"),
    ],
)
def test_what_a_capture_refuses(work, message):
    with pytest.raises(RuntimeError, match=message):
        run_in_process(capturing, work, caching_allocator=True)


def test_a_stream_outside_the_capture_may_be_synchronised():
    run_in_process(capturing, synchronises_another_stream, caching_allocator=True)


def runs_nothing_in_timing_mode():
    gpusim.install(timing_only=True)
    x = torch.randn(8, 64, device="cuda", requires_grad=True)
    weight = torch.ones(64, device="cuda", requires_grad=True)
    with gpusim.record() as record:
        torch.rms_norm(x, [64], weight).backward(torch.ones_like(x))
        run("__trap();", floats(32))
    return x.grad.shape, record.torch_ops, [launch.instructions for launch in record.launches]


def test_timing_mode():
    assert run_in_process(runs_nothing_in_timing_mode) == ((8, 64), [], [0])


def multiplies_in_timing_mode():
    gpusim.install(timing_only=True)
    hidden, weight = (torch.empty(rows, 8, device="cuda").bfloat16() for rows in (5, 4500))
    leaves = hidden.requires_grad_(), weight.requires_grad_()
    losses = linear_cross_entropy(*leaves, torch.empty(5, dtype=torch.int64, device="cuda"))
    gradients = torch.autograd.grad(losses, leaves, losses)
    wide = torch.mm(hidden.detach(), weight.detach().T, out_dtype=torch.float32)
    return [(each.shape, each.dtype.itemsize) for each in (*gradients, hidden @ weight.T, wide)]


def test_timing_mode_has_matrix_products():
    expected = [((5, 8), 2), ((4500, 8), 2), ((5, 4500), 2), ((5, 4500), 4)]
    assert run_in_process(multiplies_in_timing_mode) == expected
