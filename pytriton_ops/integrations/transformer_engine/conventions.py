"""How TE's binding names dtypes, reads switches and shapes its results."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformer_engine.pytorch.constants import TE_DType_To_Torch

from pytriton_ops.runtime.backends import Backend

# By number, since the binding's enum and its twin in Python are both passed.
_TORCH_DTYPES = {int(theirs): dtype for theirs, dtype in TE_DType_To_Torch.items()}
TE_DTYPES = {dtype: theirs for theirs, dtype in TE_DType_To_Torch.items()}


class Norm(NamedTuple):
    """A forward's settings, as keywords of `rms_norm_forward` and `quantized_rms_norm`."""

    zero_centered_gamma: bool
    out_dtype: torch.dtype
    backend: Backend | None


def torch_dtype(te_dtype: Any) -> Any:
    """None for a type that torch lacks."""
    return _TORCH_DTYPES.get(int(te_dtype))


def is_set(variable: str) -> bool:
    return os.environ.get(variable, "") not in ("", "0")


def as_matrix(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 2 else tensor.reshape(-1, tensor.shape[-1])


def with_shape(result: Tensor, shape: Sequence[int]) -> Tensor:
    """TE frees a tensor by emptying it, and a view's base would keep the memory."""
    return result if result.shape == shape else result.view(shape).detach()
