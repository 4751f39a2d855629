"""Megatron's TE spec, built from the real TE modules. TE's matrix products need a real GPU."""

# ruff: noqa: E402
import pytest
import torch

from tests.system.te_modules.importing import import_te

te = import_te()  # first, since Megatron looks for TE as it is imported
pytest.importorskip("megatron.core")

from megatron.core.extensions.transformer_engine import TENorm
from megatron.core.transformer.enums import AttnBackend
from megatron.core.transformer.transformer_config import MLATransformerConfig

from pytriton_ops.integrations.megatron import MegatronRMSNorm
from tests.integrations.megatron import support
from tests.support.accuracy import assert_accurate, reference

LATENT = {
    "kind": MLATransformerConfig,
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_head_dim": 8,
    "qk_pos_emb_head_dim": 8,
    "v_head_dim": 8,
    "rope_type": "rope",
}
MODELS = {
    "dense": {},
    "MoE and MTP": support.MOE_AND_MTP,
    "fused residual": {**support.MOE_AND_MTP, "fused_residual_rmsnorm": True},
    "latent attention": {**support.MOE_AND_MTP, **LATENT},
}


@pytest.fixture(scope="module", autouse=True)
def one_rank():
    with support.only_rank():
        yield


def te_config(**fields):
    return support.tiny_config(
        transformer_impl="transformer_engine", attention_backend=AttnBackend.unfused, **fields
    )


def count(model, kind):
    return sum(isinstance(module, kind) for module in model.modules())


def weights_by_key(model):
    """Under their checkpoint keys; a stack of layers shares one key, at different offsets."""
    entries = model.sharded_state_dict().values()
    return {
        (entry.key, entry.global_offset): entry.data
        for entry in entries
        if isinstance(entry.data, torch.nn.Parameter)
    }


@pytest.mark.parametrize("name", MODELS)
def test_which_norms_are_replaced(name):
    config = te_config(**MODELS[name])
    stock = support.tiny_gpt(config)
    alone, folded = count(stock, te.RMSNorm), count(stock, te.LayerNormLinear)
    assert alone and folded

    kinds = (MegatronRMSNorm, te.RMSNorm, te.LayerNormLinear)
    default, unfolded = (support.tiny_gpt(config, {"unfold": each}) for each in (False, True))
    assert [count(default, kind) for kind in kinds] == [alone, 0, folded]
    assert [count(unfolded, kind) for kind in kinds] == [alone + folded, 0, 0]
    assert list(default.state_dict()) == list(stock.state_dict())
    for path, module in stock.named_modules():
        if isinstance(module, te.RMSNorm):
            assert default.get_submodule(path).returns_residual == module.returns_residual, path


@pytest.mark.parametrize("unfold", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_distributed_checkpoints_go_both_ways(tmp_path, name, unfold):
    config = te_config(**MODELS[name])
    stock, back = support.tiny_gpt(config), support.tiny_gpt(config, seed=2)
    ours = support.tiny_gpt(config, {"unfold": unfold}, seed=1)
    assert support.checkpoint_keys(ours) == support.checkpoint_keys(stock)

    support.save(stock, tmp_path / "stock")
    support.load(ours, tmp_path / "stock")
    support.save(ours, tmp_path / "ours")
    support.load(back, tmp_path / "ours")
    expected = weights_by_key(stock)
    assert len(expected) == len(list(stock.parameters()))
    for model in (ours, back):
        found = weights_by_key(model)
        assert found.keys() == expected.keys()
        assert all(torch.equal(found[key], expected[key]) for key in expected)


@pytest.mark.parametrize("zero_centered", [False, True])
def test_builder_agrees_with_tenorm(zero_centered):
    config = te_config(
        params_dtype=torch.bfloat16,
        layernorm_zero_centered_gamma=zero_centered,
        fused_residual_rmsnorm=True,
    )
    x, dy, add = (
        torch.randn(3, 8, 128, generator=torch.Generator().manual_seed(0)).bfloat16().cuda()
    )
    for builder in (TENorm, MegatronRMSNorm):
        norm = support.randomized(builder(config, 128, has_residual=True), seed=0)
        leaf = x.clone().requires_grad_()
        y, residual = norm(leaf)
        torch.autograd.backward([y, residual], [dy, add])

        expected = reference(x, norm.weight, dy, add=add, zero_centered_gamma=zero_centered)
        assert y.dtype == torch.bfloat16 and torch.equal(residual, x)
        assert_accurate(y, expected.y)
        assert_accurate(leaf.grad, expected.dx)
        assert_accurate(norm.weight.grad, expected.dweight)
