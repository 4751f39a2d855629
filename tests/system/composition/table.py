"""Every public function, with every tensor that it takes. A new operation adds one entry."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

import pytriton_ops as ops

TOKENS, HIDDEN, EXPERTS, DEPTH = 12, 16, 8, 2


@dataclass(frozen=True)
class Entry:
    """
    Attributes:
        covers: The public names that it exercises.
        call: Takes `backend`, `number` and all that follows by name. Returns a tensor or several.
        inputs: For each tensor, a function of a generator that makes it on the CPU.
        trained: The inputs that get a gradient.
        state: For each tensor or object that lasts from step to step, a function that makes it.
        number: A usual value of the float that may change on every step, if there is one.
        follows_autocast: It has a matrix product, whose dtype autocast sets. It has its own test.
        refuses: For each kind of feature that it cannot serve, a pattern for its error.
    """

    covers: str
    call: Callable
    inputs: dict[str, Callable]
    trained: str = ""
    state: dict[str, Callable] = field(default_factory=dict)
    number: float | None = None
    has_kernels: bool = True
    follows_autocast: bool = False
    refuses: dict[str, str] = field(default_factory=dict)


def normal(*shape):
    return lambda generator: torch.randn(shape, generator=generator)


def positive(*shape):
    return lambda generator: torch.rand(shape, generator=generator) + 0.5


def integers(low, high, *shape):
    return lambda generator: torch.randint(low, high, shape, generator=generator)


def mostly_true(*shape):
    return lambda generator: torch.rand(shape, generator=generator) < 0.75


def boundaries(generator):
    return torch.tensor([0, int(torch.randint(3, TOKENS - 3, (), generator=generator)), TOKENS])


def zeros(size, dtype=torch.float32):
    return lambda: torch.zeros(size, dtype=dtype, device="cuda")


def router(backend, number, logits, **tensors):
    sequences = 3 if "sequence_ids" in tensors else None
    options = {"aux_coeff": number, "z_coeff": number / 4, "num_sequences": sequences}
    return ops.router_losses(logits, 2, **options, **tensors, backend=backend)


def norm_into(backend, number, x, weight, into):
    return ops.rms_norm(x, weight, number, weight_grad_into=into, backend=backend)


def quantized(backend, number, **tensors):
    result = ops.quantized_rms_norm(**tensors, eps=number, scaling="delayed", backend=backend)
    return result.data.view(torch.uint8), result.scale_inv, result.rstd, result.residual


def quantized_in_blocks(backend, number, x, weight):
    q = ops.quantized_rms_norm(x, weight, number, scaling="block", columnwise=True, backend=backend)
    return [each.float() for each in q[:5]]


def mtp_loss(backend, number, token_losses, mask, counts, main_count):
    targets = ops.MtpTargets(mask, mask, counts, main_count)
    return ops.mtp_loss(token_losses, targets, number, per_token=True, backend=backend)


def output_layer(backend, number, **tensors):
    return ops.linear_cross_entropy(**tensors, z_coeff=number, backend=backend)


ROWS, WEIGHT = normal(TOKENS, HIDDEN), positive(HIDDEN)
NORM = {"x": ROWS, "weight": WEIGHT}
ROUTER = {"logits": normal(TOKENS, EXPERTS), "valid": mostly_true(TOKENS)}
MTP = {
    "mask": mostly_true(DEPTH, 1, TOKENS),
    "counts": integers(5, 9, DEPTH),
    "main_count": integers(5, 9),
}
WORDS = 20
OUTPUT_LAYER = {
    "hidden": ROWS,
    "weight": normal(WORDS, HIDDEN),
    "labels": integers(0, WORDS, TOKENS),
}
ATTACH = {"hidden": ROWS, "loss": normal(3)}
NO_SINK = {"transform": "weight_grad_into|exact_weight_grad"}
BACKWARD_ONLY = {"transform": "acts on backward passes only"}
ONCE = BACKWARD_ONLY | {"second derivative": "attach_loss has no second derivative"}

TABLE = {
    "rms_norm": Entry(
        "rms_norm",
        lambda backend, number, x, weight: ops.rms_norm(x, weight, number, backend=backend),
        NORM,
        "x weight",
        number=0.125,
    ),
    "rms_norm into a buffer": Entry(
        "rms_norm", norm_into, NORM, "x weight", {"into": zeros(HIDDEN)}, 0.125, refuses=NO_SINK
    ),
    "rms_norm into an ExactSum": Entry(
        "rms_norm ExactSum",
        norm_into,
        NORM,
        "x weight",
        {"into": lambda: ops.ExactSum(HIDDEN, device="cuda")},
        0.125,
        refuses=NO_SINK,
    ),
    "RMSNorm with an exact gradient": Entry(
        "RMSNorm finish_exact_weight_grads",
        lambda backend, number, x, norm: norm(x),
        {"x": ROWS},
        "x",
        {
            "norm": lambda: ops.RMSNorm(
                HIDDEN, device="cuda", output_dtype="input", exact_weight_grad=True
            )
        },
        refuses=NO_SINK,
    ),
    "add_rms_norm": Entry(
        "add_rms_norm",
        lambda backend, number, **tensors: ops.add_rms_norm(**tensors, eps=number, backend=backend),
        NORM | {"residual": ROWS},
        "x weight residual",
        number=0.125,
    ),
    "add_rms_norm without a residual": Entry(
        "add_rms_norm",
        lambda backend, number, x, weight: ops.add_rms_norm(x, None, weight, backend=backend),
        NORM,
        "x weight",
    ),
    "rms_norm_forward": Entry(
        "rms_norm_forward",
        lambda backend, number, x, weight: ops.rms_norm_forward(x, weight, number, backend=backend),
        NORM,
        number=0.125,
    ),
    "rms_norm_backward": Entry(
        "rms_norm_backward",
        lambda backend, number, **tensors: ops.rms_norm_backward(**tensors, backend=backend),
        NORM | {"dy": ROWS, "rstd": positive(TOKENS), "add": ROWS},
    ),
    "rms_norm_backward into a buffer": Entry(
        "rms_norm_backward",
        lambda backend, number, **tensors: ops.rms_norm_backward(**tensors, backend=backend)[0],
        NORM | {"dy": ROWS, "rstd": positive(TOKENS)},
        state={"weight_grad_into": zeros(HIDDEN)},
        refuses=NO_SINK,
    ),
    "gated_rms_norm into a buffer": Entry(
        "gated_rms_norm",
        lambda backend, number, into, **tensors: ops.gated_rms_norm(
            **tensors, eps=number, weight_grad_into=into, backend=backend
        ),
        NORM | {"gate": ROWS},
        "x weight gate",
        {"into": zeros(HIDDEN)},
        0.125,
        refuses=NO_SINK,
    ),
    "gated_rms_norm first, in groups": Entry(
        "gated_rms_norm",
        lambda backend, number, **tensors: ops.gated_rms_norm(
            **tensors, eps=number, gate_first=True, group_size=HIDDEN // 2, backend=backend
        ),
        NORM | {"gate": ROWS},
        "x weight gate",
        number=0.125,
    ),
    "quantized_rms_norm": Entry(
        "quantized_rms_norm",
        quantized,
        NORM | {"residual": ROWS, "scale": positive(1)},
        state={"amax": zeros(1)},
        number=0.125,
        refuses={"transform": "amax is given"},
    ),
    "quantized_rms_norm in blocks": Entry(
        "quantized_rms_norm", quantized_in_blocks, NORM, number=0.125
    ),
    "router_losses": Entry("router_losses", router, ROUTER, "logits", number=1.0),
    "router_losses per sequence": Entry(
        "router_losses",
        router,
        ROUTER | {"sequence_ids": integers(0, 3, TOKENS)},
        "logits",
        {},
        1.0,
    ),
    "router_losses with running counts": Entry(
        "router_losses",
        router,
        ROUTER,
        "logits",
        {"running_counts": zeros(EXPERTS, torch.int64)},
        1.0,
        refuses={"transform": "running_counts"},
    ),
    "fused_moe_aux_loss": Entry(
        "fused_moe_aux_loss",
        lambda backend, number, probs, counts, total: ops.fused_moe_aux_loss(
            probs, counts, total, EXPERTS, 2, number, backend=backend
        ),
        {
            "probs": positive(TOKENS, EXPERTS),
            "counts": integers(1, 6, EXPERTS),
            "total": integers(9, 13),
        },
        "probs",
        number=1.0,
    ),
    "sequence_ids_from_cu_seqlens": Entry(
        "sequence_ids_from_cu_seqlens",
        lambda backend, number, cu_seqlens: ops.sequence_ids_from_cu_seqlens(cu_seqlens, TOKENS),
        {"cu_seqlens": boundaries},
        has_kernels=False,
    ),
    "mtp_targets": Entry(
        "mtp_targets",
        lambda backend, number, **tensors: ops.mtp_targets(**tensors, depth=DEPTH, backend=backend),
        {
            "labels": integers(1, 99, 1, TOKENS),
            "loss_mask": lambda generator: mostly_true(1, TOKENS)(generator).float(),
            "cu_seqlens": boundaries,
        },
    ),
    "mtp_targets and mtp_loss with weights": Entry(
        "mtp_targets mtp_loss",
        lambda backend, number, token_losses, **tensors: ops.mtp_loss(
            token_losses,
            ops.mtp_targets(**tensors, depth=DEPTH, ignore_index=1, weighted=True, backend=backend),
            factor=1.0,
            backend=backend,
        ),
        {
            "token_losses": positive(DEPTH, 1, TOKENS),
            "labels": integers(1, 5, 1, TOKENS),
            "loss_mask": positive(1, TOKENS),
        },
        "token_losses",
    ),
    "mtp_loss": Entry(
        "mtp_loss",
        mtp_loss,
        {"token_losses": positive(DEPTH, 1, TOKENS)} | MTP,
        "token_losses",
        number=0.25,
    ),
    "mtp_loss of a list": Entry(
        "mtp_loss",
        lambda backend, number, first, second, **targets: mtp_loss(
            backend, 0.25, [first, second], **targets
        ),
        {"first": positive(1, TOKENS), "second": positive(1, TOKENS)} | MTP,
        "first second",
    ),
    "cross_entropy": Entry(
        "cross_entropy",
        lambda backend, number, **tensors: ops.cross_entropy(
            **tensors, label_smoothing=0.125, z_coeff=number, return_argmax=True, backend=backend
        ),
        {"logits": ROWS, "labels": integers(0, HIDDEN, TOKENS)},
        "logits",
        number=0.125,
    ),
    "linear_cross_entropy": Entry(
        "linear_cross_entropy",
        output_layer,
        OUTPUT_LAYER,
        "hidden weight",
        number=0.125,
        follows_autocast=True,
    ),
    "linear_cross_entropy into a buffer": Entry(
        "linear_cross_entropy",
        output_layer,
        OUTPUT_LAYER,
        "hidden weight",
        {"weight_grad_into": zeros((WORDS, HIDDEN))},
        0.125,
        follows_autocast=True,
        refuses=NO_SINK,
    ),
    "attach_loss": Entry(
        "attach_loss",
        lambda backend, number, hidden, loss: ops.attach_loss(hidden, loss, number),
        ATTACH,
        "hidden loss",
        number=0.5,
        has_kernels=False,
        refuses=ONCE,
    ),
    "attach_loss with a tensor scale": Entry(
        "attach_loss",
        lambda backend, number, hidden, loss, scale: ops.attach_loss(hidden, loss, scale),
        ATTACH | {"scale": positive()},
        "hidden loss",
        has_kernels=False,
        refuses=ONCE,
    ),
    "attach_loss with a LossScale": Entry(
        "attach_loss LossScale",
        lambda backend, number, hidden, loss, scale: ops.attach_loss(hidden, loss, scale),
        ATTACH,
        "hidden loss",
        {"scale": lambda: ops.LossScale("moe", "cuda")},
        has_kernels=False,
        refuses=ONCE,
    ),
    "keep_in_graph": Entry(
        "keep_in_graph",
        lambda backend, number, hidden, unused: ops.keep_in_graph(hidden, unused),
        {"hidden": ROWS, "unused": normal(3)},
        "hidden unused",
        has_kernels=False,
        refuses=BACKWARD_ONLY,
    ),
}

# Records; what tests/nn covers, which ends in these functions; and a function that only raises.
NOT_IN_THE_TABLE = {
    *("MtpLoss", "MtpTargets", "QuantizedNorm", "ReplacementReport", "RouterLosses"),
    *("GatedRMSNorm", "replace_rmsnorm", "check_indices", "install"),
}
