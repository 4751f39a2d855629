"""TE's three RMSNorm functions, with their signatures, on our kernels."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformer_engine.pytorch import QuantizedTensorStorage
from transformer_engine.pytorch.constants import DType, TE_DType_To_Torch

from pytriton_ops import rms_norm_backward, rms_norm_forward
from pytriton_ops.integrations.transformer_engine import comparison, recipes
from pytriton_ops.integrations.transformer_engine.recipes import Norm
from pytriton_ops.integrations.transformer_engine.report import PatchReport
from pytriton_ops.runtime.backends import Backend, why_not

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


class NormFunctions:
    """A call that these cannot serve goes to TE's function in `theirs`, and is reported."""

    def __init__(
        self, theirs: dict[str, Callable[..., Any]], report: PatchReport, backend: Backend | None
    ) -> None:
        self._theirs, self._report, self._backend = theirs, report, backend
        self._verdicts: dict[tuple[Any, ...], str | None] = {}
        self._warned: set[str] = set()

    def rmsnorm_fwd(
        self,
        input: Tensor,
        weight: Tensor,
        eps: float,
        ln_out: Any,
        quantizer: Any,
        otype: Any,
        sm_margin: int,
        zero_centered_gamma: bool,
    ) -> list[Any]:
        arguments = input, weight, eps, ln_out, quantizer, otype, sm_margin, zero_centered_gamma
        out_dtype = TE_DType_To_Torch.get(DType.cast(otype))
        if ln_out is not None:
            return self._return_to_te("rmsnorm_fwd", arguments, "the caller gave an output buffer")
        if out_dtype not in _FLOATS:
            return self._return_to_te("rmsnorm_fwd", arguments, f"the output's type is {otype!r}")
        if reason := self._obstacle(input, weight, zero_centered_gamma):
            return self._return_to_te("rmsnorm_fwd", arguments, reason)

        norm = Norm(bool(zero_centered_gamma), out_dtype, self._backend)
        if quantizer is None:
            out, rstd = rms_norm_forward(input, weight, eps, **norm._asdict())
        elif (reason := self._obstacle_to_fusing(input, weight, quantizer, norm)) is None:
            recipe = recipes.recipe_of(quantizer)
            out, rstd = recipes.fused_forward(input, weight, eps, quantizer, recipe, norm)
            self._report.fused[recipe.scaling] += 1
        elif recipes.te_quantizes_apart(quantizer, input):
            self._warn_once(f"TE's quantiser runs after the norm of pytriton_ops: {reason}")
            y, rstd = rms_norm_forward(input, weight, eps, **norm._asdict())
            out = quantizer.quantize_impl(y)
            self._report.quantized_by_te[reason] += 1
        else:
            return self._return_to_te("rmsnorm_fwd", arguments, reason)
        self._report.served["rmsnorm_fwd"] += 1
        return [out, None, rstd]

    def rmsnorm_bwd(
        self,
        dy: Tensor,
        x: Tensor,
        rstd: Tensor,
        weight: Tensor,
        sm_margin: int,
        zero_centered_gamma: bool,
    ) -> list[Tensor]:
        arguments = dy, x, rstd, weight, sm_margin, zero_centered_gamma
        if reason := self._obstacle(x, weight, zero_centered_gamma):
            return self._return_to_te("rmsnorm_bwd", arguments, reason)
        return self._backward("rmsnorm_bwd", None, *arguments)

    def rmsnorm_bwd_add(
        self,
        dy: Tensor,
        x: Tensor,
        add: Tensor,
        rstd: Tensor,
        weight: Tensor,
        sm_margin: int,
        zero_centered_gamma: bool,
    ) -> list[Tensor]:
        rest = rstd, weight, sm_margin, zero_centered_gamma
        if reason := self._obstacle(x, weight, zero_centered_gamma):
            return self._return_to_te("rmsnorm_bwd_add", (dy, x, add, *rest), reason)
        return self._backward("rmsnorm_bwd_add", add, dy, x, *rest)

    def _backward(
        self,
        name: str,
        add: Tensor | None,
        dy: Tensor,
        x: Tensor,
        rstd: Tensor,
        weight: Tensor,
        sm_margin: int,
        zero_centered_gamma: bool,
    ) -> list[Any]:
        gradients = rms_norm_backward(
            dy,
            x,
            rstd,
            weight,
            add=add,
            zero_centered_gamma=bool(zero_centered_gamma),
            sm_margin=sm_margin,
            backend=self._backend,
        )
        self._report.served[name] += 1
        return list(gradients)

    def _obstacle(self, x: Tensor, weight: Tensor, zero_centered_gamma: bool) -> str | None:
        if isinstance(x, QuantizedTensorStorage) or isinstance(weight, QuantizedTensorStorage):
            return "the input or the weight is quantised"
        if x.dim() != 2 or weight.dim() != 1:
            return "the input is not a matrix, or the weight is not a vector"
        if zero_centered_gamma and _asks_for_cudnn_rounding():
            return "NVTE_ZERO_CENTERED_GAMMA_IN_WTYPE asks for another rounding than ours"
        if self._backend is None and why_not("cuda", x.device):
            return why_not("triton", x.device)  # TE's kernel is better than plain operators
        return None

    def _obstacle_to_fusing(
        self, x: Tensor, weight: Tensor, quantizer: Any, norm: Norm
    ) -> str | None:
        if reason := recipes.why_unknown(quantizer):
            return reason
        recipe = recipes.recipe_of(quantizer)
        # The width and the dtypes choose the kernel, so each has a check of its own.
        key = recipe, norm, x.shape[1], x.dtype, weight.dtype, x.device
        if key not in self._verdicts:
            if torch.cuda.is_current_stream_capturing():
                return f"{recipe.scaling} scaling cannot be checked while a CUDA graph is captured"
            self._verdicts[key] = comparison.why_not_trusted(x, weight, quantizer, recipe, norm)
        return self._verdicts[key]

    def _return_to_te(self, name: str, arguments: tuple[Any, ...], reason: str) -> list[Any]:
        self._warn_once(f"TE's {name} runs in place of that of pytriton_ops: {reason}")
        self._report.returned_to_te[reason] += 1
        return self._theirs[name](*arguments)

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=2)


def _asks_for_cudnn_rounding() -> bool:
    """Only cuDNN's kernels add the 1 in the weight's dtype."""
    return recipes.is_set("NVTE_ZERO_CENTERED_GAMMA_IN_WTYPE") and (
        recipes.is_set("NVTE_NORM_FWD_USE_CUDNN") or recipes.is_set("NVTE_NORM_BWD_USE_CUDNN")
    )
