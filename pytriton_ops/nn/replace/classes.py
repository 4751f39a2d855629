"""Makes the class of a replaced norm, one for each original class, and builds its instances."""

import functools
from contextlib import suppress
from typing import Any

from torch import nn

from pytriton_ops.nn.replace import linear_attention
from pytriton_ops.nn.replace.adopted import Adopted, AdoptedGated, AdoptedKernel
from pytriton_ops.nn.replace.candidates import forward_arguments, names_read_by
from pytriton_ops.nn.replace.convention import Unsuitable
from pytriton_ops.nn.replace.entry import disguised, new_forward
from pytriton_ops.nn.replace.planner import Planner


@functools.cache
def adopted_class(original: Any) -> Any:
    names, is_kernel = forward_arguments(original), linear_attention.is_known(original)
    if is_kernel:
        names = tuple(name for name in names if name not in linear_attention.RESIDUAL_OPTIONS)
    forward = AdoptedKernel.forward if is_kernel else new_forward()
    members = {
        "__module__": original.__module__,  # FX keeps a class of torch's whole
        "__init__": _build_and_replace,
        "__reduce_ex__": _reduce_to_original,
        "_original": original,
        "_original_forward": original.forward,
        "_input_names": names,
        "_names_read": names_read_by(original),
        "forward": disguised(forward, original.forward),
    }
    if hasattr(original, "reset_parameters"):
        members["reset_parameters"] = original.reset_parameters
    bases = (Adopted if len(names) == 1 else AdoptedGated), original
    # Frameworks choose how to load, initialise and shard a module by its class's name.
    return type(original.__name__, (AdoptedKernel, *bases) if is_kernel else bases, members)


def _build_and_replace(self: Any, *args: Any, **kwargs: Any) -> None:
    """Models make more norms with `type(norm)(...)`."""
    kind = type(self)
    self.__class__ = self._original
    type(self).__init__(self, *args, **kwargs)
    with suppress(Unsuitable):
        Planner(self, adopted_class, backend=None).plan("")[1].apply()
    if issubclass(kind, type(self)) and isinstance(self, Adopted):
        self.__class__ = kind  # it may be a subclass


def _reduce_to_original(self: Any, protocol: Any) -> Any:
    """Pickle cannot find a class that was made at run time by its name."""
    return _blank, (self._original,), self.__getstate__()


def _blank(original: type) -> nn.Module:
    return object.__new__(adopted_class(original))
