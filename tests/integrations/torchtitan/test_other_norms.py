"""The overrides for torchtitan's offset, gated and gain-centre norms, on either release."""

import importlib
import inspect
import sys
from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch

pytest.importorskip("torchtitan", reason="needs torchtitan, and so Python 3.11 or later")

import spmd_types
from spmd_types.checker import typecheck
from torch.distributed.device_mesh import init_device_mesh
from torchtitan.config.override import OverrideConfig, apply_overrides
from torchtitan.models import common
from torchtitan.models.muse_glimmer.model import RMSGainCenterNorm

from pytriton_ops.integrations.torchtitan.muse_glimmer import fused_gain_center_norm
from tests.nn.running import HIDDEN, norm_launches
from tests.norm.inputs import BF16, FP32, normal
from tests.support.accuracy import relative_rms_error
from tests.support.device import record
from tests.support.processes import run_ranks

QWEN = "pytriton_ops.integrations.torchtitan.qwen3_5"
FLA = ["modules.conv.triton.ops", "ops.gated_delta_rule"]
FLA += ["ops.gated_delta_rule.chunk", "ops.gated_delta_rule.fused_recurrent"]


def results(config, count, dtype):
    norm = config.build().to("cuda", dtype)
    norm.weight.data = normal(HIDDEN, dtype=dtype, seed=1)
    inputs = normal(count, 16, HIDDEN, dtype=dtype).requires_grad_()
    y = norm(**dict(zip(inspect.signature(norm.forward).parameters, inputs, strict=True)))
    return y, *torch.autograd.grad(y, [inputs, norm.weight], normal(*y.shape, dtype=dtype, seed=2))


def assert_computes_the_same(override, config, count, backend):
    torch.cuda.init()  # as the Trainer has by the time it builds a model
    fused, stock = override(config, backend=backend).build(), config.build()
    assert fused._part.check == "passed"
    assert type(fused).__name__ == type(stock).__name__
    assert inspect.signature(fused.forward) == inspect.signature(stock.forward).replace(
        return_annotation=inspect.Signature.empty
    )
    for dtype, roundings in ((FP32, 16), (BF16, 2)):
        with record() as seen:
            found = results(override(config, backend=backend), count, dtype)
        assert norm_launches(seen) == (1, 1)
        for ours, theirs in zip(found, results(config, count, dtype), strict=True):
            assert ours.dtype == dtype
            assert relative_rms_error(ours, theirs) < roundings * torch.finfo(dtype).eps / 2


def test_the_gain_center_norm(backend):
    config = RMSGainCenterNorm.Config(normalized_shape=HIDDEN, eps=0.5, gain_center=1.0)
    assert_computes_the_same(fused_gain_center_norm, config, 1, backend)


def import_qwen():
    """In 0.3 its attention needs flash-linear-attention, and is not run here."""
    if not (hasattr(common, "GatedRMSNorm") or find_spec("fla")):

        class Unused(torch.autograd.Function):
            pass

        class Absent:
            def __getattr__(self, name):
                if name.startswith("__"):
                    raise AttributeError(name)
                return type(name, (Unused,), {})

        sys.modules.update({f"fla.{name}": Absent() for name in FLA})
    return importlib.import_module("torchtitan.models.qwen3_5"), importlib.import_module(QWEN)


def check_qwen(_rank, world_size):
    qwen, ours = import_qwen()
    if hasattr(common, "GatedRMSNorm"):
        from torchtitan.config import ParallelismConfig

        common.attention.gdn.require_attn_gym = lambda *_: None  # its attention is not run
        parallelism = ParallelismConfig()
        config = qwen.build_model_config("debugmodel", parallelism=parallelism, attn_backend="flex")
        gated = common.GatedRMSNorm.Config
    else:
        config, gated = qwen.model_registry("debugmodel").model, qwen.RMSNormGated.Config
    offset = qwen.model.OffsetRMSNorm.Config
    count = len([*config.traverse(offset), *config.traverse(gated)])
    gated = replace(next(config.traverse(gated))[1], dim=HIDDEN, eps=0.5)
    names = [f"{QWEN}.fused_offset_norm", f"{QWEN}.fused_gated_norm"]
    with torch.device("meta"):
        keys = list(config.build().state_dict())
        assert len(apply_overrides(OverrideConfig(imports=names), config)) == count
        model = config.build()
    kinds = {type(each) for each in model.modules() if "RMSNorm" in type(each).__name__}
    assert kinds == {ours.FusedOffsetRMSNorm, ours.FusedRMSNormGated}
    assert list(model.state_dict()) == keys

    assert_computes_the_same(ours.fused_offset_norm, offset(dim=HIDDEN, eps=0.5), 1, "cuda")
    assert_computes_the_same(ours.fused_gated_norm, gated, 2, "cuda")

    group = init_device_mesh("cuda", (world_size,)).get_group()
    norm = ours.fused_gated_norm(gated).build().cuda()
    x, gate = normal(4, HIDDEN), normal(4, HIDDEN, seed=1)
    with typecheck():
        spmd_types.assert_type(norm.weight, {group: spmd_types.R})
        for each in (x, gate):
            spmd_types.assert_type(each, {group: spmd_types.V})
        assert spmd_types.get_axis_local_type(norm(x, gate), group) is spmd_types.V


def test_qwen3_5s_norms():
    run_ranks(check_qwen, 2)
