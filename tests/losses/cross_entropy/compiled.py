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
    backend,
    arch,
    dtype=torch.bfloat16,
    words=131072,
    *,
    smoothing=True,
    argmax=True,
    offset=0,
    transformed=False,
    entropy=False,
):
    """The scan, the finish and the backward. `transformed` logits have a scale and a cap."""
    of_tokens = info((256,), torch.float32)
    shared = {
        "logits": info((256, words), dtype, offset=offset),
        "labels": info((256,), torch.int64),
        "label_smoothing": Number("label_smoothing", is_zero=not smoothing),
        "z_coeff": Number("z_coeff"),
        **{name: Number(name, is_zero=not transformed) for name in ("logit_scale", "softcap")},
        "options": Options(-100, 0, words, backend, entropy),
    }
    saved = {
        "loss_grad": of_tokens,
        "entropy_grad": of_tokens if entropy else None,
        "statistics": info((2 + entropy, 256), torch.float32),
    }
    steps = Plan(DEVICES[arch], backend)
    plan.forward(ForwardProblem(**shared, return_argmax=argmax, merging=Merging(None)), steps)
    plan.backward(BackwardProblem(**shared, **saved), steps)
    return [compile_variant(launch.kernel, arch) for launch in steps.launches]
