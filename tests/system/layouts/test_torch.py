"""The same losses and gradients under every layout of FSDP2, pipelines and context parallelism.

Starting the ranks costs more than a case does, so the cases are subtests of one test.
"""

from dataclasses import replace

import pytest

from tests.system.layouts.torch_case import Case
from tests.system.layouts.torch_matrix import assert_matches_reference, run_cases

FSDP_PP, FSDP_CP, FSDP_PP_CP = Case(dp=2, pp=2), Case(dp=2, cp=2), Case(pp=2, cp=2)

CASES = [
    replace(FSDP_PP, steps=2),
    replace(FSDP_PP, precision="bf16", microbatches=3, checkpointing="non-reentrant"),
    replace(FSDP_PP, schedule="GPipe", schedule_averages=True, exact=True, deterministic=True),
    replace(FSDP_PP, schedule="InterleavedZeroBubble", layers=4, microbatches=4, exact=True),
    replace(FSDP_CP, microbatches=1, deterministic=True, backend="triton"),
    replace(FSDP_CP, precision="bf16", deterministic=True),
    replace(FSDP_CP, precision="mixed", exact=True, checkpointing="reentrant"),
    replace(FSDP_CP, data="masked", microbatches=3, checkpointing="non-reentrant"),
    replace(FSDP_PP_CP, microbatches=3, checkpointing="non-reentrant", deterministic=True),
    replace(FSDP_PP_CP, precision="bf16", data="masked", exact=True),
    # Uneven and empty shards of the batch, whose sizes change on every step.
    Case(dp=4, data="ragged", steps=3, microbatches=1),
    replace(FSDP_CP, data="ragged", steps=3, exact=True),
]

# Each is off by a factor of 2, and must be seen in the gradient that is named.
MISTAKES = {
    replace(FSDP_CP, mistake="moe without cp"): "blocks.0.router",
    replace(FSDP_CP, mistake="moe without microbatches", precision="bf16"): "blocks.0.router",
    replace(FSDP_CP, mistake="mtp without cp", precision="bf16"): "heads.1",
    replace(FSDP_CP, mistake="mtp without microbatches"): "heads.1",
    replace(FSDP_CP, mistake="exact without cp", exact=True): "blocks.0.q_norm",
}


@pytest.mark.simulator  # gloo cannot send from the memory of a real GPU
def test_every_layout_matches_one_rank_and_a_wrong_scale_does_not(subtests):
    results = run_cases([*CASES, *MISTAKES])
    for case in CASES:
        with subtests.test(str(case)):
            assert_matches_reference(case, results[case])
    for case, name in MISTAKES.items():
        with subtests.test(str(case)), pytest.raises(AssertionError, match=name):
            assert_matches_reference(case, results[case])
