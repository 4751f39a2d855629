"""Runs the norm on the plain rows inside DTensors and jagged tensors. Rows are independent."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pytriton_ops.runtime import torch_private
from pytriton_ops.runtime.problem import dense_strides

Normalize = Callable[[Tensor, Tensor | None, Tensor | None], Any]  # x, residual, weight


def has_dtensor(*tensors: Tensor | None) -> bool:
    # Importing DTensor takes most of a second, and none can exist before someone has.
    if "torch.distributed.tensor" not in sys.modules:
        return False
    from torch.distributed.tensor import DTensor

    return any(isinstance(tensor, DTensor) for tensor in tensors)


def obstacle(x: Any, weight: Tensor | None) -> str | None:
    """Plain operators on the DTensors serve then, and bring their own collectives."""
    if not has_dtensor(x):
        return None
    leading_dims = x.dim() - (weight.dim() if isinstance(weight, Tensor) else 1)
    if any(getattr(each, "dim", -1) >= max(leading_dims, 0) for each in x.placements):
        return "its kernels need whole rows, but x's placements shard a normalised dimension"
    return None


def rule_for(x: Tensor, residual: Tensor | None, weight: Tensor | None) -> Any:
    """A function of a `Normalize` and these tensors, or None if they need no rule."""
    if has_dtensor(x, residual, weight):
        return _on_shards
    return _on_jagged_values if x.layout == torch.jagged else None


def _on_jagged_values(normalize: Normalize, x: Any, residual: Any, weight: Tensor | None) -> Any:
    ragged_dim = next(dim for dim, size in enumerate(x.shape) if _is_ragged(size))
    if ragged_dim >= x.dim() - (weight.dim() if isinstance(weight, Tensor) else 1):
        raise ValueError(f"x has shape {tuple(x.shape)}; expected rows of one length")
    if residual is not None and getattr(residual, "shape", None) != x.shape:
        raise ValueError(f"residual is no jagged tensor of x's shape, {tuple(x.shape)}")

    def jagged(values: Tensor) -> Tensor:
        lengths = torch_private.known_sequence_lengths(x)
        return torch.nested.nested_tensor_from_jagged(
            values, x.offsets(), x.lengths(), ragged_dim, *lengths
        )

    return _each(
        jagged, normalize(x.values(), None if residual is None else residual.values(), weight)
    )


def _is_ragged(size: Any) -> bool:
    from torch.fx.experimental.symbolic_shapes import is_nested_int

    return is_nested_int(size)


def _on_shards(normalize: Normalize, x: Any, residual: Any, weight: Any) -> Any:
    from torch.distributed.tensor import DTensor, Partial, Replicate

    _check_same_mesh(x=x, residual=residual, weight=weight)
    if residual is not None and residual.shape != x.shape:  # on every rank, whatever its shard
        raise ValueError(f"residual has shape {tuple(residual.shape)}; expected {tuple(x.shape)}")

    # A pending sum must be finished first: the norm of a sum is not the sum of norms.
    placements: list[Any] = [Replicate() if each.is_partial() else each for each in x.placements]
    if residual is not None:
        residual = _local_rows(_placed(residual, placements))
    if weight is not None:
        summed = [Replicate() if each.is_replicate() else Partial() for each in placements]
        weight = _placed(weight, [Replicate()] * len(placements)).to_local(grad_placements=summed)

    def distributed(local: Tensor) -> Tensor:
        # Shards may be uneven, so the global shape cannot be inferred.
        strides = dense_strides(x.shape) if local.is_contiguous() else x.stride()
        return DTensor.from_local(local, x.device_mesh, placements, shape=x.shape, stride=strides)

    return _each(distributed, normalize(_local_rows(_placed(x, placements)), residual, weight))


def _each(function: Callable[[Tensor], Tensor], results: Any) -> Any:
    return tuple(map(function, results)) if isinstance(results, tuple) else function(results)


def _local_rows(tensor: Any) -> Tensor:
    return tensor.to_local() if torch.compiler.is_compiling() else _LocalRows.apply(tensor)


class _LocalRows(torch.autograd.Function):
    """`to_local`, which in torch 2.11 gives an uneven shard's gradient wrong global strides."""

    @staticmethod
    def forward(ctx: Any, tensor: Any) -> Tensor:
        ctx.whole = tensor.device_mesh, tensor.placements, tensor.shape
        return tensor.to_local().detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        from torch.distributed.tensor import DTensor

        mesh, placements, shape = ctx.whole
        return DTensor.from_local(
            gradient.contiguous(), mesh, placements, shape=shape, stride=dense_strides(shape)
        )


def _check_same_mesh(**tensors: Any) -> None:
    from torch.distributed.tensor import DTensor

    for name, tensor in tensors.items():
        if tensor is None:
            continue
        if not isinstance(tensor, DTensor):
            raise TypeError(f"{name} is a plain tensor; expected a DTensor, as another argument is")
        if tensor.device_mesh != tensors["x"].device_mesh:
            raise ValueError(
                f"{name} is on {tensor.device_mesh}; expected x's {tensors['x'].device_mesh}"
            )


def _placed(tensor: Any, placements: list[Any]) -> Any:
    # Even a redistribution that changes nothing would all-reduce a partial gradient.
    if list(tensor.placements) == placements:
        return tensor
    return tensor.redistribute(placements=placements)
