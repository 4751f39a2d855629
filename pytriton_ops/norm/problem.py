"""The norm's arguments, their checks, and the results that follow from them."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from pytriton_ops.norm.exact.digits import PLANES
from pytriton_ops.runtime.backends import Backend
from pytriton_ops.runtime.checks import FLOATS, check_dtype, check_info, check_integer
from pytriton_ops.runtime.gradient_sink import check_gradient_buffer
from pytriton_ops.runtime.problem import (
    Number,
    Problem,
    TensorInfo,
    TensorSpec,
    arithmetic_dtype,
    float64_among,
)

MAX_HIDDEN = 2**22
EXACT_DTYPE = torch.int64  # of the tensor behind an ExactSum

Rounding = Literal["once", "before_weight", "before_weight_and_gate", "to_weight_dtype", "rstd"]
Activation = Literal["silu", "sigmoid"]


class Options(NamedTuple):
    """Each is an argument of the operators, and each flag is a constant of the kernels.

    A new one goes last, with a default that gives the results of programs stored without it.
    """

    zero_centered_gamma: bool = False
    out_dtype: torch.dtype | None = None
    residual_dtype: torch.dtype | None = None
    sm_margin: int = 0
    backend: Backend | None = None
    layout_independent: bool = False  # rstd must not depend on strides or alignment
    group_size: int | None = None
    rounding: Rounding = "once"
    activation: Activation = "silu"  # this and the next mean nothing without a gate
    gate_first: bool = False


class Wanted(NamedTuple):
    """Which gradients a backward pass computes."""

    dx_dtype: torch.dtype | None
    second_dx_dtype: torch.dtype | None  # the gate's, or the residual's where that is not dx's
    dweight: bool


class NormProblem(Problem):
    """A row is what one mean runs over. Each token has `groups` rows, which span the weight."""

    x: TensorInfo
    weight: TensorInfo | None
    options: Options
    gate: TensorInfo | None

    @property
    def device(self) -> torch.device:
        return self.x.device

    @property
    def requested_backend(self) -> str | None:
        return self.options.backend

    @property
    def normalized_dims(self) -> int:
        return len(self.weight.shape) if self.weight else 1

    @property
    def leading_shape(self) -> tuple[int, ...]:
        return self.x.shape[: -self.normalized_dims]

    @property
    def tokens(self) -> int:
        return math.prod(self.leading_shape)

    @property
    def width(self) -> int:
        return math.prod(self.x.shape[-self.normalized_dims :])

    @property
    def hidden(self) -> int:
        return self.options.group_size or self.width

    @property
    def groups(self) -> int:
        return self.width // self.hidden if self.options.group_size else 1

    @property
    def rows(self) -> int:
        return self.tokens * self.groups

    @property
    def rstd_shape(self) -> tuple[int, ...]:
        return (*self.leading_shape, self.groups) if self.options.group_size else self.leading_shape

    @property
    def gates_first(self) -> bool:
        return self.gate is not None and bool(self.options.gate_first)

    @property
    def gates_last(self) -> bool:
        return self.gate is not None and not self.options.gate_first

    @property
    def rounded_dtype(self) -> torch.dtype | None:
        """The dtype to which xhat = x * rstd is rounded before the weight meets it, if any."""
        if self.options.rounding == "to_weight_dtype":
            return self.weight.dtype if self.weight and self.weight.dtype.itemsize == 2 else None
        return None if self.options.rounding == "once" else self.normalized_dtype

    @property
    def rounds_before_gate(self) -> bool:
        """With a weight of another dtype the product would be fp32, which it is already."""
        is_asked = self.options.rounding == "before_weight_and_gate" and self.gates_last
        return is_asked and (self.weight or self.x).dtype == self.x.dtype

    @property
    def normalized_dtype(self) -> torch.dtype:
        return self.x.dtype

    @property
    def rstd_dtype(self) -> torch.dtype:
        return arithmetic_dtype(self.normalized_dtype)

    @abstractmethod
    def inputs(self) -> tuple[TensorInfo | None, ...]: ...

    @property
    def dtypes(self) -> list[torch.dtype]:
        return [each.dtype for each in (*self.inputs(), *self.results()) if each is not None]

    def why_unsupported(self) -> str | None:
        return float64_among(*self.dtypes)

    def check(self) -> None:
        x, weight, options = self.x, self.weight, self.options
        check_integer("sm_margin", options.sm_margin, 0)
        check_dtype("out_dtype is", options.out_dtype or torch.float32)
        check_dtype("residual_dtype is", options.residual_dtype or torch.float32)
        check_info(x, FLOATS)
        check_info(weight, FLOATS, x.device)
        check_info(self.gate, FLOATS, x.device, x.shape)
        if not x.shape:
            raise ValueError("x has shape (); expected at least one dimension")
        if weight and (not weight.shape or x.shape[-len(weight.shape) :] != weight.shape):
            raise ValueError(
                f"weight has shape {weight.shape}; expected the last dimensions of x, "
                f"which has shape {x.shape}"
            )
        if options.zero_centered_gamma and not weight:
            raise ValueError("zero_centered_gamma is True but weight is None; expected a weight")
        if not 1 <= self.width <= MAX_HIDDEN:
            raise ValueError(
                f"x has shape {x.shape}, so its hidden size is {self.width}; "
                f"expected 1 to {MAX_HIDDEN}"
            )
        check_group_size(options.group_size, self.width)


@dataclass(frozen=True)
class ForwardProblem(NormProblem):
    """Its results are y, rstd, and x + residual if that is not x itself."""

    x: TensorInfo
    residual: TensorInfo | None
    gate: TensorInfo | None
    weight: TensorInfo | None
    weight_grad_into: TensorInfo | None  # only handed on to the registered operator's derivative
    eps: Number
    options: Options

    @property
    def out_dtype(self) -> torch.dtype:
        return self.options.out_dtype or self.x.dtype

    @property
    def normalized_dtype(self) -> torch.dtype:
        """The dtype of x + residual as it is stored."""
        return self.options.residual_dtype or torch.promote_types(
            self.x.dtype, (self.residual or self.x).dtype
        )

    @property
    def stores_sum(self) -> bool:
        return self.residual is not None or self.normalized_dtype != self.x.dtype

    def inputs(self) -> tuple[TensorInfo | None, ...]:
        return self.x, self.residual, self.gate, self.weight

    def check(self) -> None:
        super().check()
        check_info(self.residual, FLOATS, self.device, self.x.shape)

    def results(self) -> tuple[TensorSpec | None, ...]:
        return (
            TensorSpec(self.x.shape, self.out_dtype),
            TensorSpec(self.rstd_shape, self.rstd_dtype),
            TensorSpec(self.x.shape, self.normalized_dtype) if self.stores_sum else None,
        )


@dataclass(frozen=True)
class BackwardProblem(NormProblem):
    """Its results are the gradients of x, of the residual or the gate, and of the weight."""

    dy: TensorInfo
    x: TensorInfo
    gate: TensorInfo | None
    rstd: TensorInfo
    weight: TensorInfo | None
    add: TensorInfo | None
    weight_grad_into: TensorInfo | None  # given only if the weight's gradient is wanted
    wanted: Wanted
    options: Options

    @property
    def token_bytes(self) -> int:
        """Of x, dy and the gate together: what the weight gradient reads."""
        return self.width * sum(
            each.dtype.itemsize for each in (self.x, self.dy, self.gate) if each
        )

    @property
    def sums_exactly(self) -> bool:
        return self.weight_grad_into is not None and self.weight_grad_into.dtype == EXACT_DTYPE

    def inputs(self) -> tuple[TensorInfo | None, ...]:
        return self.dy, self.x, self.gate, self.weight, self.add

    def check(self) -> None:
        super().check()
        for info in (self.dy, self.add):
            check_info(info, FLOATS, self.device, self.x.shape)
        check_info(self.rstd, [self.rstd_dtype], self.device)
        if self.rstd.shape != self.rstd_shape and self.rstd.shape != (self.rows,):
            raise ValueError(
                f"rstd has shape {self.rstd.shape}; expected {self.rstd_shape}, "
                f"one value for each row of x, which has shape {self.x.shape}"
            )
        if self.sums_exactly:
            check_info(self.weight_grad_into, [EXACT_DTYPE], self.device, (PLANES, self.width))
        elif self.weight_grad_into and self.weight:
            check_gradient_buffer(self.weight_grad_into, self.weight)

    def results(self) -> tuple[TensorSpec | None, ...]:
        weight = self.weight if self.wanted.dweight and not self.weight_grad_into else None
        dx_dtypes = self.wanted.dx_dtype, self.wanted.second_dx_dtype
        return (
            *(TensorSpec(self.x.shape, dtype) if dtype else None for dtype in dx_dtypes),
            weight and TensorSpec(weight.shape, weight.dtype),
        )


def check_group_size(group_size: int | None, width: int) -> None:
    if group_size is not None:
        check_integer("group_size", group_size, 1)
        if width % group_size:
            raise ValueError(
                f"group_size is {group_size}; expected a divisor of the hidden size, {width}"
            )
