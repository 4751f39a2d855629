"""A patched model beside DeepSpeed, Liger and Accelerate."""

import copy
import sys

import pytest
import torch
from torch import nn

from pytriton_ops import RMSNorm
from pytriton_ops.integrations.transformers import patch
from tests.integrations.transformers.test_patching import NOISE, ROUTED, step
from tests.integrations.transformers.test_report import LOSS, NORMS
from tests.integrations.transformers.test_trainer import STEPS, accelerate, train
from tests.nn.replace.test_hugging_face import DENSE, WIDTH, assert_all_close, tiny, transformers
from tests.nn.running import norm_launches
from tests.norm.inputs import normal
from tests.support.device import record


@pytest.fixture
def model():
    return tiny("qwen3_moe", **ROUTED, num_hidden_layers=1)


def test_a_loader_that_picks_norms_by_name_as_deepspeeds_does():
    with torch.device("meta"):
        llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**DENSE))
    patch(llama)
    for module in llama.modules():
        if module._get_name() == "LlamaRMSNorm":
            module.weight = nn.Parameter(torch.full((WIDTH,), 7.0, device="cuda"))
    norm = llama.model.norm
    with record() as seen:
        y = norm(torch.ones(4, WIDTH, device="cuda"))
    assert norm_launches(seen) == (1, 0) and y[0, 0].item() == pytest.approx(7)
    assert type(norm).__name__ == "LlamaRMSNorm" and repr(norm).endswith("by pytriton_ops)")


@pytest.fixture
def liger(model, monkeypatch):
    monkeypatch.setattr(  # Liger overwrites it
        sys.modules[type(model).__module__], "Qwen3MoeRMSNorm", type(model.model.norm)
    )
    return pytest.importorskip("liger_kernel.transformers")


def test_ligers_norms_after_the_patch(model, liger, tmp_path):
    stock, patched = type(model.model.norm), patch(model)
    only_norms = {"rope": False, "swiglu": False, "fused_linear_cross_entropy": False}
    with pytest.warns(UserWarning, match="Liger's norms displace those of pytriton_ops"):
        _, seen = train(model, tmp_path, use_liger_kernel=True, liger_kernel_config=only_norms)
    assert norm_launches(seen)[0] == 0 and "_rms_norm_forward_kernel" in seen.kernel_names
    assert type(model.model.norm) is stock and patched.report.parts[LOSS].on_kernels == STEPS
    displaced = "displaced by liger_kernel.transformers.rms_norm.LigerRMSNorm.forward, in 5 of 5"
    assert f"the norms: never ran on our kernels\n  {displaced}" in str(patched)

    with patch(model) as again:  # as the warning advises
        step(model)
        assert again.report.parts[NORMS].on_kernels == 5
    patched.undo()
    with record() as seen:
        model.model.norm(normal(6, WIDTH))
    assert seen.kernel_names == ["_rms_norm_forward_kernel"]
    assert "output_dtype" not in vars(model.model.norm)


def test_ligers_forward_after_the_patch(model, liger):
    patched = patch(model)
    with pytest.warns(UserWarning, match=f"liger.*lce_forward displaces pytriton_ops from {LOSS}"):
        liger.apply_liger_kernel_to_qwen3_moe(model=model, rope=False, swiglu=False, rms_norm=False)
    assert not step(model.eval())[1] and patched.report.parts[NORMS].on_kernels == 5
    assert not patched.fused_losses and "displaced by liger" in patched.left_losses[""]
    with patch(model):
        assert step(model)[1]
    patched.undo()
    assert model.forward.__name__ == "lce_forward"


def test_undo_after_a_bfloat16_trainer(model, tmp_path, recwarn):
    stock, patched = copy.deepcopy(model), patch(model)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    try:
        _, seen = train(model, tmp_path, bf16=True)
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    assert seen.kernel_names.count("router_tally") == STEPS and "_original_forward" in vars(model)
    assert patched.report.parts[NORMS].on_kernels == 5 * STEPS and not patched.report.fell_back

    patched.undo()
    assert not any(isinstance(module, RMSNorm) for module in model.modules())
    assert not [each for each in recwarn if "pytriton_ops" in str(each.message)]
    stock.load_state_dict(model.state_dict())
    assert not step(model)[1]
    accelerate.utils.extract_model_from_parallel(model, keep_fp32_wrapper=False)
    assert_all_close(step(model)[0], step(stock)[0], NOISE)
