"""Stops an optimizer from stepping on a weight whose gradient is waiting somewhere else."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from pytriton_ops.runtime import backward_pass, torch_private
from pytriton_ops.runtime.problem import arithmetic_dtype

# An attribute of the weight, since torch cannot move a parameter that has weak references.
_MARK = "_gradient_elsewhere"


class _Elsewhere(NamedTuple):
    buffer: Tensor
    memory: int  # of the user's buffer, of which a compiled backward may have had a copy
    left_norm: Tensor | None  # of the `grad` that the backward pass left
    is_open: bool  # whether the pass's caller may yet put our zeros into `grad`


_watchers: WeakSet[Any] = WeakSet()


def ask_before_each_step(watcher: Any) -> None:
    """While it lives, its `check_step` is called with the weights of each optimizer that steps."""
    _install()
    _watchers.add(watcher)


def expect_hand_over(weight: Tensor, buffer: Tensor, memory: int) -> None:
    """Called in a backward pass that has added the weight's gradient to a buffer."""
    _install()
    is_open = not backward_pass.wants_everything()

    def mark() -> None:
        grad = weight.grad
        is_own = grad is not None and torch_private.storage_id(grad) != memory
        setattr(weight, _MARK, _Elsewhere(buffer, memory, _norm(grad) if is_own else None, is_open))

    backward_pass.when_finished(mark)


@cache
def _install() -> None:
    """The check follows an optimizer's own hooks, in which the gradient may be handed over."""
    check = torch_private.never_compiled(_before_step)

    def enrol(optimizer: Optimizer, *_: Any) -> None:
        torch_private.put_last_before_step(optimizer, __name__, check)

    register_optimizer_step_pre_hook(torch_private.never_compiled(enrol))


def _before_step(optimizer: Optimizer, arguments: Any, keywords: dict[str, Any]) -> Any:
    """A closure runs the backward pass inside the step, so the check then follows it."""
    if callable(closure := keywords.get("closure")):
        return arguments, {**keywords, "closure": _then_checking(closure, optimizer)}
    if len(arguments) > 1 and callable(arguments[1]):
        return (optimizer, _then_checking(arguments[1], optimizer), *arguments[2:]), keywords
    _check(optimizer)
    return None


def _then_checking(closure: Callable[[], Any], optimizer: Optimizer) -> Callable[[], Any]:
    def checked() -> Any:
        loss = closure()
        _check(optimizer)
        return loss

    return checked


def _check(optimizer: Optimizer) -> None:
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    for watcher in list(_watchers):
        watcher.check_step(weights)

    # Another library's optimizer may read the buffer itself, or call one of torch's.
    if not type(optimizer).step.__module__.startswith("torch.optim."):
        return
    marked = [weight for weight in weights if hasattr(weight, _MARK)]
    for weight in marked:
        if _is_missed(weight.grad, getattr(weight, _MARK)):
            raise RuntimeError(
                f"{type(optimizer).__name__} would step on a weight of shape "
                f"{tuple(weight.shape)} whose gradient went to weight_grad_into or main_grad, "
                "which it does not read; expected that to be put into weight.grad before the step"
            )
    for weight in marked:
        delattr(weight, _MARK)


def _is_missed(grad: Tensor | None, mark: _Elsewhere) -> bool:
    """It waits for the device only where autograd left a `grad`, or the user has set none."""
    if mark.buffer.is_cuda and torch.cuda.is_current_stream_capturing():
        return grad is None
    if grad is not None:
        is_the_buffer = torch_private.storage_id(grad) == mark.memory
        if is_the_buffer or (mark.left_norm is None and not mark.is_open):
            return False
        if _norm(grad).item() not in (0, mark.left_norm is not None and mark.left_norm.item()):
            return False
    return bool(mark.buffer.any())


def _norm(grad: Any) -> Tensor:
    local = torch_private.local_part(grad).detach()
    return torch.linalg.vector_norm(local, 1, dtype=arithmetic_dtype(local.dtype))
