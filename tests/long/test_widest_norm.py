"""The weight gradient at the largest hidden sizes, which takes the simulator minutes."""

import pytest

from pytriton_ops.norm.problem import MAX_HIDDEN
from tests.norm.inputs import BF16, FP32, random_inputs, run_and_check


@pytest.mark.parametrize(("hidden", "dtype"), [(2**20, FP32), (MAX_HIDDEN, BF16)])
def test_widest_rows_with_a_weight(backend, hidden, dtype):
    run_and_check(*random_inputs(2, hidden, dtype=dtype), backend)
