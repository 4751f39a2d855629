"""Gets our share of the output weight's gradient to `main_grad`, beside that of Megatron's layer.

With `gradient_accumulation_fusion`, whoever adds to `main_grad` sets `grad_added_to_main_grad`.
Megatron then drops the ordinary gradient, which may hold another head's share or the embedding's.
"""

import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pytriton_ops.nn.main_grad import main_grad_of


def fused_destination(weight: Any) -> Any:
    """What `weight_grad_into` takes. With None, the ordinary gradient is sure to be kept."""
    if weight.requires_grad and hasattr(weight, "get_main_grad"):  # under Megatron-FSDP
        weight.zero_out_wgrad = True  # so that its layer's placeholder adds nothing to ours
        if not hasattr(weight, "_keeps_ordinary_grad"):
            weight.register_hook(partial(_add_before_fsdp_drops_it, weakref.ref(weight)))
            weight._keeps_ordinary_grad = True
    return main_grad_of(weight)


def _add_before_fsdp_drops_it(reference: Any, grad: Tensor) -> Tensor | None:
    """Megatron-FSDP ignores `zero_out_wgrad`. This runs after its layer has written `main_grad`."""
    weight = reference()
    if not getattr(weight, "grad_added_to_main_grad", False):
        return None
    main_grad = weight.get_main_grad().add_(grad)
    if weight.grad is not None:  # from an MTP depth's early backward
        main_grad.add_(weight.grad)
        weight.grad.zero_()
    return torch.zeros_like(grad)
