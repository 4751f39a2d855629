"""Leaves ignored tokens out of the output layer's matrix products."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pytriton_ops.runtime import watchers
from pytriton_ops.runtime.plan import ceil_div

_ROW_MULTIPLE = 256  # so that batches share their prepared calls


def may_wait_for(labels: Tensor) -> bool:
    """Whether the host can read them, and no graph would keep what it read."""
    if watchers.is_recording() or watchers.unsupported_transform():
        return False
    is_readable = type(labels) is Tensor and not labels.is_meta
    return is_readable and not (labels.is_cuda and torch.cuda.is_current_stream_capturing())


def without_ignored(
    of_tokens: Callable[[Tensor, Tensor], Any], hidden: Tensor, labels: Tensor, ignore_index: int
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """`of_tokens` takes a hidden state and labels, and gives the losses, argmax and entropy.

    Ranks that share out the vocabulary have the same labels, and so keep the same rows.
    """
    rows = _rows_to_keep(labels, ignore_index) if may_wait_for(labels) else None
    if rows is None:
        losses, argmax, entropy = of_tokens(hidden, labels)
    else:
        matrix = hidden.reshape(labels.numel(), hidden.shape[-1])
        found = of_tokens(matrix.index_select(0, rows), labels.flatten()[rows])
        losses, argmax, entropy = (
            each if each is None else _spread(each, rows, labels) for each in found
        )
    if argmax is not None:
        argmax = argmax.masked_fill(labels == ignore_index, -1)
    return losses, argmax, entropy


def _rows_to_keep(labels: Tensor, ignore_index: int) -> Tensor | None:
    """The valid ones, and then ignored ones to round their number up. None stands for all."""
    is_ignored = (labels == ignore_index).flatten()
    if type(is_ignored) is not Tensor:  # a mode has made it fake
        return None
    valid = len(is_ignored) - int(is_ignored.sum())
    # Without a row, this rank would not join its group's collective.
    count = max(ceil_div(valid, _ROW_MULTIPLE) * _ROW_MULTIPLE, 1)
    return is_ignored.argsort(stable=True)[:count] if count < len(is_ignored) else None


def _spread(values: Tensor, rows: Tensor, labels: Tensor) -> Tensor:
    return values.new_zeros(labels.numel()).index_copy(0, rows, values).view(labels.shape)
