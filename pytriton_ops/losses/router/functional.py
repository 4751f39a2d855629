"""The balance loss and the z loss of a mixture-of-experts router, straight from its logits."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from pytriton_ops.losses.indices import check_indices
from pytriton_ops.losses.router.autograd import forward
from pytriton_ops.losses.router.problem import ScoreFunction
from pytriton_ops.runtime.backends import Backend
from pytriton_ops.runtime.floats import checked_float
from pytriton_ops.runtime.groups import check_group, name_of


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
    score_function: ScoreFunction = "softmax",
    valid: Tensor | None = None,
    sequence_ids: Tensor | None = None,
    num_sequences: int | None = None,
    group: dist.ProcessGroup | None = None,
    running_counts: Tensor | None = None,
    check: bool = False,
    backend: Backend | None = None,
) -> RouterLosses:
    """Scores, top-k counts, balance loss and z loss in one pass over the logits.

    For E experts and T valid tokens, of which count[e] have expert e among their top k:

        aux = aux_coeff * E * sum_e (count[e] / (topk * T)) * (sum_t score[t, e] / T)
        z   = z_coeff * sum_t logsumexp(logits[t])^2 / T

    Both are 0 when T is. They are float32, or float64 for float64 logits.

    Args:
        logits: [..., E]. Past 1024 experts, torch operators run in place of the kernels.
        topk: Experts per token. They are chosen on the logits; ties go to the lower index.
        aux_coeff: The balance loss's coefficient.
        z_coeff: The z loss's coefficient.
        score_function: Whichever it is, a token's scores are normalised to sum to 1.
        valid: One boolean per token, True for real ones. The others are never read. Without
            sequences it may be integers instead: how many times each token counts, 0 or more.
        sequence_ids: One id per token, in any order. `aux` is then computed for each sequence,
            and averaged over those that have a valid token.
        num_sequences: The bound of `sequence_ids`, the same on every rank.
        group: The ranks over which the tokens are split. Counts and T are then the group's, and
            the ranks' losses add up to the whole.
        running_counts: int64 [E], zeroed by the caller at each step. This call's counts are added
            to it, and its shares take the place of count[e] / (topk * T). A forward without
            gradients leaves it unchanged, and checkpointing changes nothing.
        check: Synchronise, and raise if a valid token's id is out of range. Without it such an
            id makes the losses and their gradients NaN.
        backend: "cuda", "triton" or "torch"; by default the best that can run.
    """
    check_group("group", group)
    if (sequence_ids is None) != (num_sequences is None):
        raise ValueError("only one of sequence_ids and num_sequences is given; expected both")
    if check and sequence_ids is not None and num_sequences is not None:
        check_indices(sequence_ids, num_sequences, name="sequence_ids", valid=valid)

    aux, z, counts, _ = forward(
        logits,
        valid,
        sequence_ids,
        running_counts,
        1 if num_sequences is None else num_sequences,
        score_function,
        checked_float("z_coeff", z_coeff, logits, zero_is_off=True),
        backend,
        topk,
        checked_float("aux_coeff", aux_coeff, logits),
        name_of(group),
        running_counts is not None and torch.is_grad_enabled(),
    )
    return RouterLosses(aux, z, counts[0] if sequence_ids is None else counts)
