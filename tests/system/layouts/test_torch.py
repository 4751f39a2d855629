"""The same losses and gradients under every layout of FSDP2, pipelines and context parallelism.

Starting the ranks costs more than a case does, so the cases are subtests of one test.
"""

from dataclasses import replace

import pytest

from tests.system.layouts.torch_case import Case
from tests.system.layouts.torch_matrix import assert_matches_reference, run_cases

FSDP_PP, FSDP_CP, FSDP_PP_CP = Case(dp=2, pp=2), Case(dp=2, cp=2), Case(pp=2, cp=2)

QUICK = [
    replace(FSDP_PP, steps=2),
    replace(FSDP_CP, precision="mixed", exact=True, checkpointing="reentrant"),
    replace(FSDP_PP_CP, microbatches=3, checkpointing="non-reentrant", deterministic=True),
    replace(FSDP_PP_CP, precision="bf16", data="masked", exact=True),
    # Uneven and empty shards of the batch, whose sizes change on every step.
    Case(dp=4, data="ragged", steps=3, microbatches=1),
    replace(FSDP_CP, mistake="moe without cp"),
    replace(FSDP_CP, mistake="mtp without cp", precision="bf16"),
]
OTHERS = [
    replace(FSDP_PP, precision="bf16", microbatches=3, checkpointing="non-reentrant"),
    replace(FSDP_PP, schedule="GPipe", schedule_averages=True, exact=True, deterministic=True),
    replace(FSDP_PP, schedule="InterleavedZeroBubble", layers=4, microbatches=4, exact=True),
    replace(FSDP_CP, microbatches=1, deterministic=True, backend="triton"),
    replace(FSDP_CP, precision="bf16", deterministic=True),
    replace(FSDP_CP, data="masked", microbatches=3, checkpointing="non-reentrant"),
    replace(FSDP_CP, data="ragged", steps=3, exact=True),
    replace(FSDP_CP, mistake="moe without microbatches", precision="bf16"),
    replace(FSDP_CP, mistake="mtp without microbatches"),
    replace(FSDP_CP, mistake="exact without cp", exact=True),
]
# Each mistake is off by a factor of 2, and must be seen in this gradient.
SHOWS_IN = {"moe": "blocks.0.router", "mtp": "heads.1", "exact": "blocks.0.q_norm"}


@pytest.mark.simulator  # gloo cannot send from the memory of a real GPU
@pytest.mark.parametrize(
    "cases", [QUICK, pytest.param(OTHERS, marks=pytest.mark.long)], ids=["quick", "others"]
)
def test_every_layout_matches_one_rank_and_a_wrong_scale_does_not(cases, subtests):
    for case, history in run_cases(cases).items():
        with subtests.test(str(case)):
            if case.mistake is None:
                assert_matches_reference(case, history)
            else:
                with pytest.raises(AssertionError, match=SHOWS_IN[case.mistake.split()[0]]):
                    assert_matches_reference(case, history)
