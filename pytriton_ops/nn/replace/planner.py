"""Decides whether and how one norm can be replaced, and changes nothing."""

from collections.abc import Callable
from typing import Any

from torch import nn

from pytriton_ops.nn.replace import candidates, forwards, linear_attention, transformer_engine
from pytriton_ops.nn.replace.adoption import Adoption, adoption_from_te, adoption_of
from pytriton_ops.nn.replace.convention import Convention, Unsuitable
from pytriton_ops.nn.replace.liger import liger_convention
from pytriton_ops.nn.replace.probe import Probe
from pytriton_ops.nn.rms_norm import RMSNorm


class Planner:
    """For the norms of one model. `class_for` gives the class that replaces an original one."""

    def __init__(
        self, model: nn.Module, class_for: Callable[[Any], type], backend: str | None
    ) -> None:
        self._model, self._class_for, self._backend = model, class_for, backend
        self._findings: dict[tuple[object, ...], tuple[Convention, bool]] = {}

    def plan(self, name: str) -> tuple[Convention, Adoption]:
        """Raises `Unsuitable` for a norm that must stay."""
        module = self._model.get_submodule(name)
        if isinstance(module, RMSNorm):
            raise Unsuitable("it is already a pytriton_ops.RMSNorm")
        if transformer_engine.has_folded_norm(module):
            raise Unsuitable("its norm is folded into one of TE's linear layers")
        forward = forwards.running_forward(module)

        if transformer_engine.is_te_norm(module):
            convention = transformer_engine.te_convention(module, self._ancestors_of(name))
            return convention, adoption_from_te(module, convention, self._backend)

        is_kernel = linear_attention.is_known(type(module))
        if not is_kernel:
            candidates.check_takes_a_tensor_and_its_gate(module)
        candidates.check_holds_only_a_weight(module)
        shape = candidates.normalized_shape(module)
        if forwards.is_ligers(forward):
            convention = liger_convention(module)
            return convention, self._adoption(module, shape, convention)

        if is_kernel:
            convention, original_still_works = linear_attention.convention_of(module), True
        else:
            convention, original_still_works = self._probe(module, shape)
        adoption = self._adoption(module, shape, convention)
        adoption.is_probed = not is_kernel
        if original_still_works:
            adoption.let_original_run()
        return convention, adoption

    def _ancestors_of(self, name: str) -> list[nn.Module]:
        path = name.split(".") if name else []
        return [self._model.get_submodule(".".join(path[:end])) for end in range(len(path))]

    def _probe(self, module: nn.Module, shape: tuple[int, ...]) -> tuple[Convention, bool]:
        """Its convention, and whether its own forward still works once it is replaced."""
        key = _behaviour_key(module, shape)
        if key not in self._findings:
            probe = Probe(module, shape)
            convention = probe.convention()
            adoption = self._adoption(module, shape, convention)
            self._findings[key] = convention, probe.is_the_same_as(adoption.kind, adoption.settings)
        return self._findings[key]

    def _adoption(
        self, module: nn.Module, shape: tuple[int, ...], convention: Convention
    ) -> Adoption:
        return adoption_of(module, self._class_for(type(module)), shape, convention, self._backend)


def _behaviour_key(module: nn.Module, shape: tuple[int, ...]) -> tuple[object, ...]:
    """Equal for modules that must behave alike, so that a deep model costs only a few probes."""
    ignored = {*vars(nn.Module()), *forwards.TRACES, *forwards.WRAPPING}
    attributes = frozenset(
        (name, repr(value) if isinstance(value, int | float | str | tuple) else id(value))
        for name, value in vars(module).items()
        if name not in ignored
    )
    return type(module), shape, module._parameters.get("weight") is None, attributes
