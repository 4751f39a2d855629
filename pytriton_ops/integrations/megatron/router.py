"""Megatron's top-k router, with its balance and z losses computed by `router_losses`."""

from typing import Any

import torch
import torch.distributed as dist
from megatron.core.packed_seq_params import PackedSeqParams, resolve_tp_cp_group
from megatron.core.transformer.moe.moe_logging import get_moe_metrics_tracker
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from pytriton_ops.losses import RouterLosses, router_losses
from pytriton_ops.losses.router.checkpoints import in_non_reentrant_recompute
from pytriton_ops.runtime.backends import Backend, check_backend_name

_METRIC_NAMES = {
    "aux_loss": "load_balancing_loss",
    "seq_aux_loss": "seq_load_balancing_loss",
    "global_aux_loss": "global_load_balancing_loss",
}


class FusedLossRouter(TopKRouter):
    """For the `router` slot of `MoESubmodules`. Tokens are routed by Megatron's own code.

    It takes `TopKRouter`'s arguments, and `backend`.
    """

    tensor_model_parallel = False  # Megatron-FSDP knows the stock router by its class name
    _hides_aux_loss = False

    def __init__(self, *args: Any, backend: Backend | None = None, **kwargs: Any) -> None:
        check_backend_name(backend)
        super().__init__(*args, **kwargs)
        self.backend = backend
        if self.get_aux_loss_coeff("global_aux_loss") > 0:
            # Megatron's float counts are cast with the model, and bf16 cannot hold 257.
            self.global_tokens_per_expert = self.get_buffer("global_tokens_per_expert").long()
            self.ga_steps = self.get_buffer("ga_steps").long()

    def routing(
        self,
        logits: Tensor,
        padding_mask: Tensor | None = None,
        input_ids: Tensor | None = None,
        packed_seq_params: PackedSeqParams | None = None,
    ) -> tuple[Tensor, Tensor]:
        self._hides_aux_loss = True
        try:
            probs, routing_map = super().routing(logits, padding_mask, input_ids, packed_seq_params)
        finally:
            self._hides_aux_loss = False
        if self.training and torch.is_grad_enabled():
            probs = self._attach_losses(probs, logits, padding_mask, packed_seq_params)
        return probs, routing_map

    def is_aux_loss_enabled(self) -> bool:
        """False inside the stock `routing`, which then skips its second softmax and top-k."""
        return not self._hides_aux_loss and super().is_aux_loss_enabled()

    def apply_z_loss(self, logits: Tensor, padding_mask: Tensor | None = None) -> Tensor:
        """Does nothing: the z loss comes out of the same pass as a balance loss."""
        return logits

    def _attach_losses(
        self,
        probs: Tensor,
        logits: Tensor,
        padding_mask: Tensor | None,
        packed: PackedSeqParams | None,
    ) -> Tensor:
        kinds = [kind for kind in _METRIC_NAMES if self._coeff(kind)]
        z_coeff = self.config.moe_z_loss_coeff or 0.0
        if not kinds and not z_coeff:
            return probs
        valid = None if padding_mask is None else ~padding_mask.reshape(logits.shape[:-1])
        group = self._microbatch_group(packed)

        # The z loss is a mean over the microbatch, so it cannot ride on the global pass.
        local_kinds = [kind for kind in kinds if kind != "global_aux_loss"]
        z_kind = (local_kinds or ["aux_loss"])[0] if z_coeff else None
        passes = {
            kind: self._run_pass(kind, logits, valid, group, z_coeff if kind == z_kind else 0.0)
            for kind in _METRIC_NAMES
            if kind in kinds or kind == z_kind
        }
        terms = [passes[kind].aux for kind in kinds] + ([passes[z_kind].z] if z_kind else [])
        loss = sum(terms[1:], terms[0])
        if self.calculate_per_token_loss:
            loss = loss * self._count_tokens(passes, logits, valid, group)

        # Reentrant checkpointing gets here once, since its first pass runs without gradients.
        if not in_non_reentrant_recompute():
            for kind in kinds:
                share = passes[kind].aux.detach() / self.get_aux_loss_coeff(kind)
                self._log_balance(kind, share, packed)
            if "global_aux_loss" in kinds:
                self.ga_steps += 1  # the loss does not need it, but Megatron's callers read it
            if z_kind:
                mean = passes[z_kind].z.detach() * (group.size() / z_coeff / self._repeats)
                self._log("z_loss", mean, avg_group=self.tp_dp_cp_group)
        return MoEAuxLossAutoScaler.apply(probs, loss)

    def _run_pass(
        self,
        kind: str,
        logits: Tensor,
        valid: Tensor | None,
        group: dist.ProcessGroup,
        z_coeff: float,
    ) -> RouterLosses:
        scope: dict[str, Any] = {}
        if kind == "seq_aux_loss":
            length, batch = logits.shape[:2]
            ids = torch.arange(batch, device=logits.device).expand(length, batch)
            scope = {"sequence_ids": ids, "num_sequences": batch}
        elif kind == "global_aux_loss":
            scope = {"running_counts": self.global_tokens_per_expert}
            group = self.tp_dp_cp_group
        return router_losses(
            logits,
            self.topk,
            aux_coeff=self._coeff(kind),
            z_coeff=z_coeff,
            score_function=self.score_function,
            valid=valid,
            group=group if group.size() > 1 else None,
            backend=self.backend,
            **scope,
        )

    def _coeff(self, kind: str) -> float:
        # A hash layer's assignments are fixed, so there is nothing to balance.
        return 0.0 if self.is_hash_layer else self.get_aux_loss_coeff(kind) / self._repeats

    @property
    def _repeats(self) -> int:
        """How many times one forward pass runs this router."""
        is_repeated = self.is_mtp_layer and self.config.mtp_use_repeated_layer
        return (self.config.mtp_num_layers or 1) if is_repeated else 1

    def _microbatch_group(self, packed: PackedSeqParams | None) -> dist.ProcessGroup:
        """The ranks that share this microbatch. Dynamic context parallelism sets them per pack."""
        if packed is None or packed.local_cp_size is None:
            return self.tp_cp_group
        if self.tp_group.size() == 1:
            return packed.cp_group
        if packed.local_cp_size == 1:
            return self.tp_group
        return resolve_tp_cp_group(None, packed, sequence_parallel=True, tp_group=self.tp_group)

    def _count_tokens(
        self,
        passes: dict[str, RouterLosses],
        logits: Tensor,
        valid: Tensor | None,
        group: dist.ProcessGroup,
    ) -> Tensor:
        """The microbatch's valid tokens, on all of its ranks."""
        for kind, losses in passes.items():
            if kind != "global_aux_loss":
                return losses.tokens_per_expert.sum() // self.topk
        if valid is None:
            count = logits.new_full((), logits.shape[:-1].numel(), dtype=torch.int64)
        else:
            count = valid.sum()
        dist.all_reduce(count, group=group)
        return count

    def _log_balance(self, kind: str, share: Tensor, packed: PackedSeqParams | None) -> None:
        name = _METRIC_NAMES[kind]
        if kind == "global_aux_loss":
            self._log(name, share, reduce_group=self.tp_dp_cp_group, needs_dp_avg=False)
            return
        groups = self._get_aux_loss_groups(packed)
        for group in groups.metric_pre_reduce_groups or ():
            dist.all_reduce(share, group=group)
        self._log(
            name,
            share,
            reduce_group=groups.metric_reduce_group,
            avg_group=groups.metric_avg_group,
            needs_dp_avg=groups.metric_needs_dp_avg,
        )

    def _log(self, name: str, value: Tensor, **reduction: Any) -> None:
        layers = self.config.num_layers + (self.config.mtp_num_layers or 0)
        layer = self._get_metric_layer_number()
        get_moe_metrics_tracker().record(name, value, layer, layers, **reduction)
