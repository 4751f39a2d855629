"""What the driver's manual says of green contexts."""

import pytest

import gpusim
from tests.gpusim.kernels import floats, kernel_source, launch_through_driver
from tests.support.green_context import GreenContext

pytestmark = pytest.mark.simulator

FILL = kernel_source("float* x", "x[t] = 1;")


def test_partitions_come_in_multiples_of_eight_sms():
    assert [GreenContext(least).sm_count for least in (1, 8, 9)] == [8, 8, 16]


def test_the_default_stream_is_the_current_contexts():
    x = floats(32)
    start = launch_through_driver(FILL, x)
    with gpusim.record() as record:
        with GreenContext(16).as_current_context():
            floats(32)  # the runtime API leaves the context current
            start()
        start()
    assert [(launch.stream, launch.sm_count) for launch in record.launches] == [(0, 16), (0, 132)]


def test_a_cooperative_grid_must_fit_in_the_partition():
    x = floats(1024)
    start = launch_through_driver(FILL, x, blocks=17, threads=1024, cooperative=True)
    start()
    with GreenContext(8).as_current_context(), pytest.raises(RuntimeError, match="16 can be"):
        start()
