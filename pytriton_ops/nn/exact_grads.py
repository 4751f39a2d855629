"""The exact sums of a model's norms, and the call that turns them into gradients.

A module takes part if its `exact_weight_grad` is true and its forward passes
`weight_grad_into=exact_sum_of(self)`.
"""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pytriton_ops.nn.exact_groups import Over, groups_of
from pytriton_ops.norm import subclasses
from pytriton_ops.norm.exact import digits
from pytriton_ops.norm.exact.exact_sum import ExactSum
from pytriton_ops.runtime import torch_private


class _ModuleSum(ExactSum):
    """Gives autograd zeros, because DDP and Megatron wait for a gradient of every parameter.

    So they reduce zeros, and the true gradient is added after they are done.
    """

    _weight_dtype = torch.float32

    def check(self, weight: Tensor) -> None:
        super().check(weight)
        if not torch.compiler.is_compiling():
            self._weight_dtype = weight.dtype  # under mixed precision, only the forward knows it

    def placeholder(self) -> Tensor:
        return torch.zeros(self._shape, dtype=self._weight_dtype, device=self.device)


def exact_sum_of(module: Any) -> ExactSum | None:
    """The module's accumulator, on its weight's device, or None if its switch is off.

    It is no buffer: DDP would overwrite one with rank 0's, and `to_empty` with garbage.
    """
    if not module.exact_weight_grad or module.weight is None:
        return None
    total = getattr(module, "_exact_sum", None)
    if total is None or total.device != module.weight.device:
        # A compiled backward cannot add to a tensor that its own forward made.
        is_traced = torch.compiler.is_compiling()
        total = (torch.compiler.disable(_follow_weight) if is_traced else _follow_weight)(module)
    return total


def _follow_weight(module: Any) -> ExactSum:
    old = getattr(module, "_exact_sum", None)
    new = _ModuleSum(module.weight.shape, device=module.weight.device)
    if old is not None and old.device.type != "meta":
        new.destination().copy_(old.destination())
    module._exact_sum = new
    return new


@torch.no_grad()
def finish_exact_weight_grads(
    model: nn.Module | Iterable[nn.Module], over: Over = None, *, scale: float | Tensor = 1.0
) -> None:
    """Gives every norm with `exact_weight_grad=True` its gradient, and resets its sum.

    Call it once per step on every rank: after the last backward and the trainer's own gradient
    reduction, and before unscaling, clipping and the optimizer. It sums over ranks and never
    averages, rounds once to fp32, multiplies by `scale`, and adds the result to `weight.main_grad`
    if there is one, else to `weight.grad`. A sharded weight gets its shard.

    Args:
        model: A module, or several, such as a rank's pipeline stages.
        over: The ranks that saw different rows: a process group, a `DeviceMesh`, or a list of
            those to sum over in turn. Where norms differ, a function of a norm's name and module
            that returns such a value. Each distinct group costs one all-reduce. It is required
            when there are several ranks; `[]` keeps the sums local.
        scale: What the trainer multiplies the other gradients by, such as 1 / ranks under DDP or
            FSDP2, which average. A number, or a tensor of one element.
    """
    _check_scale(scale)
    parts = _parts(model)
    norms = _exact_norms(parts)
    groups = [groups_of(over, name, norm) for norm, name in norms.items()]
    if not norms:
        return
    _reshard(parts)

    own_states = [_state_of(norm) for norm in norms]
    device = next((state.device for state in own_states if not state.is_cpu), own_states[0].device)
    states = _all_reduced([state.to(device) for state in own_states], groups)

    values = digits.rounded(torch.cat(states, 1))
    values *= scale.to(device).reshape(()) if isinstance(scale, Tensor) else scale
    for norm, value in zip(norms, values.split([state.shape[1] for state in states]), strict=True):
        _add_to_gradient(norm.weight, value.view(norm.weight.shape))
    torch_private.zero_each(own_states)


def _check_scale(scale: object) -> None:
    if not isinstance(scale, int | float | Tensor):
        raise TypeError(f"scale is {scale!r}; expected a number or a tensor")
    if isinstance(scale, Tensor) and scale.numel() != 1:
        raise ValueError(f"scale has shape {tuple(scale.shape)}; expected one element")


def _parts(model: nn.Module | Iterable[nn.Module]) -> list[nn.Module]:
    is_several = isinstance(model, Iterable) and not isinstance(model, nn.Module)
    parts: list[Any] = list(model) if is_several else [model]  # type: ignore[arg-type]
    for part in parts:
        if not isinstance(part, nn.Module):
            raise TypeError(f"model holds a {type(part).__name__}; expected a module or several")
    return parts


def _exact_norms(parts: list[nn.Module]) -> dict[Any, str]:
    """Each trained norm once, with its name. A wrapper that forwards attributes owns no weight."""
    return {
        module: name
        for part in parts
        for name, module in part.named_modules()
        if (weight := module._parameters.get("weight")) is not None
        and weight.requires_grad
        and getattr(module, "exact_weight_grad", False)
    }


def _state_of(norm: Any) -> Tensor:
    """Under CPU offload it stays where the weight was used, and not where that is kept."""
    total = getattr(norm, "_exact_sum", None)
    if total is None or total.device.type == "meta":
        total = _follow_weight(norm)
    return total.destination()


def _reshard(parts: list[nn.Module]) -> None:
    """While FSDP2 keeps a module gathered, `weight` is not the parameter that the optimizer has."""
    for part in parts:
        for module in part.modules():
            if hasattr(type(module), "_get_fsdp_state"):
                module.reshard()  # type: ignore[operator]


def _all_reduced(states: list[Tensor], groups: list[list["dist.ProcessGroup"]]) -> list[Tensor]:
    states = list(states)
    for group in dict.fromkeys(group for own in groups for group in own):
        members = [index for index, own in enumerate(groups) if group in own]
        joined = torch.cat([states[index] for index in members], 1)
        dist.all_reduce(joined, group=group)
        pieces = joined.split([states[index].shape[1] for index in members], 1)
        for index, piece in zip(members, pieces, strict=True):
            states[index] = piece
    return states


def _add_to_gradient(weight: Any, value: Tensor) -> None:
    if (main_grad := getattr(weight, "main_grad", None)) is not None:
        main_grad += _like(main_grad, value)
    elif weight.grad is not None:
        weight.grad += _like(weight.grad, value)
    else:
        dtype = getattr(weight, "grad_dtype", None) or weight.dtype
        weight.grad = _like(weight, value).to(dtype, copy=True)


def _like(target: Any, value: Tensor) -> Tensor:
    """The value on the target's device and, with no communication, in its placements."""
    if subclasses.has_dtensor(target):
        from torch.distributed.tensor import distribute_tensor

        value = distribute_tensor(value, target.device_mesh, target.placements, src_data_rank=None)
    return value.to(target.device)
