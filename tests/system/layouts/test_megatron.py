"""One tiny model and one global batch, under each of Megatron's layouts that fits four ranks."""

from dataclasses import replace

import pytest
import torch

from tests.support.accuracy import assert_same_bits
from tests.system.layouts import megatron_matrix as matrix
from tests.system.layouts.megatron_case import MICROBATCHES, Case

pytestmark = matrix.needs_megatron

MOE_MTP = {"moe_layers": (0, 1), "mtp": 2}
MTP = {"mtp": 2}
TP_CP_SP = {"tp": 2, "cp": 2, "sp": True}
INTO_MAIN_GRAD = {"cross_entropy": "linear", "into_main_grad": True}
EARLY_BACKWARD = (("mtp_loss_early_backward", True),)
UNEVEN = {"batch": "uneven", "per_token": True}
EMPTY_SHARDS = {**TP_CP_SP, **UNEVEN, **MOE_MTP}
FULL_RECOMPUTE = (
    ("recompute_granularity", "full"),
    ("recompute_method", "uniform"),
    ("recompute_num_layers", 1),
)
NORM_OPTIONS = (("fused_residual_rmsnorm", True), ("layernorm_zero_centered_gamma", True))
NORM_RECOMPUTE = (("recompute_granularity", "selective"), ("recompute_modules", ("layernorm",)))
OVERLAP = (("overlap_grad_reduce", True),)
SHARDED_OPTIMIZER = (("use_distributed_optimizer", True), *OVERLAP)

EVERYTHING = Case("TP=2 x CP=2, SP, MoE, MTP", tp=2, cp=2, sp=True, grad_scale=1024, **MOE_MTP)
# These two see the same rows, split among 4 ranks or among 2 ranks and 2 microbatches.
EXACT_DP4 = Case("exact, DP=4", exact=True, ddp=SHARDED_OPTIMIZER, **UNEVEN)
EXACT_DP2 = Case("exact, PP=2", pp=2, exact=True, **UNEVEN)

QUICK = [
    # Megatron's own modules, where they are right: this checks the reference.
    Case("stock", cp=2, backend="stock", **MOE_MTP),
    Case("TP=2", tp=2, backend="triton"),
    Case("TP=2, SP, bf16", tp=2, sp=True, dtype=torch.bfloat16, cross_entropy="linear"),
    Case("TP=2, SP, fused residual", tp=2, sp=True, config=NORM_OPTIONS, ddp=OVERLAP),
    EVERYTHING,
    Case("packed documents", cp=2, batch="packed", per_token=True, **MOE_MTP),
    Case("uneven masks, empty shards, recompute", config=FULL_RECOMPUTE, **EMPTY_SHARDS),
    Case(
        "EP=2 x PP=2, dict output",
        ep=2,
        pp=2,
        dict_output=True,
        grad_scale=8,
        moe_layers=(1, 1),
        mtp=1,
    ),
    Case("TP=2, loss from logits, tied", tp=2, cross_entropy="logits", tied=True, **MTP),
    Case("TP=2, linear loss, main_grad", tp=2, ddp=OVERLAP, **INTO_MAIN_GRAD, **MTP),
    EXACT_DP4,
    EXACT_DP2,
    replace(EVERYTHING, name="MoE scale without the CP size", moe_fault=1 / EVERYTHING.cp),
    replace(EVERYTHING, name="MTP scale without the microbatch count", mtp_fault=MICROBATCHES),
]
OTHERS = [
    Case("stock, uneven masks", backend="stock", balance=("aux_loss",), **UNEVEN, **MOE_MTP),
    Case("TP=1"),
    Case("TP=2, SP", tp=2, sp=True, ddp=OVERLAP),
    # Megatron builds a C++ extension for this one.
    Case("TP=2, SP, norm recompute", tp=2, sp=True, config=(*NORM_OPTIONS, *NORM_RECOMPUTE)),
    Case("CP=2", cp=2, backend="triton", **MOE_MTP),
    Case("PP=2, MoE and MTP on the second stage only", pp=2, **MOE_MTP),
    Case("uneven masks, empty shards", backend="triton", **EMPTY_SHARDS),
    Case("changing lengths", cp=2, batch="ragged", per_token=True, steps=2, **MOE_MTP),
    Case("full recompute", cp=2, config=FULL_RECOMPUTE, **MOE_MTP),
    Case(
        "TP=2 x CP=2, SP, loss from logits, early backward",
        cross_entropy="logits",
        config=EARLY_BACKWARD,
        grad_scale=1024,
        backend="triton",
        **TP_CP_SP,
        **MTP,
    ),
    Case(
        "TP=2 x CP=2, SP, linear loss, tied",
        tied=True,
        **INTO_MAIN_GRAD,
        **TP_CP_SP,
        **UNEVEN,
        **MTP,
    ),
    Case("exact, TP=2", tp=2, exact=True, backend="triton"),
    Case("exact, TP=2 x CP=2, SP", tp=2, cp=2, sp=True, exact=True),
    replace(EVERYTHING, name="MTP scale with the CP size twice", mtp_fault=EVERYTHING.cp),
    replace(EVERYTHING, name="MoE scale without the microbatch count", moe_fault=MICROBATCHES),
]


def check_layouts(cases, subtests):
    """In one test, so that four ranks import Megatron once however pytest's workers share tests."""
    results = matrix.run_cases(cases, world_size=4)
    for case in cases:
        with subtests.test(case.name):
            matrix.skip_unless_it_can_run(case)
            if (case.moe_fault, case.mtp_fault) == (1, 1):
                matrix.assert_matches_reference(case, results[case])
                matrix.assert_kernels_ran(case, results[case])
            else:
                with pytest.raises(AssertionError, match="relative errors over"):
                    matrix.assert_matches_reference(case, results[case])
    return results


def test_a_layout_of_each_kind(subtests):
    results = check_layouts(QUICK, subtests)
    with subtests.test("exact norm gradients have the same bits under both splits"):
        matrix.skip_unless_it_can_run(EXACT_DP2)
        whole = norm_gradients(results[EXACT_DP4][0])
        for rank in results[EXACT_DP2]:
            assert norm_gradients(rank)
            for place, gradient in norm_gradients(rank).items():
                assert_same_bits(gradient, whole[place])


@pytest.mark.long
def test_the_other_layouts(subtests):
    check_layouts(OTHERS, subtests)


def norm_gradients(rank):
    return {place: gradient for place, gradient in rank.gradients.items() if "norm" in place.name}
