"""The call that turns the exact sums of a model's norms into gradients."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pytriton_ops.nn.exact_groups import Over, groups_of
from pytriton_ops.nn.module_sum import exact_sum_of
from pytriton_ops.norm.exact import digits
from pytriton_ops.runtime import torch_private
from pytriton_ops.runtime.dtensors import has_dtensor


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

    # Under CPU offload a sum stays where its weight was used, and not where that is kept.
    sums: list[Any] = [exact_sum_of(norm, moves=False) for norm in norms]
    for total in sums:
        total.check_grad_was_kept(may_be_reduced=True)
    own_states = [total.destination() for total in sums]
    device = next((state.device for state in own_states if not state.is_cpu), own_states[0].device)
    states = _all_reduced([state.to(device) for state in own_states], groups)

    values = digits.rounded(torch.cat(states, 1))
    values *= scale.to(device).reshape(()) if isinstance(scale, Tensor) else scale
    for norm, value in zip(norms, values.split([state.shape[1] for state in states]), strict=True):
        _add_to_gradient(norm.weight, value.view(norm.weight.shape))
    torch_private.zero_each(own_states)
    for total in sums:
        total.note_finished()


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
        if isinstance(weight := module._parameters.get("weight"), nn.Parameter)
        and weight.requires_grad
        and getattr(module, "exact_weight_grad", False)
    }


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
    if has_dtensor(target):
        from torch.distributed.tensor import distribute_tensor

        value = distribute_tensor(value, target.device_mesh, target.placements, src_data_rank=None)
    return value.to(target.device)
