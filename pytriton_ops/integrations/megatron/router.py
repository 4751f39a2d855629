"""Megatron's top-k router, with its balance and z losses computed by `router_losses`."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from pytriton_ops.integrations.megatron import router_call
from pytriton_ops.integrations.megatron.features import takes
from pytriton_ops.integrations.megatron.router_check import compare_routers
from pytriton_ops.integrations.part import NOT_CHECKED, Part
from pytriton_ops.runtime import torch_private
from pytriton_ops.runtime.backends import Backend, check_backend_name

PART = "the router losses"


class FusedLossRouter(TopKRouter):
    """For the `router` slot of `MoESubmodules`. Tokens are routed by Megatron's own code.

    It takes `TopKRouter`'s arguments, `backend`, and the `part` that counts its calls and holds
    the result of its check. By default that is its own.
    """

    tensor_model_parallel = False  # for a subclass, whose name Megatron-FSDP does not know
    _call: router_call.RouterCall | None = None

    def __init__(
        self, *args: Any, backend: Backend | None = None, part: Part | None = None, **kwargs: Any
    ) -> None:
        check_backend_name(backend)
        super().__init__(*args, **kwargs)
        self.backend = backend
        self.part = part or Part(PART)
        # Megatron's float counts are cast with the model, and bf16 cannot hold 257.
        self._count_in(torch.int64)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"part": Part(PART), **state})

    def routing(
        self,
        logits: Tensor,
        padding_mask: Tensor | None = None,
        input_ids: Tensor | None = None,
        packed_seq_params: Any = None,
        **more: Any,
    ) -> tuple[Tensor, Tensor]:
        has_losses, group = self.training and torch.is_grad_enabled(), None
        is_wanted = self.config.moe_z_loss_coeff or self.balance_kinds()
        if is_wanted and (has_losses or not torch.compiler.is_compiling()):
            group = self._group_if_fused(has_losses, logits.device, packed_seq_params)
        return self._route(
            logits,
            group,
            padding_mask=padding_mask,
            input_ids=input_ids,
            packed_seq_params=packed_seq_params,
            **more,
        )

    def is_aux_loss_enabled(self) -> bool:
        """False once our pass has run. The stock `routing` then skips its second top-k."""
        return not (self._call and self._call.passes) and super().is_aux_loss_enabled()

    def apply_z_loss(self, logits: Tensor, padding_mask: Tensor | None = None) -> Tensor:
        """Inside `routing`, the z loss comes out of the same pass as a balance loss."""
        stock = partial(super().apply_z_loss, **_given(padding_mask=padding_mask))
        if self._call is None:
            return stock(logits)
        return self._call.attach_z_loss(stock, logits, padding_mask)

    def balance_kinds(self) -> list[str]:
        # A hash layer's assignments are fixed, so there is nothing to balance.
        if getattr(self, "is_hash_layer", False):
            return []
        return [kind for kind in router_call.KINDS if self.get_aux_loss_coeff(kind) > 0]

    def _route(
        self, logits: Tensor, group: dist.ProcessGroup | None, **arguments: Any
    ) -> tuple[Tensor, Tensor]:
        """With a group, the losses are ours."""
        if group is None:
            return super().routing(logits, **_given(**arguments))
        packed = arguments.get("packed_seq_params")
        self._call = call = router_call.RouterCall(self, logits.shape, group, packed)
        try:
            probs, routing_map = super().routing(logits, **_given(**arguments))
        finally:
            self._call = None
        if not call.passes:
            self.part.step_aside("this `routing` does not call apply_z_loss")
            return probs, routing_map
        return call.attach_balance_losses(probs), routing_map

    @torch_private.never_compiled
    def _group_if_fused(
        self, has_losses: bool, device: torch.device, packed: Any
    ) -> dist.ProcessGroup | None:
        if reason := router_call.why_unsupported(self):
            if has_losses:
                self.part.step_aside(reason)
            return None

        # Only these ranks are sure to make their first call together.
        together = self.tp_group if router_call.is_dynamic(packed) else self.tp_cp_group
        is_global = self.get_aux_loss_coeff("global_aux_loss") > 0
        groups = [self.tp_dp_cp_group if is_global else together]
        compare = partial(
            compare_routers, self, device, together, takes(TopKRouter.routing, "padding_mask")
        )
        if not has_losses:
            # A checkpoint's next call is in the backward, where no check runs.
            if self.training or groups[0].size() == together.size():
                self.part.check_once(compare, groups)
            elif self.part.check == NOT_CHECKED:  # one replica may be evaluating alone
                self.part.check = f"{NOT_CHECKED}: global_aux_loss waits for training"
            return None
        if not self.part.is_trusted(compare, groups):
            self._count_in(torch.float32)
            return None
        if (group := router_call.microbatch_group(self, packed)) is None:
            self.part.step_aside("this release has no one group for dynamic CP together with TP")
        return group

    def _count_in(self, dtype: torch.dtype) -> None:
        for name in ("global_tokens_per_expert", "ga_steps"):
            if (counts := getattr(self, name, None)) is not None:
                setattr(self, name, counts.to(dtype))


# Megatron-Bridge and Megatron-FSDP choose a weight's sharding by this. Pickles use __qualname__.
FusedLossRouter.__name__ = TopKRouter.__name__


def _given(**arguments: Any) -> dict[str, Any]:
    """Older releases lack some of these parameters."""
    return {name: value for name, value in arguments.items() if value is not None}
