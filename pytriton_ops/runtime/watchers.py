"""What of torch's may be watching or transforming a call."""

import torch

from pytriton_ops.runtime import torch_private


def _is_tracing_above_autograd() -> bool:
    """True under `make_fx(pre_dispatch=True)` and `torch.export`, as well as other uses of it."""
    if not torch_private.has_function_mode():  # the usual case, and the cheapest question
        return False
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return get_proxy_mode() is not None


# While any of these is true, no call is plain.
WATCHERS = (
    torch_private.dispatch_mode_count,
    torch_private.is_under_func_transform,
    torch_private.is_under_forward_ad,
    torch_private.is_jit_tracing,
    _is_tracing_above_autograd,
)


def is_tracing() -> bool:
    """Whether a graph is being recorded that autograd will later differentiate."""
    return (
        torch.compiler.is_compiling()
        or torch_private.is_jit_tracing()
        or _is_tracing_above_autograd()
        or torch_private.is_functionalizing()
    )


@torch_private.run_while_tracing
def transform_obstacle() -> str | None:
    """Why only plain operators can serve just now, if that is so."""
    if torch_private.is_under_func_transform() or torch_private.is_under_forward_ad():
        return "its kernels have no rule for torch.func transforms or forward-mode derivatives"
    return None
