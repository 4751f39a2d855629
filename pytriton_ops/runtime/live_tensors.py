"""Tensors that a compiled backward must read or write where they are, and as they are by then.

A compiled forward may save a copy of such a tensor in its place, for two reasons:

- Inductor copies an input that is less aligned than when it was compiled. `pin_address` stops that.
- A CUDA graph is replayed on copies of its inputs. `keep_by_reference` keeps the tensor out of it.

A replay also skips whatever an operator decides on the host. So an operator that uses such a tensor
has the tag `RUNS_ON_EVERY_CALL`: Inductor runs it between two CUDA graphs, and the "cudagraphs"
backend does not capture its region.
"""

import torch
from torch import Tensor

from pytriton_ops.runtime import torch_private

RUNS_ON_EVERY_CALL = torch.Tag.cudagraph_unsafe

_NAME = "pytriton_ops::keep_address"
torch.library.define(
    _NAME, "(Tensor tensor) -> ()", tags=[torch.Tag.pt2_compliant_tag, RUNS_ON_EVERY_CALL]
)
torch.library.impl(_NAME, "default", lambda _tensor: None)
torch.library.register_fake(_NAME, lambda _tensor: None)
_keep_address = torch.fx.node.has_side_effect(torch.ops.pytriton_ops.keep_address.default)


def pin_address(tensor: Tensor | None) -> None:
    """Call it in the public function, which is the part that Dynamo traces."""
    if tensor is not None and torch.compiler.is_dynamo_compiling():
        torch_private.mark_input_static(tensor)


def keep_by_reference(tensor: Tensor) -> bool:
    """Makes a compiled forward save the tensor itself, and lets others change it meanwhile.

    Call it in the forward of an operator's derivative. It returns whether the backward is being
    traced too. The forward operator is then best not given the tensor, since a CUDA graph that
    holds that operator would take a copy of a misaligned one.
    """
    if not _is_tracing_both_passes():
        return False
    # This is the mark that the compiler itself gives to tensors that are kept on `ctx`.
    for proxy in torch_private.proxies_of(tensor):
        proxy.node.meta["saved_tensor_with_no_vc_check"] = True
    _keep_address(tensor)
    return True


def _is_tracing_both_passes() -> bool:
    if not torch_private.is_functionalizing():
        return False
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    mode = get_proxy_mode()
    inputs = () if mode is None else mode.tracer.graph.find_nodes(op="placeholder")
    return any(node.name.startswith("tangents") for node in inputs)
