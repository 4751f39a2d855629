"""Every variant of the cross entropy's kernels, and a gradient of more than 2^31 elements."""

from itertools import product

import pytest
import torch

from tests.losses.cross_entropy.compiled import binaries
from tests.losses.cross_entropy.reference import inputs, step
from tests.losses.test_machine_code import assert_no_spills
from tests.norm.compiled import DEVICES
from tests.support.accuracy import assert_same_bits


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("arch", DEVICES)
@pytest.mark.parametrize(
    "more", [{}, {"transformed": True, "entropy": True}], ids=["plain", "more"]
)
def test_no_variant_spills(backend, arch, dtype, more):
    for words, (case, (smoothing, argmax)) in product(
        [131072, 1000], enumerate(product([False, True], repeat=2))
    ):
        # Each offset gives the backward another width of access.
        options = {"smoothing": smoothing, "argmax": argmax, "offset": 2**case // 2}
        assert_no_spills(binaries(backend, arch, dtype, words, **options, **more))


def test_the_gradient_is_written_past_32_bit_offsets(backend, much_memory):
    """Every row is a view of one, and all but the last are ignored."""
    words = 131072
    rows, one = 2**31 // words + 2, inputs(1, words, dtype=torch.bfloat16)
    logits, labels, loss_grad = (each.expand(rows, *each.shape[1:]) for each in one)
    labels = labels.where(torch.arange(rows, device="cuda") == rows - 1, -100)
    losses, grad = step(logits, labels, loss_grad, backend=backend)
    for found, expected in zip((losses, grad), step(*one, backend=backend), strict=True):
        assert expected.any() and not found[:2].any() and not found[-2].any()
        assert_same_bits(found[-1:], expected)
