"""Which modules are worth probing, and which cannot be replaced whatever they compute."""

import inspect
import math

from torch import Tensor, nn

from pytriton_ops.nn.replace.convention import Unsuitable
from pytriton_ops.norm.problem import MAX_HIDDEN

_OTHER_NORMS = (
    nn.LayerNorm,
    nn.GroupNorm,
    nn.LocalResponseNorm,
    nn.modules.batchnorm._NormBase,
)


def may_be_rms_norm(module: nn.Module) -> bool:
    """Names only choose whom to probe, and generously: T5's RMSNorm is called a LayerNorm."""
    names = " ".join(kind.__name__ for kind in type(module).__mro__).lower().replace("_", "")
    if "rmsnorm" in names:
        return True
    return "norm" in names and not isinstance(module, _OTHER_NORMS) and not _extras(module)


def check_takes_a_tensor_and_its_gate(module: nn.Module) -> None:
    arguments = forward_arguments(type(module))
    if len(arguments) not in (1, 2):
        raise Unsuitable(f"its forward takes ({', '.join(arguments)}): not a tensor and its gate")


def check_holds_only_a_weight(module: nn.Module) -> None:
    if extras := _extras(module):
        raise Unsuitable(f"it holds more than a weight Parameter: {', '.join(extras)}")


def forward_arguments(kind: type[nn.Module]) -> tuple[str, ...]:
    return tuple(inspect.signature(kind.forward).parameters)[1:]


def names_read_by(kind: type[nn.Module]) -> frozenset[str]:
    """By its forward, and by the methods that this calls."""
    names: set[str] = set()
    unread = ["forward"]
    while unread:
        member = inspect.getattr_static(kind, unread.pop(), None)
        if inspect.isfunction(function := inspect.unwrap(getattr(member, "fget", member))):
            found = set(function.__code__.co_names) - names
            names |= found
            unread += found - vars(nn.Module).keys()  # `x.float()` is not the module's method
    return frozenset(names - vars(nn.Module()).keys() - {"__class__"})


def normalized_shape(module: nn.Module) -> tuple[int, ...]:
    """Empty for a module with no weight that takes the last dimension, whatever its size."""
    declared = getattr(module, "normalized_shape", ())
    declared = tuple(declared) if isinstance(declared, tuple | list) else ()
    weight = module._parameters.get("weight")
    if weight is None:
        return declared
    shape = tuple(getattr(weight, "ds_shape", weight.shape))  # ZeRO-3 empties it between calls
    # No probe of the weight's shape could show what a size of 1 is broadcast over.
    if not shape or not 1 <= math.prod(shape) <= MAX_HIDDEN or (1 in shape and shape != declared):
        raise Unsuitable(f"its weight has shape {shape}, which need not be that of a row")
    return shape


def _extras(module: nn.Module) -> list[str]:
    parameters = [name for name, _ in module.named_parameters(recurse=False) if name != "weight"]
    buffers = [name for name, _ in module.named_buffers(recurse=False)]
    children = [name for name, _ in module.named_children()]
    tensors = [name for name, value in vars(module).items() if isinstance(value, Tensor)]
    has_state = type(module).get_extra_state is not nn.Module.get_extra_state
    return [*parameters, *buffers, *children, *tensors, *(["_extra_state"] if has_state else [])]
