"""replace_rmsnorm on the real TE's modules."""

import copy

import pytest
import torch
from torch import nn

from pytriton_ops import RMSNorm, replace_rmsnorm
from tests.nn.running import norm_launches, randomised, run_and_check
from tests.norm.inputs import BF16, normal
from tests.support.accuracy import assert_same_bits
from tests.support.device import record
from tests.system.te_modules.importing import import_te

te = import_te()
HIDDEN = 129


@pytest.mark.parametrize("kind", [te.RMSNorm, te.ops.RMSNorm])
def test_a_replaced_norm_keeps_its_settings_state_and_hooks(backend, kind):
    options = {"eps": 1e-3, "dtype": BF16, "zero_centered_gamma": True, "sm_margin": 2}
    model, x = nn.Sequential(randomised(kind(HIDDEN, **options))), normal(8, HIDDEN, dtype=BF16)
    model(x)
    weight, state, calls = model[0].weight, copy.deepcopy(model.state_dict()), []
    model[0].register_forward_hook(lambda *_: calls.append("hook"))

    assert list(replace_rmsnorm(model, backend=backend).replaced) == ["0"]
    [norm] = model
    assert type(norm) is RMSNorm and norm.weight is weight
    assert (norm.eps, norm.zero_centered_gamma, norm._sm_margins["backward"]) == (1e-3, True, 2)
    run_and_check(norm, x.float(), BF16)
    assert calls == ["hook"] and list(model.state_dict()) == list(state)
    for name, value in copy.deepcopy(model).state_dict().items():
        assert_same_bits(value, state[name])


def test_a_deferred_norm_is_still_initialised_and_flagged():
    norm = te.RMSNorm(HIDDEN, sequence_parallel=True, device="meta")
    replace_rmsnorm(norm)
    norm(normal(8, HIDDEN))
    assert norm.weight.sequence_parallel and norm.weight.tolist() == [1] * HIDDEN


def test_folded_fused_and_customised_norms_are_left():
    class Doubling(te.RMSNorm):
        def forward(self, x):
            return 2 * super().forward(x)

    modules = {
        "qkv": te.LayerNormLinear(16, 16, normalization="RMSNorm"),
        "mlp": te.LayerNormMLP(16, 16, normalization="RMSNorm"),
        "fused": te.ops.Sequential(te.ops.RMSNorm(16)),
        "doubling": Doubling(16),
        "not_rms": te.LayerNormLinear(16, 16),
        "layer_norm": te.LayerNorm(16),
    }
    report = replace_rmsnorm(nn.ModuleDict(modules))
    assert not report.replaced and list(report.left) == ["qkv", "mlp", "fused.0", "doubling"]
    assert "folded" in report.left["qkv"] and "folded" in report.left["mlp"]
    assert "Sequential" in report.left["fused.0"] and "overrides" in report.left["doubling"]


def test_tes_sequential_runs_our_norm_as_an_ordinary_module():
    norm, x = RMSNorm(HIDDEN), normal(8, HIDDEN)
    with record() as seen, torch.no_grad():
        y = te.ops.Sequential(norm)(x)
    assert norm_launches(seen) == (1, 0)
    assert_same_bits(y, norm(x))
