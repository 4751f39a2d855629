"""Compares a part with the stock code, in such a way that the run cannot tell."""

import os
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import torch
import torch.distributed as dist
from torch import Tensor

from pytriton_ops.runtime import torch_private, watchers

SWITCH = "PYTRITON_OPS_SELF_CHECK"

# Each value and gradient by name, as ours and then the stock code's.
Pairs = dict[str, tuple[Tensor, Tensor]]
# Makes a small input from the generator, which is on the CPU. On that input no deliberate
# difference may show.
Compare = Callable[[torch.Generator], Pairs]

_thread = threading.local()


def is_switched_on() -> bool:
    return os.environ.get(SWITCH) != "0"


def is_running() -> bool:
    return hasattr(_thread, "is_comparing")


def why_not_now() -> str | None:
    if watchers.is_tracing():
        return "being traced"
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return "being captured"
    return "in a backward pass" if torch_private.current_pass_id() >= 0 else None


def with_gradients(
    name: str, outputs: tuple[Tensor, Tensor], leaves: Mapping[str, Tensor], dy: Tensor
) -> Pairs:
    """Our output and the stock code's, and the gradients that each gives the leaves."""
    ours, stock = (
        torch.autograd.grad(y, [*leaves.values()], dy.view_as(y), materialize_grads=True)
        for y in outputs
    )
    names = [f"the gradient of {leaf}" for leaf in leaves]
    return {name: outputs, **dict(zip(names, zip(ours, stock, strict=True), strict=True))}


def first_difference(
    compare: Compare, groups: Iterable["dist.ProcessGroup | None"] = ()
) -> str | None:
    """None if all agree, on every rank of the groups.

    A new thread has none of the caller's modes: autocast, `no_grad`, a checkpoint's hooks.
    """
    stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_in_own_thread, compare, list(groups), stream).result()


def _in_own_thread(
    compare: Compare, groups: list["dist.ProcessGroup | None"], stream: torch.cuda.Stream | None
) -> str | None:
    _thread.is_comparing, device = True, None if stream is None else stream.device
    with ExitStack() as stack:
        if stream is not None:
            torch.cuda.set_device(device)
            stack.enter_context(torch.cuda.stream(stream))
        stack.enter_context(torch.random.fork_rng([] if device is None else [device]))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        try:
            pairs = compare(torch.Generator().manual_seed(0))
            difference = next(filter(None, map(_difference, pairs, pairs.values())), None)
        except Exception as error:  # the check must never be what breaks a run
            difference = f"it raised {type(error).__name__}: {error}".splitlines()[0]

        for group in groups:
            if group is not None and group.size() > 1:
                failed = torch.tensor(int(bool(difference)), device=device)
                dist.all_reduce(failed, dist.ReduceOp.MAX, group)
                difference = difference or ("another rank's failed" if failed.item() else None)
        return difference


def _difference(name: str, pair: tuple[Tensor, Tensor]) -> str | None:
    """A few roundings of the results' dtype are allowed, and 64 of fp32's."""
    ours, stock = pair
    if ours.shape != stock.shape:
        return f"{name} has shape {tuple(ours.shape)}, and the stock code's {tuple(stock.shape)}"
    if not stock.is_floating_point():
        return None if torch.equal(ours, stock) else f"{name} differs"
    limit = max(2 * torch.finfo(stock.dtype).eps, 64 * torch.finfo(torch.float32).eps)
    error, size = (ours.double() - stock.double()).norm().item(), stock.double().norm().item()
    if error <= limit * size:
        return None
    return f"{name} is off by {error / (size or 1):.2g} of its size"
