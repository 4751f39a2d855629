"""Router losses for mixtures of experts, multi-token prediction, and attaching both to a graph."""

from pytriton_ops.losses.attach.functional import attach_loss, keep_in_graph
from pytriton_ops.losses.balance.functional import fused_moe_aux_loss
from pytriton_ops.losses.indices import check_indices
from pytriton_ops.losses.mtp.functional import MtpLoss, mtp_loss
from pytriton_ops.losses.mtp.targets import MtpTargets, mtp_targets
from pytriton_ops.losses.packing import sequence_ids_from_cu_seqlens
from pytriton_ops.losses.router.functional import RouterLosses, router_losses
from pytriton_ops.losses.scale import LossScale

__all__ = [
    "LossScale",
    "MtpLoss",
    "MtpTargets",
    "RouterLosses",
    "attach_loss",
    "check_indices",
    "fused_moe_aux_loss",
    "keep_in_graph",
    "mtp_loss",
    "mtp_targets",
    "router_losses",
    "sequence_ids_from_cu_seqlens",
]
