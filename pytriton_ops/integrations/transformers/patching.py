"""Patches one model, and no class of transformers."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import nn

from pytriton_ops.integrations.transformers.fused_forward import calls_the_loss
from pytriton_ops.integrations.transformers.switch import Switch
from pytriton_ops.nn.replace import ReplacementReport, forwards, replace_rmsnorm
from pytriton_ops.nn.replace.convention import Unsuitable
from pytriton_ops.runtime.backends import Backend


@dataclass(frozen=True, repr=False)
class PatchReport:
    """What `patch` did.

    Attributes:
        norms: The report of `replace_rmsnorm`.
        fused_losses: The class of each module whose router loss is now fused, by its name.
        left_losses: The class of each other module that has a router loss, and why it stays.
    """

    norms: ReplacementReport
    fused_losses: dict[str, str]
    left_losses: dict[str, str]
    _changes: list[tuple[nn.Module, Switch]] = field(compare=False)

    def undo(self) -> None:
        """Gives the model its own norms and router loss back."""
        self.norms.undo()
        while self._changes:
            module, switch = self._changes.pop()
            switch.turn_off(module)

    def __repr__(self) -> str:
        lines = [f"Fused the router loss of {each}." for each in self.fused_losses.values()]
        lines += [f"Left the router loss of {each}." for each in self.left_losses.values()]
        return "\n".join([repr(self.norms), *lines])


def patch(model: nn.Module, *, backend: Backend | None = None) -> PatchReport:
    """Replaces the model's norms and fuses its router's balance loss, in place.

    The loss keeps Hugging Face's value and its use of the attention mask. No other model changes.

    Args:
        model: A transformers model, or a module that holds one, such as a `PeftModel`.
        backend: "cuda", "triton" or "torch". By default `PYTRITON_OPS_BACKEND`, else the best.

    Returns:
        A printable report, which can undo the patch.
    """
    report = PatchReport(replace_rmsnorm(model, backend=backend), {}, {}, [])
    for name, module in model.named_modules():
        for switch in _switches_for(module):
            try:
                switch.turn_on(module, backend)
            except Unsuitable as reason:
                report.left_losses[name] = f"{type(module).__name__}: {reason}"
            else:
                report.fused_losses[name] = type(module).__name__
                report._changes.append((module, switch))
    return report


def _switches_for(module: nn.Module) -> Iterator[Switch]:
    for forward in forwards.reached_functions(module):
        if switch := Switch.behind(forward):
            yield switch
        elif calls_the_loss(forward):
            yield Switch(forward, follows_class="forward" not in vars(module))
