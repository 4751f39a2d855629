"""Walks a model, decides about each norm, and only then changes any."""

from collections.abc import Callable

from torch import nn

from pytriton_ops.nn.replace import candidates, transformer_engine
from pytriton_ops.nn.replace.adoption import prepare_adoption, prepare_adoption_from_te
from pytriton_ops.nn.replace.convention import Convention, Unsuitable
from pytriton_ops.nn.replace.probe import find_convention
from pytriton_ops.nn.replace.report import ReplacementReport
from pytriton_ops.nn.rms_norm import RMSNorm
from pytriton_ops.runtime.backends import check_backend_name

_Key = tuple[object, ...]


def replace_rmsnorm(model: nn.Module, *, backend: str | None = None) -> ReplacementReport:
    """Turns TE's, torch's and Hugging Face's RMSNorm modules into `RMSNorm`s, in place.

    Each keeps its Parameter, hooks, state-dict keys, output dtype and order of rounding. A norm
    whose behaviour on a probe input `RMSNorm` cannot reproduce is left as it is.

    Args:
        backend: "cuda", "triton" or "torch". By default `PYTRITON_OPS_BACKEND`, else the best.

    Returns:
        A printable report of what was replaced, what was left, and why.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is of type {type(model).__name__}; expected a torch.nn.Module")
    check_backend_name(backend)

    report = ReplacementReport(replaced={}, left={})
    probed: dict[_Key, Convention] = {}
    swaps = []
    for name, module in model.named_modules():
        if not (candidates.may_be_rms_norm(module) or transformer_engine.has_folded_norm(module)):
            continue
        try:
            convention, swap = _prepare(model, name, backend, probed)
        except Unsuitable as reason:
            report.left[name] = f"{type(module).__name__}: {reason}"
        else:
            report.replaced[name] = f"{type(module).__name__}: {convention}"
            swaps.append(swap)
    for swap in swaps:
        swap()
    return report


def _prepare(
    model: nn.Module, name: str, backend: str | None, probed: dict[_Key, Convention]
) -> tuple[Convention, Callable[[], None]]:
    module = model.get_submodule(name)
    if isinstance(module, RMSNorm):
        raise Unsuitable("it is already a pytriton_ops.RMSNorm")
    if transformer_engine.has_folded_norm(module):
        raise Unsuitable("its norm is folded into one of TE's linear layers")
    candidates.check_is_unpatched(module)

    if transformer_engine.is_te_norm(module):
        path = name.split(".")
        ancestors = [model.get_submodule(".".join(path[:end])) for end in range(len(path)) if name]
        convention = transformer_engine.te_convention(module, ancestors)
        return convention, prepare_adoption_from_te(module, convention, backend)

    candidates.check_is_plain(module)
    shape = candidates.normalized_shape(module)
    key = _behaviour_key(module, shape)
    if key not in probed:
        probed[key] = find_convention(module, shape)
    return probed[key], prepare_adoption(module, shape, probed[key], backend)


def _behaviour_key(module: nn.Module, shape: tuple[int, ...]) -> _Key:
    """Equal for modules that must behave alike, so that a deep model costs only a few probes."""
    of_any_module = vars(nn.Module())
    attributes = frozenset(
        (name, repr(value) if isinstance(value, int | float | str | tuple) else id(value))
        for name, value in vars(module).items()
        if name not in of_any_module
    )
    return type(module), shape, module._parameters.get("weight") is None, attributes
