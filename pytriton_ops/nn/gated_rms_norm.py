"""The module for a norm with a gate."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from pytriton_ops.nn.output_dtype import OUTPUT_DTYPES
from pytriton_ops.nn.rms_norm import RMSNorm
from pytriton_ops.norm.gated import check_gating, normalize_gated
from pytriton_ops.norm.problem import Activation, Gating
from pytriton_ops.runtime.checks import check_is_tensor


class GatedRMSNorm(RMSNorm):
    """y = RMSNorm(input) * activation(gate), in one kernel.

    Args:
        activation: "silu" or "sigmoid".
        gate_first: Compute RMSNorm(input * activation(gate)), as Mamba2 does.
        options: Any other keyword argument of `RMSNorm` but `returns_residual`.

    Transformer Engine has no such module, so `output_dtype` and `extra_state` do not default to
    its conventions.
    """

    def __init__(
        self,
        normalized_shape: Iterable[int] | int,
        eps: float = 1e-5,
        *,
        activation: Activation = "silu",
        gate_first: bool = False,
        output_dtype: str = "input",
        extra_state: bool = False,
        **options: Any,
    ) -> None:
        check_gating(Gating(activation, gate_first))
        if options.get("returns_residual"):
            raise ValueError("returns_residual is True; expected False, since the norm has a gate")
        super().__init__(
            normalized_shape, eps, output_dtype=output_dtype, extra_state=extra_state, **options
        )
        self.activation = activation
        self.gate_first = gate_first

    def forward(self, input: Tensor, gate: Tensor | None = None) -> Tensor:
        """Without a gate this is `RMSNorm`."""
        if gate is None:
            return RMSNorm.forward(self, input)
        if not isinstance(input, Tensor):
            check_is_tensor("input", input)
        weight: Tensor | None = self._parameters.get("weight")
        if weight is None and (weight := self.weight) is None:
            return self._gated_without_weight(input, gate)
        if self._init_is_deferred and weight.is_meta and not input.is_meta:
            weight = self._materialize(input.device)
        return self._normalize_gated(input, gate, weight)

    def _normalize_gated(self, x: Tensor, gate: Tensor, weight: Tensor | None) -> Tensor:
        options = self._options(OUTPUT_DTYPES[self.output_dtype](x, weight))
        has_sink = self.exact_weight_grad or self.fuse_wgrad_accumulation
        sink = self._gradient_sink(weight) if has_sink else None
        gating = Gating(self.activation, self.gate_first)
        return normalize_gated(x, gate, weight, sink, self.eps, gating, options)

    def _gated_without_weight(self, x: Tensor, gate: Tensor) -> Tensor:
        self._check_ends_in_normalized_shape(x)
        shape = self.normalized_shape
        if len(shape) <= 1:
            return self._normalize_gated(x, gate, None)
        check_is_tensor("gate", gate)
        if gate.shape != x.shape:
            raise ValueError(f"gate has shape {tuple(gate.shape)}; expected {tuple(x.shape)}")
        y = self._normalize_gated(x.flatten(-len(shape)), gate.flatten(-len(shape)), None)
        return y.unflatten(-1, shape)

    def extra_repr(self) -> str:
        return (
            f"{super().extra_repr()}, activation={self.activation!r}, gate_first={self.gate_first}"
        )
