import inspect
from importlib import import_module

import pytest
import torch
from megatron.core.pipeline_parallel import schedules
from megatron.core.transformer import multi_token_prediction
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from megatron.core.transformer.multi_token_prediction import MTPLossAutoScaler

from pytriton_ops.integrations.megatron import FusedLossRouter, default_router, patch
from tests.integrations.megatron.support import MOE_AND_MTP, tiny_config, tiny_gpt, token_losses

PATCHED_MODULES = [
    "distributed.finalize_model_grads",
    "models.gpt.gpt_model",
    "models.hybrid.hybrid_model",
    "pipeline_parallel.schedules",
    "transformer.multi_token_prediction",
]

OUTPUTS = {
    "tuple": lambda x: (x, x),
    "list": lambda x: [x],
    "None": lambda x: None,
    "empty dict": lambda x: {},
    "dict, None first": lambda x: {"vision": None, "language": x},
    "dict, list first": lambda x: {"vision": [x], "language": x},
    "nested dict": lambda x: {"stage": {"language": x}},
    "no tensor": lambda x: {"skipped": True},
}


def snapshot():
    modules = [import_module(f"megatron.core.{name}") for name in PATCHED_MODULES]
    return [{k: v for k, v in vars(module).items() if callable(v)} for module in modules]


def finish_a_middle_stage(output, per_token=False):
    config = tiny_config(
        **MOE_AND_MTP, calculate_per_token_loss=per_token, grad_scale_func=lambda x: x * 1024
    )
    return schedules.forward_step_calc_loss(
        None, output, None, config, None, False, 8, [], cp_group_size=2, is_last_stage=False
    )[0]


@pytest.mark.parametrize("per_token", [False, True])
@pytest.mark.parametrize("kind", OUTPUTS)
def test_loss_scales_are_set_for_any_stage_output(one_rank, kind, per_token):
    output = OUTPUTS[kind](torch.ones(2, device="cuda"))
    with pytest.raises((AttributeError, StopIteration)):
        finish_a_middle_stage(output, per_token)
    with patch():
        assert finish_a_middle_stage(output, per_token) is output

    moe, mtp = (each.main_loss_backward_scale for each in (MoEAuxLossAutoScaler, MTPLossAutoScaler))
    assert moe.is_cuda and mtp.is_cuda
    assert (moe.item(), mtp.item()) == ((1024, 1024) if per_token else (1024 * 2 / 8, 1024 / 8))


def test_a_host_tensor_in_the_output_does_not_move_the_scales(one_rank):
    with patch():
        finish_a_middle_stage({"lengths": torch.tensor([2]), "states": torch.ones(2).cuda()})
    assert MoEAuxLossAutoScaler.main_loss_backward_scale.is_cuda


def test_undo_restores_every_function():
    before = snapshot()
    handle = patch()
    during = snapshot()
    handle.undo()
    assert all(old != new for old, new in zip(before, during, strict=True))
    assert snapshot() == before


def test_an_old_patch_cannot_undo_a_newer_one():
    with patch() as old:
        pass
    with patch():
        during = snapshot()
        old.undo()
        assert snapshot() == during


def test_refuses_a_second_patch():
    with patch(), pytest.raises(RuntimeError, match="already patched"):
        patch()


def test_a_missing_function_costs_only_its_own_part(monkeypatch):
    finalize = import_module("megatron.core.distributed.finalize_model_grads")
    monkeypatch.delattr(finalize, "_allreduce_non_tensor_model_parallel_grads")
    with pytest.warns(UserWarning, match="exact sums.*_allreduce_non_tensor"), patch() as patched:
        absent = [name for name, part in patched.report.parts.items() if part.why_absent]
    assert absent == ["the finish of exact sums"]
    assert "the loss scales: in place" in repr(patched)


def test_the_mtp_loss_is_replaced_where_it_is_defined_and_keeps_its_signature(one_rank):
    stock, config = multi_token_prediction.process_mtp_loss, tiny_config(mtp_num_layers=1)
    states, labels = torch.randn(8, 1, 4).cuda(), torch.ones(1, 4).long().cuda()
    steps = lambda x, **_: (x, None), None, False, lambda _, logits: logits.sum(-1).T
    with patch() as patched:
        ours = multi_token_prediction.process_mtp_loss
        assert torch.equal(ours(states, labels, None, *steps, config), states[:4])
    assert inspect.signature(ours) == inspect.signature(stock)
    assert patched.report.parts["the MTP loss"].on_kernels == 1


def test_the_default_router_serves_layers_that_are_built_meanwhile(one_rank):
    config = tiny_config(**MOE_AND_MTP, moe_aux_loss_coeff=0.1)
    with default_router.make_patch().apply() as patched:
        during = tiny_gpt(config)
    for model, routers in ((during, 2), (tiny_gpt(config), 0)):
        token_losses(model)
        assert sum(isinstance(each, FusedLossRouter) for each in model.modules()) == routers
    (part,) = patched.report.parts.values()
    assert (part.on_kernels, part.check) == (2, "passed")
