"""Tensors that a compiled backward must read or write where they are, and as they are by then."""

from torch import Tensor

from pytriton_ops.runtime import torch_private


def keep_by_reference(buffer: Tensor) -> None:
    """A compiled graph saves the buffer, and other microbatches add to it before its backward.

    This is the mark that the compiler itself gives to tensors that are kept on `ctx`.
    """
    from torch.fx.experimental import proxy_tensor

    if proxy_tensor.get_proxy_mode() is not None:
        for proxy in torch_private.proxies_of(buffer):
            proxy.node.meta["saved_tensor_with_no_vc_check"] = True
