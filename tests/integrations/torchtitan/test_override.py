"""Which of torchtitan's norms the override replaces, and what it keeps of them."""

import pytest
import torch

pytest.importorskip("torchtitan", reason="needs torchtitan 0.3, and so Python 3.11 or later")

from torchtitan.config.override import OverrideConfig, apply_overrides
from torchtitan.models.common import RMSNorm
from torchtitan.models.muse_glimmer.model import RMSGainCenterNorm

from pytriton_ops.integrations.torchtitan import FusedRMSNorm, fused_rms_norm
from tests.integrations.torchtitan import tiny
from tests.integrations.torchtitan.running import OVERRIDE
from tests.support.accuracy import assert_accurate, reference
from tests.support.device import record


def test_every_plain_norm_is_replaced_and_checkpoints_are_unchanged():
    stock, config = tiny.qwen().model_spec.model.build(), tiny.qwen()
    apply_overrides(OverrideConfig(imports=[OVERRIDE]), config)
    fused = config.model_spec.model.build()
    norms = [module for module in fused.modules() if isinstance(module, RMSNorm)]
    assert [type(norm) for norm in norms] == [FusedRMSNorm] * (4 * tiny.LAYERS + 1)
    assert list(fused.state_dict()) == list(stock.state_dict())


def test_a_subclass_with_another_formula_is_left_alone():
    config = tiny.llama()
    model = config.model_spec.model
    model.norm = RMSGainCenterNorm.Config(normalized_shape=tiny.DIM, gain_center=1.0)
    assert len(apply_overrides(OverrideConfig(imports=[OVERRIDE]), config)) == 2 * tiny.LAYERS
    assert type(model.norm) is RMSGainCenterNorm.Config


@pytest.mark.parametrize("has_weight", [True, False])
def test_eps_init_and_the_output_dtype_are_torchtitans(backend, has_weight):
    init = {"weight": lambda weight: torch.nn.init.constant_(weight, 3.0)}
    config = RMSNorm.Config(
        normalized_shape=tiny.DIM, eps=0.5, elementwise_affine=has_weight, param_init=init
    )
    torch.cuda.init()  # so that the check runs as the norm is built
    norm = fused_rms_norm(config, backend=backend).build().cuda()
    norm.init_states()
    x = torch.randn(4, tiny.DIM, generator=torch.Generator().manual_seed(0)).bfloat16().cuda()
    with record() as activity:
        y = norm(x)
    assert activity.kernel_names == ["rms_norm_forward"]
    assert y.dtype == torch.bfloat16
    weight = torch.full((tiny.DIM,), 3.0) if has_weight else None
    assert_accurate(y, reference(x, weight, x, eps=0.5).y)


@pytest.mark.parametrize("option", [{"backend": "cudnn"}, {"sm_margin": -1}])
def test_a_bad_option_is_refused_when_the_model_is_built(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} is .*; expected"):
        fused_rms_norm(RMSNorm.Config(normalized_shape=8), **option).build()
