"""At each limit both passes are launched. Past it, the forward refuses before any launch."""

import pytest
import torch

import gpusim
import pytriton_ops as ops
from tests.support.processes import run_in_process
from tests.system.sizes.full_shapes import backward, integers, trained
from tests.system.sizes.models import NORM_WIDTHS, TOKENS, distinct


def norm(backend, rows=2, hidden=64, is_exact=False, **options):
    into = ops.ExactSum(hidden, device="cuda") if is_exact else None
    tensors = trained(rows, hidden), trained(hidden)
    return ops.rms_norm(*tensors, weight_grad_into=into, backend=backend, **options)


def router(backend, experts):
    return ops.router_losses(trained(4, experts), experts, aux_coeff=1.0, backend=backend).aux


def cross_entropy(backend, rows=1, classes=1):
    return ops.cross_entropy(trained(rows, classes), integers(rows), backend=backend)


def linear_cross_entropy(backend, classes):
    return ops.linear_cross_entropy(
        trained(1, 1), trained(classes, 1), integers(1), max_kept_bytes=0, backend=backend
    )


def mtp_loss(backend, depth, as_list=False):
    mask = integers(depth, 1, 2, dtype=torch.bool)
    targets = ops.MtpTargets(integers(depth, 1, 2), mask, integers(depth), integers())
    losses = [trained(1, 2) for _ in range(depth)] if as_list else trained(depth, 1, 2)
    return ops.mtp_loss(losses, targets, backend=backend).loss


# The call, the argument, its largest value, the largest in a real model, and what the error says.
LIMITS = [
    (norm, "hidden", 2**22, max(NORM_WIDTHS), "expected 1 to 4194304"),
    (router, "experts", 1024, max(distinct("router")).experts, "at most 1024"),
    (cross_entropy, "classes", 2**30, max(distinct("vocabulary")), "at most 1073741824"),
    (cross_entropy, "rows", 2**30, TOKENS, "at most 1073741824"),
    (mtp_loss, "depth", 2**16 - 1, max(distinct("mtp_depth")), "at most 65535"),
    (norm, "sm_margin", 131, 0, "less than the 132 SMs"),
]
# Each is past what a grid's dimension, a 32-bit count, a plan or a kernel's arguments would hold.
NO_LIMIT = [
    (norm, {"rows": 2**31 + 1, "hidden": 2}),
    (norm, {"rows": 2**31 + 1, "hidden": 2, "is_exact": True}),
    (norm, {"rows": TOKENS, "sm_margin": 131}),
    (norm, {"rows": TOKENS, "hidden": 8192, "group_size": 128, "sm_margin": 131}),
    (linear_cross_entropy, {"classes": 2**23}),
    (mtp_loss, {"depth": 200, "as_list": True}),
]


def assert_both_passes_launch(call, backend, arguments):
    with gpusim.record() as forward:
        result = call(backend, **arguments)
    with gpusim.record() as back:
        backward(result)
    assert forward.launches and back.launches, (call, arguments)


def meet_every_limit(backend):
    gpusim.install("h200", timing_only=True)
    for call, name, limit, _, message in LIMITS:
        assert_both_passes_launch(call, backend, {name: limit})
        with gpusim.record() as seen, pytest.raises(ValueError, match=message):
            call(backend, **{name: limit + 1})
        assert not seen.launches
    for call, arguments in NO_LIMIT:
        assert_both_passes_launch(call, backend, arguments)


@pytest.mark.simulator
def test_limits_are_met_in_the_forward(backend):
    run_in_process(meet_every_limit, backend)


def test_limits_lie_well_above_real_models():
    assert all(limit >= 2 * real for _, _, limit, real, _ in LIMITS)
