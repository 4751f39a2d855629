"""One case of each shape, recipe and layout. tests/long has their product."""

import pytest

from tests.system.te_training import running
from tests.system.te_training.cases import Case

ALONE = (Case("deepseek_v3", "block"), Case("llama", "delayed"), Case("llama", "mxfp8"))
ON_TWO_RANKS = (Case("qwen3_moe", "current", "sp"), Case("llama", "bf16", "cp"))


# Each test is a whole group, since the imports take longer than the training.
@pytest.mark.parametrize("cases", [ALONE, ON_TWO_RANKS], ids=["alone", "two ranks"])
def test_training_matches_the_unpatched_run(cases):
    runs = running.train(cases, "cuda")
    running.assert_reported(runs, cases)
    for case in cases:
        running.assert_trains_alike(runs, case)


def test_a_hybrid_model_whose_script_is_the_first_to_import_te():
    case = Case("hybrid", "bf16")
    runs = running.train([case], "cuda", with_stock=False, flags=["--cross-entropy", "linear"])
    assert "cross_entropy_backward" in runs[0].ours[str(case)].kernels
    running.assert_reported(runs, [case])
    running.assert_taken_over(runs[0].ours[str(case)], case)
