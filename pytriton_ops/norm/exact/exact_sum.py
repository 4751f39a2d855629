"""The accumulator that `weight_grad_into` takes for an exact weight gradient."""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from pytriton_ops.norm.exact import digits
from pytriton_ops.norm.problem import EXACT_DTYPE
from pytriton_ops.runtime.gradient_sink import GradientSink


class ExactSum(GradientSink):
    """Adds up a norm's weight gradient with no rounding at all.

    Each backward pass of `rms_norm(..., weight_grad_into=total)` adds the fp32 terms dy * xhat.
    Given the same rows of x and dy and the same backend, `value()` has the same bits for any
    order of the rows, and any split of them among calls and ranks. It holds 2^39 rows between
    resets, in 152 bytes per column.

    Args:
        hidden: The weight's length, or its shape.
        device: The weight's device; by default torch's default device.
    """

    is_exact = True

    def __init__(
        self, hidden: int | Sequence[int], *, device: torch.device | str | int | None = None
    ) -> None:
        shape = tuple(hidden) if isinstance(hidden, Sequence) else (hidden,)
        if not all(isinstance(size, int) and not isinstance(size, bool) for size in shape):
            raise TypeError(f"hidden is {hidden!r}; expected an int or a sequence of ints")
        if not shape or min(shape) < 1:
            raise ValueError(f"hidden is {hidden!r}; expected one or more sizes of 1 or more")
        self._shape = shape
        # One that is first needed during evaluation must still be writable in training.
        with torch.inference_mode(False):
            size = (digits.PLANES, math.prod(shape))
            self._state = torch.zeros(size, dtype=EXACT_DTYPE, device=device)

    @property
    def device(self) -> torch.device:
        return self._state.device

    def value(self) -> Tensor:
        """The sum, correctly rounded to fp32. NaN and infinite terms act as in a float sum."""
        return digits.rounded(self._state).view(self._shape)

    def all_reduce(self, group: "dist.ProcessGroup | None" = None) -> None:
        """Replaces it by the sum, not the mean, over a group's ranks; by default over all."""
        dist.all_reduce(self._state, group=group)

    def reset(self) -> None:
        """Sets it to zero in place, so that captured CUDA graphs stay valid."""
        self._state.zero_()

    def check(self, weight: Tensor) -> None:
        if weight.shape != self._shape:
            raise ValueError(
                f"weight_grad_into is an ExactSum of shape {self._shape}; "
                f"expected the weight's, {tuple(weight.shape)}"
            )
        if weight.device != self.device:
            raise ValueError(
                f"weight_grad_into is on {self.device}; expected the weight's {weight.device}"
            )
        if weight.dtype == torch.float64:
            raise TypeError(
                "weight has dtype torch.float64, but an ExactSum adds fp32 terms; "
                "expected float32, bfloat16 or float16"
            )

    def destination(self) -> Tensor:
        return self._state

    def __repr__(self) -> str:
        return f"ExactSum({self._shape}, device='{self.device}')"
