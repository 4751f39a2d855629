"""The norm that a slot would have held: what ours is checked against, and falls back to."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from pytriton_ops.integrations.comparison import Pairs, with_gradients
from pytriton_ops.integrations.megatron.stand_ins import config_with


class StockNorm:
    """It is given its weight in each call. Without a builder it is torch's norm."""

    def __init__(
        self, width: int, eps: float, zero_centered: bool, builder: Any = None, config: Any = None
    ) -> None:
        self._width, self.eps, self.zero_centered = width, eps, zero_centered
        self._builder, self._config = builder, config

    def __call__(self, x: Tensor, weight: Tensor) -> Tensor:
        gamma, module = weight.float() + self.zero_centered, self._module
        # A call of TE's module would take the first module's turn to update the FP8 scales.
        if module is None or type(module).__module__.startswith("transformer_engine."):
            gamma = gamma + getattr(module, "zero_centered_gamma", False)
            y = torch.rms_norm(x.float(), [self._width], gamma, getattr(module, "eps", self.eps))
        else:
            y = torch.func.functional_call(module, {"weight": gamma}, x.float())
        return y.to(weight.dtype)

    @cached_property
    def _module(self) -> Any:
        if self._builder is None:
            return None
        refused_by_torchs = (
            "sequence_parallel",
            "layernorm_zero_centered_gamma",
            "persist_layer_norm",
            "memory_efficient_layer_norm",
        )
        config = config_with(self._config, **dict.fromkeys(refused_by_torchs, False))
        try:
            return self._builder(config=config, hidden_size=self._width, eps=self.eps)
        except ImportError:  # a converted spec needs neither TE nor Liger
            return None

    def __deepcopy__(self, _memo: Any) -> "StockNorm":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A config holds the training loop's functions, and through them the whole model."""
        return StockNorm, (self._width, self.eps, self.zero_centered)


def compare_norms(
    ours: Callable[..., Tensor],
    stock: Callable[..., Tensor],
    shapes: dict[str, tuple[int, ...]],
    device: torch.device,
    dtype: torch.dtype,
    generator: torch.Generator,
) -> Pairs:
    """Both take one tensor of each shape. The first is small, so that eps matters."""
    inputs = [torch.randn(shape, generator=generator) for shape in shapes.values()]
    dy = torch.randn(inputs[0].shape, generator=generator).to(device, dtype)
    inputs[0] /= 16
    inputs = [each.to(device, dtype).requires_grad_() for each in inputs]
    outputs = ours(*inputs).view(dy.shape), stock(*inputs).view(dy.shape)
    return with_gradients("the output", outputs, dict(zip(shapes, inputs, strict=True)), dy)
