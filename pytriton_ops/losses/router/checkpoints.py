"""Finds the activation checkpoints that a call is in.

Torch has no query for this, so they are told by names, and tests hold them to it. Megatron's and
TE's checkpoints follow torch's names. Each has a dict, its *notes*, which lives as long as it does
and is the same in its first pass and in its recomputes.
"""

import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch.autograd.function import BackwardCFunction

from pytriton_ops.runtime import torch_private

Notes = dict[str, Any]
_Hook = Callable[..., Any]


class Recompute(NamedTuple):
    notes: Notes
    run: object  # differs each time that the checkpoint is recomputed


class Checkpoints(NamedTuple):
    recompute: Recompute | None  # the one that is running
    first_passes: list[Notes]  # of those that will recompute this call
    hides_gradients: bool  # a reentrant first pass has turned them off, and will have a backward


def open_checkpoints() -> Checkpoints:
    reentrant = list(_reentrant_first_passes())
    first_passes, recompute = list(reentrant), None
    for pack in _pack_hooks():
        if _belongs_to("_recomputation_hook", pack):
            recompute = Recompute(_notes_behind(pack), weakref.ref(pack))
            break
        if _belongs_to("_checkpoint_hook", pack):
            first_passes.append(_notes_behind(pack))
    if recompute is None and isinstance(node := torch_private.current_node(), BackwardCFunction):
        recompute = Recompute(vars(node), torch_private.current_pass_id())
    return Checkpoints(recompute, first_passes, bool(reentrant))


def in_non_reentrant_recompute() -> bool:
    return any(_belongs_to("_recomputation_hook", pack) for pack in _pack_hooks())


def _reentrant_first_passes() -> Iterator[Notes]:
    """Such a pass is an autograd function's forward, and only its own frame holds its node."""
    frame = inspect.currentframe()
    while frame is not None:
        code = frame.f_code
        if code.co_name == "forward" and code.co_varnames[:1] == ("ctx",):
            node = frame.f_locals["ctx"]
            if type(node).__name__.endswith("CheckpointFunctionBackward") and node.next_functions:
                yield vars(node)
        frame = frame.f_back


def _pack_hooks() -> list[_Hook]:
    """Of all open saved-tensor contexts, from the innermost.

    Torch shows only that one, so they are taken off its stack and put back.
    """
    stack = []
    while (hooks := torch_private.innermost_saved_tensor_hooks(True)) is not None:
        stack.append(hooks)
        torch_private.pop_saved_tensor_hooks()
    for hooks in reversed(stack):
        torch_private.push_saved_tensor_hooks(*hooks)
    return [pack for pack, _ in stack]


def _belongs_to(context: str, pack: _Hook) -> bool:
    return getattr(pack, "__qualname__", "").startswith(f"{context}.")


def _notes_behind(pack: _Hook) -> Notes:
    """Both hooks of a non-reentrant checkpoint close over its record, which torch calls a frame."""
    pack = inspect.unwrap(pack)
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__ or (), strict=True))
    if "frame" in cells:
        return vars(cells["frame"].cell_contents)
    return vars(cells["target_frame_ref"].cell_contents())
