"""What one RMSNorm module does differently from another."""

from typing import Any, NamedTuple

from pytriton_ops.nn.gated_rms_norm import GatedRMSNorm
from pytriton_ops.nn.rms_norm import RMSNorm
from pytriton_ops.norm.problem import Activation, Rounding

_OUTPUT_DTYPES = {
    "input": "the input's dtype",
    "promoted": "the dtype of input * weight",
    "te": "the autocast dtype, else the weight's",
    "torch": "torch.nn.RMSNorm's dtype",
    "weight": "the weight's dtype",
}
_XHAT = {
    "once": "xhat",
    "before_weight": "round(xhat)",
    "before_weight_and_gate": "round(xhat)",
    "to_weight_dtype": "round(xhat, weight.dtype)",
    "rstd": "x * round(rstd)",
}


class Gating(NamedTuple):
    activation: Activation
    gate_first: bool


class Convention(NamedTuple):
    eps: float
    elementwise_affine: bool
    zero_centered_gamma: bool = False
    rounding: Rounding = "once"
    output_dtype: str = "input"
    group_size: int | None = None
    gating: Gating | None = None

    def module(self, shape: tuple[int, ...], **more: Any) -> RMSNorm:
        """Our module with this convention."""
        options = {**self._asdict(), **more}
        gating = options.pop("gating")
        if gating is None:
            return RMSNorm(shape, **options)
        return GatedRMSNorm(shape, **gating._asdict(), **options)

    def __str__(self) -> str:
        formula = _XHAT[self.rounding]
        if self.elementwise_affine:
            formula += " * (1 + weight)" if self.zero_centered_gamma else " * weight"
        if self.rounding == "before_weight_and_gate":
            formula = f"round({formula})"
        if self.gating:
            gated = f" * {self.gating.activation}(gate)"
            formula += f", where x is input{gated}" if self.gating.gate_first else gated
        if self.group_size:
            formula += f", in groups of {self.group_size}"
        return f"{formula}, eps {self.eps:g}, in {_OUTPUT_DTYPES[self.output_dtype]}"


class Unsuitable(Exception):
    """A module must stay as it is. The message tells the user why."""
