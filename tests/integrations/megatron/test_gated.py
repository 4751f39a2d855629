"""Megatron's delta nets. Their recurrence is another library's, so only the norm is run."""

import pickle
from dataclasses import replace
from unittest import mock

import pytest
import torch
from megatron.core.models.hybrid.hybrid_layer_specs import hybrid_stack_spec
from megatron.core.ops.norm.torch_norm import WrappedTorchNorm
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.ssm.gated_delta_net import GatedDeltaNet, common, gdn2, kda
from megatron.core.ssm.kda_layer_config import KDALayerConfig
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.spec_utils import build_module
from megatron.core.transformer.transformer_config import TransformerConfig

from pytriton_ops.integrations.megatron import MegatronRMSNorm, convert_spec
from pytriton_ops.integrations.megatron.spec_tree import class_of, slot_at, with_slot
from tests.integrations.megatron.support import forked, randomized, tiny_config
from tests.support.accuracy import relative_rms_error
from tests.support.device import record

HEADS, HEAD = 2, 32
TOLERANCE = 16 * torch.finfo(torch.float32).eps


def config_of(layer="gdn_layer", **fields):
    config = tiny_config(
        KDALayerConfig if layer == "kda_layer" else TransformerConfig,
        activation_func=torch.nn.functional.silu,
        linear_num_key_heads=HEADS,
        linear_num_value_heads=HEADS,
        linear_key_head_dim=HEAD,
        linear_value_head_dim=HEAD,
    )
    vars(config).update(gdn_kernel_backend="torch", **fields)
    return config


def spec_of(layer):
    spec = slot_at(hybrid_stack_spec, f"{layer}.self_attention")
    local = {
        "in_proj": ColumnParallelLinear,
        "beta_proj": ColumnParallelLinear,
        "out_norm": WrappedTorchNorm,
        "out_proj": RowParallelLinear,
    }
    for slot, module in local.items():
        spec = spec if slot_at(spec, slot) is None else with_slot(spec, slot, module)
    return spec


def built(spec, config):
    groups = ProcessGroupCollection.use_mpu_process_groups()
    with (
        mock.patch.object(common, "HAVE_FLA", True),
        mock.patch.object(gdn2, "HAVE_FLA_GDN2", True),
        mock.patch.multiple(kda, HAVE_FLA=True, HAVE_FLA_KDA=True, chunk_kda=object(), create=True),
    ):
        layer = build_module(spec, config=config, layer_number=1, pg_collection=groups).cuda()
    randomized(layer.out_norm, seed=0)
    return layer


def gated_norm_and_gradients(layer):
    generator = torch.Generator().manual_seed(0)
    x, dy = torch.randn(2, 1, 8, HEADS, HEAD, generator=generator).cuda()
    projection = torch.randn(1, 8, 3 * HEADS, HEAD, generator=generator).cuda().requires_grad_()
    y = layer._apply_gated_norm(x.requires_grad_(), projection[:, :, HEADS : 2 * HEADS])
    leaves = x, projection, layer.out_norm.weight
    return y.view(x.shape), *torch.autograd.grad(y.view(x.shape), leaves, dy)


@pytest.mark.parametrize(
    ("layer", "fields"),
    [
        ("gdn_layer", {}),
        ("gdn_layer", {"gdn_gated_output_norm_fusion": True}),
        ("gdn2_layer", {}),
        ("kda_layer", {}),
    ],
)
def test_the_norm_and_its_gate_are_one_kernel(one_rank, layer, fields):
    config = config_of(layer, **fields)
    spec, report = convert_spec(spec_of(layer), config, backend="cuda")
    assert report.replaced == {"out_norm": "WrappedTorchNorm, and a gate after it"}
    assert not report.left and not convert_spec(spec, config)[1].replaced
    ours, stock = built(spec, config), built(spec_of(layer), config_of(layer))
    assert list(ours.state_dict()) == list(stock.state_dict())
    assert ours.out_norm.weight.sum_gradients_across_tp_domain

    assert type(ours).__name__ == type(stock).__name__
    assert type(ours.out_norm).__name__ == type(stock.out_norm).__name__
    assert pickle.loads(pickle.dumps(type(ours))) is type(ours)

    gated_norm_and_gradients(ours)
    assert report.parts["the gated norms"].check == "passed"
    with record() as activity:
        found = gated_norm_and_gradients(ours)
    assert sum("forward" in name for name in activity.kernel_names) == 1
    assert not any("silu" in name or "sigmoid" in name for name in activity.torch_ops)
    for mine, theirs in zip(found, gated_norm_and_gradients(stock), strict=True):
        assert relative_rms_error(mine, theirs) < TOLERANCE


def test_a_fork_keeps_its_own_gate(one_rank):
    spec, report = convert_spec(spec_of("gdn_layer"), config_of())
    with forked(GatedDeltaNet, "_apply_gated_norm", "unfused(x, gate)", "unfused(x, 2 * gate)"):
        with pytest.warns(UserWarning, match="the gated norms to the stock code: its check failed"):
            found = gated_norm_and_gradients(built(spec, config_of()))
        expected = gated_norm_and_gradients(built(spec_of("gdn_layer"), config_of()))
    assert max(map(relative_rms_error, found, expected)) < TOLERANCE
    assert report.parts["the norms"].on_kernels == 1


def test_another_activation_stays_outside_the_norm():
    config = config_of(activation_func=torch.nn.functional.gelu)
    spec, report = convert_spec(spec_of("gdn_layer"), config)
    assert class_of(spec) is GatedDeltaNet
    assert class_of(slot_at(spec, "out_norm")) is MegatronRMSNorm
    assert "gelu" in report.left["out_norm's gate"]


def test_a_subclass_keeps_the_norm_that_megatrons_own_fusion_asks_for():
    spec = replace(spec_of("gdn_layer"), module=type("Custom", (GatedDeltaNet,), {}))
    converted, report = convert_spec(spec, config_of(gdn_gated_output_norm_fusion=True))
    assert converted == spec
    assert "gdn_gated_output_norm_fusion" in report.left["out_norm"]


def test_a_norm_with_no_slot_is_reported():
    _, report = convert_spec(hybrid_stack_spec, config_of())
    assert "in no slot" in report.left["mamba_layer.mixer.norm"]
