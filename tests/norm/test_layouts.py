"""Strides, alignment and 64-bit offsets."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pytriton_ops import add_rms_norm, rms_norm_backward, rms_norm_forward
from tests.norm.inputs import (
    BF16,
    DTYPES,
    FP32,
    MANY_ROWS,
    Worked,
    laid_out,
    normal,
    random_inputs,
    run,
    run_and_check,
)
from tests.support.accuracy import assert_same_bits
from tests.support.long import long_except


@pytest.mark.parametrize("data", ["worked", "random"])
@pytest.mark.parametrize(
    ("position", "strides"), [(0, (8, 2)), (0, (1, 2)), (0, (8, 1)), (1, (2,)), (2, (8, 1))]
)
def test_each_tensor_with_gaps(any_backend, data, position, strides):
    inputs = list(Worked.inputs() if data == "worked" else random_inputs(2, 4, dtype=FP32))
    inputs[position] = strided = laid_out(inputs[position], strides)
    before = strided._base.clone()
    run_and_check(*inputs, any_backend, Worked.eps)
    assert_same_bits(strided._base, before)


@pytest.mark.parametrize("data", ["worked", "random"])
def test_tensors_that_start_one_element_into_their_storage(backend, data):
    inputs = random_inputs(2, 1024)
    if data == "worked":
        inputs = [tensor.tile(256).to(BF16) for tensor in Worked.inputs()]
    shifted = [laid_out(tensor, offset=1) for tensor in inputs]
    assert run_and_check(*shifted, backend).torch_ops == []


VIEWS = {
    "sequence slice": lambda s: normal(2, 2 * s, 4, 128, dtype=BF16)[:, s:],
    "transposed": lambda s: normal(s, 2, 4, 128, dtype=BF16).transpose(0, 1),
    "key of fused qkv": lambda s: normal(2, s, 4, 3 * 128, dtype=BF16)[..., 128:256],
    "three levels": lambda s: normal(4, s, 2, 128, dtype=BF16).transpose(0, 2),
    "broadcast": lambda s: normal(1, s, 1, 128, dtype=BF16).expand(2, s, 4, 128),
}


@pytest.mark.parametrize("sequence", [3, MANY_ROWS // 8])
@pytest.mark.parametrize(
    ("x_view", "dy_view"), list(itertools.pairwise([*VIEWS, "sequence slice"]))
)
def test_views_are_read_in_place(backend, x_view, dy_view, sequence):
    x, dy = VIEWS[x_view](sequence), VIEWS[dy_view](sequence)
    result = run_and_check(x, normal(128, dtype=BF16, seed=1), dy, backend)
    assert result.torch_ops == []
    assert result.y.is_contiguous() and result.dx.is_contiguous()


def test_four_leading_dimensions_that_cannot_merge_are_copied(backend):
    x, weight, dy = random_inputs(2, 3, 3, 2, 128)
    run_and_check(x.permute(3, 2, 1, 0, 4), weight, dy, backend)


def test_a_gradient_broadcast_from_a_scalar(backend):
    x, weight, dy = random_inputs(5, 128)
    run_and_check(x, weight, dy[0, 0].expand(5, 128), backend)


def test_strided_rstd(backend):
    x, weight, dy = random_inputs(5, 128)
    _, rstd = rms_norm_forward(x, weight, backend=backend)
    dense = rms_norm_backward(dy, x, rstd, weight, backend=backend)
    strided = rms_norm_backward(dy, x, laid_out(rstd, (3,)), weight, backend=backend)
    for actual, expected in zip(strided, dense, strict=True):
        assert_same_bits(actual, expected)


@pytest.mark.parametrize(
    ("rows", "stride", "hidden"), [(3, 2**31, 128), (1025, 2**22, 128), (3, 2**31, 16392)]
)
@pytest.mark.usefixtures("much_memory")
def test_offsets_past_32_bits(backend, rows, stride, hidden):
    x, weight, dy = random_inputs(rows, hidden)
    dense = (
        x,
        normal(rows, hidden, dtype=BF16, seed=3),
        dy,
        normal(rows, hidden, dtype=BF16, seed=4),
    )
    storage = torch.empty(rows, stride, dtype=BF16, device="cuda")
    spread = [storage[:, i * hidden : (i + 1) * hidden].copy_(t) for i, t in enumerate(dense)]

    def results(x, residual, dy, dsum):
        leaves = [tensor.detach().requires_grad_() for tensor in (x, weight)]
        outputs = add_rms_norm(leaves[0], residual, leaves[1], backend=backend)
        # Without a residual, the backward too reads x where it lies.
        plain = add_rms_norm(leaves[0], None, leaves[1], backend=backend)
        gradients = [torch.autograd.grad(each, leaves, (dy, dsum)) for each in (outputs, plain)]
        return *outputs, plain[0], *gradients[0], *gradients[1]

    for actual, expected in zip(results(*spread), results(*dense), strict=True):
        assert_same_bits(actual, expected)


@pytest.mark.parametrize("rows", [6, MANY_ROWS])
@pytest.mark.parametrize(("offset", "padding"), [(1, 0), (2, 0), (4, 4), (0, 3)])
def test_cuda_bits_do_not_depend_on_strides_or_alignment(rows, offset, padding):
    x, weight, dy = random_inputs(rows, 600)
    dense = run(x, weight, dy, "cuda", out_dtype=BF16)
    x, dy = (laid_out(tensor, (600 + padding, 1), offset) for tensor in (x, dy))
    moved = run(x, laid_out(weight, offset=offset), dy, "cuda")
    for actual, expected in zip(moved[:3], dense[:3], strict=True):
        assert_same_bits(actual, expected)


@st.composite
def layouts(draw, shape):
    """Strides for the leading dimensions in any order, with gaps, and an offset."""
    strides, step = [1] * len(shape), shape[-1]
    for axis in draw(st.permutations(range(len(shape) - 1))):
        strides[axis] = step + draw(st.sampled_from([0, 0, 1, 2, 8]))
        step = strides[axis] * max(shape[axis], 1)
    return tuple(strides), draw(st.sampled_from([0, 0, 1, 2, 4]))


@settings(max_examples=20)
@given(data=st.data())
@pytest.mark.parametrize("backend_name", long_except(["cuda", "triton"], "cuda"))
def test_any_shape_layout_and_dtypes(backend_name, data):
    leading = data.draw(st.lists(st.integers(1, 5), max_size=3), "leading")
    if data.draw(st.booleans(), "many rows"):
        leading = [MANY_ROWS // 2, 2]
    hidden = data.draw(st.integers(2, 300 if leading[:1] > [5] else 3000), "hidden")
    inputs = []
    for tensor in random_inputs(*leading, hidden, dtype=FP32):
        typed = tensor.to(data.draw(st.sampled_from(DTYPES)))
        inputs.append(laid_out(typed, *data.draw(layouts(tensor.shape))))
    options = {"zero_centered_gamma": data.draw(st.booleans()), "out_dtype": inputs[2].dtype}
    assert run_and_check(*inputs, backend_name, **options).torch_ops == []
