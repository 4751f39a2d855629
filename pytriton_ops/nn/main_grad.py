"""Megatron's `main_grad` protocol: the kernel adds to the gradient bucket, and says that it did."""

from typing import Any

import torch
from torch import Tensor

from pytriton_ops.norm.gradient_sink import GradientSink, check_into
from pytriton_ops.runtime import backward_pass, watchers


def main_grad_of(weight: Any) -> GradientSink | None:
    """The sink for this weight, or None where an ordinary gradient is the way to `main_grad`.

    Megatron adds an ordinary gradient itself, so nothing is lost where the kernel cannot.
    """
    # Megatron-FSDP makes its buffer on demand, so that what the forward sees is stale.
    if _fp32_main_grad(weight) is None or hasattr(weight, "get_main_grad"):
        return None
    if watchers.is_tracing() or watchers.transform_obstacle():
        # A compiled backward cannot set the flag. This makes Megatron add its gradient even if an
        # eager pass has set the flag in the same step.
        weight.zero_out_wgrad = True
        return None
    return _MainGrad(weight)


def _fp32_main_grad(weight: Any) -> Tensor | None:
    main_grad = getattr(weight, "main_grad", None)
    return main_grad if main_grad is not None and main_grad.dtype == torch.float32 else None


class _MainGrad(GradientSink):
    def __init__(self, weight: Any) -> None:
        self._weight = weight

    def check(self, weight: Tensor) -> None:
        check_into(self._weight.main_grad, weight)

    def destination(self) -> Tensor | None:
        return _fp32_main_grad(self._weight)  # it may have changed since the forward

    def placeholder(self) -> Tensor | None:
        weight = self._weight
        if not hasattr(weight, "grad_added_to_main_grad"):
            return None
        weight.grad_added_to_main_grad = True
        # Megatron's hook, which starts the bucket's reduction, insists on a gradient but drops it.
        is_read = (
            getattr(weight, "zero_out_wgrad", False)
            or torch.is_anomaly_enabled()
            or not backward_pass.wants_everything()  # autograd.grad hands it to its caller
        )
        return torch.zeros_like(weight) if is_read else torch.empty_like(weight)
