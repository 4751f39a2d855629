"""Every model shape in Megatron's TE spec, in every precision and layout, through the launcher."""

import pytest

from tests.system.te_training import running
from tests.system.te_training.cases import LAYOUTS, RECIPES, SHAPES, Case


@pytest.mark.parametrize("layout", LAYOUTS)
def test_training_matches_the_unpatched_run(layout, backend):
    cases = [
        Case(shape, precision, layout)
        for shape in SHAPES
        for precision in ("bf16", *RECIPES)
        if (shape, layout) != ("hybrid", "cp")  # the script gives only GPT its own attention
    ]
    runs = running.train(cases, backend)
    running.assert_reported(runs, cases)
    for case in cases:
        running.assert_trains_alike(runs, case)


@pytest.mark.parametrize("form", ["logits", "linear"])
def test_with_our_cross_entropy(form):
    cases = [Case("hybrid", "bf16", "sp"), Case("deepseek_v3", "bf16", "sp")]
    runs = running.train(cases, "cuda", flags=["--cross-entropy", form])
    for case in cases:
        running.assert_trains_alike(runs, case)
        assert "cross_entropy_backward" in runs[0].ours[str(case)].kernels
