"""Every public function is right under all that torch offers, or raises a clear error.

A sample of the pairs of a feature and an entry runs here. tests/long runs all, on every backend.
"""

import pytest

import pytriton_ops as ops
from tests.system.composition.features import FEATURES
from tests.system.composition.pairs import check, check_in_one_process, having, sampled_pairs
from tests.system.composition.table import NOT_IN_THE_TABLE, TABLE


def test_every_public_name_is_in_the_table():
    covered = {name for entry in TABLE.values() for name in entry.covers.split()}
    assert covered | NOT_IN_THE_TABLE == set(ops.__all__)


def test_the_sample_has_every_feature_and_every_entry():
    features, entries = zip(*sampled_pairs(), strict=True)
    assert (set(features), set(entries)) == (set(FEATURES), set(TABLE))


@pytest.mark.parametrize(("feature", "entry"), having(sampled_pairs(), needs_graphs=False))
def test_pair(feature, entry):
    check(feature, entry, "cuda")


def test_pairs_with_cuda_graphs(subtests):
    check_in_one_process(having(sampled_pairs(), needs_graphs=True), "cuda", subtests)
