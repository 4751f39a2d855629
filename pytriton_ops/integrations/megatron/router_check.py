"""Compares the fused router losses with those of the stock `routing`."""

from typing import Any

import torch
import torch.distributed as dist
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from torch import Tensor

from pytriton_ops.integrations.comparison import Pairs
from pytriton_ops.integrations.megatron.router_call import logging_to
from pytriton_ops.integrations.megatron.stand_ins import config_with, stand_in, swapped

_LENGTH, _BATCH = 8, 2


def compare_routers(
    router: Any,
    device: torch.device,
    group: dist.ProcessGroup,
    takes_padding: bool,
    generator: torch.Generator,
) -> Pairs:
    """Every sequence, microbatch and rank has as many valid tokens as the others."""
    experts = router.config.num_moe_experts
    microbatches = 2 if router.get_aux_loss_coeff("global_aux_loss") else 1
    generator.manual_seed(group.rank())
    logits = torch.randn(microbatches, _LENGTH, _BATCH, experts, generator=generator)
    # With a balanced load, the gradient would be all rounding errors.
    logits = (logits + torch.linspace(-1.5, 1.5, experts)).to(device)
    masks: dict[str, Tensor | None] = {"": None}
    if takes_padding:
        positions = torch.arange(_LENGTH * _BATCH, device=device).view(_LENGTH, _BATCH)
        masks[" with padding"] = positions >= (_LENGTH - 2) * _BATCH

    pairs: Pairs = {}
    with swapped(MoEAuxLossAutoScaler, main_loss_backward_scale=torch.ones((), device=device)):
        for case, padding in masks.items():
            ours, stock = (
                _results(_quiet_twin(router, device, group, fused), fused, logits, padding)
                for fused in (True, False)
            )
            pairs |= {name + case: (ours[name], stock[name]) for name in {**stock, **ours}}
    return pairs


def _results(twin: Any, fused: bool, logits: Tensor, padding: Tensor | None) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}

    def record(name: str, value: Tensor, *_: Any, **__: Any) -> None:
        found[name] = value.detach() + found.get(name, 0)

    logits = logits.clone().requires_grad_()
    with logging_to(record):
        for each in logits:
            probs, _ = twin._route(each, twin.tp_cp_group if fused else None, padding_mask=padding)
            probs.backward(torch.zeros_like(probs))
    assert logits.grad is not None
    return {**found, "the gradient": logits.grad}


def _quiet_twin(router: Any, device: torch.device, group: dist.ProcessGroup, fused: bool) -> Any:
    """It chooses no experts, since trainers record and replay that choice, and it moves biases."""
    config, counts = router.config, torch.int64 if fused else torch.float32
    return stand_in(
        router,
        config=config_with(
            config,
            moe_expert_capacity_factor=None,
            moe_router_fusion=False,
            moe_router_aux_loss_fusion=False,
        ),
        training=True,
        routing_type="sinkhorn",
        sinkhorn_load_balancing=lambda logits: (logits.clone(), logits > 0),
        get_aux_loss_coeff=router.get_aux_loss_coeff,
        topk=max(min(router.topk, config.num_moe_experts - 1), 1),
        is_hash_layer=False,
        enable_expert_bias=False,
        router_replay=None,
        tp_cp_group=group,
        global_tokens_per_expert=torch.zeros(config.num_moe_experts, dtype=counts, device=device),
        ga_steps=torch.zeros((), dtype=counts, device=device),
    )
