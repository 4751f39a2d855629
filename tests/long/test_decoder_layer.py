"""A swap must not make a model slower."""

import pytest

from bench.measure import decoder_layer
from tests.support.accuracy import relative_rms_error

pytest.importorskip("transformers")

SIZES = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 128,
}


@pytest.mark.simulator
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_patched_layer_launches_and_moves_no_more(is_compiled):
    counts, results = [], []
    for variant in ("unmodified", "patch(model)"):
        step = decoder_layer.layer_step(variant, is_compiled, 32, SIZES)
        counts.append(decoder_layer.count(step))
        results.append(step())
    for before, after in zip(*counts, strict=True):
        assert 0 < after <= before if is_compiled else 0 < after < before
    for before, after in zip(*results, strict=True):
        assert relative_rms_error(after, before) < 8 * 2.0**-7
