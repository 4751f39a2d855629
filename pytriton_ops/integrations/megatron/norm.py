"""The builder for Megatron's norm slots."""

from functools import partial
from typing import Any

import torch
from megatron.core.transformer.transformer_config import TransformerConfig

from pytriton_ops import rms_norm
from pytriton_ops.integrations.comparison import Pairs
from pytriton_ops.integrations.megatron.patching import finishes_exact_sums
from pytriton_ops.integrations.megatron.stock_norm import StockNorm, compare_norms
from pytriton_ops.integrations.part import Part
from pytriton_ops.nn.rms_norm import RMSNorm
from pytriton_ops.runtime.backends import Backend

PART = "the norms"


class MegatronRMSNorm(RMSNorm):
    """An `RMSNorm` set up from a `TransformerConfig`, as `TENorm` sets up TE's.

    Put the class into any norm slot, or `ModuleSpec(MegatronRMSNorm, params={...})` to pass the
    keyword arguments.

    Args:
        has_residual: The slot's layer can take (norm(x), x), and gets that if the config has
            `fused_residual_rmsnorm`.
        extra_state: Whether checkpoints have `_extra_state`, as they do with `TENorm`.
        exact_weight_grad: Sum the weight's gradient exactly. It needs `patch()`.
        backend: "cuda", "triton" or "torch". By default `PYTRITON_OPS_BACKEND`, else the best.
        part: Counts its calls, and holds the result of its check. By default its own.
        replaces: The builder of the norm that it is checked against. By default torch's norm.
    """

    def __init__(
        self,
        config: TransformerConfig,
        hidden_size: int,
        eps: float = 1e-5,
        *,
        has_residual: bool = False,
        extra_state: bool = True,
        exact_weight_grad: bool = False,
        backend: Backend | None = None,
        part: Part | None = None,
        replaces: Any = None,
    ) -> None:
        if config.normalization != "RMSNorm":
            raise ValueError(
                f"config.normalization is {config.normalization!r}; expected 'RMSNorm'"
            )
        super().__init__(
            hidden_size,
            eps,
            sequence_parallel=config.sequence_parallel,
            zero_centered_gamma=config.layernorm_zero_centered_gamma,
            device=_initial_device(config),
            dtype=config.params_dtype,
            returns_residual=has_residual and getattr(config, "fused_residual_rmsnorm", False),
            extra_state=extra_state,
            fuse_wgrad_accumulation=True,
            exact_weight_grad=exact_weight_grad,
            backend=backend,
        )
        self.part = part or Part(PART)
        self.stock = StockNorm(hidden_size, eps, self.zero_centered_gamma, replaces, config)

    def __setstate__(self, state: dict[str, Any]) -> None:
        stock = StockNorm(state["normalized_shape"][-1], state["eps"], state["zero_centered_gamma"])
        super().__setstate__({"part": Part(PART), "stock": stock, **state})

    def forward(self, input: torch.Tensor) -> Any:
        self._require_patch()
        is_on_gpu = getattr(input, "is_cuda", False)
        if is_on_gpu and not self.part.is_trusted(partial(self._compare, input)):
            y = self.stock(input, self.weight)
            return (y, input) if self.returns_residual else y
        return self.part.run(RMSNorm.forward, self, input)

    def _compare(self, like: torch.Tensor, generator: torch.Generator) -> Pairs:
        shapes = {"x": (8, *self.normalized_shape), "the weight": self.normalized_shape}
        ours = partial(rms_norm, **self.settings_as_built())
        return compare_norms(ours, self.stock, shapes, like.device, self.weight.dtype, generator)

    def settings_as_built(self) -> dict[str, Any]:
        """For the check, which a later change of the user's must not fail."""
        settings = {"eps": self.stock.eps, "zero_centered_gamma": self.stock.zero_centered}
        return {**settings, "backend": self.backend}

    def _require_patch(self) -> None:
        if self.exact_weight_grad and torch.is_grad_enabled() and not finishes_exact_sums():
            raise RuntimeError(
                "exact_weight_grad is True but Megatron is not patched, so this weight would get "
                "a gradient of zero; expected pytriton_ops.integrations.megatron.patch() first"
            )

    def _flag_weight(self, flag: bool | None) -> None:
        super()._flag_weight(flag)
        if (weight := getattr(self, "weight", None)) is not None:
            weight.is_rmsnorm_weight = True  # for the optimizer's rmsnorm_weight_decay_mult


# That of torch's norm and of TE's, by which converters know it. Pickles use __qualname__.
MegatronRMSNorm.__name__ = "RMSNorm"


def _initial_device(config: TransformerConfig) -> torch.device:
    if config.use_cpu_initialization:
        return torch.device("cpu")
    if config.init_model_with_meta_device:
        return torch.device("meta")
    return torch.device("cuda", torch.cuda.current_device())
