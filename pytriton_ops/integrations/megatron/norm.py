"""The builder for Megatron's norm slots."""

from typing import Any

import torch
from megatron.core.transformer.transformer_config import TransformerConfig

from pytriton_ops.integrations.megatron.patching import is_patched
from pytriton_ops.nn.rms_norm import RMSNorm
from pytriton_ops.runtime.backends import Backend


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
            returns_residual=has_residual and config.fused_residual_rmsnorm,
            extra_state=extra_state,
            fuse_wgrad_accumulation=True,
            exact_weight_grad=exact_weight_grad,
            backend=backend,
        )

    def forward(self, input: torch.Tensor) -> Any:
        self._require_patch()
        return super().forward(input)

    def _require_patch(self) -> None:
        if self.exact_weight_grad and torch.is_grad_enabled() and not is_patched():
            raise RuntimeError(
                "exact_weight_grad is True but Megatron is not patched, so this weight would get "
                "a gradient of zero; expected pytriton_ops.integrations.megatron.patch() first"
            )

    def _flag_weight(self, flag: bool | None) -> None:
        super()._flag_weight(flag)
        if (weight := getattr(self, "weight", None)) is not None:
            weight.is_rmsnorm_weight = True  # for the optimizer's rmsnorm_weight_decay_mult


def _initial_device(config: TransformerConfig) -> torch.device:
    if config.use_cpu_initialization:
        return torch.device("cpu")
    if config.init_model_with_meta_device:
        return torch.device("meta")
    return torch.device("cuda", torch.cuda.current_device())
