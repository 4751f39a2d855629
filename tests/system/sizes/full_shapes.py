"""One step of every operation at a model's full shapes, on a simulator that skips the arithmetic.

Each call is checked, planned, compiled and launched as usual, and the simulator refuses what
hardware would. Memory exists only once it is touched, and nothing touches it.
"""

import traceback

import torch

import gpusim
import pytriton_ops as ops
from tests.system.sizes.models import MODELS, TOKENS, scaling_for


def trained(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="cuda", requires_grad=True)


def integers(*shape, dtype=torch.int64):
    return torch.empty(shape, dtype=dtype, device="cuda")


def backward(*results):
    torch.autograd.backward(results, [torch.empty_like(each) for each in results])


def norms(model, backend):
    for shape in (model.hidden,), (model.heads, model.head_size), *zip(model.latents):
        for into in None, ops.ExactSum(shape[-1], device="cuda"):
            x, weight = trained(TOKENS, *shape), trained(shape[-1])
            backward(ops.rms_norm(x, weight, weight_grad_into=into, backend=backend))
    x, residual = trained(TOKENS, model.hidden), trained(TOKENS, model.hidden)
    backward(*ops.add_rms_norm(x, residual, trained(model.hidden), backend=backend))
    return {f"rms_norm_{name}" for name in ("forward", "backward", "finish", "exact_dweight")}


def gated_norm(model, backend):
    norm = model.gated_norm
    shape = TOKENS, norm.heads, norm.groups * norm.group_size
    tensors = trained(*shape), trained(*shape), trained(shape[-1])
    options = {
        "gate_first": norm.gate_first,
        "group_size": norm.group_size if norm.groups > 1 else None,
    }
    backward(ops.gated_rms_norm(*tensors, **options, backend=backend))
    return {"rms_norm_forward", "rms_norm_backward", "rms_norm_finish"}


def fp8_norm(model, backend):
    for width in model.hidden, *model.latents:
        options = {"scaling": scaling_for(width), "columnwise": True, "backend": backend}
        if options["scaling"] == "delayed":
            options |= {name: torch.empty(1, device="cuda") for name in ("scale", "amax")}
        ops.quantized_rms_norm(trained(TOKENS, width).detach(), trained(width).detach(), **options)
    return {"quantized_norm_rows"}


def router(model, backend):
    experts, topk, score_function = model.router
    options = {"aux_coeff": 1.0, "z_coeff": 1.0, "score_function": score_function}
    if score_function == "sigmoid":
        options |= {"sequence_ids": integers(TOKENS), "num_sequences": 32}
    backward(*ops.router_losses(trained(TOKENS, experts), topk, **options, backend=backend)[:2])
    probs, counts = (
        trained(TOKENS, experts, dtype=torch.float32),
        integers(experts, dtype=torch.int32),
    )
    backward(ops.fused_moe_aux_loss(probs, counts, TOKENS, experts, topk, 1.0, backend=backend))
    return {"router_backward", "balance_sum", "balance_backward"}


def mtp(model, backend):
    labels, mask = integers(1, TOKENS), integers(1, TOKENS, dtype=torch.bool)
    targets = ops.mtp_targets(labels, mask, model.mtp_depth, backend=backend)
    losses = trained(model.mtp_depth, 1, TOKENS, dtype=torch.float32)
    backward(ops.mtp_loss(losses, targets, backend=backend).loss)
    return {"mtp_shift", "mtp_sum", "mtp_backward"}


def cross_entropy(model, backend):
    logits = trained(TOKENS, model.vocabulary)
    backward(ops.cross_entropy(logits, integers(TOKENS), backend=backend))
    return {"cross_entropy_scan", "cross_entropy_backward"}


def linear_cross_entropy(model, backend):
    hidden, weight = trained(TOKENS, model.hidden), trained(model.vocabulary, model.hidden)
    backward(ops.linear_cross_entropy(hidden, weight, integers(TOKENS), backend=backend))
    return {"cross_entropy_scan", "cross_entropy_backward"}


# Each returns the kernels that it must have launched, and runs for the models that have this field.
STEPS = {
    norms: "hidden",
    gated_norm: "gated_norm",
    fp8_norm: "hidden",
    router: "router",
    mtp: "mtp_depth",
    cross_entropy: "vocabulary",
    linear_cross_entropy: "vocabulary",
}


def failures(steps, backend, profile):
    """For a process of its own. Gives the traceback of each step of each model that fails."""
    gpusim.install(profile, timing_only=True)
    found = []
    for name, model in MODELS.items():
        for step in (step for step in steps if getattr(model, STEPS[step])):
            try:
                with gpusim.record() as seen:
                    expected = step(model, backend)
                assert expected <= {launch.name for launch in seen.launches}
            except Exception:
                found.append(f"{name}, {step.__name__}: {traceback.format_exc()}")
    return found
