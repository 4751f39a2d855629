"""Compiles the cross entropy's kernels for any architecture, with no device."""

import torch

from pytriton_ops.losses.cross_entropy import plan
from pytriton_ops.losses.cross_entropy.problem import (
    BackwardProblem,
    ForwardProblem,
    Merging,
    Options,
)
from pytriton_ops.runtime.launch import compile_variant
from pytriton_ops.runtime.plan import Plan
from pytriton_ops.runtime.problem import Number
from tests.norm.compiled import DEVICES, info


def binaries(
    backend, arch, dtype=torch.bfloat16, words=131072, *, smoothing=True, argmax=True, offset=0
):
    """The scan, the finish and the backward."""
    logits, labels = info((256, words), dtype, offset=offset), info((256,), torch.int64)
    numbers = Number("label_smoothing", is_zero=not smoothing), Number("z_coeff")
    shared = logits, labels, *numbers, Options(-100, 0, words, backend)
    steps = Plan(DEVICES[arch], backend)
    plan.forward(ForwardProblem(*shared, argmax, Merging(None)), steps)
    saved = info((256,), torch.float32), info((2, 256), torch.float32)
    plan.backward(BackwardProblem(*saved, *shared), steps)
    return [compile_variant(launch.kernel, arch) for launch in steps.launches]
