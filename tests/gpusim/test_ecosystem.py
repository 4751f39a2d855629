"""The simulator runs other code unchanged: Triton's launcher, Inductor and Transformer Engine."""

import pytest
import torch
import triton
import triton.language as tl

from peers import te_library
from tests.support import device
from tests.support.processes import run_in_process

pytestmark = pytest.mark.simulator


@triton.jit
def transposed_softmax(x, y, rows, kRows: tl.constexpr, kColumns: tl.constexpr):
    row, column = tl.arange(0, kRows), tl.arange(0, kColumns)
    scores = tl.load(x + row[:, None] * kColumns + column[None, :], row[:, None] < rows)
    weights = tl.exp(scores.to(tl.float32))
    result = (weights / tl.sum(weights, 1)[:, None]).to(y.dtype.element_ty)
    tl.store(y + column[:, None] * kRows + row[None, :], tl.trans(result))


def test_a_triton_kernel_that_changes_layout():
    torch.manual_seed(0)
    x = torch.randn(64, 64, device="cuda").half()
    y = torch.empty_like(x)
    with device.record() as activity:
        transposed_softmax[(1,)](x, y, 64, 64, 64)
    assert (activity.kernel_names, activity.torch_ops) == (["transposed_softmax"], [])
    torch.testing.assert_close(y.T, x.softmax(1), rtol=2**-10, atol=2**-24)


def test_a_fault_in_triton_names_its_line():
    x = torch.zeros(64, 64, device="cuda").half()
    line = transposed_softmax.fn.__code__.co_firstlineno + 6  # the store
    with pytest.raises(RuntimeError, match=rf"(?s)out of bounds.*test_ecosystem\.py:{line}\b"):
        transposed_softmax[(1,)](x, x.new_empty(63, 64), 64, 64, 64)


def compiles_into_cuda_graphs():
    def function(x):
        return (x * torch.rsqrt(x.square().mean(1, keepdim=True))) @ x.T

    compiled = torch.compile(function, mode="reduce-overhead")
    torch.manual_seed(0)
    for _ in ("warm up", "capture", "replay"):
        x = torch.rand(8, 200, device="cuda")
        with device.record() as activity:
            found = compiled(x)
        torch.testing.assert_close(found, function(x))
    return activity.kernel_names


def test_inductor_with_cuda_graphs():
    (name,) = run_in_process(compiles_into_cuda_graphs, caching_allocator=True)
    assert name.startswith("triton_")


@pytest.mark.parametrize(
    ("hidden", "path"), [(1024, "tuned"), (100, "general"), (12288, "general")]
)
def test_transformer_engine(hidden, path):
    if reason := te_library.unavailable_reason():
        pytest.skip(reason)
    torch.manual_seed(0)
    x, dy, add = torch.randn(3, 8, hidden, device="cuda")
    weight = torch.randn(hidden, device="cuda")
    with device.record() as activity:
        y, rstd = te_library.rmsnorm_forward(x, weight, 1e-5, zero_centered_gamma=True)
        dx, dweight = te_library.rmsnorm_backward(
            dy, x, rstd, weight, add=add, zero_centered_gamma=True
        )
    assert f"rmsnorm_fwd_{path}" in activity.kernel_names[0]
    assert activity.launches[0].cooperative == (hidden == 12288)

    x, weight = x.double().requires_grad_(), weight.double().requires_grad_()
    expected = torch.rms_norm(x, [hidden], weight + 1, 1e-5)
    expected.backward(dy.double())
    torch.testing.assert_close(y, expected.float())
    torch.testing.assert_close(dx, (x.grad + add).float())
    torch.testing.assert_close(dweight, weight.grad.float())
