"""Megatron's `process_mtp_loss`, on `mtp_targets` and `mtp_loss`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.packed_seq_params import PackedSeqParams, resolve_cp_group
from megatron.core.tensor_observation import is_observing_tensor, observe_tensor
from megatron.core.transformer import multi_token_prediction as stock
from megatron.core.transformer.cuda_graphs import is_graph_capturing, is_graph_warmup
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor

from pytriton_ops.integrations.megatron.mtp_targets import targets_of_microbatch
from pytriton_ops.losses import MtpTargets, mtp_loss

if TYPE_CHECKING:
    from pytriton_ops.integrations.megatron.cross_entropy import FusedCrossEntropy


def process_mtp_loss(
    *,
    hidden_states: Tensor,
    labels: Tensor | None,
    loss_mask: Tensor | None,
    output_layer: Any,
    output_weight: Tensor | None,
    is_training: bool,
    compute_language_model_loss: Callable[..., Any],
    config: TransformerConfig,
    cp_group: dist.ProcessGroup | None = None,
    tp_group: dist.ProcessGroup | None = None,
    packed_seq_params: PackedSeqParams | None = None,
    scale_logits_fn: Callable[[Tensor], Tensor] | None = None,
    input_ids: Tensor | None = None,
    mtp_input_mask: Tensor | None = None,
    metric_avg_group: dist.ProcessGroup | None = None,
    main_hidden_states: Tensor | None = None,
    backend: str | None = None,
    check: bool = False,
    fused: "FusedCrossEntropy | None" = None,
) -> Tensor:
    """The main model's hidden states, with the loss of every depth attached."""
    main, *by_depth = hidden_states.chunk(1 + config.mtp_num_layers)
    if main_hidden_states is not None:
        main = main_hidden_states
    tokens = input_ids if labels is None else labels
    if tokens is None:
        return main

    cp_group = resolve_cp_group(cp_group, packed_seq_params)
    targets = targets_of_microbatch(
        tokens,
        loss_mask,
        config,
        tokens_are_labels=labels is not None,
        input_mask=mtp_input_mask,
        packed=packed_seq_params,
        cp_group=cp_group,
        backend=backend,
        check=check,
    )
    if config.mtp_detach_heads:
        output_weight = (output_layer.weight if output_weight is None else output_weight).detach()
    steps = output_layer, scale_logits_fn, compute_language_model_loss
    linear = fused if fused and fused.takes_in(*steps, "mtp_logits") else None
    head = _Head(*steps, output_weight, tp_group, linear)

    cp_size = 1 if cp_group is None else cp_group.size()
    factor = config.mtp_loss_scaling_factor * config.mtp_ce_loss_weight
    per_token = config.calculate_per_token_loss
    if not per_token:
        factor *= cp_size  # gradients are averaged over these ranks, and the MTP scale has no cp
    elif config.mtp_normalize_loss_by_main_tokens:
        targets, per_token = targets._replace(counts=targets.counts.clamp(max=1)), False  # sums

    def loss_of(first: int, states: Sequence[Tensor]) -> Tensor:
        """The share of these depths, which it also logs."""
        own = slice(first, first + len(states))
        part = MtpTargets(
            targets.labels[own], targets.mask[own], targets.counts[own], targets.main_count
        )
        token_losses, acceptance = zip(
            *(
                head.run(depth, each, targets, is_training)
                for depth, each in enumerate(states, first)
            ),
            strict=True,
        )
        share = factor * len(states) / len(by_depth)
        loss, means = mtp_loss(token_losses, part, share, per_token=per_token, backend=backend)
        if is_training:
            _log(first, means, part, acceptance, config, cp_size, metric_avg_group)
        return loss

    if not _runs_backward_early(config):
        return stock.MTPLossAutoScaler.apply(main, loss_of(0, by_depth))
    for depth, states in enumerate(by_depth):  # so that one depth's logits exist at a time
        leaf = states.detach().requires_grad_()
        loss = loss_of(depth, [leaf])
        loss.backward(
            torch.ones_like(loss) * stock.MTPLossAutoScaler.main_loss_backward_scale.reshape(())
        )
        main = stock._MTPHeadGradInjector.apply(main, states, leaf.grad)
    return main


def _runs_backward_early(config: TransformerConfig) -> bool:
    if not config.mtp_loss_early_backward or not torch.is_grad_enabled():
        return False
    return not (is_graph_capturing() or is_graph_warmup())


@dataclass(frozen=True)
class _Head:
    """The output layer and the cross entropy, in one step if `linear` is given."""

    output_layer: Any
    scale_logits: Callable[[Tensor], Tensor] | None
    cross_entropy: Callable[..., Any]
    weight: Tensor | None
    tp_group: dist.ProcessGroup | None
    linear: "FusedCrossEntropy | None"

    def run(
        self, depth: int, states: Tensor, targets: MtpTargets, is_training: bool
    ) -> tuple[Tensor, tuple[Tensor, Tensor] | None]:
        """The [b, s] losses of one depth and, in training, its (correct, total) predictions."""
        labels, logits = targets.labels[depth], None
        if self.linear:
            through_layer = partial(self.linear.through_layer, self.output_layer, states)
            loss = partial(through_layer, self.weight, labels, self.scale_logits)
        else:
            logits = self._logits(depth, states)
            loss = partial(self.cross_entropy, labels, logits)
        if not is_training:
            return loss(), None
        if self.linear or stock._accepts_return_argmax(self.cross_entropy):
            losses, predictions = loss(return_argmax=True)
        else:
            losses, predictions = loss(), None
        return losses, stock._compute_mtp_acceptance_counts(
            logits, labels, targets.mask[depth], self.tp_group, predictions
        )

    def _logits(self, depth: int, states: Tensor) -> Tensor:
        logits, _ = self.output_layer(states, weight=self.weight, runtime_gather_output=False)
        if self.scale_logits is not None:
            logits = self.scale_logits(logits)
        if is_observing_tensor("mtp_logits"):
            axes = {"tp_shard_dim": -1, "sequence_dim": 0, "batch_dim": 1}
            observe_tensor(self.output_layer, f"mtp_logits.{depth}", "mtp_logits", logits, **axes)
        return logits


def _log(
    first_depth: int,
    means: Tensor,
    targets: MtpTargets,
    acceptance: tuple[tuple[Tensor, Tensor], ...],
    config: TransformerConfig,
    cp_size: int,
    group: dist.ProcessGroup | None,
) -> None:
    if group is None:
        group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    # The tracker adds up sums in per-token mode, and otherwise averages over the ranks.
    per_token = config.calculate_per_token_loss
    losses = means * (targets.counts if per_token else cp_size)
    tokens = targets.mask.sum((1, 2), dtype=torch.float32) if per_token else [None] * len(means)
    weighted = losses * config.mtp_ce_loss_weight
    for index, (correct, total) in enumerate(acceptance):
        stock.MTPLossLoggingHelper.save_metrics_to_tracker(
            weighted[index],
            correct,
            total,
            first_depth + index,
            config.mtp_num_layers,
            avg_group=group,
            ce_loss=losses[index],
            num_tokens=tokens[index],
        )
