"""Default models of each family with unusual norms, and diffusers' norm."""

import inspect

import pytest
import torch

from pytriton_ops import replace_rmsnorm
from tests.support.accuracy import relative_rms_error

transformers = pytest.importorskip("transformers")

WIDTH = 64


def assert_same_in_bfloat16(norm, original):
    """On other inputs than the probe's. Another order of rounding changes a quarter of them."""
    generator = torch.Generator().manual_seed(1)
    for weight, twin in zip(norm.parameters(), original.parameters(), strict=True):
        weight.data = twin.data = torch.randn(weight.shape, generator=generator).bfloat16()
    count = len(inspect.signature(original.forward).parameters)
    inputs = torch.randn(count, 2, 16, WIDTH, generator=generator).bfloat16()
    found, expected = norm(*inputs), original(*inputs)
    assert found.dtype == expected.dtype and (found != expected).float().mean() < 0.01
    assert relative_rms_error(found, expected) < 2.0**-10


@pytest.mark.parametrize("affine", [True, False])
def test_diffusers_norm(affine):
    kind = pytest.importorskip("diffusers.models.normalization").RMSNorm
    norm, original = (kind(WIDTH, 1e-6, affine) for _ in range(2))
    assert replace_rmsnorm(norm).replaced
    assert_same_in_bfloat16(norm, original)


@pytest.mark.parametrize(
    ("family", "count"),
    [
        ("qwen3_next", 157),
        ("qwen3_5_text", 105),
        ("qwen4_text", 151),
        ("kimi_linear", 82),
        ("mamba2", 129),
        ("nemotron_h", 6),
        ("olmo_hybrid", 105),
        ("deepseek_v4", 366),
        ("glm5_next_text", 237),
        ("t5", 32),
    ],
)
def test_every_norm_of_a_default_model_is_taken(family, count):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"needs a transformers that has {family}")
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family))
    norms = [name for name, each in model.named_modules() if "Norm" in type(each).__name__]
    norms = [name for name in norms if type(model.get_submodule(name)) is not torch.nn.LayerNorm]
    report = replace_rmsnorm(model)
    assert (list(report.replaced), report.left) == (norms, {})
    assert len(norms) == count
