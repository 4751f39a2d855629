"""Cases worked out by hand, which need two ranks. The full models are in tests/system/layouts."""

import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.packed_seq_params import PackedSeqParams
from torch.testing import assert_close

from pytriton_ops.integrations.megatron import patch
from tests.integrations.megatron import routers
from tests.integrations.megatron.heads import run_heads
from tests.integrations.megatron.support import (
    layout,
    load,
    save,
    tiny_config,
    tiny_gpt,
    token_losses,
)
from tests.support.accuracy import FP32_NOISE, relative_rms_error
from tests.support.processes import run_ranks

CP = {"context_parallel_size": 2}
TP = {"tensor_model_parallel_size": 2}
SP = {**TP, "sequence_parallel": True}


def half(rank):
    return slice(2 * rank, 2 * rank + 2)


def assert_known_losses(router, rank, packed=None):
    gradient = routers.trainer_of(router)(half(rank), packed=packed)
    assert_close(gradient, routers.AUX_GRAD + routers.Z_GRAD)
    assert routers.logged() == pytest.approx(
        {"load_balancing_loss": routers.AUX, "z_loss": routers.Z}
    )


def router_losses_are_those_of_the_whole_batch(rank, _):
    for sizes, fields in ((CP, CP), (TP, SP)):
        for per_token in (False, True):
            with layout(**sizes):
                options = {"moe_z_loss_coeff": 1.0, "calculate_per_token_loss": per_token}
                assert_known_losses(routers.router_of(**fields, **options), rank)


def dynamic_context_parallelism_uses_the_packs_group(rank, _):
    with layout():
        packed = PackedSeqParams(local_cp_size=2, cp_group=dist.group.WORLD)
        router = routers.router_of(moe_z_loss_coeff=1.0, calculate_per_token_loss=True)
        assert_known_losses(router, rank, packed)


def mtp_labels_cross_ranks_but_not_documents(rank, _):
    labels = torch.tensor([[11, 12, 13, 0, 21, 22, 23, 24, 25, 0, 0, 0]], device="cuda")
    held = labels[:, ([0, 3, 4, 5, 10, 11], [1, 2, 6, 7, 8, 9])[rank]]
    real, padded = torch.tensor([[0, 3, 8], [0, 4, 12]], dtype=torch.int32, device="cuda")
    packed = PackedSeqParams("thd", real, real, padded, padded)
    with layout(**CP), patch():
        config = tiny_config(mtp_num_layers=1, **CP)
        result = run_heads(config, held, (held != 0).float(), packed_seq_params=packed)
    expected = ([12, 0, 22, 23, 0, 0], [13, 0, 24, 25, 0, 0])[rank]
    assert result.labels[0].tolist() == [expected]
    assert result.states_grad[1, :, 0].any(1).tolist() == [label != 0 for label in expected]


def mtp_target_on_another_rank_keeps_its_weight(rank, _):
    """The mask is [0, 0, 0, 1], so only position 2 counts, whose rank has no main loss."""
    labels, mask = torch.tensor([[[5, 8], [0, 1]], [[6, 7], [0, 0]]], device="cuda")[rank, :, None]
    with layout(**CP), patch():
        fields = {"mtp_num_layers": 1, "mtp_loss_scaling_factor": 1.0, **CP}
        result = run_heads(tiny_config(calculate_per_token_loss=True, **fields), labels, mask)
    assert result.loss_weights[0].tolist() == [[0, rank]]


def mtp_input_mask_and_contiguous_shards_match_megatron(rank, _):
    generator = torch.Generator().manual_seed(rank)
    labels, mask, inputs = (
        torch.randint(n, (2, 8), generator=generator).cuda() for n in (32, 4, 6)
    )
    for cp_layout in ("zigzag", "contiguous"):
        with layout(**CP):
            config = tiny_config(mtp_num_layers=2, **CP)
            config.attention_cp_layout = cp_layout
            arguments = config, labels, (mask > 0).float()
            theirs = run_heads(*arguments, mtp_input_mask=inputs > 0)
            with patch():
                ours = run_heads(*arguments, mtp_input_mask=inputs > 0)
        assert relative_rms_error(ours.states_grad, theirs.states_grad) < FP32_NOISE
        assert ours.logged == pytest.approx(theirs.logged, rel=FP32_NOISE)


def exact_sums_take_one_collective_and_only_qk_norms_without_sp(rank, _):
    for fields, columns in ((TP, 2 * 2 * 8), (SP, 2 * 2 * 8 + 5 * 32)):
        with layout(**TP):
            gpt = tiny_gpt(tiny_config(**fields), {"exact_weight_grad": True})
            model = DistributedDataParallel(gpt.config, DistributedDataParallelConfig(), gpt)
            with patch():
                token_losses(model).mean().backward()
                with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
                    finalize_model_grads([model])
            sent = [call.args[0] for call in all_reduce.call_args_list]
            assert [each.shape[-1] for each in sent if each.dtype == torch.int64] == [columns]


def a_stock_checkpoint_loads_under_sequence_parallelism_and_back(rank, folder):
    with layout():
        stock = tiny_gpt(tiny_config())
        save(stock, folder / "stock")
        expected = token_losses(stock)
    with layout(**TP):
        ours = tiny_gpt(tiny_config(**SP), {}, seed=1)
        load(ours, folder / "stock")
        assert_close(token_losses(ours), expected)
        save(ours, folder / "ours")
    with layout():
        back = tiny_gpt(tiny_config(), seed=2)
        load(back, folder / "ours")
        assert torch.equal(token_losses(back), expected)


CHECKS = [
    router_losses_are_those_of_the_whole_batch,
    dynamic_context_parallelism_uses_the_packs_group,
    mtp_labels_cross_ranks_but_not_documents,
    mtp_target_on_another_rank_keeps_its_weight,
    mtp_input_mask_and_contiguous_shards_match_megatron,
    exact_sums_take_one_collective_and_only_qk_norms_without_sp,
    a_stock_checkpoint_loads_under_sequence_parallelism_and_back,
]


def run_checks(rank, world_size, folder):
    warnings.simplefilter("ignore")  # Megatron's, about TE and Apex
    for check in CHECKS:
        check(rank, folder)


def test_two_ranks(tmp_path):
    """One test, so that the ranks import Megatron once. A failure's traceback names its check."""
    run_ranks(run_checks, 2, tmp_path)
