"""The losses of one call of a router. The arithmetic is ours, and the rest is Megatron's.

Scales, counts and logging differ between releases. So Megatron's own `apply_z_loss` and
`_apply_*_loss` run, and the functions with which they would compute a loss give them ours.
"""

import inspect
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.transformer.moe import router as stock
from torch import Tensor

from pytriton_ops.integrations.megatron.features import find, takes
from pytriton_ops.integrations.megatron.stand_ins import stand_in, swapped
from pytriton_ops.integrations.megatron.user_code import is_megatrons
from pytriton_ops.losses import RouterLosses, router_losses
from pytriton_ops.losses.router.checkpoints import in_non_reentrant_recompute
from pytriton_ops.runtime import torch_private

KINDS = ("aux_loss", "seq_aux_loss", "global_aux_loss")
_ARITHMETIC = (
    "compute_routing_scores_for_aux_loss",
    "switch_load_balancing_loss_func",
    "z_loss_func",
)
_LOGGERS = ("get_moe_metrics_tracker", "save_to_aux_losses_tracker")
_resolve_tp_cp_group = find("packed_seq_params:resolve_tp_cp_group")


def why_unsupported(router: Any) -> str | None:
    """Code of the user's own would miss the scores, which our pass never writes."""
    places = [(stock, name) for name in _ARITHMETIC] + [(router, f"_apply_{k}") for k in KINDS]
    for owner, name in places:
        if not is_megatrons(getattr(owner, name, None)):
            return f"{name} is missing, or is not Megatron's"
    if not any(hasattr(stock, name) for name in _LOGGERS):
        return f"the router logs through neither {' nor '.join(_LOGGERS)}"
    return None


def logging_to(record: Callable[..., Any]) -> AbstractContextManager[None]:
    """`record` is given each metric's name and value first, and Megatron's tracker nothing."""
    tracker = SimpleNamespace(record=record)
    return swapped(
        stock, get_moe_metrics_tracker=lambda: tracker, save_to_aux_losses_tracker=record
    )


def is_dynamic(packed: Any) -> bool:
    """Dynamic context parallelism chooses the ranks for each pack."""
    return getattr(packed, "local_cp_size", None) is not None


def microbatch_group(router: Any, packed: Any) -> dist.ProcessGroup | None:
    """The ranks that share this microbatch, or None if no one group holds them."""
    if not is_dynamic(packed) or not hasattr(router, "_get_aux_loss_groups"):
        return router.tp_cp_group
    groups = router._get_aux_loss_groups(packed).loss_reduce_groups
    if sum(group.size() > 1 for group in groups) <= 1:
        return max(groups, key=lambda group: group.size())
    if _resolve_tp_cp_group is None:
        return None
    return _resolve_tp_cp_group(None, packed, sequence_parallel=True, tp_group=router.tp_group)


class RouterCall:
    """`routing` calls `attach_z_loss` with the logits and the mask that all of its losses use."""

    def __init__(self, router: Any, shape: torch.Size, group: Any, packed: Any) -> None:
        self._router, self._group, self._packed = router, group, packed
        self._length, self._batch = shape[:2]
        self._kinds = router.balance_kinds()
        self._z_coeff = router.config.moe_z_loss_coeff or 0.0
        # The z loss is a mean over the microbatch, so it cannot ride on the global pass.
        self._z_kind = next((k for k in self._kinds if k != "global_aux_loss"), "aux_loss")
        self.passes: dict[str, RouterLosses] = {}

    @torch_private.never_compiled
    def attach_z_loss(
        self, apply_z_loss: Callable[[Tensor], Tensor], logits: Tensor, padding_mask: Tensor | None
    ) -> Tensor:
        self._logits = logits
        self._valid = None if padding_mask is None else ~padding_mask.reshape(logits.shape[:-1])
        # Reentrant checkpointing gets here once, since its first pass runs without gradients.
        self._is_repeat = in_non_reentrant_recompute()
        self.passes = self._router.part.run(self._run_passes)
        ours = {"z_loss_func": self._z_loss} if self._z_coeff else {}
        with self._logging_once(), swapped(stock, **ours):
            return apply_z_loss(logits)

    @torch_private.never_compiled
    def attach_balance_losses(self, probs: Tensor) -> Tensor:
        with self._logging_once():
            for kind in self._kinds:
                probs = self._attach(kind, probs)
        if "global_aux_loss" in self._kinds and not self._is_repeat:
            self._router.ga_steps += 1  # the loss does not need it, but Megatron's callers read it
        return probs

    def _logging_once(self) -> AbstractContextManager[None]:
        return logging_to(lambda *_, **__: None) if self._is_repeat else nullcontext()

    def _run_passes(self) -> dict[str, RouterLosses]:
        wanted = {*self._kinds, self._z_kind} if self._z_coeff else self._kinds
        return {kind: self._run_pass(kind) for kind in KINDS if kind in wanted}

    def _run_pass(self, kind: str) -> RouterLosses:
        router, group = self._router, self._group_of(kind)
        coeff = router.get_aux_loss_coeff(kind) if kind in self._kinds else 0.0
        scope: dict[str, Any] = {}
        if kind == "seq_aux_loss":
            ids = torch.arange(self._batch, device=self._logits.device).repeat(self._length)
            scope = {"sequence_ids": ids, "num_sequences": self._batch}
            coeff *= self._batch  # Megatron expects the sum over the sequences
        elif kind == "global_aux_loss":
            scope = {"running_counts": router.global_tokens_per_expert}
        return router_losses(
            self._logits,
            router.topk,
            aux_coeff=coeff,
            z_coeff=self._z_coeff if kind == self._z_kind else 0.0,
            score_function=router.score_function,
            valid=self._valid,
            group=group if group.size() > 1 else None,
            backend=router.backend,
            **scope,
        )

    def _group_of(self, kind: str) -> dist.ProcessGroup:
        return self._router.tp_dp_cp_group if kind == "global_aux_loss" else self._group

    def _z_loss(self, _logits: Tensor, z_loss_coeff: float, *_: Any, **__: Any) -> Tensor:
        """Megatron expects the mean over this rank's tokens. Ours weighs each rank by its count."""
        router, ranks, losses = self._router, self._group.size(), self.passes[self._z_kind]
        scale = z_loss_coeff * ranks / self._z_coeff
        weighted = losses.z if math.isclose(scale, 1) else losses.z * scale
        per_token, is_averaged = router.calculate_per_token_loss, _logs_z_of_all_ranks()
        if self._valid is None or ranks == 1 or (is_averaged and not per_token):
            return weighted
        own_tokens = self._valid.sum().clamp(min=1)
        own_mean = weighted * (losses.tokens_per_expert.sum() / (own_tokens * router.topk * ranks))
        # In per-token mode Megatron multiplies by the count itself. The value is only logged.
        trained = own_mean if per_token else weighted
        logged = weighted if is_averaged else own_mean
        return trained if trained is logged else trained + (logged - trained).detach()

    def _attach(self, kind: str, probs: Tensor) -> Tensor:
        router, losses, ranks = self._router, self.passes[kind], self._group_of(kind).size()

        def count_rows(routing_map: Tensor, *_: Any, **__: Any) -> tuple[int, int, int]:
            return 0, len(routing_map), len(routing_map) * ranks

        # The scores are not read, and of the routing map only the number of valid tokens is.
        ours: dict[str, Any] = {"switch_load_balancing_loss_func": lambda *_, **__: losses.aux}
        valid = self._valid if router.calculate_per_token_loss else None
        if valid is None:
            rows, ours["get_tokens_per_expert_and_token_count"] = self._logits.detach(), count_rows
        else:  # Megatron counts: in some releases its "local" count is then the group's
            rows = valid[:, None].expand(-1, router.topk)

        apply = getattr(router, f"_apply_{kind}").__func__
        sizes = (self._length, self._batch) if kind == "seq_aux_loss" else ()
        options = {"with_padding_mask": valid is not None, "packed_seq_params": self._packed}
        options = {name: value for name, value in options.items() if takes(apply, name)}
        if kind == "global_aux_loss":  # our pass has added to the running counts
            router = stand_in(router, global_tokens_per_expert=0, ga_steps=0)
        with swapped(stock, **ours):
            return apply(router, probs, rows, rows, *sizes, **options)


def _logs_z_of_all_ranks() -> bool:
    """Where it names no group, Megatron logs the mean over one rank's tokens."""
    return "tp_dp_cp_group" in inspect.unwrap(stock.TopKRouter.apply_z_loss).__code__.co_names
