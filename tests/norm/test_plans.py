"""Launch plans and row addressing, with no device."""

from hypothesis import given
from hypothesis import strategies as st

from pytriton_ops.runtime.rows import RowLayout
from tests.norm.compiled import DEVICES, steps
from tests.norm.inputs import BF16, FP32


@given(size=st.integers(2, 2**62), row=st.integers(0, 2**63 - 1), near_multiple=st.integers(-1, 1))
def test_division_by_multiplication_is_exact(size, row, near_multiple):
    _, _, multiplier, shift, *_ = RowLayout(1, (size, 1), (1, 0)).shape_argument
    for value in (row, min(max(row - row % size + near_multiple, 0), 2**63 - 1)):
        assert value * (multiplier % 2**64) >> 64 >> shift == value // size


@given(
    hidden=st.integers(1, 2**16),
    arch=st.sampled_from(list(DEVICES)),
    dtype=st.sampled_from([BF16, FP32]),
    add=st.booleans(),
    offset=st.integers(0, 4),
)
def test_every_launch_is_one_that_the_device_takes(backend, hidden, arch, dtype, add, offset):
    for launch in steps(backend, arch, hidden, dtype, add=add, offset=offset):
        assert launch.kernel.threads in range(32, 1024 + 1, 32)
        assert launch.kernel.shared_bytes <= DEVICES[arch].shared_bytes
        assert 1 <= launch.grid[0] < 2**31
        assert not launch.dependent or arch >= 90


@given(hidden=st.integers(1, 8192), margin=st.integers(0, 83), arch=st.sampled_from(list(DEVICES)))
def test_the_persistent_backward_leaves_the_margin_free(backend, hidden, margin, arch):
    *_, persistent, finish = steps(backend, arch, hidden, BF16, sm_margin=margin)
    assert persistent.kernel.name == "rms_norm_backward"
    assert persistent.grid[0] <= DEVICES[arch].sm_count - margin
    assert finish.arguments["partials"].value.shape == (persistent.grid[0], hidden)


@given(hidden=st.integers(1, 2**16), offset=st.integers(1, 7), gaps=st.booleans())
def test_the_layout_never_changes_which_cuda_thread_owns_a_column(hidden, offset, gaps):
    """A row's bits rest on this."""

    def ownership(**layout):
        constants = (
            dict(each.kernel.constants) for each in steps("cuda", 90, hidden, BF16, **layout)
        )
        return {(each["row_threads"], each["chunk"]) for each in constants if "chunk" in each}

    assert len(ownership() | ownership(offset=offset, gaps=gaps)) == 1
