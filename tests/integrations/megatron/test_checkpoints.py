import pytest
import torch

from tests.integrations.megatron.support import (
    MOE_AND_MTP,
    checkpoint_keys,
    load,
    save,
    tiny_config,
    tiny_gpt,
)


@pytest.mark.parametrize("fields", [{}, MOE_AND_MTP], ids=["dense", "MoE and MTP"])
def test_distributed_checkpoints_go_both_ways(one_rank, tmp_path, fields):
    config = tiny_config(**fields)
    stock, ours, back = tiny_gpt(config), tiny_gpt(config, {}, seed=1), tiny_gpt(config, seed=2)
    assert checkpoint_keys(ours) == checkpoint_keys(stock)

    save(stock, tmp_path / "stock")
    load(ours, tmp_path / "stock")
    save(ours, tmp_path / "ours")
    load(back, tmp_path / "ours")
    for model in (ours, back):
        pairs = zip(model.parameters(), stock.parameters(), strict=True)
        assert all(torch.equal(*pair) for pair in pairs)
