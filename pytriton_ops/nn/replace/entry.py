"""The forward of a replaced norm: the common call, in a function that reads as the original."""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch.compiler import is_compiling

from pytriton_ops._C import launch_count
from pytriton_ops.runtime import torch_private


def holds_float64(x: Any) -> bool:
    return getattr(x, "dtype", None) == torch.float64


def new_forward() -> Callable[..., Any]:
    """It is to run among the original's globals, so it reads only its closure."""
    compiling, jit_tracing, is_float64 = is_compiling, torch_private.is_jit_tracing, holds_float64
    launches, stream_of, current_device = launch_count, torch_private.current_stream, -1

    def forward(self: Any, *inputs: Any, **named: Any) -> Any:
        if named:
            inputs = self._in_order(inputs, named)
        if compiling() or jit_tracing():
            return self._run_uncommon(inputs, is_traced=True)
        if self._differs_from_probe or (self._eps_follows_dtype and is_float64(inputs[0])):
            return self._run_uncommon(inputs, is_traced=False)
        before = launches()
        try:
            result = self._our_forward(*inputs)
        except (TypeError, ValueError) as error:
            return self._run_what_was_refused(inputs, error)
        if (part := self._part) is not None:
            # The default stream is never captured, and asking whether another is costs more.
            if launches() != before and not stream_of(current_device):
                part.on_kernels += 1
            else:
                part.count_call(before)
        return result

    return forward


def disguised(forward: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    """Ours when it is called, and the original when it is read.

    Export and sharding rules read its signature. TorchScript reads its source, and looks up the
    names in that among the function's globals.
    """
    code, names = forward.__code__.replace(), inspect.unwrap(original).__globals__
    twin = FunctionType(code, names, "forward", closure=forward.__closure__)
    return functools.update_wrapper(twin, original, ("__doc__", "__annotations__"), ())
