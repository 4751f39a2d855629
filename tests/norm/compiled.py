"""Compiles the norm's kernels for any architecture, with no device."""

import re
import subprocess
import tempfile
from pathlib import Path

import torch
import triton

from pytriton_ops.norm import plan as norm_plan
from pytriton_ops.norm.problem import BackwardProblem, ForwardProblem, Options, Wanted
from pytriton_ops.runtime.device import Device
from pytriton_ops.runtime.plan import Plan
from pytriton_ops.runtime.problem import Number, TensorInfo

KIB, MIB = 2**10, 2**20
EPS = Number("eps")
DEVICES = {
    80: Device(0, 80, 108, 163 * KIB, 40 * MIB, 2048),
    86: Device(0, 86, 84, 99 * KIB, 6 * MIB, 1536),
    89: Device(0, 89, 142, 99 * KIB, 96 * MIB, 1536),
    90: Device(0, 90, 132, 227 * KIB, 50 * MIB, 2048),
    100: Device(0, 100, 148, 227 * KIB, 126 * MIB, 2048),
    120: Device(0, 120, 188, 99 * KIB, 128 * MIB, 1536),
}


def info(shape, dtype, *, offset=0, gaps=False):
    """`gaps` pads every dimension, so that none can be merged with another."""
    padded = [size + 8 * gaps for size in shape]
    strides = torch.empty(padded, device="meta").stride()
    return TensorInfo(shape, strides, dtype, torch.device("cuda", 0), offset * dtype.itemsize % 16)


def launches_of(problem, backend, device):
    plan = Plan(device, backend)
    (norm_plan.forward if isinstance(problem, ForwardProblem) else norm_plan.backward)(
        problem, plan
    )
    return plan.launches


def backward_problem(x, weight, options, *, add=None, into=None, gating=None):
    rstd, wanted = info(x.shape[:-1], torch.float32), Wanted(x.dtype, gating and x.dtype, True)
    return BackwardProblem(x, x, gating and x, rstd, weight, add, into, wanted, options)


def steps(
    backend,
    arch,
    hidden,
    dtype,
    *,
    add=False,
    offset=0,
    gaps=False,
    into=None,
    gating=None,
    eps=EPS,
    **options,
):
    """The forward, the one-launch backward, the persistent backward and its finish."""
    options = Options(**options, **(gating._asdict() if gating else {}))
    weight = info((hidden,), dtype, offset=offset)
    few, many = (info((n, 2, 2, hidden), dtype, offset=offset, gaps=gaps) for n in (16, 2048))
    problems = [
        ForwardProblem(many, many if add else None, gating and many, weight, None, eps, options),
        *(
            backward_problem(x, weight, options, add=x if add else None, into=into, gating=gating)
            for x in (few, many)
        ),
    ]
    return [step for each in problems for step in launches_of(each, backend, DEVICES[arch])]


def _cuobjdump(binary, flag):
    tool = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.cubin)
        file.flush()
        return subprocess.check_output(
            [tool, flag, file.name], text=True, stderr=subprocess.DEVNULL
        )


def resources(binary):
    """Such as REG, STACK and SHARED. Spilled registers show as STACK."""
    usage = _cuobjdump(binary, "--dump-resource-usage").partition("Function")[2]
    return {name: int(value) for name, value in re.findall(r"(\w+):(\d+)", usage)}


def machine_code(binary):
    return re.findall(r"/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;", _cuobjdump(binary, "--dump-sass"))


def opcode_of(instruction):
    return re.sub(r"^@\S+ ", "", instruction).split()[0]


def opcodes_of(binary):
    return list(map(opcode_of, machine_code(binary)))


def assert_waits_before_it_touches_memory(binary):
    """A dependent launch starts early. Its loads may not be of the kind that can be hoisted."""
    code = opcodes_of(binary)
    before = code[: code.index("ACQBULK")]
    assert not any(opcode.startswith(("LDG", "STG", "ATOMG", "RED")) for opcode in before)
    assert not any("CONSTANT" in opcode for opcode in code if opcode.startswith("LDG"))
