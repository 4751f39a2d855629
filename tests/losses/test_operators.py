"""What the compiler is told of each operator is what the operator does."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import pytriton_ops as ops
from tests.losses import steps
from tests.support.device import record


class OurCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, _types, arguments=(), keywords=None):
        if operator.namespace == "pytriton_ops":
            self.calls.append((operator, tree_map_only(torch.Tensor, torch.detach, arguments)))
        return operator(*arguments, **(keywords or {}))


def column_major(tensor):
    return tensor.detach().mT.contiguous().mT.requires_grad_()


@pytest.mark.parametrize("transposed", [False, True])
def test_opcheck(any_backend, transposed):
    inputs = steps.make_inputs(12)
    if transposed:
        inputs.update({name: column_major(inputs[name]) for name in ("logits", "probs")})
    with OurCalls() as seen:
        steps.step(any_backend, inputs)

    assert {operator.name().removeprefix("pytriton_ops::") for operator, _ in seen.calls} == {
        *("router_forward", "router_forward_counting", "router_backward"),
        *("balance_forward", "balance_backward"),
        *("mtp_targets", "mtp_forward", "mtp_backward"),
    }
    for operator, arguments in seen.calls:
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


TRACED = {
    "logits": lambda x, labels: ops.cross_entropy(x, labels, softcap=2.0),
    "linear": lambda x, labels: ops.linear_cross_entropy(x, x, labels),
    "router": lambda x, _labels: ops.router_losses(x, 2, aux_coeff=1.0).aux,
}


@pytest.mark.parametrize("function", TRACED.values(), ids=TRACED)
def test_jit_trace_passes_its_own_check_and_keeps_the_gradient(function):
    x, labels = torch.randn(8, 8, generator=torch.manual_seed(0)).cuda(), torch.arange(8).cuda()
    traced = torch.jit.trace(function, (torch.ones_like(x).requires_grad_(), labels))
    with record() as seen:
        found = traced(x.requires_grad_(), labels)
    assert seen.kernel_names
    results = [(y, *torch.autograd.grad(y.sum(), x)) for y in (found, function(x, labels))]
    torch.testing.assert_close(*results)
