"""Every public function is right under all that torch offers, or raises a clear error.

A sample of the pairs of a feature and an entry runs here. tests/long runs all, on every backend.
"""

import pytest

from tests.system.composition.entries import ENTRIES
from tests.system.composition.features import FEATURES
from tests.system.composition.pairs import check, check_in_one_process, having, sampled_pairs


def test_the_sample_has_every_feature_and_every_entry():
    features, entries = zip(*sampled_pairs(), strict=True)
    assert set(entries) == set(ENTRIES)
    # These only tune what "compile: default" and "compile: reduce-overhead" compile.
    assert set(features) == {name for name in FEATURES if "max-autotune" not in name}


@pytest.mark.parametrize(("feature", "entry"), having(sampled_pairs(), needs_graphs=False))
def test_pair(feature, entry):
    check(feature, entry, "cuda")


def test_pairs_with_cuda_graphs(subtests):
    check_in_one_process(having(sampled_pairs(), needs_graphs=True), "cuda", subtests)
