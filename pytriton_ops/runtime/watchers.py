"""What of torch's may be watching or transforming a call."""

import torch

from pytriton_ops.runtime import torch_private


def _is_tracing_above_autograd() -> bool:
    """True under `make_fx(pre_dispatch=True)` and `torch.export`, as well as other uses of it."""
    if not torch_private.has_function_mode():
        return False
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return get_proxy_mode() is not None


# Each is a cheap question, its usual answer, and perhaps a dearer question to follow it.
# A call is plain only if each gives its usual answer, or its dearer question says no.
WATCHERS = (
    (torch_private.dispatch_mode_count, 0, None),
    (torch_private.is_under_func_transform, False, None),
    (torch_private.forward_ad_level, -1, None),
    (torch_private.is_jit_tracing, False, None),
    (torch_private.has_function_mode, False, _is_tracing_above_autograd),
)


def is_tracing() -> bool:
    """Whether a graph is being recorded that autograd will later differentiate."""
    return (
        torch.compiler.is_compiling()
        or torch_private.is_jit_tracing()
        or _is_tracing_above_autograd()
        or torch_private.is_functionalizing()
    )


def is_recording() -> bool:
    """Whether any graph is being recorded, even one below autograd."""
    if is_tracing():
        return True
    if not torch_private.dispatch_mode_count():
        return False
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return get_proxy_mode() is not None


@torch_private.run_while_tracing
def unsupported_transform() -> str | None:
    """Why only torch operators can run just now, if that is so."""
    if torch_private.is_under_func_transform() or torch_private.forward_ad_level() >= 0:
        return "its kernels have no rule for torch.func transforms or forward-mode derivatives"
    return None
