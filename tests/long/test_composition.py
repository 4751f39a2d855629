"""The whole product of torch's features, the public functions and the backends."""

import pytest

from tests.system.composition.pairs import check, check_in_one_process, pairs


@pytest.mark.parametrize(("feature", "entry"), pairs(needs_graphs=False, with_long=True))
def test_pair(feature, entry, any_backend):
    check(feature, entry, any_backend)


def test_pairs_with_cuda_graphs(any_backend, subtests):
    check_in_one_process(pairs(needs_graphs=True, with_long=True), any_backend, subtests)
