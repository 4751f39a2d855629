"""Hugging Face's `load_balancing_loss_func` on the fused kernels.

It pools the counts and the probabilities of all layers before it multiplies them, and leaves k out
of the counts' shares. So it is `router_losses` of the stacked logits, with a coefficient of k.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pytriton_ops.integrations.comparison import Pairs, first_difference, with_gradients
from pytriton_ops.integrations.part import PASSED, Part
from pytriton_ops.integrations.patch import Unsupported
from pytriton_ops.losses import router_losses
from pytriton_ops.runtime.backends import Backend

Loss = Callable[..., Any]

_DIFFERS = "it is not the usual balance loss"


def fused_balance_loss(
    part: Part,
    own: Loss,
    backend: Backend | None,
    gate_logits: Any,
    num_experts: int | None = None,
    top_k: int = 2,
    attention_mask: Tensor | None = None,
) -> Any:
    """The model's `own` function decides what any other call than the usual one means."""
    if not _is_usual(gate_logits, num_experts, attention_mask):
        part.step_aside("its logits or mask are not of a kind that the kernels take")
        return own(gate_logits, num_experts, top_k, attention_mask)
    return part.run(_fused, backend, gate_logits, top_k, attention_mask)


def _fused(
    backend: Backend | None,
    gate_logits: tuple[Tensor, ...],
    top_k: int,
    attention_mask: Tensor | None,
) -> Tensor:
    device = gate_logits[0].device  # with a device map, the layers are on several
    logits = torch.stack([layer.to(device) for layer in gate_logits])
    valid = None
    if attention_mask is not None:
        dtype = torch.bool if attention_mask.dtype == torch.bool else torch.int32
        valid = attention_mask.reshape(-1).to(device, dtype).repeat(len(gate_logits), 1)
    return router_losses(logits, top_k, aux_coeff=top_k, valid=valid, backend=backend).aux.float()


def _is_usual(gate_logits: Any, num_experts: int | None, mask: Any) -> bool:
    """[tokens, experts] for each layer, and no mask or a whole number for each token."""
    if not isinstance(gate_logits, tuple) or not gate_logits:
        return False
    if not all(isinstance(layer, Tensor) for layer in gate_logits):
        return False
    shape = gate_logits[0].shape
    if shape[1:] != (num_experts,) or any(layer.shape != shape for layer in gate_logits):
        return False
    if mask is None:
        return True
    return isinstance(mask, Tensor) and not mask.is_floating_point() and mask.numel() == shape[0]


def check_matches(own: Loss, part: Part) -> None:
    """A few models have another loss under the same name, so each is tried on the CPU."""
    if not part.check_once(partial(_values_and_gradients, own)):
        raise Unsupported(f"{_DIFFERS} (its check {part.check})")
    # Even with the check switched off, one value must show which loss this is.
    if part.check != PASSED and (difference := first_difference(partial(_value, own))):
        raise Unsupported(f"{_DIFFERS} ({difference})")


def _value(own: Loss, generator: torch.Generator) -> Pairs:
    return {"the loss": _ours_and_own(own, _logits(generator), None)}


def _values_and_gradients(own: Loss, generator: torch.Generator) -> Pairs:
    logits = _logits(generator).requires_grad_()
    pairs: Pairs = {}
    for name, mask in ("the loss", None), ("the masked loss", (torch.arange(10) % 4).view(2, 5)):
        losses = _ours_and_own(own, logits, mask)
        pairs |= with_gradients(name, losses, {name: logits}, torch.ones(()))
    return pairs


def _logits(generator: torch.Generator) -> Tensor:
    return torch.randn(3, 10, 8, generator=generator, dtype=torch.float32)


def _ours_and_own(own: Loss, logits: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    return _fused("torch", logits.unbind(), 3, mask), own(logits.unbind(), 8, 3, mask)
