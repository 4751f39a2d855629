"""Each model's norm, against that model's own code."""

import pytest

from pytriton_ops import gated_rms_norm
from tests.norm.gated.models import EPS, MODELS
from tests.norm.inputs import BF16, FP16, FP32
from tests.support.accuracy import assert_same_bits

each_model = pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)


@each_model
@pytest.mark.parametrize("dtypes", [(BF16, BF16), (BF16, FP32), (FP32, FP16), (FP16, FP16)])
def test_plain_operators_give_the_bits_of_the_models_code(model, dtypes):
    x, gate, weight, dy = model.inputs(*dtypes, "cpu")
    expected = model.module(weight)(x, *[gate] * model.is_gated)
    y = gated_rms_norm(x, gate, weight, EPS, out_dtype=dy.dtype, **model.options)
    assert_same_bits(y, expected)
