"""Patches one model, and no class or module of transformers."""

import inspect
from dataclasses import dataclass, field
from functools import partial

from torch import nn

from pytriton_ops.integrations.transformers.rebuilding import with_global
from pytriton_ops.integrations.transformers.router_loss import check_matches, fused_balance_loss
from pytriton_ops.nn.replace import ReplacementReport, forwards, replace_rmsnorm
from pytriton_ops.nn.replace.convention import Unsuitable
from pytriton_ops.runtime.backends import Backend

_LOSS = "load_balancing_loss_func"  # what a modeling file calls it

_Change = tuple[nn.Module, forwards.Forward, forwards.Forward]  # from the first to the second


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
    _changes: list[_Change] = field(compare=False)

    def undo(self) -> None:
        """Gives the model its own norms and router loss back."""
        for module, _, fused in self._changes:
            if fused not in forwards.reached_functions(module):
                raise RuntimeError(
                    f"the forward of {type(module).__name__} has been wrapped or replaced since "
                    "it was patched; expected that to be undone first"
                )
        self.norms.undo()
        while self._changes:
            module, own, fused = self._changes.pop()
            forwards.rebind(module, fused, own)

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
        for forward in filter(_calls_the_loss, forwards.reached_functions(module)):
            try:
                fused = _with_fused_loss(forward, backend)
            except Unsuitable as reason:
                report.left_losses[name] = f"{type(module).__name__}: {reason}"
            else:
                forwards.rebind(module, forward, fused)
                report.fused_losses[name] = type(module).__name__
                report._changes.append((module, forward, fused))
    return report


def _calls_the_loss(forward: forwards.Forward) -> bool:
    function = inspect.unwrap(forward)
    is_named = inspect.isfunction(function) and _LOSS in function.__code__.co_names
    return is_named and _LOSS in function.__globals__


def _with_fused_loss(forward: forwards.Forward, backend: Backend | None) -> forwards.Forward:
    own = inspect.unwrap(forward).__globals__[_LOSS]
    if getattr(own, "func", None) is fused_balance_loss:
        raise Unsuitable("it is already fused")
    check_matches(own)
    return with_global(forward, _LOSS, partial(fused_balance_loss, own, backend))
