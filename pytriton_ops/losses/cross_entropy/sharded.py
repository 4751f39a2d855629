"""Runs both forms of the cross entropy on the local tensors inside DTensors.

At most one axis of the mesh shares out the vocabulary, and its ranks become the `group`. Tokens are
independent, so any other axis may share those out.
"""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from pytriton_ops.runtime.checks import check_integer, check_is_tensor
from pytriton_ops.runtime.dtensors import (
    check_same_mesh,
    from_local,
    placed,
    shard_lengths,
    to_local,
)


def from_logits(loss: Callable[..., Any], logits: Any, labels: Any, **options: Any) -> Any:
    mesh, last = logits.device_mesh, logits.dim() - 1
    placements = [Replicate() if each.is_partial() else each for each in logits.placements]
    axes = [i for i, each in enumerate(placements) if _dim(each) == last and mesh.size(i) > 1]
    if len(axes) > 1 or any(type(placements[axis]) is not Shard for axis in axes):
        raise ValueError(
            f"logits has placements {tuple(logits.placements)}; expected Shard({last}) on at most "
            "one dimension of the mesh, so flatten those that share out the vocabulary"
        )
    options = _with_vocabulary(options, mesh, axes[0] if axes else None, logits.shape[-1])
    tokens = _token_placements(logits)
    labels = _own_labels(labels, tokens, logits=logits)
    results = loss(to_local(placed(logits, placements)), labels, **options)
    return _distributed(results, logits, tokens)


def through_layer(
    loss: Callable[..., Any], hidden: Any, weight: Any, labels: Any, **options: Any
) -> Any:
    """Along an axis that only the weight has, each rank has its own batch, as under FSDP2.

    The weight is gathered there, and its gradient averaged. That is also right if the batches are
    the same, which a plain tensor does not say.
    """
    if not isinstance(weight, DTensor):
        raise TypeError("weight is a plain tensor; expected a DTensor, as another argument is")
    mesh = weight.device_mesh
    shared = _axes_in(mesh, hidden) if isinstance(hidden, DTensor) else []
    tokens = _token_placements(hidden) if shared else []
    vocabulary = _vocabulary_axis(hidden, weight, dict(zip(shared, tokens, strict=True)))
    options = _with_vocabulary(options, mesh, vocabulary, weight.shape[0])

    weight_at: list[Any] = [Replicate()] * mesh.ndim
    weight_grad_at: list[Any] = [Partial("avg")] * mesh.ndim
    hidden_at, hidden_grad_at = list(tokens), list(tokens)
    for own, axis in enumerate(shared):
        if axis == vocabulary:
            weight_at[axis] = weight_grad_at[axis] = Shard(0)
            hidden_at[own], hidden_grad_at[own] = Replicate(), Partial()
        else:
            weight_grad_at[axis] = Replicate() if tokens[own].is_replicate() else Partial()
    if options["weight_grad_into"] is not None and weight_grad_at != list(weight.placements):
        raise ValueError(
            "weight_grad_into is given, but the ranks must first sum this weight's gradient; "
            "expected None"
        )

    if (bias := options["bias"]) is not None:
        check_same_mesh(weight=weight, bias=bias)
        if bias.shape != weight.shape[:1]:  # on every rank, whatever its shard
            raise ValueError(f"bias has shape {tuple(bias.shape)}; expected ({len(weight)},)")
        options = {**options, "bias": to_local(placed(bias, weight_at), weight_grad_at)}
    if not shared:
        return loss(hidden, to_local(placed(weight, weight_at), weight_grad_at), labels, **options)
    labels = _own_labels(labels, hidden_at, hidden=hidden)
    own_hidden = to_local(placed(hidden, hidden_at), hidden_grad_at)
    own_weight = to_local(placed(weight, weight_at), weight_grad_at)
    return _distributed(loss(own_hidden, own_weight, labels, **options), hidden, hidden_at)


def _dim(placement: Any) -> int | None:
    return None if placement.is_replicate() or placement.is_partial() else placement.dim


def _token_placements(by_token: Any) -> list[Any]:
    """Those that shard a leading dimension, with `Replicate` for the rest."""
    last = by_token.dim() - 1
    return [Replicate() if _dim(each) in (None, last) else each for each in by_token.placements]


def _axes_in(mesh: Any, hidden: Any) -> list[int]:
    """Where each axis of the hidden state's mesh lies in the weight's."""
    own = hidden.device_mesh
    if own == mesh:
        return list(range(mesh.ndim))
    groups = [mesh.get_group(axis).group_name for axis in range(mesh.ndim)]
    wanted = [own.get_group(axis).group_name for axis in range(own.ndim)]
    if any(name not in groups for name in wanted):
        raise ValueError(f"hidden is on {own}; expected weight's {mesh}, or a slice of that")
    return [groups.index(name) for name in wanted]


def _vocabulary_axis(hidden: Any, weight: Any, tokens: dict[int, Any]) -> int | None:
    """The axis along which the weight's rows stay where they are."""
    mesh, at = weight.device_mesh, weight.placements
    axes = [axis for axis in tokens if type(at[axis]) is Shard and at[axis].dim == 0]
    if free := [axis for axis in axes if tokens[axis].is_replicate()]:
        return free[-1]
    if not axes:
        return None
    # It shares out the tokens too, so one of the two must be gathered: the one with fewer rows.
    others = [mesh.size(i) for i in tokens if i != axes[-1] and not tokens[i].is_replicate()]
    return axes[-1] if math.prod(hidden.shape[:-1]) < weight.shape[0] * math.prod(others) else None


def _with_vocabulary(
    options: dict[str, Any], mesh: Any, axis: int | None, width: int
) -> dict[str, Any]:
    for name in ("group", "vocab_start"):
        if options[name] is not None:
            raise ValueError(f"{name} is given with a DTensor, which has its own; expected None")
    if axis is None:
        return options
    size = width if options["vocab_size"] is None else options["vocab_size"]
    check_integer("vocab_size", size, 1, width)
    start = sum(shard_lengths(width, mesh.size(axis))[: mesh.get_local_rank(axis)])
    return {**options, "group": mesh.get_group(axis), "vocab_start": start, "vocab_size": size}


def _own_labels(labels: Any, placements: list[Any], **by_token: Any) -> Tensor:
    """Plain labels are those of all tokens, on every rank."""
    (tensor,) = by_token.values()
    check_is_tensor("labels", labels)
    if labels.shape != tensor.shape[:-1]:
        raise ValueError(
            f"labels has shape {tuple(labels.shape)}; expected {tuple(tensor.shape[:-1])}, "
            "that of all ranks' tokens"
        )
    if not isinstance(labels, DTensor):
        labels = DTensor.from_local(labels, tensor.device_mesh, [Replicate()] * len(placements))
    check_same_mesh(**by_token, labels=labels)
    return placed(labels, placements).to_local()


def _distributed(results: Any, by_token: Any, placements: list[Any]) -> Any:
    """With the tokens placed as they were given."""

    def whole(local: Tensor) -> Tensor:
        found = from_local(local, by_token.device_mesh, placements, by_token.shape[:-1])
        return placed(found, _token_placements(by_token))

    return tuple(whole(each) for each in results) if isinstance(results, tuple) else whole(results)
