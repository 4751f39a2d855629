"""Every norm class of the installed transformers and diffusers, and whole default models."""

import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch

from pytriton_ops import replace_rmsnorm
from tests.support.accuracy import relative_rms_error

transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.filterwarnings("ignore:replace_rmsnorm replaced nothing")

WIDTH = 64
ARGUMENTS = {"hidden_size": WIDTH, "dim": WIDTH, "eps": 1e-6, "group_size": 16, "n_groups": 2}
CLASS = re.compile(r"^class (\w*Norm\w*)\(.+\):\n((?: .*\n|\n)+)", re.MULTILINE)
CENTRES = re.compile(r"- (mean|u)\b")
LEFT = {  # each with what the report says
    "AXK2GatedRMSNorm": "holds more than a weight",  # a plain norm, which is taken, and an MLP
    "FalconMambaWeightlessRMSNorm": "holds more than a weight",  # a buffer of that name
    "GradiumPhononTTSTimestepNorm": "in bfloat16 match no",  # takes the mean in 16 bits
    "HYV4UnweightedRMSNorm": "one tensor of its input's shape",  # returns rstd
    "HYV4VLUnweightedRMSNorm": "one tensor of its input's shape",
    "MuseSparkTextCenteredRMSNorm": "in bfloat16 match no",  # rounds 1 + weight
    "MuseSparkTextInputScaledRMSNorm": "in float32 match no",  # applies its weight first
    "PI05AdaptiveRMSNorm": "holds more than a weight",  # a linear layer gives its weight
    "VoxtralRealtimeTextAdaRmsNorm": "holds more than a weight",  # an MLP, and no norm
}


def norm_classes():
    """Those that are called an RMSNorm, and those that average squares and subtract no mean."""
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        for name, body in CLASS.findall(path.read_text()):
            if "rmsnorm" in name.lower() or ("pow(2).mean" in body and not CENTRES.search(body)):
                module = f"transformers.models.{path.parent.name}.{path.stem}"
                yield getattr(importlib.import_module(module), name)


class AnyConfig:
    def __getattr__(self, name):
        return 1e-6 if "eps" in name else WIDTH


def built(kind):
    known = {**ARGUMENTS, "config": AnyConfig()}
    return kind(
        **{name: known[name] for name in inspect.signature(kind).parameters if name in known}
    )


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


def test_each_class_of_transformers_is_taken_or_has_a_reason():
    taken, left = [], {}
    for kind in norm_classes():
        norm, original = built(kind), built(kind)
        if reason := replace_rmsnorm(norm).left.get(""):
            left[kind.__name__] = reason
        else:
            assert_same_in_bfloat16(norm, original)
            taken.append(kind.__name__)
    assert len(taken) >= 225
    assert {name: why for name, why in left.items() if LEFT.get(name, "no reason") not in why} == {}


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
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family))
    norms = [name for name, each in model.named_modules() if "Norm" in type(each).__name__]
    norms = [name for name in norms if type(model.get_submodule(name)) is not torch.nn.LayerNorm]
    report = replace_rmsnorm(model)
    assert (list(report.replaced), report.left) == (norms, {})
    assert len(norms) == count
