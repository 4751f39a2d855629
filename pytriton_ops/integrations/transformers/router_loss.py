"""Hugging Face's `load_balancing_loss_func` on the fused kernels.

It pools the counts and the probabilities of all layers before it multiplies them, and leaves k out
of the counts' shares. So it is `router_losses` of the stacked logits, with a coefficient of k.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pytriton_ops.losses import router_losses
from pytriton_ops.nn.replace.convention import Unsuitable
from pytriton_ops.runtime.backends import Backend

Loss = Callable[..., Any]


def fused_balance_loss(
    own: Loss,
    backend: Backend | None,
    gate_logits: Any,
    num_experts: int | None = None,
    top_k: int = 2,
    attention_mask: Tensor | None = None,
) -> Any:
    """The model's `own` function decides what any other call than the usual one means."""
    if not _is_usual(gate_logits, num_experts, attention_mask):
        return own(gate_logits, num_experts, top_k, attention_mask)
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


@torch.inference_mode(False)
@torch.enable_grad()
def check_matches(own: Loss) -> None:
    """A few models have another loss under the same name, so each is tried on the CPU."""
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(3, 10, 8, generator=generator, dtype=torch.float32, device="cpu")
    padded = (torch.arange(10, device="cpu") % 4).view(2, 5)
    for mask in (None, padded):
        arguments = logits.requires_grad_().unbind(), 8, 3, mask
        ours = fused_balance_loss(own, "torch", *arguments)
        expected = ours, *torch.autograd.grad(ours, logits, retain_graph=True)
        try:
            with torch.device("cpu"):
                theirs = own(*arguments)
            found = theirs, *torch.autograd.grad(theirs, logits)
        except Exception as error:
            raise Unsuitable(f"it failed on a probe input ({type(error).__name__})") from error
        if not all((a - b).norm() <= 1e-4 * b.norm() for a, b in zip(found, expected, strict=True)):
            raise Unsuitable("it is not the usual balance loss")
