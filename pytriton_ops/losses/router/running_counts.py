"""Decides whether a forward pass adds to the running counts, so that a microbatch adds once.

Reentrant checkpointing (Megatron's too) runs first without gradients and then with them: the
second pass adds. Non-reentrant checkpointing has gradients on in both: the first pass adds.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from pytriton_ops.runtime import backward_pass, torch_private


class RunningCounts(NamedTuple):
    counts: torch.Tensor
    lacks_this_batch: bool  # the loss uses `counts` plus this batch's
    update: bool  # and that sum is stored


def running_counts_for_this_pass(
    counts: torch.Tensor | None, grad_enabled: bool
) -> RunningCounts | None:
    if counts is None:
        return None
    is_first_pass = not in_non_reentrant_recompute()
    return RunningCounts(counts, is_first_pass, update=is_first_pass and grad_enabled)


def in_non_reentrant_recompute() -> bool:
    """Torch has no query for this, so it is told by names, and tests hold them to it."""
    if backward_pass.running_compiled_node() is not None:
        return True  # a checkpoint inside a compiled region
    return any("_recomputation_hook" in getattr(pack, "__qualname__", "") for pack in _pack_hooks())


def _pack_hooks() -> list[Callable[..., Any]]:
    """Of all open saved-tensor contexts: an inner checkpoint or an offload hides the recompute's.

    Torch shows only the innermost, so they are taken off its stack and put back.
    """
    stack = []
    while (hooks := torch_private.innermost_saved_tensor_hooks(True)) is not None:
        stack.append(hooks)
        torch_private.pop_saved_tensor_hooks()
    for hooks in reversed(stack):
        torch_private.push_saved_tensor_hooks(*hooks)
    return [pack for pack, _ in stack]
