"""The tests' tools for a real GPU see what the simulator sees."""

import pytest
import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode

import gpusim
from pytriton_ops import rms_norm, router_losses
from tests.support import device
from tests.support.processes import run_in_process


def work():
    assert _get_current_dispatch_mode() is None
    x = torch.ones(1100, 8, device="cuda", requires_grad=True)
    weight = torch.ones(8, device="cuda", requires_grad=True)
    y = rms_norm(x.view(2, 550, 8), weight, backend="triton").exp()
    torch.autograd.grad(y, (x, weight), y.detach())
    router_losses(x.detach(), 2, aux_coeff=1, backend="cuda")
    x[:0].exp()
    torch.cat([torch.arange(4.0).cos(), torch.rand(2)])  # on the CPU
    torch.cat([torch.arange(4.0, device="cuda"), torch.rand(2, device="cuda")])


def both_records():
    assert not device.SIMULATED
    with gpusim.record() as counted, device.record() as seen:
        work()
    with device.record() as idle:
        torch.empty(4, device="cuda").view(2, 2)
    assert (idle.kernel_names, idle.torch_ops) == ([], [])

    x = torch.ones(1, device="cuda")
    with device.no_synchronisation():
        work()
    with pytest.raises(RuntimeError, match="synchroniz"), device.no_synchronisation():
        x.item()
    simulators = [launch.name for launch in counted.launches], counted.torch_ops
    return (seen.kernel_names, seen.torch_ops), simulators


@pytest.mark.simulator
def test_the_host_sees_the_same_launches_and_operators():
    hosts, simulators = run_in_process(both_records, env={"TESTS_AS_ON_GPU": "1"})
    assert hosts == simulators
    assert len(hosts[0]) == 5 and "aten::mul" in hosts[1]
