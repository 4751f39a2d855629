"""Runs the norm on the plain rows inside DTensors and jagged tensors. Rows are independent."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pytriton_ops.norm.problem import check_group_size
from pytriton_ops.runtime import torch_private
from pytriton_ops.runtime.dtensors import (
    check_same_mesh,
    has_dtensor,
    placed,
    shard_lengths,
    to_local,
)
from pytriton_ops.runtime.gradient_sink import Into, part_of
from pytriton_ops.runtime.problem import dense_strides

Normalize = Callable[[Tensor, Tensor | None, Tensor | None, Into], Any]  # the first four inputs


class Inputs(NamedTuple):
    x: Any
    second: Any  # the residual or the gate, or None
    weight: Any
    into: Into
    group_size: int | None
    second_name: str


def why_unsupported(x: Any, weight: Tensor | None, group_size: int | None = None) -> str | None:
    """Torch operators on the DTensors run then, and bring their own collectives."""
    if group_size is not None or not has_dtensor(x):
        return None
    leading_dims = _leading_dims(x, weight)
    if any(getattr(each, "dim", -1) >= leading_dims for each in x.placements):
        return "its kernels need whole rows, but x's placements shard a normalised dimension"
    return None


def rule_for(x: Tensor, second: Tensor | None, weight: Tensor | None) -> Any:
    """A function of a `Normalize` and the `Inputs`, or None if these tensors need no rule."""
    if has_dtensor(x, second, weight):
        return _on_shards
    return _on_jagged_values if x.layout == torch.jagged else None


def _leading_dims(x: Tensor, weight: Tensor | None) -> int:
    return max(0, x.dim() - (weight.dim() if isinstance(weight, Tensor) else 1))


def _on_jagged_values(normalize: Normalize, inputs: Inputs) -> Any:
    x, second, weight, into, _, second_name = inputs
    ragged_dim = torch_private.ragged_dim(x)
    if ragged_dim >= _leading_dims(x, weight):
        raise ValueError(f"x has shape {tuple(x.shape)}; expected rows of one length")
    if second is not None and getattr(second, "shape", None) != x.shape:
        raise ValueError(f"{second_name} is no jagged tensor of x's shape, {tuple(x.shape)}")

    def jagged(values: Tensor) -> Tensor:
        lengths = torch_private.known_sequence_lengths(x)
        return torch.nested.nested_tensor_from_jagged(
            values, x.offsets(), x.lengths(), ragged_dim, *lengths
        )

    return _each(
        jagged, normalize(x.values(), None if second is None else second.values(), weight, into)
    )


def _on_shards(normalize: Normalize, inputs: Inputs) -> Any:
    from torch.distributed.tensor import DTensor, Replicate

    x, second, weight, into, _, second_name = inputs
    check_same_mesh(x=x, **{second_name: second}, weight=weight)
    if second is not None and second.shape != x.shape:  # on every rank, whatever its shard
        raise ValueError(
            f"{second_name} has shape {tuple(second.shape)}; expected {tuple(x.shape)}"
        )

    # A pending sum must be finished first: the norm of a sum is not the sum of norms.
    placements: list[Any] = [Replicate() if each.is_partial() else each for each in x.placements]
    leading_dims, part = _leading_dims(x, weight), None
    splits_weight = [getattr(each, "dim", -1) >= leading_dims for each in placements]
    if any(splits_weight) and (part := _own_groups(inputs, splits_weight)) is None:
        pairs = zip(placements, splits_weight, strict=True)
        placements = [Replicate() if splits else each for each, splits in pairs]
    if second is not None:
        second = to_local(placed(second, placements))
    if weight is not None:
        if part is not None:
            into = part_of(into, weight, *part)
        weight = _local_weight(weight, placements, splits_weight, part)

    def distributed(local: Tensor) -> Tensor:
        # Shards may be uneven, so the global shape cannot be inferred.
        strides = dense_strides(x.shape) if local.is_contiguous() else x.stride()
        return DTensor.from_local(local, x.device_mesh, placements, shape=x.shape, stride=strides)

    return _each(distributed, normalize(to_local(placed(x, placements)), second, weight, into))


def _own_groups(inputs: Inputs, splits_weight: list[bool]) -> tuple[int, int] | None:
    """This rank's start and length along the first normalised dimension.

    None unless only that one is sharded, and every rank has one or more whole groups.
    """
    from torch.distributed.tensor import Shard

    x, weight, group_size = inputs.x, inputs.weight, inputs.group_size
    dim, mesh = _leading_dims(x, weight), x.device_mesh
    if weight is not None and weight.shape != x.shape[dim:]:
        return None  # the usual check then names the whole tensors' shapes
    check_group_size(group_size, math.prod(x.shape[dim:]))
    start, length, all_lengths = 0, x.shape[dim], [x.shape[dim]]
    for axis, placement in enumerate(x.placements):
        if splits_weight[axis]:
            if type(placement) is not Shard or placement.dim != dim:
                return None
            ranks, rank = mesh.size(axis), mesh.get_local_rank(axis)
            all_lengths = [each for whole in all_lengths for each in shard_lengths(whole, ranks)]
            lengths = shard_lengths(length, ranks)
            start, length = start + sum(lengths[:rank]), lengths[rank]
    columns = [each * math.prod(x.shape[dim + 1 :]) for each in all_lengths]
    return (start, length) if all(each and each % group_size == 0 for each in columns) else None


def _local_weight(
    weight: Any, placements: list[Any], splits_weight: list[bool], part: tuple[int, int] | None
) -> Tensor:
    """The weight for this rank's columns of an x with these placements."""
    from torch.distributed.tensor import Partial, Replicate, Shard

    whole: list[Any] = [Replicate()] * len(placements)
    summed: list[Any] = [Replicate() if each.is_replicate() else Partial() for each in placements]
    matching = [Shard(0) if splits else Replicate() for splits in splits_weight]
    if part is not None and list(weight.placements) == matching:
        pairs = zip(summed, splits_weight, strict=True)
        return weight.to_local(grad_placements=[Shard(0) if own else each for each, own in pairs])
    local = placed(weight, whole).to_local(grad_placements=summed)
    return local if part is None else local.narrow(0, *part)


def _each(function: Callable[[Tensor], Tensor], results: Any) -> Any:
    return tuple(map(function, results)) if isinstance(results, tuple) else function(results)
