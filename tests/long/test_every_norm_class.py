"""Every norm class of the installed transformers."""

import importlib
import inspect
import re
from pathlib import Path

import pytest

from pytriton_ops import replace_rmsnorm
from tests.nn.replace.test_current_models import WIDTH, assert_same_in_bfloat16, transformers

pytestmark = pytest.mark.filterwarnings("ignore:replace_rmsnorm replaced nothing")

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
