"""The norms that only torchtitan 0.4 has."""

import pytest
import torch

pytest.importorskip("torchtitan.config.loader", reason="needs torchtitan 0.4: `make test-stacks`")

from torchtitan.config import OverrideConfig, ParallelismConfig, apply_overrides
from torchtitan.models import kimi_k3
from torchtitan.models.common import GatedRMSNorm, Sigmoid, SqrtSoftplus
from torchtitan.models.muse_spark.model import MuseSparkRMSNorm

from pytriton_ops.integrations.torchtitan import gated, muse_spark, report
from tests.integrations.torchtitan.test_other_norms import assert_computes_the_same, results
from tests.nn.running import HIDDEN, norm_launches
from tests.support.device import record


def test_kimi_k3s_gate_is_a_sigmoid():
    torch.cuda.init()
    model = kimi_k3.build_model_config(
        "debugmodel", parallelism=ParallelismConfig(), attn_backend="flex"
    )
    count = len([*model.traverse(GatedRMSNorm.Config)])
    names = OverrideConfig(imports=[f"{gated.__name__}.fused_gated_norm"])
    assert len(apply_overrides(names, model)) == count > 0
    next(model.traverse(GatedRMSNorm.Config))[1].build()
    assert report().parts["GatedRMSNorm with activation_fn=Sigmoid.Config()"].check == "passed"

    config = GatedRMSNorm.Config(dim=HIDDEN, eps=0.5, activation_fn=Sigmoid.Config())
    assert_computes_the_same(gated.fused_gated_norm, config, 2, "cuda")


def test_another_activation_is_left_to_the_stock_norm(monkeypatch):
    monkeypatch.setattr(report(), "parts", {})
    config = GatedRMSNorm.Config(dim=HIDDEN, eps=0.5, activation_fn=SqrtSoftplus.Config())
    with pytest.warns(UserWarning, match="its activation is SqrtSoftplus"), record() as seen:
        found = results(gated.fused_gated_norm(config), 2, torch.float32)
    assert norm_launches(seen) == (0, 0)
    assert all(map(torch.equal, found, results(config, 2, torch.float32)))


def test_muse_sparks_norm():
    config = MuseSparkRMSNorm.Config(normalized_shape=HIDDEN, eps=0.5)
    assert_computes_the_same(muse_spark.fused_gain_center_norm, config, 1, "cuda")
