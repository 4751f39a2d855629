"""Turns the keywords that both public functions share into an operator's arguments, and back."""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from pytriton_ops.losses.cross_entropy.problem import OFF, Options
from pytriton_ops.runtime import watchers
from pytriton_ops.runtime.backends import Backend
from pytriton_ops.runtime.checks import check_integer, check_is_local, check_number
from pytriton_ops.runtime.dtensors import has_dtensor
from pytriton_ops.runtime.floats import Float, checked_float
from pytriton_ops.runtime.groups import check_group


def check_dimensions(name: str, tensor: Tensor, form: str, least: int, most: int = 64) -> None:
    if not has_dtensor(tensor):
        check_is_local(name, tensor)
    if not least <= tensor.dim() <= most:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; expected {form}")


def options_of(
    width: int,
    group: "dist.ProcessGroup | None",
    ignore_index: int,
    vocab_start: int | None,
    vocab_size: int | None,
    backend: Backend | None,
    return_entropy: bool,
) -> Options:
    check_group("group", group)
    width = int(width) if isinstance(width, Tensor) else width  # as `torch.jit.trace` gives it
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
        return Options(ignore_index, start, size, backend, return_entropy)
    if vocab_start not in (None, 0):
        raise ValueError(f"vocab_start is {vocab_start}; expected 0, since there is no other rank")
    if width == 0:
        raise ValueError("the vocabulary has 0 classes; expected at least 1")
    if vocab_size is None:
        vocab_size = width
    check_integer("vocab_size", vocab_size, 1, width)
    return Options(ignore_index, 0, vocab_size, backend, return_entropy)


def numbers_of(
    label_smoothing: float, z_coeff: float, logit_scale: float, softcap: float | None, like: Tensor
) -> tuple[Float, ...]:
    if type(logit_scale) is not float:
        check_number("logit_scale", logit_scale)
    # Within these bounds, fp32 holds the quotient of the two.
    return (
        checked_float("label_smoothing", label_smoothing, like, 0, 1),
        checked_float("z_coeff", z_coeff, like),
        OFF if logit_scale == 1 else checked_float("logit_scale", logit_scale, like, 1e-18, 1e18),
        OFF if softcap is None else checked_float("softcap", softcap, like, 1e-18, 1e18),
    )


def as_asked(results: Sequence[Any], return_argmax: bool, return_entropy: bool) -> Any:
    losses, argmax, entropy = results
    if not return_entropy:
        return (losses, argmax) if return_argmax else losses
    return (losses, argmax, entropy) if return_argmax else (losses, entropy)
