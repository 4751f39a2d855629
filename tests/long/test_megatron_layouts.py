"""The Megatron layout matrix on eight ranks, and along a loss curve."""

from tests.system.layouts import megatron_matrix as matrix
from tests.system.layouts.megatron_case import Case
from tests.system.layouts.test_megatron import (
    FULL_RECOMPUTE,
    INTO_MAIN_GRAD,
    MOE_MTP,
    SHARDED_OPTIMIZER,
    UNEVEN,
)

pytestmark = matrix.needs_megatron

TP_CP = {"tp": 2, "cp": 2, "sp": True, **MOE_MTP}
EIGHT_RANKS = [
    Case("TP=2 x CP=2 x PP=2", pp=2, grad_scale=1024, **TP_CP),
    Case("TP=2 x CP=2 x PP=2, recompute", pp=2, config=FULL_RECOMPUTE, backend="triton", **TP_CP),
    Case("TP=2 x CP=2 x DP=2, EP=2, uneven masks", ep=2, **UNEVEN, **TP_CP),
    Case("TP=2 x CP=2 x DP=2, exact", exact=True, ddp=SHARDED_OPTIMIZER, **TP_CP),
    Case("TP=2 x CP=2 x PP=2, linear loss, tied", pp=2, tied=True, **INTO_MAIN_GRAD, **TP_CP),
    Case("CP=4 x DP=2, EP=4", cp=4, ep=4, batch="ragged", per_token=True, **MOE_MTP),
    Case("EP=4 x PP=2, dict output", ep=4, pp=2, dict_output=True, moe_layers=(1, 1), mtp=1),
]
CURVE = Case("50 steps", steps=50, **TP_CP)


def test_eight_ranks(subtests):
    results = matrix.run_cases(EIGHT_RANKS, world_size=8)
    for case in EIGHT_RANKS:
        with subtests.test(case.name):
            matrix.skip_unless_it_can_run(case)
            matrix.assert_matches_reference(case, results[case])
            matrix.assert_kernels_ran(case, results[case])


def test_loss_curve():
    ranks = matrix.run_cases([CURVE], world_size=4)[CURVE]
    matrix.assert_matches_reference(CURVE, ranks)
    matrix.assert_kernels_ran(CURVE, ranks)
    curve = [step["lm loss"] for step in ranks[0].losses]
    assert curve[-1] < curve[0] / 2
