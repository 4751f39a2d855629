"""Launches stay inside a green context's share of the SMs, on a real GPU too."""

import pytest
import torch

import gpusim
from pytriton_ops import rms_norm
from tests.gpusim.kernels import kernel_source, launch
from tests.support.accuracy import assert_same_bits
from tests.support.green_context import GreenContext

WAYS = ["as_current_context", "as_current_stream"]


@pytest.fixture(scope="module")
def green():
    return GreenContext(least_sms=16)


def sms_used():
    """How many SMs a large launch reaches. The simulator only knows how many it may use."""
    blocks = 1 if gpusim.is_active() else 8192
    ids = torch.zeros(blocks, dtype=torch.int32, device="cuda")
    if gpusim.is_active():
        with gpusim.record() as record:
            launch(kernel_source("int* x", "x[0] = 1;"), ids)
        return record.launches[0].sm_count
    body = 'int id; asm volatile("mov.u32 %0, %%smid;" : "=r"(id)); x[blockIdx.x] = id;'
    launch(
        kernel_source("int* x", f"__nanosleep(20000); {body}"),
        ids,
        threads=1024,
        grid=(blocks, 1, 1),
    )
    return len(set(ids.tolist()))


@pytest.mark.parametrize("way", WAYS)
def test_a_launch_uses_only_the_green_contexts_sms(green, way):
    with getattr(green, way)():
        assert sms_used() == green.sm_count
    assert sms_used() > green.sm_count


@pytest.mark.parametrize("way", WAYS)
def test_results_are_those_of_the_whole_gpu(green, backend, way):
    """With enough rows for the persistent backward, whose blocks then take turns on the SMs."""
    x, dy = torch.randn(2, 1100, 128, generator=torch.Generator().manual_seed(0)).cuda()
    weight = x[0].clone()

    def results():
        leaves = x.clone().requires_grad_(), weight.clone().requires_grad_()
        y = rms_norm(*leaves, backend=backend)
        with torch.autograd.set_multithreading_enabled(False):  # a context is one thread's
            return y, *torch.autograd.grad(y, leaves, dy)

    with getattr(green, way)():
        inside = results()
    for found, expected in zip(inside, results(), strict=True):
        assert_same_bits(found, expected)


@pytest.mark.simulator
def test_a_launch_on_another_device_leaves_the_green_context_and_comes_back(green):
    ids = torch.zeros(1, dtype=torch.int32, device="cuda:1")
    with green.as_current_context(), gpusim.record() as record:
        launch(kernel_source("int* x", "x[0] = 1;"), ids, device=1)
        assert sms_used() == green.sm_count
    assert (record.launches[0].device, record.launches[0].sm_count) == (1, 132)
