"""Walks a model, decides about each norm, and only then changes any."""

import warnings
from collections.abc import Callable
from contextlib import suppress

from torch import nn

from pytriton_ops.nn.replace import candidates, forwards, linear_attention, transformer_engine
from pytriton_ops.nn.replace.adoption import Adoption, adoption_from_te, adoption_of
from pytriton_ops.nn.replace.convention import Convention, Unsuitable
from pytriton_ops.nn.replace.liger import liger_convention
from pytriton_ops.nn.replace.probe import Probe
from pytriton_ops.nn.replace.report import ReplacementReport
from pytriton_ops.nn.rms_norm import RMSNorm
from pytriton_ops.runtime.backends import check_backend_name
from pytriton_ops.runtime.checks import refuse_type

_Key = tuple[object, ...]
_Findings = dict[_Key, tuple[Convention, bool]]


def replace_rmsnorm(
    model: nn.Module,
    *,
    backend: str | None = None,
    filter: Callable[[str, nn.Module], bool] | None = None,
) -> ReplacementReport:
    """Turns the RMSNorm modules of TE, torch, Hugging Face and others into ours, in place.

    Each keeps its Parameter, hooks, state-dict keys, output dtype and order of rounding. A norm
    whose behaviour on a probe input ours cannot reproduce is left as it is. If none of the model's
    norms is ours afterwards, this warns.

    Args:
        backend: "cuda", "triton" or "torch". By default `PYTRITON_OPS_BACKEND`, else the best.
        filter: Is called with each norm's name and module, and returns whether to take it.

    Returns:
        A printable report of what was replaced, what was left, and why. It can undo the swap.
    """
    if not isinstance(model, nn.Module):
        refuse_type("model", model, "a torch.nn.Module")
    if filter is not None and not callable(filter):
        refuse_type("filter", filter, "a function of a norm's name and module")
    check_backend_name(backend)

    replaced, left, adoptions = {}, {}, {}
    findings: _Findings = {}
    for name, module in model.named_modules():
        if not (candidates.may_be_rms_norm(module) or transformer_engine.has_folded_norm(module)):
            continue
        try:
            if filter is not None and not filter(name, module):
                raise Unsuitable("the filter did not choose it")
            convention, adoptions[name] = _prepare(model, name, backend, findings)
        except Unsuitable as reason:
            left[name] = f"{type(module).__name__}: {reason}"
        else:
            replaced[name] = f"{type(module).__name__}: {convention}"
    for adoption in adoptions.values():
        adoption.apply()

    unprobed = tuple(name for name, adoption in adoptions.items() if not adoption.is_probed)
    report = ReplacementReport(replaced, left, adoptions, unprobed)
    if not any(isinstance(module, RMSNorm) for module in model.modules()):
        warnings.warn(f"replace_rmsnorm replaced nothing. {report}", stacklevel=2)
    return report


def replace_if_suitable(norm: nn.Module) -> None:
    with suppress(Unsuitable):
        _prepare(norm, "", None, {})[1].apply()


def _prepare(
    model: nn.Module, name: str, backend: str | None, findings: _Findings
) -> tuple[Convention, Adoption]:
    module = model.get_submodule(name)
    if isinstance(module, RMSNorm):
        raise Unsuitable("it is already a pytriton_ops.RMSNorm")
    if transformer_engine.has_folded_norm(module):
        raise Unsuitable("its norm is folded into one of TE's linear layers")
    forward = forwards.running_forward(module)

    if transformer_engine.is_te_norm(module):
        path = name.split(".")
        ancestors = [model.get_submodule(".".join(path[:end])) for end in range(len(path)) if name]
        convention = transformer_engine.te_convention(module, ancestors)
        return convention, adoption_from_te(module, convention, backend)

    is_kernel = linear_attention.is_known(type(module))
    if not is_kernel:
        candidates.check_takes_a_tensor_and_its_gate(module)
    candidates.check_holds_only_a_weight(module)
    shape = candidates.normalized_shape(module)
    if forwards.is_ligers(forward):
        convention = liger_convention(module)
        return convention, adoption_of(module, shape, convention, backend)
    if is_kernel:
        convention = linear_attention.convention_of(module)
        adoption = adoption_of(module, shape, convention, backend)
        adoption.let_original_serve()
        return convention, adoption

    key = _behaviour_key(module, shape)
    if key not in findings:
        probe = Probe(module, shape)
        convention = probe.convention()
        adoption = adoption_of(module, shape, convention, backend)
        findings[key] = convention, probe.is_the_same_as(adoption.kind, adoption.settings)
    convention, original_still_works = findings[key]
    adoption = adoption_of(module, shape, convention, backend)
    adoption.is_probed = True
    if original_still_works:
        adoption.let_original_serve()
    return convention, adoption


def _behaviour_key(module: nn.Module, shape: tuple[int, ...]) -> _Key:
    """Equal for modules that must behave alike, so that a deep model costs only a few probes."""
    ignored = {*vars(nn.Module()), *forwards.TRACES, *forwards.WRAPPING}
    attributes = frozenset(
        (name, repr(value) if isinstance(value, int | float | str | tuple) else id(value))
        for name, value in vars(module).items()
        if name not in ignored
    )
    return type(module), shape, module._parameters.get("weight") is None, attributes
