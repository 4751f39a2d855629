"""TE's three RMSNorm functions on our kernels. A call that they do not support goes to TE's."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformer_engine.pytorch import QuantizedTensorStorage

from pytriton_ops.integrations.transformer_engine import plain
from pytriton_ops.integrations.transformer_engine.conventions import Norm, is_set, torch_dtype
from pytriton_ops.integrations.transformer_engine.report import PatchReport, count
from pytriton_ops.runtime.backends import Backend, why_not

if TYPE_CHECKING:
    from pytriton_ops.integrations.transformer_engine.fp8_output import Fp8Output

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_Function = Callable[..., Any]


class NormFunctions:
    """The methods with TE's names take its arguments, and give None to leave a call to TE."""

    def __init__(self, report: PatchReport, backend: Backend | None) -> None:
        self.fp8_output: Fp8Output | None = None
        self._report, self._backend = report, backend
        self._stock: dict[str, _Function] = {}

    def in_place_of(self, name: str, stock: _Function) -> _Function:
        self._stock[name] = stock
        ours = getattr(self, name)
        signature = inspect.signature(ours)
        usual_count = len(signature.parameters)

        def call(stock: _Function, /, *arguments: Any, **keywords: Any) -> Any:
            is_usual = len(arguments) == usual_count and not keywords
            if not (is_usual or _accepts(signature, arguments, keywords)):
                self._leave(name, "it was called with arguments that we do not know")
            elif (results := ours(*arguments, **keywords)) is not None:
                count(self._report.served, name)
                return results
            return stock(*arguments, **keywords)

        return call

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
    ) -> list[Any] | None:
        name, out_dtype = "rmsnorm_fwd", torch_dtype(otype)
        if not self._may_run(name, input, weight, zero_centered_gamma):
            return None
        if ln_out is not None:
            return self._leave(name, "the caller gave an output buffer")
        if out_dtype not in _FLOATS:
            return self._leave(name, f"the output's type is {otype!r}")

        run = self._report.parts[name].run
        norm = Norm(bool(zero_centered_gamma), out_dtype, self._backend)
        if quantizer is None:
            return run(plain.forward, input, weight, eps, norm)
        if self.fp8_output is None:
            return self._leave(name, "the FP8 output is left to TE", warns=False)
        forward, reason = self.fp8_output.choose_forward(input, weight, quantizer, norm)
        if forward is None:
            return self._leave(name, str(reason), warns=False)
        return run(forward, input, weight, eps, norm)

    def rmsnorm_bwd(
        self, dy: Tensor, x: Tensor, rstd: Tensor, weight: Tensor, margin: int, centered: bool, /
    ) -> list[Any] | None:
        return self._backward("rmsnorm_bwd", dy, x, None, rstd, weight, margin, centered)

    def rmsnorm_bwd_add(
        self,
        dy: Tensor,
        x: Tensor,
        add: Tensor,
        rstd: Tensor,
        weight: Tensor,
        margin: int,
        centered: bool,
        /,
    ) -> list[Any] | None:
        return self._backward("rmsnorm_bwd_add", dy, x, add, rstd, weight, margin, centered)

    def _backward(
        self,
        name: str,
        dy: Tensor,
        x: Tensor,
        add: Tensor | None,
        rstd: Tensor,
        weight: Tensor,
        sm_margin: int,
        zero_centered_gamma: bool,
    ) -> list[Any] | None:
        if not self._may_run(name, x, weight, zero_centered_gamma):
            return None
        settings = sm_margin, bool(zero_centered_gamma), self._backend
        return self._report.parts[name].run(plain.backward, dy, x, add, rstd, weight, *settings)

    def _may_run(self, name: str, x: Tensor, weight: Tensor, zero_centered_gamma: bool) -> bool:
        if reason := self._why_unsupported(x, weight, zero_centered_gamma):
            self._leave(name, reason)
            return False
        # No check may run in a backward pass, so the first forward checks all three.
        norm = Norm(bool(zero_centered_gamma), x.dtype, self._backend)
        for each in self._stock if name == "rmsnorm_fwd" else [name]:
            compare = partial(plain.compare, each, self._stock[each], x, norm)
            if not self._report.parts[each].check_once(compare) and each == name:
                reason = "its check failed"
        if reason:
            self._leave(name, reason, warns=False)
        return reason is None

    def _why_unsupported(self, x: Tensor, weight: Tensor, zero_centered_gamma: bool) -> str | None:
        if isinstance(x, QuantizedTensorStorage) or isinstance(weight, QuantizedTensorStorage):
            return "the input or the weight is quantised"
        if x.shape[-1:] != weight.shape:
            return "the weight is not a vector as long as the input's last dimension"
        if zero_centered_gamma and _asks_for_cudnn_rounding():
            return "NVTE_ZERO_CENTERED_GAMMA_IN_WTYPE asks for another rounding than ours"
        if self._backend is None and why_not("cuda", x.device):
            return why_not("triton", x.device)  # TE's kernel is better than torch operators
        return None

    def _leave(self, name: str, reason: str, *, warns: bool = True) -> Any:
        count(self._report.returned_to_te, reason)
        self._report.parts[name].step_aside(reason, warns=warns)


def _accepts(signature: inspect.Signature, arguments: Any, keywords: Any) -> bool:
    try:
        signature.bind(*arguments, **keywords)
    except TypeError:
        return False
    return True


def _asks_for_cudnn_rounding() -> bool:
    """Only cuDNN's kernels add the 1 in the weight's dtype."""
    return is_set("NVTE_ZERO_CENTERED_GAMMA_IN_WTYPE") and (
        is_set("NVTE_NORM_FWD_USE_CUDNN") or is_set("NVTE_NORM_BWD_USE_CUDNN")
    )
