"""Megatron's `main_grad`: the kernel adds to the gradient bucket itself.

Megatron's DDP has a hook on each weight. It insists on a gradient, and adds that to `main_grad`
unless `grad_added_to_main_grad` is set and `zero_out_wgrad` is not. The first flag lasts a whole
step, so by itself it would drop the weight's other gradients. We therefore leave the second set,
and clear it only for a hook that has nothing but our placeholder to add.
"""

from typing import Any

import torch
from torch import Tensor

from pytriton_ops.runtime import backward_pass, torch_private, watchers
from pytriton_ops.runtime.gradient_sink import GradientSink, Leaf, check_into


def main_grad_of(weight: Any) -> GradientSink | None:
    """The sink for this weight, or None where an ordinary gradient is the way to `main_grad`."""
    if hasattr(weight, "get_main_grad"):  # Megatron-FSDP makes its buffer only on demand
        return None
    if is_under_megatrons_ddp(weight):
        weight.zero_out_wgrad = True
    if not _has_fp32_main_grad(weight) or watchers.is_tracing() or watchers.unsupported_transform():
        return None
    return _MainGrad(weight)


def is_under_megatrons_ddp(weight: Any) -> bool:
    return hasattr(weight, "grad_added_to_main_grad") and not hasattr(weight, "get_main_grad")


def _has_fp32_main_grad(weight: Any) -> bool:
    main_grad = getattr(weight, "main_grad", None)
    return main_grad is not None and main_grad.dtype == torch.float32


class _MainGrad(GradientSink):
    def __init__(self, weight: Any) -> None:
        self._weight = weight
        zero = getattr(weight, "_zero_gradient", None)
        if zero is None or zero.dtype != weight.dtype or zero.device != weight.device:
            with torch.inference_mode(False):  # kept, so that a placeholder costs no launch
                weight._zero_gradient = torch.zeros((), dtype=weight.dtype, device=weight.device)

    def check(self, weight: Tensor) -> None:
        check_into(self._weight.main_grad, weight)

    def destination(self) -> Tensor:
        return self._weight.main_grad

    def accepts(self, leaves: list[Leaf]) -> bool:
        # The buffer may have changed since the forward.
        is_usable = _has_fp32_main_grad(self._weight) and len(leaves) == 1
        return is_usable and backward_pass.accumulates_into(leaves[0])

    def note_added(self, leaves: list[Leaf], weight: Tensor) -> Tensor | None:
        placeholder = super().note_added(leaves, weight)
        own = self._weight
        if not is_under_megatrons_ddp(own):
            return placeholder
        own.grad_added_to_main_grad = own.zero_out_wgrad = True
        if placeholder is not None:
            return placeholder

        def spare_the_addition(gradients: tuple[Tensor | None]) -> tuple[Tensor] | None:
            handle.remove()
            (arrived,) = gradients
            if arrived is None or own.grad is not None or not _is_view_of(arrived, zero):
                return None
            own.zero_out_wgrad = False
            torch_private.at_end_of_pass(lambda: setattr(own, "zero_out_wgrad", True))
            return (torch.empty_like(own),)  # autograd would copy the expanded zero

        zero, handle = own._zero_gradient, leaves[0].register_prehook(spare_the_addition)
        return zero.expand(weight.shape)


def _is_view_of(tensor: Tensor, base: Tensor) -> bool:
    return torch_private.storage_id(tensor) == torch_private.storage_id(base)
