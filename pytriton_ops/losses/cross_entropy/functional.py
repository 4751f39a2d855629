"""Each token's cross entropy over a vocabulary, which ranks may share out."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pytriton_ops.losses.cross_entropy import autograd
from pytriton_ops.losses.cross_entropy.problem import Merging, Options
from pytriton_ops.losses.indices import check_indices
from pytriton_ops.runtime import watchers
from pytriton_ops.runtime.autocast import is_autocast_on
from pytriton_ops.runtime.backends import Backend
from pytriton_ops.runtime.checks import check_integer, check_is_local, refuse_type
from pytriton_ops.runtime.dtensors import has_dtensor
from pytriton_ops.runtime.floats import Float, checked_float
from pytriton_ops.runtime.gradient_sink import (
    GradientSink,
    Into,
    check_into,
    pinned_buffer_of,
    refuse_into,
)
from pytriton_ops.runtime.groups import check_group, name_of


def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    z_coeff: float = 0.0,
    group: "dist.ProcessGroup | None" = None,
    vocab_start: int | None = None,
    vocab_size: int | None = None,
    return_argmax: bool = False,
    allow_unknown_labels: bool = False,
    check: bool = False,
    backend: Backend | None = None,
) -> Any:
    """Each token's loss, in float32 (float64 for float64 logits), shaped like `labels`.

        loss = logsumexp(x) - (1 - label_smoothing) * x[label] - label_smoothing * mean(x)
               + z_coeff * logsumexp(x)^2

    Each pass reads the logits once, and neither overwrites them. A label out of range makes that
    token's loss and gradient NaN.

    Args:
        logits: [..., classes], with the vocabulary last. They may be -inf. A DTensor gives
            DTensors, and its vocabulary is never gathered.
        labels: [...], int32 or int64. With a group they are global, and the same on each rank.
        ignore_index: A token with this label has a loss and a gradient of exactly zero.
        label_smoothing: From 0 to 1, as in `torch.nn.functional.cross_entropy`.
        z_coeff: The z loss's coefficient.
        group: The ranks that each hold a slice of the vocabulary. All get the same losses.
        vocab_start: The first class of this rank's slice; by default its rank times its width.
            Slices of unequal widths need this and `vocab_size`. Every rank raises an error
            if the slices overlap or leave a gap.
        vocab_size: The number of classes over all ranks. Later columns are padding: they are left
            out of the loss, and their gradient is zero.
        return_argmax: Return (losses, argmax), with each token's first most likely class. That is
            -1 where the logits hold NaN or +inf, or are all -inf.
        allow_unknown_labels: As in Megatron-Core, a label out of range gets the loss of the most
            likely class, and the softmax as its gradient.
        check: Synchronise, and raise IndexError for a label out of range.
        backend: "cuda", "triton" or "torch"; by default the best that can run.
    """
    _check_dimensions("logits", logits, "(..., classes)", 1)
    if has_dtensor(logits):
        from pytriton_ops.losses.cross_entropy import sharded

        return sharded.from_logits(
            cross_entropy,
            logits,
            labels,
            ignore_index=ignore_index,
            label_smoothing=label_smoothing,
            z_coeff=z_coeff,
            group=group,
            vocab_start=vocab_start,
            vocab_size=vocab_size,
            return_argmax=return_argmax,
            allow_unknown_labels=allow_unknown_labels,
            check=check,
            backend=backend,
        )
    options = _options(logits.shape[-1], group, ignore_index, vocab_start, vocab_size, backend)
    if check:
        check_indices(labels, options.vocab_size, name="labels", ignore_index=ignore_index)
    numbers = _coefficients(label_smoothing, z_coeff, logits)
    merging = Merging(name_of(group), allow_unknown_labels)
    losses, _, argmax = autograd.forward(logits, labels, *numbers, options, return_argmax, merging)
    return (losses, argmax) if return_argmax else losses


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    z_coeff: float = 0.0,
    group: "dist.ProcessGroup | None" = None,
    vocab_start: int | None = None,
    vocab_size: int | None = None,
    return_argmax: bool = False,
    allow_unknown_labels: bool = False,
    weight_grad_into: Tensor | GradientSink | None = None,
    check: bool = False,
    backend: Backend | None = None,
) -> Any:
    """`cross_entropy(linear(hidden, weight), labels, ...)`, with logits that are never whole.

    It holds one slice of the vocabulary at a time, and the backward computes each slice again. So
    it saves most of the logits' memory, and costs four matrix products where that takes three.

    With a group, the gradient of `hidden` is this rank's share, as for any column-parallel layer.
    The caller sums it over the group. DTensors keep track of that themselves. With a DTensor for
    `weight` alone, each rank has its own batch, and the weight's gradient is averaged as in FSDP2.

    Args:
        hidden: [..., features]. With a group it is the same on each rank.
        weight: [classes, features], in the dtype of `hidden`, unless autocast casts both.
        weight_grad_into: A contiguous float32 tensor of the weight's shape, such as a `main_grad`.
            The backward adds the weight's gradient to it, unrounded, and leaves `weight.grad` be.

    The other arguments are those of `cross_entropy`.
    """
    _check_dimensions("hidden", hidden, "(..., features)", 1)
    _check_dimensions("weight", weight, "(classes, features)", 2, 2)
    if has_dtensor(hidden, weight):
        from pytriton_ops.losses.cross_entropy import sharded

        return sharded.through_layer(
            linear_cross_entropy,
            hidden,
            weight,
            labels,
            weight_grad_into=weight_grad_into,
            ignore_index=ignore_index,
            label_smoothing=label_smoothing,
            z_coeff=z_coeff,
            group=group,
            vocab_start=vocab_start,
            vocab_size=vocab_size,
            return_argmax=return_argmax,
            allow_unknown_labels=allow_unknown_labels,
            check=check,
            backend=backend,
        )
    options = _options(weight.shape[0], group, ignore_index, vocab_start, vocab_size, backend)
    if check:
        check_indices(labels, options.vocab_size, name="labels", ignore_index=ignore_index)
    into = _checked_destination(weight_grad_into, weight)
    hidden, weight = _as_autocast_would(hidden), _as_autocast_would(weight)
    numbers = _coefficients(label_smoothing, z_coeff, hidden)
    is_sink = isinstance(into, GradientSink)
    run = autograd.LinearCrossEntropy.apply if is_sink else autograd.linear_forward
    merging = Merging(name_of(group), allow_unknown_labels)
    losses, _, argmax = run(hidden, weight, into, labels, *numbers, options, return_argmax, merging)
    return (losses, argmax) if return_argmax else losses


def _check_dimensions(name: str, tensor: Tensor, form: str, least: int, most: int = 64) -> None:
    if not has_dtensor(tensor):
        check_is_local(name, tensor)
    if not least <= tensor.dim() <= most:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; expected {form}")


def _options(
    width: int,
    group: "dist.ProcessGroup | None",
    ignore_index: int,
    vocab_start: int | None,
    vocab_size: int | None,
    backend: Backend | None,
) -> Options:
    check_group("group", group)
    check_integer("ignore_index", ignore_index, -(2**63), 2**63 - 1)
    rank, ranks = (0, 1) if group is None else (group.rank(), group.size())
    if ranks > 1 and watchers.unsupported_transform():
        raise RuntimeError(
            "group is given under a torch.func transform or forward-mode AD, which cannot follow "
            "its collective; expected group=None"
        )
    if ranks > 1:  # the collective checks the widths, so that no rank is left waiting in it
        if vocab_start is not None and vocab_size is None:
            raise ValueError("vocab_start is given but vocab_size is None; expected both")
        start = rank * width if vocab_start is None else vocab_start
        size = max(ranks * width, 1) if vocab_size is None else vocab_size
        return Options(ignore_index, start, size, backend)
    if vocab_start not in (None, 0):
        raise ValueError(f"vocab_start is {vocab_start}; expected 0, since there is no other rank")
    if width == 0:
        raise ValueError("the vocabulary has 0 classes; expected at least 1")
    if vocab_size is None:
        vocab_size = width
    check_integer("vocab_size", vocab_size, 1, width)
    return Options(ignore_index, 0, vocab_size, backend)


def _coefficients(smoothing: float, z_coeff: float, like: Tensor) -> tuple[Float, Float]:
    return (
        checked_float("label_smoothing", smoothing, like, 0, 1),
        checked_float("z_coeff", z_coeff, like),
    )


def _checked_destination(into: Into, weight: Tensor) -> Into:
    if into is None:
        return None
    if not (isinstance(into, Tensor) or (isinstance(into, GradientSink) and not into.is_exact)):
        refuse_type("weight_grad_into", into, "a float32 tensor")
    refuse_into(into, watchers.unsupported_transform())
    check_into(into, weight)
    return pinned_buffer_of(into, weight) if isinstance(into, Tensor) else into


def _as_autocast_would(tensor: Tensor) -> Tensor:
    if not is_autocast_on(tensor.device):
        return tensor
    is_eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(torch.get_autocast_dtype(tensor.device.type)) if is_eligible else tensor
