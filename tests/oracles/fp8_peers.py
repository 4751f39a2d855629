"""The plain-torch FP8 references that Transformer Engine and torchao ship.

`make setup` installs both off `sys.path`, since other packages change once they can import them.
"""

import runpy
import sys
import types
from functools import cache
from pathlib import Path
from unittest import mock

_TE_FILE = Path(
    sys.prefix, "te-core/transformer_engine/pytorch/custom_recipes/reference_current_scaling.py"
)
_TORCHAO = Path(sys.prefix, "torchao")


def why_not_te():
    return None if _TE_FILE.exists() else "needs TE's wheel: run `make setup`"


def why_not_torchao():
    return None if _TORCHAO.is_dir() else "needs torchao: run `make setup`"


def add_torchao_to_path():
    sys.path.append(str(_TORCHAO))


def te_current(y, fp8_dtype):
    """The data and scale of each copy."""
    settings = types.SimpleNamespace(
        dtype=fp8_dtype,
        eps=0.0,
        pow_2_scales=False,
        rowwise_usage=True,
        columnwise_usage=True,
        with_amax_reduction=False,
        compute_scale=_te_reference()["CurrentScalingQuantizerRef"].compute_scale,
    )
    return _te_reference()["CurrentScalingQuantizerRef"]._quantize(settings, y)


def te_scale_inv(amax, fp8_dtype, power_of_two_scales, amax_epsilon):
    """TE's reference for blocks, which its wheel leaves out, makes its scales in the same way."""
    return _te_reference()["_scale_from_amax_tensor"](
        amax.dtype, amax.float(), fp8_dtype, eps=amax_epsilon, pow_2_scales=power_of_two_scales
    )[1]


@cache
def _te_reference():
    """What it imports would need TE's binding, and the functions above use none of that."""
    unused = types.SimpleNamespace(
        gemm=mock.MagicMock(), reference_utils=None, QuantizedTensorStorage=object, Quantizer=object
    )
    names = ("custom_recipes", "quantized_tensor")
    with mock.patch.dict(sys.modules, {f"transformer_engine.pytorch.{n}": unused for n in names}):
        return runpy.run_path(str(_TE_FILE))
