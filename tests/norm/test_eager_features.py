"""CUDA graphs, inference mode, checkpointing and saved-tensor hooks."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from pytriton_ops import add_rms_norm, rms_norm
from tests.norm.inputs import FORWARD, MANY_ROWS, Worked, assert_equals, random_inputs, run
from tests.support.accuracy import assert_same_bits
from tests.support.device import record
from tests.support.processes import run_in_process


def capture_and_replay(backend):
    for x, weight, dy in (Worked.inputs(), random_inputs(MANY_ROWS, 128)):
        leaves = x.requires_grad_(), weight.requires_grad_()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):  # with no warm-up, so the kernels are loaded in here
            y = rms_norm(*leaves, Worked.eps, backend=backend)
            gradients = torch.autograd.grad(y, leaves, dy)
        once = run(x, weight, dy, backend, Worked.eps)
        dy.mul_(2)
        for _ in range(2):
            graph.replay()
            assert_same_bits(y, once.y)
            assert_same_bits(gradients[0], 2 * once.dx)
            assert_same_bits(gradients[1], 2 * once.dweight)


def test_cuda_graph(backend):
    run_in_process(capture_and_replay, backend, caching_allocator=True)


def test_inference_mode(any_backend):
    _, weight, _ = Worked.inputs()
    with torch.inference_mode():
        x = torch.tensor(Worked.x, device="cuda")
        y, residual = add_rms_norm(x, None, weight, Worked.eps, backend=any_backend)
    assert_equals(y, Worked.y)
    assert_equals(residual, Worked.x)


def selective(*saved):
    contexts = partial(create_selective_checkpoint_contexts, list(saved))
    return {"use_reentrant": False, "context_fn": contexts}


@pytest.mark.parametrize("into_buffer", [False, True])
@pytest.mark.parametrize(
    ("options", "forwards"),
    [
        ({"use_reentrant": True}, 2),
        ({"use_reentrant": False}, 2),
        (selective(), 2),
        (selective(torch.ops.pytriton_ops.rms_norm_forward.default), 1),
    ],
    ids=["reentrant", "non-reentrant", "selective, recomputed", "selective, saved"],
)
def test_activation_checkpointing(backend, options, forwards, into_buffer):
    x, weight, dy = Worked.inputs()
    buffer = torch.zeros(4, device="cuda") if into_buffer else None

    def block(x):
        y, total = add_rms_norm(
            x / 2, x / 2, weight, Worked.eps, weight_grad_into=buffer, backend=backend
        )
        return y + total

    with record() as seen:
        checkpoint(block, x, **options).backward(dy)
    assert seen.kernel_names.count(*FORWARD) == forwards
    assert_equals(x.grad, Worked.dx, plus=1)
    assert_equals(buffer if into_buffer else weight.grad, Worked.dweight)


def test_saved_tensors_may_come_back_in_another_layout(any_backend):
    def unpack(saved):
        return saved.cuda().t().contiguous().t()

    x, weight, dy = Worked.inputs()
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.cpu, unpack):
        y = rms_norm(x, weight, Worked.eps, backend=any_backend)
    y.backward(dy)
    assert_equals(x.grad, Worked.dx)
    assert_equals(weight.grad, Worked.dweight)
