"""Turns a module into one of ours by changing its class, and back.

The object stays the same, and with it its Parameter, its hooks and their handles, the attributes
that frameworks have put on it, and every reference to it.
"""

from typing import Any

from torch import nn

from pytriton_ops.nn.replace import forwards
from pytriton_ops.nn.replace.convention import Convention
from pytriton_ops.nn.rms_norm import RMSNorm
from pytriton_ops.runtime.naming import name_of


class Adoption:
    """Holds all that the change needs, so that nothing can fail once the first module changes."""

    def __init__(self, module: nn.Module, kind: Any, settings: dict[str, Any]) -> None:
        self.module, self.kind, self.settings = module, kind, settings
        self.is_probed = False

    def apply(self) -> None:
        module, attributes = self.module, vars(self.module)
        self._original = type(module)
        self._forward = forwards.running_forward(module)
        self._had_weight = "weight" in module._parameters
        changed = (*self.settings, *forwards.TRACES)
        self._before = {name: attributes.pop(name) for name in changed if name in attributes}

        module._parameters.setdefault("weight", None)
        attributes.update(self.settings)
        module.__class__ = self.kind
        forwards.rebind(module, self._forward, self.kind.forward)

    def check_can_undo(self, name: str) -> None:
        if type(self.module) not in (self.kind, self._original):  # as after Liger has taken it
            raise RuntimeError(
                f"{name or 'the model'} has become a {type(self.module).__name__} since it was "
                f"replaced; expected a {self.kind.__name__}"
            )

    def displaced_by(self) -> str | None:
        ours = self.kind.forward if isinstance(self.module, self.kind) else None
        other = forwards.other_forward(self.module, lambda function: function is ours)
        return None if other is None else name_of(other)

    def undo(self) -> None:
        module, attributes = self.module, vars(self.module)
        # What was set since, under a name that the original has too, stays set.
        shared = [name for name in self.settings if name in self._before and name[0] != "_"]
        changed = {n: attributes[n] for n in shared if attributes[n] != self.settings[n]}
        for name in (*self.settings, "_exact_sum", "_last_call", "_differs_from_probe", "_part"):
            attributes.pop(name, None)
        attributes.update(self._before | changed)
        if not self._had_weight:
            del module._parameters["weight"]
        module.__class__ = self._original
        forwards.rebind(module, self.kind.forward, self._forward)

    def let_original_run(self) -> None:
        self.settings["_probed_values"] = {name: self.settings[name] for name in self.kind._PROBED}


def adoption_of(
    module: nn.Module,
    kind: type,
    shape: tuple[int, ...],
    convention: Convention,
    backend: str | None,
) -> Adoption:
    settings = _settings(module, shape, convention, backend)
    # A weight that is still on the meta device was meant to be loaded, and must not be invented.
    settings.update(extra_state=False, _init_is_deferred=False)
    settings["_eps_follows_dtype"] = isinstance(module, nn.RMSNorm) and module.eps is None
    return Adoption(module, kind, settings)


def adoption_from_te(module: Any, convention: Convention, backend: str | None) -> Adoption:
    settings = _settings(module, tuple(module.weight.shape), convention, backend)
    settings.update(_sm_margins=module._sm_margins, _init_is_deferred=module.weight.is_meta)
    # No subclass of TE's here: TE would take it for an operation of its own, and bypass it.
    return Adoption(module, RMSNorm, settings)


def _settings(
    module: nn.Module, shape: tuple[int, ...], convention: Convention, backend: str | None
) -> dict[str, Any]:
    """The attributes that our module's constructor sets."""
    template = convention.module(shape or (1,), device="meta", backend=backend)
    template.sequence_parallel = getattr(module, "sequence_parallel", None)
    of_any_module = vars(nn.Module())
    settings = {name: value for name, value in vars(template).items() if name not in of_any_module}
    return {**settings, "normalized_shape": shape}
