"""What the user puts around or into a patched model still runs, and the patch can be undone."""

import copy
import functools
import pickle
import sys

import pytest
import torch

from pytriton_ops import RMSNorm
from pytriton_ops.integrations.transformers import patch
from tests.integrations.transformers.test_patching import ROUTED, step
from tests.nn.replace.test_hugging_face import tiny, tokens


@pytest.fixture
def model():
    return tiny("qwen3_moe", **ROUTED, num_hidden_layers=1, experts_implementation="batched_mm")


def home_of(model):
    return sys.modules[type(model).__module__]


@pytest.mark.parametrize("compiled", [False, True])
def test_a_loss_that_is_replaced_later(model, monkeypatch, compiled):
    torch.compiler.reset()
    patch(model)
    model(tokens())  # transformers installs its hooks for the logits outside a graph
    run = torch.compile(model, fullgraph=True, backend="eager") if compiled else model
    assert step(run)[1]
    with monkeypatch.context() as changes:
        changes.setattr(home_of(model), "load_balancing_loss_func", lambda *_: torch.ones(()) * 7)
        assert step(run)[0]["aux"] == 7
    assert step(run)[1]


def test_a_wrapper_that_was_put_around_the_loss_before(model, monkeypatch):
    stock, calls = home_of(model).load_balancing_loss_func, []

    @functools.wraps(stock)
    def logged(*arguments):
        calls.append(arguments)
        return stock(*arguments)

    monkeypatch.setattr(home_of(model), "load_balancing_loss_func", logged)
    assert "has been replaced" in patch(model).left_losses[""]
    model(tokens())
    assert len(calls) == 1


def test_another_global_that_is_replaced_later(model, monkeypatch):
    class Output(home_of(model).MoeCausalLMOutputWithPast):
        pass

    patch(model)
    monkeypatch.setattr(home_of(model), "MoeCausalLMOutputWithPast", Output)
    assert type(model(tokens())) is Output and step(model)[1]


def test_a_forward_that_the_class_gets_later(model, monkeypatch):
    report = patch(model)
    monkeypatch.setattr(type(model), "forward", lambda self: "replaced")
    assert model() == "replaced"
    report.undo()
    assert "forward" not in vars(model)


def test_hooks_and_a_wrapper_outlive_the_patch(model):
    seen = []
    model.register_forward_hook(lambda _, __, output: seen.append(output.aux_loss))
    report, inner = patch(model), model.forward
    model.forward = lambda **inputs: seen.append("wrapper") or inner(**inputs)
    found, launches = step(model)
    assert launches and seen == ["wrapper", found["aux"]]
    report.undo()
    assert not step(model)[1] and len(seen) == 4


def test_under_accelerates_mixed_precision(model):
    """A bf16 Trainer prepares the model so, and never unwraps it."""
    accelerate = pytest.importorskip("accelerate")
    report = patch(model)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    try:
        accelerator = accelerate.Accelerator(mixed_precision="bf16")
        model = accelerator.prepare_model(model)
        twin = copy.deepcopy(model)
        assert "_original_forward" in vars(model) and step(pickle.loads(pickle.dumps(model)))[1]
        assert step(model)[1]

        report.undo()
        assert not step(model)[1] and not isinstance(model.model.norm, RMSNorm)
        assert step(accelerator.unwrap_model(twin, keep_fp32_wrapper=False))[1]
        assert patch(model).fused_losses and step(model)[1]
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
