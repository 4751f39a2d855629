"""What `eager` does, in the two forms that tracers need.

`torch.compile` traces the autograd functions, derivatives included. `torch.export` and `make_fx`
record only the forward, so they get operators that have the same derivatives. In both, one node
takes all the outputs and returns copies; Inductor leaves out the copies that nothing can observe.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pytriton_ops.runtime import backward_pass
from pytriton_ops.runtime.floats import as_tensor
from pytriton_ops.runtime.live_tensors import RUNS_ON_EVERY_CALL, keep_by_reference, pin_address


def attach_loss(
    outputs: list[Tensor], loss: Tensor, scale: float | Tensor, as_operator: bool
) -> Sequence[Tensor]:
    if isinstance(scale, Tensor):
        pin_address(scale)
    else:
        scale = as_tensor(scale, loss)
    if as_operator:
        return _attach_loss(outputs, loss, scale)
    if not _needs_gradient(loss, *outputs):
        return _copies(outputs)
    return _AttachLoss.apply(loss, scale, *outputs)


def keep_in_graph(
    outputs: list[Tensor], tensors: list[Tensor], as_operator: bool
) -> Sequence[Tensor]:
    if as_operator:
        return _keep_in_graph(outputs, tensors)
    kept = [tensor for tensor in tensors if tensor.requires_grad]
    if not _needs_gradient(*kept, *outputs):
        return _copies(outputs)
    return _KeepInGraph.apply(len(kept), *kept, *outputs)


def _needs_gradient(*tensors: Tensor) -> bool:
    """If none does, the compiler calls `forward` itself, and drops `ctx` at some counts of them."""
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def _copies(outputs: Sequence[Tensor], *_: Any) -> list[Tensor]:
    return [output.clone() for output in outputs]


def _remember_loss(ctx: Any, loss: Tensor, scale: Tensor) -> None:
    # Not through save_for_backward, which would refuse the changes that both will see.
    ctx.scale, ctx.is_unsent = scale, _new_unsent_flag(loss.detach())
    ctx.shape, ctx.dtype = loss.shape, loss.dtype


def _loss_gradient(ctx: Any, grads: Sequence[Tensor]) -> Tensor:
    with torch.no_grad():
        scale = _take_scale(ctx.is_unsent, ctx.scale, list(grads))
    return scale.to(ctx.dtype).expand(ctx.shape)


class _AttachLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, scale: Tensor, *outputs: Tensor) -> tuple[Tensor, ...]:
        _remember_loss(ctx, loss, scale)
        return tuple(_copies(outputs))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return _loss_gradient(ctx, grads), None, *grads


class _KeepInGraph(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kept_count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.kept = tensors[:kept_count]
        return tuple(_copies(tensors[kept_count:]))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return None, *[torch.zeros_like(tensor) for tensor in ctx.kept], *grads


def _leave_frozen(ctx: Any, outputs: list[Tensor], results: list[Tensor]) -> None:
    """Only now is it known which outputs need a gradient. If none does, all carry one."""
    frozen = [new for old, new in zip(outputs, results, strict=True) if not old.requires_grad]
    if len(frozen) < len(results):
        ctx.mark_non_differentiable(*frozen)


def _set_up_attach(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    outputs, loss, scale = inputs
    _leave_frozen(ctx, outputs, output)
    _remember_loss(ctx, loss, scale)
    keep_by_reference(scale)


def _attach_backward(ctx: Any, grads: list[Tensor]) -> Any:
    return grads, _loss_gradient(ctx, grads), None


def _set_up_keep(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    outputs, tensors = inputs
    _leave_frozen(ctx, outputs, output)
    ctx.kept = [tensor.detach() if tensor.requires_grad else None for tensor in tensors]


def _keep_backward(ctx: Any, grads: list[Tensor]) -> Any:
    return grads, [None if tensor is None else torch.zeros_like(tensor) for tensor in ctx.kept]


def _true(loss: Tensor) -> Tensor:
    """An operator, so that the compiler keeps the flag in memory and does not fold it."""
    return loss.new_ones((), dtype=torch.bool)


def _scale_for_this_pass(is_unsent: Tensor, scale: Tensor, _grads: list[Tensor]) -> Tensor:
    """0 in a pass that wants every gradient, if an earlier one did too. Otherwise the scale.

    Taking the gradients keeps the compiler from moving this into the forward pass. The write is not
    declared, or the compiler would apply it to a copy; nothing else reads the flag.
    """
    if not backward_pass.wants_everything():
        return scale.reshape(()).clone()
    sent = scale.reshape(()).where(is_unsent, 0)
    is_unsent.data.fill_(False)
    return sent


def _define(
    name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any], *tags: torch.Tag
) -> Any:
    qualified = f"pytriton_ops::{name}"
    torch.library.define(qualified, schema, tags=[torch.Tag.pt2_compliant_tag, *tags])
    torch.library.impl(qualified, "default", run)
    torch.library.register_fake(qualified, fake)
    return getattr(torch.ops.pytriton_ops, name).default


def _define_flag_operators(new: str, take: str, flag: str) -> tuple[Any, Any]:
    new_flag = _define(new, "(Tensor loss) -> Tensor", _true, _true, RUNS_ON_EVERY_CALL)
    # Or the compiler would put it off to the backward pass, and make a new flag for each of those.
    torch.fx.node.has_side_effect(new_flag)
    return new_flag, _define(
        take,
        f"(Tensor {flag}, Tensor scale, Tensor[] grads) -> Tensor",
        _scale_for_this_pass,
        lambda _flag, scale, _grads: scale.new_empty(()),
        RUNS_ON_EVERY_CALL,
    )


_new_unsent_flag, _take_scale = _define_flag_operators("new_unsent_flag", "take_scale", "is_unsent")
_define_flag_operators("new_debt", "settle_debt", "is_owed")  # the names in stored programs

_attach_loss = _define(
    "attach_loss", "(Tensor[] outputs, Tensor loss, Tensor scale) -> Tensor[]", _copies, _copies
)
_keep_in_graph = _define(
    "keep_in_graph", "(Tensor[] outputs, Tensor[] tensors) -> Tensor[]", _copies, _copies
)
torch.library.register_autograd(_attach_loss, _attach_backward, setup_context=_set_up_attach)
torch.library.register_autograd(_keep_in_graph, _keep_backward, setup_context=_set_up_keep)
