from importlib import import_module, reload

import pytest
import torch
from megatron.core import package_info
from megatron.core.pipeline_parallel import schedules
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from megatron.core.transformer.multi_token_prediction import MTPLossAutoScaler

from pytriton_ops.integrations import megatron as integration
from pytriton_ops.integrations.megatron import patch
from tests.integrations.megatron.support import MOE_AND_MTP, tiny_config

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


def test_refuses_an_unknown_version_by_name(monkeypatch):
    before = snapshot()
    monkeypatch.setattr(package_info, "MINOR", 22)
    for use in (patch, lambda: reload(integration)):
        with pytest.raises(ImportError, match=r"version 0\.22\.\d+;.*only 0\.21\.x"):
            use()
    assert snapshot() == before


def test_changes_nothing_if_a_function_is_missing(monkeypatch):
    monkeypatch.delattr("megatron.core.models.hybrid.hybrid_model.process_mtp_loss")
    before = snapshot()
    with pytest.raises(AttributeError, match="process_mtp_loss"):
        patch()
    assert snapshot() == before
