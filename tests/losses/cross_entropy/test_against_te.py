"""Transformer Engine's own Triton kernels give the same values."""

import pytest

from peers import te_cross_entropy
from tests.losses.cross_entropy.reference import inputs, step
from tests.support.accuracy import FP32_NOISE, relative_rms_error


def test_losses_and_gradients_with_smoothing(backend):
    if reason := te_cross_entropy.unavailable_reason():
        pytest.skip(reason)
    arguments = inputs(5, 301)
    theirs = step(*arguments, lambda *given: te_cross_entropy.CrossEntropy.apply(*given, 0.1))
    ours = step(*arguments, label_smoothing=0.1, backend=backend)
    assert max(map(relative_rms_error, ours, theirs)) < FP32_NOISE
