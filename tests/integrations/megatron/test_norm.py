import copy

import pytest
import torch
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.transformer.spec_utils import build_module

from pytriton_ops.integrations.megatron import MegatronRMSNorm, patch
from tests.integrations.megatron.support import HIDDEN, tiny_config, tiny_gpt, token_losses
from tests.support.accuracy import assert_accurate, reference
from tests.support.device import record

SEQUENCE_PARALLEL = {"tensor_model_parallel_size": 2, "sequence_parallel": True}


def norm_of(options=None, **fields):
    config = tiny_config(**fields)
    return build_module(MegatronRMSNorm, config=config, hidden_size=HIDDEN, **options or {})


def rows(seed, dtype=torch.float32):
    return torch.randn(5, HIDDEN, generator=torch.Generator().manual_seed(seed)).to("cuda", dtype)


def under_ddp(module, **fields):
    ddp_config = DistributedDataParallelConfig(grad_reduce_in_fp32=True, **fields)
    return DistributedDataParallel(tiny_config(), ddp_config, module)


@pytest.mark.parametrize(
    ("fields", "device"),
    [
        ({}, "cuda"),
        ({"use_cpu_initialization": True}, "cpu"),
        ({"init_model_with_meta_device": True}, "meta"),
    ],
)
def test_weight_follows_the_config(fields, device):
    weight = norm_of(params_dtype=torch.bfloat16, **SEQUENCE_PARALLEL, **fields).weight
    assert (weight.device.type, weight.dtype) == (device, torch.bfloat16)
    assert weight.sequence_parallel is True and weight.is_rmsnorm_weight
    assert norm_of(**fields).weight.sequence_parallel is False


def test_flags_survive_every_new_parameter():
    def reset(norm):
        norm.reset_parameters()
        return norm

    def assign(norm):
        norm.load_state_dict({"weight": torch.ones(HIDDEN)}, assign=True)
        return norm

    def to_empty(norm):
        return norm.to_empty(device="cuda")

    for change in (reset, assign, to_empty, copy.deepcopy, torch.nn.Module.bfloat16):
        weight = change(norm_of(init_model_with_meta_device=True, **SEQUENCE_PARALLEL)).weight
        assert weight.sequence_parallel and weight.is_rmsnorm_weight, change.__name__


def test_zero_centred_weight_starts_at_zero_and_acts_as_one():
    norm, x = norm_of(layernorm_zero_centered_gamma=True), rows(0)
    assert not norm.weight.any()
    assert_accurate(norm(x), reference(x, None, x).y)


def test_fp32_residual_stream_gives_the_weights_dtype():
    norm, x = norm_of(params_dtype=torch.bfloat16), rows(0)
    assert norm(x).dtype == torch.bfloat16
    assert_accurate(norm(x), reference(x, None, x).y)


@pytest.mark.parametrize("has_residual", [False, True])
@pytest.mark.parametrize("enabled", [False, True])
def test_residual_form_needs_both_the_slot_and_the_config(enabled, has_residual):
    norm = norm_of({"has_residual": has_residual}, fused_residual_rmsnorm=enabled)
    assert norm.returns_residual == isinstance(norm(rows(0)), tuple) == (enabled and has_residual)


@pytest.mark.parametrize("overlap", [False, True])
def test_main_grad_is_never_rounded_to_16_bits(one_rank, backend, overlap):
    norm = norm_of({"backend": backend}, params_dtype=torch.bfloat16)
    model = under_ddp(norm, overlap_grad_reduce=overlap)
    xs, dys = ([rows(seed + offset, torch.bfloat16) for seed in range(3)] for offset in (0, 3))
    for _ in range(2):  # the second step must start from zero
        model.zero_grad_buffer()
        with record() as activity:
            with model.no_sync():
                for x, dy in zip(xs[:-1], dys[:-1], strict=True):
                    model(x).backward(dy)
            model(xs[-1]).backward(dys[-1])
        model.finish_grad_sync()
        expected = reference(torch.cat(xs), norm.weight, torch.cat(dys)).dweight
        assert_accurate(norm.weight.main_grad, expected)
        assert any("rms_norm_backward" in name for name in activity.kernel_names)


def test_exact_gradient_is_refused_without_the_patch():
    norm = norm_of({"exact_weight_grad": True})
    with pytest.raises(RuntimeError, match=r"gradient of zero.*patch\(\)"):
        norm(rows(0))
    with torch.no_grad():
        evaluated = norm(rows(0))
    assert_accurate(evaluated, reference(rows(0), None, rows(0)).y)


def test_exact_gradient_is_refused_under_another_wrapper(one_rank):
    model = tiny_gpt(tiny_config(), {"exact_weight_grad": True})
    model.finish_grad_sync = lambda force_all_reduce: None
    with patch():
        token_losses(model).sum().backward()
        with pytest.raises(TypeError, match="wrapped in GPTModel; expected Megatron's Distributed"):
            finalize_model_grads([model])


def test_refuses_a_config_for_layernorm():
    with pytest.raises(ValueError, match="normalization is 'LayerNorm'; expected 'RMSNorm'"):
        norm_of(normalization="LayerNorm")
