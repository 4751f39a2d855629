"""Turns a module into one of ours by changing its class.

The object stays the same, and with it its Parameter, its hooks and their handles, the attributes
that frameworks have put on it, and every reference to it.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from torch import Tensor, nn

from pytriton_ops.nn.replace.candidates import forward_arguments, wrapped_forwards
from pytriton_ops.nn.replace.convention import Convention
from pytriton_ops.nn.rms_norm import RMSNorm


def prepare_adoption(
    module: nn.Module, shape: tuple[int, ...], convention: Convention, backend: str | None
) -> Callable[[], None]:
    """Does all that can fail, and returns the step that changes the module."""
    settings = _settings(module, shape, convention, backend)
    # A weight that is still on the meta device was meant to be loaded, and must not be invented.
    settings.update(extra_state=False, _init_is_deferred=False)
    settings.update(_input_name=forward_arguments(module)[0])
    original: type = type(module)
    return partial(_become, module, _fused_class(original), settings)


def prepare_adoption_from_te(
    module: Any, convention: Convention, backend: str | None
) -> Callable[[], None]:
    settings = _settings(module, tuple(module.weight.shape), convention, backend)
    settings.update(_sm_margins=module._sm_margins, _init_is_deferred=module.weight.is_meta)
    # No subclass of TE's here: TE would take it for an operation of its own, and bypass it.
    return partial(_become, module, RMSNorm, settings)


def _settings(
    module: nn.Module, shape: tuple[int, ...], convention: Convention, backend: str | None
) -> dict[str, Any]:
    """The attributes that `RMSNorm.__init__` sets."""
    template = RMSNorm(1, device="meta", backend=backend, **convention._asdict())
    template.sequence_parallel = getattr(module, "sequence_parallel", None)
    of_any_module = vars(nn.Module())
    settings = {name: value for name, value in vars(template).items() if name not in of_any_module}
    return {**settings, "normalized_shape": shape}


def _become(module: nn.Module, kind: type[RMSNorm], settings: dict[str, Any]) -> None:
    wrapped = wrapped_forwards(module)
    module.__class__ = kind
    module._parameters.setdefault("weight", None)
    vars(module).update(settings, **{name: kind.forward.__get__(module) for name in wrapped})


class _Adopted(RMSNorm):
    """Stands before the original class, which keeps its other methods and its `isinstance`."""

    _original: type[nn.Module]
    _input_name: str

    # Distributed checkpointing asks the class whether there is an `_extra_state` key.
    get_extra_state = nn.Module.get_extra_state

    def forward(self, input: Any = None, **named: Tensor) -> Any:
        if named:
            if input is not None or list(named) != [self._input_name]:
                raise TypeError(f"forward was given {list(named)}; expected one tensor")
            input = named[self._input_name]
        return RMSNorm.forward(self, input)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Pickle cannot find a class that was made at run time by its name.
        return _blank, (self._original,), self.__getstate__()


@cache
def _fused_class(original: Any) -> Any:
    members = {"_original": original, "__module__": __name__}
    if hasattr(original, "reset_parameters"):
        members["reset_parameters"] = original.reset_parameters
    # Frameworks choose how to initialise and shard a module by what its class's name contains.
    return type(f"Fused{original.__name__}", (_Adopted, original), members)


def _blank(original: type) -> nn.Module:
    return object.__new__(_fused_class(original))
