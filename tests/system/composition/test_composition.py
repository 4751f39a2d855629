"""Every public function is right under all that torch offers, or raises a clear error.

Each pair of a feature and an entry runs once here. tests/long runs them on every backend.
"""

import pytest

import pytriton_ops as ops
from tests.system.composition.pairs import check, check_in_one_process, pairs
from tests.system.composition.table import NOT_IN_THE_TABLE, TABLE


def test_every_public_name_is_in_the_table():
    covered = {name for entry in TABLE.values() for name in entry.covers.split()}
    assert covered | NOT_IN_THE_TABLE == set(ops.__all__)


@pytest.mark.parametrize(("feature", "entry"), pairs(needs_graphs=False, with_long=False))
def test_pair(feature, entry):
    check(feature, entry, "cuda")


def test_pairs_with_cuda_graphs(subtests):
    check_in_one_process(pairs(needs_graphs=True, with_long=False), "cuda", subtests)
