"""Plans the quantised norm for any architecture, with no device."""

import torch

from pytriton_ops.norm.problem import Options
from pytriton_ops.norm.quantized import plan as quantized_plan
from pytriton_ops.norm.quantized.problem import QuantizedProblem, Recipe
from pytriton_ops.runtime.launch import compile_variant
from pytriton_ops.runtime.plan import Plan
from pytriton_ops.runtime.problem import Number
from tests.norm.compiled import DEVICES, EPS, info, resources

FP8_ARCHITECTURES = [arch for arch in DEVICES if arch >= 89]
_DEFAULTS = dict.fromkeys(Recipe._fields) | {
    "fp8_dtype": torch.float8_e4m3fn,
    "rowwise": True,
    "columnwise": True,
}


def steps(
    backend, arch, scaling, hidden, dtype, *, add=False, offset=0, gaps=False, eps=EPS, **options
):
    """With `gaps` there are three levels of rows, and no multiple of 8 unless MXFP8 needs one."""
    rows = (33, 3, 3) if gaps and scaling != "mxfp8" else (32, 2, 2)
    x, weight = info((*rows, hidden), dtype, offset=offset, gaps=gaps), info((hidden,), dtype)
    state = info((1,), torch.float32) if scaling == "delayed" else None
    of_norm = Options(**{name: options.pop(name) for name in Options._fields if name in options})
    recipe = Recipe(**_DEFAULTS | {"scaling": scaling} | options)
    numbers = eps, Number("amax_epsilon", not eps.is_on_device, eps.is_on_device)
    problem = QuantizedProblem(
        x, x if add else None, weight, state, state, *numbers, recipe, of_norm
    )
    problem.check()
    plan = Plan(DEVICES[arch], backend)
    quantized_plan.forward(problem, plan)
    return plan.launches


def assert_no_spills(backend, arch, *problem, **variant):
    for step in steps(backend, arch, *problem, **variant):
        binary = compile_variant(step.kernel, arch)
        used = resources(binary)
        assert (used["STACK"], used["LOCAL"]) == (0, 0), binary.name
        assert used["REG"] * binary.threads <= 65536
