"""The module for a norm with a gate."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from pytriton_ops.nn.rms_norm import GATE_OPTIONS, RMSNorm
from pytriton_ops.norm.call import check_settings
from pytriton_ops.norm.problem import Activation


class GatedRMSNorm(RMSNorm):
    """y = RMSNorm(input) * activation(gate), in one kernel.

    Args:
        activation: "silu" or "sigmoid".
        gate_first: Compute RMSNorm(input * activation(gate)), as Mamba2 does.
        options: Any other keyword argument of `RMSNorm` but `returns_residual`.

    Transformer Engine has no such module, so `output_dtype` and `extra_state` do not default to
    its conventions.
    """

    _OPTIONS = (*RMSNorm._OPTIONS, *GATE_OPTIONS)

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
        check_settings(eps, activation=activation, gate_first=gate_first)
        if options.get("returns_residual"):
            raise ValueError("returns_residual is True; expected False, since the norm has a gate")
        super().__init__(
            normalized_shape, eps, output_dtype=output_dtype, extra_state=extra_state, **options
        )
        self.activation = activation
        self.gate_first = gate_first

    def forward(self, input: Tensor, gate: Tensor | None = None) -> Tensor:
        """Without a gate this is `RMSNorm`."""
        return self._normalize(input, gate)

    def extra_repr(self) -> str:
        return (
            f"{super().extra_repr()}, activation={self.activation!r}, gate_first={self.gate_first}"
        )
