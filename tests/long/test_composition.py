"""The whole product of torch's features, the public functions and the backends."""

import pytest

from tests.system.composition.pairs import check, check_in_one_process, every_pair, having


@pytest.mark.parametrize(("feature", "entry"), having(every_pair(), needs_graphs=False))
def test_pair(feature, entry, any_backend):
    check(feature, entry, any_backend)


def test_pairs_with_cuda_graphs(any_backend, subtests):
    check_in_one_process(having(every_pair(), needs_graphs=True), any_backend, subtests)
