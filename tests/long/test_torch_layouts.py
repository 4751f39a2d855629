"""The plain-torch layout matrix on eight ranks, and a loss curve. -s shows the figures."""

from dataclasses import replace

import pytest
import torch

from tests.system.layouts import torch_reference
from tests.system.layouts.torch_case import Case
from tests.system.layouts.torch_matrix import TOLERANCE, assert_matches_reference, errors, run_cases

pytestmark = pytest.mark.simulator  # gloo cannot send from the memory of a real GPU

FSDP_PP_CP = Case(dp=2, pp=2, cp=2)
CASES = [
    replace(FSDP_PP_CP, steps=2, deterministic=True),
    replace(FSDP_PP_CP, precision="bf16", microbatches=3, checkpointing="non-reentrant"),
    replace(FSDP_PP_CP, precision="mixed", data="masked", exact=True, backend="triton"),
    replace(FSDP_PP_CP, schedule="InterleavedZeroBubble", layers=4, microbatches=4, exact=True),
    Case(pp=4, cp=2, layers=4, microbatches=5, checkpointing="non-reentrant"),
    Case(dp=2, cp=4, data="masked", microbatches=1),
]


def test_eight_ranks_match_one(subtests):
    for case, history in run_cases(CASES, timeout=1800).items():
        with subtests.test(str(case)):
            print(f"{case}: worst relative error {max(errors(case, history).values()):.1e}")
            assert_matches_reference(case, history)


def test_fifty_steps_follow_the_loss_curve_of_one_rank():
    case = Case(pp=2, cp=2, steps=50, optimizer="AdamW", learning_rate=0.02, exact=True)
    histories = run_cases([case], timeout=1800)[case], torch_reference.train(case)
    names = ["main", "aux", "z", "mtp"]
    ours, expected = (
        torch.tensor([[losses[name] for name in names] for losses, _ in history])
        for history in histories
    )
    gaps = (ours / expected - 1).abs()
    print(f"main loss {ours[0, 0]:.4f} to {ours[-1, 0]:.4f}; worst relative gaps of {names}:")
    print(gaps.amax(0).tolist())
    assert ours[-1, 0] < ours[0, 0] / 2
    # Each step may add one step's error to the distance between the two runs.
    assert (gaps <= TOLERANCE[torch.float32] * torch.arange(1, 51)[:, None]).all()
