"""What one RMSNorm module does differently from another."""

from typing import NamedTuple

_OUTPUT_DTYPES = {
    "input": "the input's dtype",
    "promoted": "the dtype of input * weight",
    "te": "the autocast dtype, else the weight's",
    "torch": "torch.nn.RMSNorm's dtype",
}


class Convention(NamedTuple):
    """The fields are arguments of `RMSNorm`."""

    eps: float
    elementwise_affine: bool
    zero_centered_gamma: bool
    round_before_weight: bool
    output_dtype: str

    def __str__(self) -> str:
        formula = "round(xhat)" if self.round_before_weight else "xhat"
        if self.elementwise_affine:
            formula += " * (1 + weight)" if self.zero_centered_gamma else " * weight"
        return f"{formula}, eps {self.eps:g}, in {_OUTPUT_DTYPES[self.output_dtype]}"


class Unsuitable(Exception):
    """A module must stay as it is. The message tells the user why."""
