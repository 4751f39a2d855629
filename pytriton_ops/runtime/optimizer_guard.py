"""Stops an optimizer from stepping on a weight whose gradient is waiting somewhere else."""

from collections.abc import Callable
from functools import cache
from typing import Any
from weakref import WeakSet

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from pytriton_ops.runtime import backward_pass, torch_private

# Marks on the tensors themselves, since torch cannot move a parameter that has weak references.
_DESTINATION = "_gradient_waits_at"  # on a weight: the buffer's `storage_id`
_INCOMPLETE = "_lacks_a_gradient_at"  # on its grad: the version that the backward pass left

_watchers: WeakSet[Any] = WeakSet()


def ask_before_each_step(watcher: Any) -> None:
    """While it lives, its `check_step` is called with the weights of each optimizer that steps."""
    _install()
    _watchers.add(watcher)


def expect_hand_over(weight: Tensor, memory: int) -> None:
    """Called in a backward pass that has added the weight's gradient to a buffer."""
    _install()
    setattr(weight, _DESTINATION, memory)

    def mark_what_autograd_left() -> None:
        if (grad := weight.grad) is not None:
            setattr(grad, _INCOMPLETE, grad._version)

    backward_pass.when_finished(mark_what_autograd_left)


@cache
def _install() -> None:
    register_optimizer_step_pre_hook(torch_private.never_compiled(_before_step))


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

    # Another library's optimizer may read the buffer itself.
    reads_only_grad = type(optimizer).step.__module__.startswith("torch.optim.")
    marked = [weight for weight in weights if hasattr(weight, _DESTINATION)]
    for weight in marked:
        if reads_only_grad and not _was_handed_over(weight):
            raise RuntimeError(
                f"{type(optimizer).__name__} would step on a weight of shape "
                f"{tuple(weight.shape)} whose gradient went to weight_grad_into or main_grad, "
                "which it does not read; expected that to be put into weight.grad before the step"
            )
    for weight in marked:
        delattr(weight, _DESTINATION)


def _was_handed_over(weight: Tensor) -> bool:
    if (grad := weight.grad) is None:
        return False
    is_the_buffer = torch_private.storage_id(grad) == getattr(weight, _DESTINATION)
    return is_the_buffer or getattr(grad, _INCOMPLETE, None) != grad._version
