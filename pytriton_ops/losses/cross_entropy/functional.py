"""Each token's cross entropy over a vocabulary, which ranks may share out."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pytriton_ops.losses.cross_entropy import operators, skipping
from pytriton_ops.losses.cross_entropy.arguments import (
    as_asked,
    check_dimensions,
    numbers_of,
    options_of,
)
from pytriton_ops.losses.cross_entropy.autograd import LinearCrossEntropy
from pytriton_ops.losses.cross_entropy.problem import Merging
from pytriton_ops.losses.indices import check_indices
from pytriton_ops.runtime import watchers
from pytriton_ops.runtime.autocast import is_autocast_on
from pytriton_ops.runtime.backends import Backend
from pytriton_ops.runtime.checks import check_dtype, check_flag, check_integer, refuse_type
from pytriton_ops.runtime.dtensors import has_dtensor
from pytriton_ops.runtime.gradient_sink import (
    GradientSink,
    Into,
    check_into,
    pinned_buffer_of,
    refuse_into,
)
from pytriton_ops.runtime.groups import name_of

_LEAST_DEFAULT_BUDGET = 32 * 2**20


def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    z_coeff: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    group: "dist.ProcessGroup | None" = None,
    vocab_start: int | None = None,
    vocab_size: int | None = None,
    return_argmax: bool = False,
    return_entropy: bool = False,
    allow_unknown_labels: bool = False,
    check: bool = False,
    backend: Backend | None = None,
) -> Any:
    """Each token's loss, in float32 (float64 for float64 logits), shaped like `labels`.

        z    = logits * logit_scale, and then softcap * tanh(z / softcap)
        loss = logsumexp(z) - (1 - label_smoothing) * z[label] - label_smoothing * mean(z)
               + z_coeff * logsumexp(z)^2

    Each pass reads the logits once, and neither overwrites them. A label out of range makes that
    token's loss and gradient NaN.

    Args:
        logits: [..., classes], with the vocabulary last. They may be -inf. A DTensor gives
            DTensors, and its vocabulary is never gathered.
        labels: [...], int32 or int64. With a group they are global, and the same on each rank.
        ignore_index: A token with this label has a loss and a gradient of exactly zero.
        label_smoothing: From 0 to 1, as in `torch.nn.functional.cross_entropy`.
        z_coeff: The z loss's coefficient.
        logit_scale: Positive. For a temperature, pass its inverse.
        softcap: Positive, or None for no cap.
        group: The ranks that each hold a slice of the vocabulary. All get the same losses.
        vocab_start: The first class of this rank's slice; by default its rank times its width.
            Slices of unequal widths need this and `vocab_size`. Every rank raises an error
            if the slices overlap or leave a gap.
        vocab_size: The number of classes over all ranks. Later columns are padding: they are left
            out of the loss, and their gradient is zero.
        return_argmax: Return (losses, argmax), with each token's first most likely class. That is
            -1 where the logits hold NaN or +inf, or are all -inf.
        return_entropy: Also return, last, the differentiable entropy of each token's softmax(z).
            That of an ignored token is 0.
        allow_unknown_labels: As in Megatron-Core, a label out of range gets the loss of the most
            likely class, and the softmax as its gradient.
        check: Synchronise, and raise IndexError for a label out of range.
        backend: "cuda", "triton" or "torch"; by default the best that can run.
    """
    check_dimensions("logits", logits, "(..., classes)", 1)
    if has_dtensor(logits):
        from pytriton_ops.losses.cross_entropy import sharded

        return sharded.from_logits(
            cross_entropy,
            logits,
            labels,
            ignore_index=ignore_index,
            label_smoothing=label_smoothing,
            z_coeff=z_coeff,
            logit_scale=logit_scale,
            softcap=softcap,
            group=group,
            vocab_start=vocab_start,
            vocab_size=vocab_size,
            return_argmax=return_argmax,
            return_entropy=return_entropy,
            allow_unknown_labels=allow_unknown_labels,
            check=check,
            backend=backend,
        )
    options = options_of(
        logits.shape[-1], group, ignore_index, vocab_start, vocab_size, backend, return_entropy
    )
    numbers = numbers_of(label_smoothing, z_coeff, logit_scale, softcap, logits)
    if check:
        check_indices(labels, options.vocab_size, name="labels", ignore_index=ignore_index)
    settings = *numbers, options, return_argmax, Merging(name_of(group), allow_unknown_labels)
    losses, _, argmax, entropy = operators.forward(logits, labels, *settings)
    return as_asked((losses, argmax, entropy), return_argmax, return_entropy)


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    z_coeff: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    group: "dist.ProcessGroup | None" = None,
    vocab_start: int | None = None,
    vocab_size: int | None = None,
    return_argmax: bool = False,
    return_entropy: bool = False,
    allow_unknown_labels: bool = False,
    logits_dtype: torch.dtype | None = None,
    skip_ignored: bool = False,
    max_kept_bytes: int | None = None,
    weight_grad_into: Tensor | GradientSink | None = None,
    check: bool = False,
    backend: Backend | None = None,
) -> Any:
    """`cross_entropy(linear(hidden, weight, bias), labels, ...)`, within a budget of memory.

    It keeps as many logits as the budget allows, and the backward makes the others again, a slice
    of the vocabulary at a time. If all fit, it takes three matrix products, and at worst four.

    With a group, the gradient of `hidden` is this rank's share, as for any column-parallel layer.
    The caller sums it over the group. DTensors keep track of that themselves. With a DTensor for
    `weight` alone, each rank has its own batch, and the weight's gradient is averaged as in FSDP2.

    Args:
        hidden: [..., features]. With a group it is the same on each rank.
        weight: [classes, features], in the dtype of `hidden`, unless autocast casts both.
        bias: [classes], in that dtype too.
        logits_dtype: `torch.float32` leaves the logits of 16-bit inputs unrounded.
        skip_ignored: Leave ignored tokens out of the products, and give them an argmax of -1. It
            waits for the device once, so it skips nothing in a compiled or captured graph.
        max_kept_bytes: The budget; by default 4 bytes for each element of this rank's weight, and
            at least 32 MiB. Nothing is kept unless a gradient is wanted.
        weight_grad_into: A contiguous float32 tensor of the weight's shape, such as a `main_grad`.
            The backward adds the weight's gradient to it, unrounded, and leaves `weight.grad` be.

    The other arguments are those of `cross_entropy`.
    """
    check_dimensions("hidden", hidden, "(..., features)", 1)
    check_dimensions("weight", weight, "(classes, features)", 2, 2)
    if has_dtensor(hidden, weight, bias):
        from pytriton_ops.losses.cross_entropy import sharded

        return sharded.through_layer(
            linear_cross_entropy,
            hidden,
            weight,
            labels,
            bias=bias,
            logits_dtype=logits_dtype,
            skip_ignored=skip_ignored,
            max_kept_bytes=max_kept_bytes,
            weight_grad_into=weight_grad_into,
            ignore_index=ignore_index,
            label_smoothing=label_smoothing,
            z_coeff=z_coeff,
            logit_scale=logit_scale,
            softcap=softcap,
            group=group,
            vocab_start=vocab_start,
            vocab_size=vocab_size,
            return_argmax=return_argmax,
            return_entropy=return_entropy,
            allow_unknown_labels=allow_unknown_labels,
            check=check,
            backend=backend,
        )
    options = options_of(
        weight.shape[0], group, ignore_index, vocab_start, vocab_size, backend, return_entropy
    )
    numbers = numbers_of(label_smoothing, z_coeff, logit_scale, softcap, hidden)
    check_flag("skip_ignored", skip_ignored)
    if bias is not None:
        check_dimensions("bias", bias, "(classes,)", 1, 1)
    budget = _budget(max_kept_bytes, hidden, weight, bias)
    into = _checked_destination(weight_grad_into, weight)
    if check:
        check_indices(labels, options.vocab_size, name="labels", ignore_index=ignore_index)
    # The products cast the weight as they go, so that no copy of it is kept.
    if not _is_autocast(weight) and hidden.is_floating_point():
        check_dtype("weight has dtype", weight.dtype, [_as_autocast_would(hidden).dtype])
    hidden, bias = _as_autocast_would(hidden), bias if bias is None else _as_autocast_would(bias)

    merging = Merging(name_of(group), allow_unknown_labels)
    settings = *numbers, options, logits_dtype, return_argmax, merging, budget
    run = LinearCrossEntropy.apply if isinstance(into, GradientSink) else operators.linear_forward

    def of_tokens(hidden: Tensor, labels: Tensor) -> Any:
        losses, _, argmax, entropy, _ = run(hidden, weight, bias, into, labels, *settings)
        return losses, argmax if return_argmax else None, entropy if return_entropy else None

    if not skip_ignored:
        return as_asked(of_tokens(hidden, labels), return_argmax, return_entropy)
    if skipping.may_wait_for(labels):
        operators.linear_forward.check((hidden, weight, bias, None, labels, *settings))
    results = skipping.without_ignored(of_tokens, hidden, labels, ignore_index)
    return as_asked(results, return_argmax, return_entropy)


def _budget(given: int | None, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> int:
    if given is not None:
        check_integer("max_kept_bytes", given, 0, 2**63 - 1)
    is_trained = any(each is not None and each.requires_grad for each in (hidden, weight, bias))
    if not (is_trained and torch.is_grad_enabled()) or watchers.unsupported_transform():
        return 0
    if torch.jit.is_tracing():  # whose check traces again without gradients
        return 0
    usual = max(4 * weight.numel(), _LEAST_DEFAULT_BUDGET)
    return usual if given is None else given


def _checked_destination(into: Into, weight: Tensor) -> Into:
    if into is None:
        return None
    if not (isinstance(into, Tensor) or (isinstance(into, GradientSink) and not into.is_exact)):
        refuse_type("weight_grad_into", into, "a float32 tensor")
    refuse_into(into, watchers.unsupported_transform())
    check_into(into, weight)
    return pinned_buffer_of(into, weight) if isinstance(into, Tensor) else into


def _is_autocast(tensor: Tensor) -> bool:
    is_eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    return is_eligible and is_autocast_on(tensor.device)


def _as_autocast_would(tensor: Tensor) -> Tensor:
    is_cast = _is_autocast(tensor)
    return tensor.to(torch.get_autocast_dtype(tensor.device.type)) if is_cast else tensor
