"""Floats that change from one compiled step to the next.

The compiler makes a new graph for each value of a float that an operator takes. One that only
multiplies a tensor stays an input of the graph, so that is how such a float reaches our operators.
"""

from torch.compiler import is_dynamo_compiling

from pytriton_ops.runtime import torch_private


def is_symbolic(value: float) -> bool:
    """True once a compiled function has seen this number change.

    `dynamic=True` makes every float symbolic from the start. One that stays as it is, as eps
    usually does, would then cost a launch for nothing.
    """
    if not is_dynamo_compiling() or not isinstance(value, (float, int)):
        return False
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return not has_static_value(value) and torch_private.changed_since_first_trace(value)
