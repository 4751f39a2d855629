"""The balance loss and the z loss of a mixture-of-experts router, straight from its logits."""

from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from pytriton_ops.losses.backends import backend_for
from pytriton_ops.losses.backends.interface import SCORE_FUNCTIONS, RouterBatch, arithmetic_dtype
from pytriton_ops.losses.checks import (
    FLOATS,
    INDICES,
    check_choice,
    check_group,
    check_integer,
    check_number,
    check_tensor,
    refuse_second_derivative,
)
from pytriton_ops.losses.indices import check_indices
from pytriton_ops.losses.router.running_counts import running_counts_for_this_pass
from pytriton_ops.losses.tracing import group_named, name_of, operator_when_traced
from pytriton_ops.runtime.backends import check_backend_name


class RouterLosses(NamedTuple):
    """What `router_losses` returns. With a group, the losses are this rank's share."""

    aux: Tensor
    z: Tensor
    tokens_per_expert: Tensor  # int64, over the group: [experts], or [num_sequences, experts]


def router_losses(
    logits: Tensor,
    topk: int,
    *,
    aux_coeff: float,
    z_coeff: float = 0.0,
    score_function: Literal["softmax", "sigmoid", "sqrtsoftplus"] = "softmax",
    valid: Tensor | None = None,
    sequence_ids: Tensor | None = None,
    num_sequences: int | None = None,
    group: dist.ProcessGroup | None = None,
    running_counts: Tensor | None = None,
    check: bool = False,
    backend: str | None = None,
) -> RouterLosses:
    """Scores, top-k counts, balance loss and z loss in one pass over the logits.

    For E experts and T valid tokens, of which count[e] have expert e among their top k:

        aux = aux_coeff * E * sum_e (count[e] / (topk * T)) * (sum_t score[t, e] / T)
        z   = z_coeff * sum_t logsumexp(logits[t])^2 / T

    Both are 0 when T is. They are float32, or float64 for float64 logits.

    Args:
        logits: [..., E]. The kernels take up to 1024 experts.
        topk: Experts per token. They are chosen on the logits; ties go to the lower index.
        aux_coeff: The balance loss's coefficient.
        z_coeff: The z loss's coefficient.
        score_function: Whichever it is, a token's scores are normalised to sum to 1.
        valid: One boolean per token, True for real ones. The others are never read.
        sequence_ids: One id per token, in any order. `aux` is then computed for each sequence,
            and averaged over those that have a valid token.
        num_sequences: The bound of `sequence_ids`, the same on every rank.
        group: The ranks over which the tokens are split. Counts and T are then the group's, and
            the ranks' losses add up to the whole.
        running_counts: int64 [E], zeroed by the caller at each step. This call's counts are added
            to it, and its shares take the place of count[e] / (topk * T). A forward without
            gradients leaves it unchanged, and a checkpointed one adds once.
        check: Synchronise, and raise if a valid token's id is out of range. Without it such an
            id makes the losses and their gradients NaN.
        backend: "cuda", "triton" or "torch"; by default the best that serves.
    """
    check_tensor("logits", logits, FLOATS)
    if logits.dim() == 0 or logits.shape[-1] == 0:
        raise ValueError(f"logits has shape {tuple(logits.shape)}; expected (..., experts)")
    experts = logits.shape[-1]
    check_integer("topk", topk, 1, experts)
    check_number("aux_coeff", aux_coeff)
    check_number("z_coeff", z_coeff)
    check_choice("score_function", score_function, SCORE_FUNCTIONS)
    check_group("group", group)
    check_backend_name(backend)
    if valid is not None:
        check_tensor("valid", valid, (torch.bool,), logits.device, logits.shape[:-1])
    if running_counts is not None:
        _check_running_counts(running_counts, logits, sequence_ids)
    if sequence_ids is not None and num_sequences is not None:
        check_tensor("sequence_ids", sequence_ids, INDICES, logits.device, logits.shape[:-1])
        check_integer("num_sequences", num_sequences, 1)
        if check:
            check_indices(sequence_ids, num_sequences, name="sequence_ids", valid=valid)
    elif sequence_ids is not None or num_sequences is not None:
        raise ValueError("only one of sequence_ids and num_sequences is given; expected both")

    aux, z, counts = _RouterLosses.apply(
        logits if logits.dim() == 2 else logits.reshape(-1, experts),
        None if valid is None else valid.reshape(-1),
        None if sequence_ids is None else sequence_ids.reshape(-1),
        running_counts,
        (1 if num_sequences is None else num_sequences, score_function, float(z_coeff), backend),
        (topk, float(aux_coeff), name_of(group), torch.is_grad_enabled()),
    )
    return RouterLosses(aux, z, counts[0] if sequence_ids is None else counts)


def _check_running_counts(counts: Tensor, logits: Tensor, sequence_ids: Tensor | None) -> None:
    check_tensor("running_counts", counts, (torch.int64,), logits.device, logits.shape[-1:])
    if not counts.is_contiguous():
        raise ValueError(f"running_counts has stride {counts.stride(0)}; expected 1")
    if sequence_ids is not None:
        raise ValueError(
            "running_counts and sequence_ids are both given; expected one at most, "
            "since a sequence does not continue into the next microbatch"
        )


class _RouterLosses(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        valid: Tensor | None,
        sequence_ids: Tensor | None,
        running_counts: Tensor | None,
        options: tuple[int, str, float, str | None],
        forward_options: tuple[int, float, str | None, bool],
    ) -> tuple[Tensor, Tensor, Tensor]:
        aux, z, counts, weights = _router_forward(
            logits, valid, sequence_ids, running_counts, *options, *forward_options
        )
        ctx.save_for_backward(logits, valid, sequence_ids)
        # Out of checkpointing's reach: by the time of a recompute, the running counts have moved.
        ctx.weights = weights
        ctx.options = options
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        return aux, z, counts

    @staticmethod
    def backward(ctx: Any, aux_grad: Tensor | None, z_grad: Tensor | None, _: Any) -> Any:
        refuse_second_derivative("router_losses")
        logits, valid, sequence_ids = ctx.saved_tensors
        grad = _router_backward(
            logits, valid, sequence_ids, ctx.weights, aux_grad, z_grad, *ctx.options
        )
        return grad, None, None, None, None, None


def _forward_outputs(
    logits: Tensor, _valid: Any, _ids: Any, _running: Any, sequences: int, *_: Any
) -> tuple[Tensor, ...]:
    dtype, experts = arithmetic_dtype(logits.dtype), logits.shape[1]
    return (
        logits.new_empty((), dtype=dtype),
        logits.new_empty((), dtype=dtype),
        logits.new_empty((sequences, experts), dtype=torch.int64),
        logits.new_empty(sequences * experts + 1, dtype=dtype),
    )


@operator_when_traced(_forward_outputs, mutates=["running_counts"])
def _router_forward(
    logits: Tensor,
    valid: Tensor | None,
    sequence_ids: Tensor | None,
    running_counts: Tensor | None,
    sequences: int,
    score_function: str,
    z_coeff: float,
    backend: str | None,
    topk: int,
    aux_coeff: float,
    group_name: str | None,
    grad_enabled: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return backend_for(backend, logits.device, logits.dtype).router_forward(
        RouterBatch(logits, valid, sequence_ids, sequences, score_function, z_coeff),
        topk,
        aux_coeff,
        group_named(group_name),
        running_counts_for_this_pass(running_counts, grad_enabled),
    )


@operator_when_traced(lambda logits, *_: logits.new_empty(logits.shape))
def _router_backward(
    logits: Tensor,
    valid: Tensor | None,
    sequence_ids: Tensor | None,
    weights: Tensor,
    aux_grad: Tensor | None,
    z_grad: Tensor | None,
    sequences: int,
    score_function: str,
    z_coeff: float,
    backend: str | None,
) -> Tensor:
    batch = RouterBatch(logits, valid, sequence_ids, sequences, score_function, z_coeff)
    return backend_for(backend, logits.device, logits.dtype).router_backward(
        batch, weights, aux_grad, z_grad
    )
