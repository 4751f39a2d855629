"""Patches one model, and no class of transformers."""

import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import nn

from pytriton_ops.integrations.patch import Patch
from pytriton_ops.integrations.transformers.fused_forward import calls_the_loss
from pytriton_ops.integrations.transformers.norms import add_norm_parts
from pytriton_ops.integrations.transformers.report import PatchReport
from pytriton_ops.integrations.transformers.switch import Switch, is_fused
from pytriton_ops.integrations.transformers.watching import watch
from pytriton_ops.nn.replace import ReplacementReport, forwards, replace_rmsnorm
from pytriton_ops.runtime.backends import Backend
from pytriton_ops.runtime.checks import refuse_type


class ModelPatch(Patch):
    """The patch of one model. It offers its report's attributes as its own."""

    report: PatchReport

    @property
    def norms(self) -> ReplacementReport:
        return self.report.norms

    @property
    def fused_losses(self) -> dict[str, str]:
        return self.report.fused_losses

    @property
    def left_losses(self) -> dict[str, str]:
        return self.report.left_losses

    def undo(self) -> None:
        """Gives the model its own norms and router loss back, or raises and changes nothing."""
        self.norms.undo()  # first, since it may refuse
        super().undo()

    def __getstate__(self) -> dict[str, Any]:
        return {"report": self.report}

    def __repr__(self) -> str:
        return repr(self.report)


def patch(
    model: nn.Module, *, backend: Backend | None = None, self_check: bool = True
) -> ModelPatch:
    """Replaces the model's norms and fuses its router's balance loss, in place.

    The loss keeps Hugging Face's value and its use of the attention mask. No other model changes.

    Args:
        model: A transformers model, or a module that holds one, such as a `PeftModel`.
        backend: "cuda", "triton" or "torch". By default `PYTRITON_OPS_BACKEND`, else the best.
        self_check: Whether to compare the fused loss's gradients and masking with the model's own.
            The probes that find each norm's convention, and which loss the model has, always run.

    Returns:
        The patch, which prints what has run on our kernels, and can be undone.
    """
    if not isinstance(self_check, bool):
        refuse_type("self_check", self_check, "True or False")
    report = PatchReport(norms=replace_rmsnorm(model, backend=backend))
    # Scripts keep the patch and delete the model, so it is held weakly throughout.
    add_parts = partial(_add_parts, weakref.ref(model), report, backend)
    patched = ModelPatch(add_parts, report=report, self_check=self_check)
    patched.apply()
    return patched


def _add_parts(
    held: "weakref.ref[nn.Module]", report: PatchReport, backend: Backend | None, patched: Patch
) -> None:
    model = held()
    assert model is not None
    add_norm_parts(patched, model, report.norms)
    for name, module in model.named_modules():
        kind = type(module).__name__
        if is_fused(module):
            report._losses[name] = kind, "it is already fused"
            continue
        for switch in _switches_for(module):
            with patched.part(f"the router loss of {name or kind}") as part:
                report._losses[name] = kind, part
                switch.turn_on(module, backend, part)
                watch(module, switch, part)
                patched.on_undo(partial(_turn_off, weakref.ref(module), switch))


def _turn_off(held: "weakref.ref[nn.Module]", switch: Switch) -> None:
    if (module := held()) is not None:
        switch.turn_off(module)


def _switches_for(module: nn.Module) -> Iterator[Switch]:
    for forward in forwards.reached_functions(module):
        if switch := Switch.behind(forward):
            yield switch
        elif calls_the_loss(forward):
            yield Switch(forward, follows_class="forward" not in vars(module))
