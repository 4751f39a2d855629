"""Transformer Engine's fused balance loss, called through the C API of its shipped library.

Its kernels ship as machine code only, so they need a real GPU.
"""

import ctypes
from collections.abc import Callable
from contextlib import ExitStack

import torch

from peers.te_library import FLOAT_TYPES, handle_of, open_library


def moe_aux_loss_forward(
    probs: torch.Tensor,
    tokens_per_expert: torch.Tensor,
    total_num_tokens: int,
    num_experts: int,
    topk: int,
    coeff: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the loss, and the constants that the backward needs."""
    # TE reports errors as C++ exceptions, which would abort the process from here.
    if not probs.is_cuda or probs.dtype not in FLOAT_TYPES or probs.dim() != 2:
        raise ValueError(
            f"probs is {probs.dtype} {list(probs.shape)} on {probs.device}, "
            "expected a CUDA matrix of float32, float16 or bfloat16"
        )
    rows, columns = probs.shape
    if min(rows, columns, total_num_tokens, num_experts, topk) < 1 or columns % num_experts:
        raise ValueError(
            f"probs is {rows} x {columns}, with {total_num_tokens} tokens and top {topk} of "
            f"{num_experts}; expected positive sizes, and whole runs of experts in the columns"
        )
    loss, constants = probs.new_empty(()), probs.new_empty(2, dtype=torch.float32)
    _call(
        open_library().nvte_fused_moe_aux_loss_forward,
        *(probs.contiguous(), _checked_counts(tokens_per_expert, columns, probs.device)),
        *(total_num_tokens, num_experts, rows, columns, topk, ctypes.c_float(coeff)),
        *(loss, constants),
    )
    return loss, constants


def moe_aux_loss_backward(
    constants: torch.Tensor, tokens_per_expert: torch.Tensor, rows: int, loss_grad: torch.Tensor
) -> torch.Tensor:
    """Returns the gradient of the probabilities, in the dtype of `loss_grad`."""
    columns = len(tokens_per_expert)
    grad = loss_grad.new_empty(rows, columns)
    _call(
        open_library().nvte_fused_moe_aux_loss_backward,
        *(constants, _checked_counts(tokens_per_expert, columns, constants.device)),
        *(rows, columns, loss_grad, grad),
    )
    return grad


def _checked_counts(counts: torch.Tensor, columns: int, device: torch.device) -> torch.Tensor:
    dtypes = (torch.int32, torch.int64, torch.float32, torch.bfloat16)
    if counts.shape != (columns,) or counts.dtype not in dtypes or counts.device != device:
        raise ValueError(
            f"tokens_per_expert is {counts.dtype} {list(counts.shape)} on {counts.device}, "
            f"expected int32, int64, float32 or bfloat16 [{columns}] on {device}"
        )
    return counts.contiguous()


def _call(
    function: Callable[..., None], first: torch.Tensor, *rest: torch.Tensor | int | ctypes.c_float
) -> None:
    with torch.cuda.device(first.device), ExitStack() as cleanup:
        arguments = [
            handle_of(a, cleanup) if isinstance(a, torch.Tensor) else a for a in (first, *rest)
        ]
        function(*arguments, ctypes.c_void_p(torch.cuda.current_stream().cuda_stream))
