"""Bad input is refused by name, before anything is launched or changed."""

import warnings

import pytest
import torch

from pytriton_ops import quantized_rms_norm
from tests.norm.quantized.running import inputs, run_and_check, state_for
from tests.support.device import record
from tests.support.processes import run_in_process

ONE = torch.ones(1).cuda()
DELAYED = {"scaling": "delayed", "scale": ONE, "amax": ONE}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"scaling": "nvfp4"}, "scaling is 'nvfp4'; expected 'delayed' or"),
        ({"fp8_dtype": torch.uint8}, "fp8_dtype is torch.uint8; expected torch.float8_e4m3fn or"),
        ({"out_dtype": torch.int8}, "out_dtype is torch.int8; expected"),
        ({"rowwise": False}, "rowwise and columnwise are both False"),
        ({"columnwise": "yes"}, "columnwise is 'yes'; expected True or False"),
        ({"x": [1.0]}, "x is of type list; expected a tensor"),
        ({"weight": ONE}, r"weight has shape \(1,\); expected the last dimensions of x"),
        ({"residual": ONE}, r"residual has shape \(1,\); expected \(32, 64\)"),
        ({"eps": -1.0}, "eps is -1.0; expected"),
        ({"amax_epsilon": torch.nan}, "amax_epsilon is nan; expected a finite number"),
        ({"amax_group": "world"}, "amax_group is of type str; expected a process group"),
        ({"scaling": "mxfp8", "x": torch.ones(31, 64).cuda()}, "31 rows of 64; expected multiples"),
        ({"scaling": "mxfp8", "x": torch.ones(32, 48).cuda()}, "32 rows of 48; expected multiples"),
        ({"scale": ONE}, "scale is given, but scaling is 'block'; expected it only with 'delayed'"),
        ({"scaling": "current", "amax": ONE}, "amax is given, but scaling is 'current'"),
        ({"swizzled_scales": True}, "swizzled_scales is given, but scaling is 'block'"),
        ({"scaling": "mxfp8", "amax_epsilon": 1e-4}, "amax_epsilon is given, but scaling is"),
        (DELAYED | {"power_of_two_scales": True}, "power_of_two_scales is given, but scaling is"),
        (DELAYED | {"scale": None}, "scale is None; expected a tensor"),
        (DELAYED | {"amax": None}, "amax is None; expected a tensor"),
        (DELAYED | {"scale": 2.0}, "scale is of type float; expected a tensor"),
        (DELAYED | {"scale": ONE.cpu()}, "scale is on cpu; expected cuda:0"),
        (DELAYED | {"amax": ONE.half()}, "amax has dtype torch.float16; expected torch.float32"),
        (DELAYED | {"amax": ONE.repeat(2)}, r"amax has shape \(2,\); expected one element"),
    ],
    ids=lambda value: value[:28] if isinstance(value, str) else "",
)
def test_bad_arguments(arguments, message):
    arguments = {"x": inputs(32, 64)[0], "scaling": "block", **arguments}
    with record() as seen, pytest.raises((TypeError, ValueError), match=message):
        quantized_rms_norm(**arguments)
    assert (seen.kernel_names, ONE.item()) == ([], 1)


def warnings_without_fp8():
    (x, weight), messages = inputs(), []
    for backend in ("cuda", "triton"):
        with pytest.raises(RuntimeError, match="is sm_80, and FP8 needs sm_89 or later"):
            quantized_rms_norm(x, weight, scaling="block", backend=backend)
    for scaling in ("delayed", "mxfp8"):
        expected = run_and_check(x, weight, "torch", scaling)
        with warnings.catch_warnings(record=True) as warned, record() as seen:
            q = quantized_rms_norm(x, weight, scaling=scaling, **state_for(scaling))
        assert torch.equal(q.data.view(torch.uint8), expected.data.view(torch.uint8))
        assert seen.kernel_names == []
        messages.append([str(each.message) for each in warned])
    return messages


@pytest.mark.simulator
def test_a_gpu_without_fp8_falls_back_with_one_warning():
    (first,), later = run_in_process(warnings_without_fp8, profile="a100")
    assert "uses its 'torch' backend" in first and "FP8 needs sm_89" in first
    assert later == []
