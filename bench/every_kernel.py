"""Runs and checks every kernel of the backends named, or of both, for a sanitizer to watch.

Inputs and references are made on the CPU, so that few other kernels run.
"""

import sys
from typing import Any, get_args

import torch
from torch import Tensor

from bench.cases import SMALL_SUITE, TOPK, Case
from bench.inputs import make_inputs
from bench.providers import OURS, PROVIDERS
from bench.reference import check_one
from pytriton_ops import cross_entropy, router_losses
from pytriton_ops.norm.quantized.problem import Scaling, why_no_fp8
from pytriton_ops.self_check import fp8

# A margin leaves few blocks, so that each goes round its ring of stages several times.
_SMS_AT_WORK = 3
_CASES = (
    *SMALL_SUITE,
    Case("norm", (1100, 2880)),  # several warps to a row, and a ragged last chunk
    Case("add", (1100, 1024)),
    Case("norm", (1100, 77), "fp16"),  # rows that are not aligned
    Case("gated-groups", (1100, 1024)),
    Case("norm", (260, 16384)),
    Case("norm", (3, 20000), "fp32"),  # rows that do not fit on chip
)


def run(backend: str) -> None:
    margin = max(0, torch.cuda.get_device_properties(0).multi_processor_count - _SMS_AT_WORK)
    for case in _CASES:
        implementation = PROVIDERS[backend].build(case, margin)
        implementation.check(case, make_inputs(case, "cpu"), "cpu")
        print(f"{backend}, {case}: right", flush=True)
    _check_fp8(backend)
    _check_sequence_loss(backend)
    print(f"{backend}, router by sequence: right", flush=True)
    _check_cross_entropy(backend)
    print(f"{backend}, cross entropy: right", flush=True)


def _check_fp8(backend: str) -> None:
    """Both copies of each recipe, in tiles that are ragged in both directions."""
    if reason := why_no_fp8(torch.device("cuda", 0)):
        print(f"{backend}, FP8: not run, since {reason}", flush=True)
        return
    torch.manual_seed(0)
    x, weight = fp8.inputs().values()
    expected = fp8.definition(x.double(), weight.double())
    for scaling in get_args(Scaling):
        for name, result in fp8.ours(scaling, backend, x.cuda(), weight.cuda()).items():
            check_one(name, result, expected[name], torch.float32)
        print(f"{backend}, FP8 with {scaling} scaling: right", flush=True)


def _check_sequence_loss(backend: str) -> None:
    """It has kernels of its own, and the benchmark has no such case."""
    torch.manual_seed(0)
    logits, ids = torch.randn(300, 32), torch.randint(5, (300,))

    def loss_and_gradient(leaf: Tensor, backend: str) -> list[Tensor]:
        options: dict[str, Any] = {"sequence_ids": ids.to(leaf.device), "num_sequences": 5}
        aux = router_losses(
            leaf.requires_grad_(), TOPK, aux_coeff=1, backend=backend, **options
        ).aux
        return [aux.detach(), *torch.autograd.grad(aux, leaf)]

    found = loss_and_gradient(logits.cuda(), backend)
    expected = loss_and_gradient(logits.double(), "torch")
    for name, result, true in zip(("the loss", "its gradient"), found, expected, strict=True):
        check_one(name, result, true, logits.dtype)


def _check_cross_entropy(backend: str) -> None:
    """Rows of two parts at every alignment, with each option that the benchmark leaves off."""
    torch.manual_seed(0)
    logits, labels = torch.randn(9, 50257).bfloat16(), torch.randint(50000, (9,))
    labels[1] = -100
    options: dict[str, Any] = {"label_smoothing": 0.1, "vocab_size": 50000, "return_argmax": True}

    def results(leaf: Tensor, backend: str) -> list[Tensor]:
        losses, argmax = cross_entropy(
            leaf.requires_grad_(), labels.to(leaf.device), backend=backend, **options
        )
        return [losses.detach(), argmax, *torch.autograd.grad(losses, leaf, losses.detach())]

    found, expected = results(logits.cuda(), backend), results(logits.double(), "torch")
    for name, result, true in zip(("losses", "argmax", "gradient"), found, expected, strict=True):
        check_one(f"the {name}", result, true, logits.dtype)


if __name__ == "__main__":
    for name in sys.argv[1:] or OURS:
        run(name)
