"""Liger's norms run only on a GPU, so they are read, not probed."""

from typing import Any

from pytriton_ops.nn.replace.convention import Convention, Unsuitable


def liger_convention(module: Any) -> Convention:
    """Of a `LigerRMSNorm`, or of a module to which Liger has bound that class's forward."""
    eps = module.variance_epsilon
    if not getattr(module, "with_scale", True) or module.weight is None:
        return Convention(eps, elementwise_affine=False)
    offset, mode = module.offset, module.casting_mode
    if (mode, offset) not in (("llama", 0), ("gemma", 0), ("gemma", 1)):
        raise Unsuitable(
            f"Liger's casting mode {mode!r} with offset {offset} is no known convention"
        )
    return Convention(eps, True, offset == 1, "before_weight" if mode == "llama" else "once")
