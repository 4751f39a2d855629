"""Finishes the exact weight gradients as a step of Megatron's `finalize_model_grads`.

Megatron reduces zeros for these weights. The sums are added once its reductions over data- and
tensor-parallel ranks are done, and before it divides every gradient by the token count.
"""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallel
from megatron.core.transformer.transformer_config import TransformerConfig
from megatron.core.utils import get_tensor_model_parallel_group_if_none
from torch import nn

from pytriton_ops.nn.exact_grads import finish_exact_weight_grads
from pytriton_ops.nn.rms_norm import RMSNorm


def reduce_and_finish(
    reduce_over_tp: Callable[..., None],
    model: list[Any],
    config: TransformerConfig,
    tp_group: dist.ProcessGroup | None = None,
    *more: Any,
    **named: Any,
) -> None:
    reduce_over_tp(model, config, tp_group, *more, **named)
    _finish(model, config, tp_group)


def _finish(
    chunks: list[Any], config: TransformerConfig, tp_group: dist.ProcessGroup | None
) -> None:
    groups: dict[nn.Module, list[dist.ProcessGroup]] = {}
    by_divisor: dict[int, list[nn.Module]] = {}
    for chunk in chunks:
        for name, norm in chunk.named_modules():
            if not (isinstance(norm, RMSNorm) and norm.exact_weight_grad):
                continue
            if not isinstance(chunk, DistributedDataParallel):
                raise TypeError(
                    f"{name} has exact_weight_grad=True, but the model is wrapped in "
                    f"{type(chunk).__name__}; expected Megatron's DistributedDataParallel"
                )
            tp_group = get_tensor_model_parallel_group_if_none(tp_group)
            groups[norm] = [chunk.dp_cp_group]
            divisor = 1 if config.calculate_per_token_loss else chunk.dp_cp_group.size()
            if getattr(norm.weight, "average_gradients_across_tp_domain", False):
                groups[norm].append(tp_group)
                divisor *= tp_group.size()
            elif _is_summed_over_tp(name, norm.weight, config):
                groups[norm].append(tp_group)
            by_divisor.setdefault(divisor, []).append(norm)
    for divisor, norms in by_divisor.items():
        finish_exact_weight_grads(norms, lambda _, norm: groups[norm], scale=1 / divisor)


def _is_summed_over_tp(name: str, weight: Any, config: TransformerConfig) -> bool:
    """Megatron's rule: the ranks saw different tokens, or different heads."""
    return (
        (config.sequence_parallel and getattr(weight, "sequence_parallel", False))
        or (config.qk_layernorm and ("q_layernorm" in name or "k_layernorm" in name))
        or getattr(weight, "sum_gradients_across_tp_domain", False)
    )
