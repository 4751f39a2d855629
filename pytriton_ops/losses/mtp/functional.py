"""Reduces the per-token losses of multi-token prediction (MTP) to one loss."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from pytriton_ops.losses.mtp.autograd import forward
from pytriton_ops.losses.mtp.targets import MtpTargets
from pytriton_ops.runtime.backends import Backend
from pytriton_ops.runtime.checks import check_is_tensor, refuse_type
from pytriton_ops.runtime.floats import checked_float


class MtpLoss(NamedTuple):
    """What `mtp_loss` returns. Under context parallelism, both are this rank's share."""

    loss: Tensor
    per_depth: Tensor  # [depth]: each depth's mean, without the factor and without a gradient


def mtp_loss(
    token_losses: Tensor | Sequence[Tensor],
    targets: MtpTargets,
    factor: float = 0.1,
    *,
    per_token: bool = False,
    backend: Backend | None = None,
) -> MtpLoss:
    """The mean over depths of each depth's mean loss, times `factor`.

        per_depth[d] = sum(token_losses[d] * targets.mask[d]) / targets.counts[d]
        loss         = factor / depth * sum_d per_depth[d]

    A depth whose count is 0 gives 0. Both results are float32, or float64 for float64 input.

    Args:
        token_losses: [depth, b, s], or one [b, s] tensor per depth. Masked ones may be NaN.
        targets: From `mtp_targets`.
        factor: The loss's coefficient.
        per_token: Multiply `loss` by `targets.main_count`, for a trainer that divides every
            gradient by the step's token count: Megatron's `calculate_per_token_loss`.
        backend: "cuda", "triton" or "torch"; by default the best that can run.
    """
    if not isinstance(targets, MtpTargets):
        refuse_type("targets", targets, "what mtp_targets returns")
    if isinstance(token_losses, (list, tuple)):
        losses = list(token_losses)
    else:
        check_is_tensor("token_losses", token_losses)
        assert isinstance(token_losses, Tensor)
        if token_losses.dim() != 3:
            raise ValueError(
                f"token_losses has shape {tuple(token_losses.shape)}; expected (depth, b, s)"
            )
        losses = [token_losses]
    main_count = targets.main_count if per_token else None
    number = checked_float("factor", factor, targets.mask)
    return MtpLoss(*forward(losses, targets.mask, targets.counts, main_count, number, backend))
