"""What docs/reference/transformer-engine.md says that TE does differently."""

import copy

import pytest
import torch

from tests.norm.inputs import normal
from tests.system.te_modules.importing import import_te

te = import_te()
HIDDEN = 129


def test_te_refuses_no_rows():
    with pytest.raises(RuntimeError):
        te.RMSNorm(HIDDEN)(normal(0, HIDDEN))


def test_te_refuses_a_second_backward():
    loss = te.RMSNorm(HIDDEN)(normal(8, HIDDEN).requires_grad_()).sum()
    loss.backward(retain_graph=True)
    with pytest.raises(Exception):  # noqa: B017, whichever its freed state happens to cause
        loss.backward()


def test_te_uses_a_weight_that_changed_after_the_forward():
    norm, x = te.RMSNorm(HIDDEN), normal(8, HIDDEN).requires_grad_()
    y = norm(x)
    torch.nn.init.zeros_(norm.weight)
    y.sum().backward()
    assert not x.grad.any()


def test_te_loses_the_sequence_parallel_flag():
    on_meta = te.RMSNorm(HIDDEN, sequence_parallel=True, device="meta")
    copied = copy.deepcopy(te.RMSNorm(HIDDEN, sequence_parallel=True))
    assert not any(hasattr(norm.weight, "sequence_parallel") for norm in (on_meta, copied))


def test_te_ignores_a_default_device_of_meta():
    with torch.device("meta"):
        assert te.RMSNorm(HIDDEN).weight.is_cuda


def test_te_needs_its_extra_state():
    with pytest.raises(RuntimeError, match="_extra_state"):
        te.RMSNorm(HIDDEN).load_state_dict({"weight": torch.ones(HIDDEN)})


def test_te_refuses_a_negative_eps_only_in_the_forward():
    norm = te.RMSNorm(HIDDEN, eps=-1.0)
    with pytest.raises(RuntimeError, match=r"(?i)eps"):
        norm(normal(8, HIDDEN))


def test_te_does_not_compile_into_one_graph():
    with pytest.raises(torch._dynamo.exc.TorchDynamoException):
        torch.compile(te.RMSNorm(HIDDEN), fullgraph=True, backend="aot_eager")(normal(8, HIDDEN))
