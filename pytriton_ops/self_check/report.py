"""Checks every operation on every backend, and prints each line as soon as it is known."""

import importlib
from collections.abc import Iterable, Sequence
from functools import partial

import torch

from pytriton_ops.operations.entry import Operation
from pytriton_ops.runtime.backends import BACKENDS, why_not
from pytriton_ops.self_check import machine
from pytriton_ops.self_check.comparison import Results, difference, inputs_of, run, true_results
from pytriton_ops.self_check.transformer_engine import IN_TE

_NAME_WIDTH = 22


def report(operations: Iterable[Operation]) -> bool:
    """Returns whether every result was right. What cannot run here is listed, and is no failure."""
    device = machine.default_device()
    for name, value in machine.describe(device).items():
        _print(name, value)
    has_te = _report_te(device)
    reasons = {backend: why_not(backend, device) for backend in BACKENDS}
    for backend, reason in reasons.items():
        _print(f"backend {backend}", f"unavailable: {reason}" if reason else "available")
    backends = [backend for backend, reason in reasons.items() if reason is None]

    print("\nEach figure is the relative error of a row of a result or gradient.")
    passed = [each for op in operations for each in _check(op, backends, device, has_te)]
    failures = passed.count(False)
    print(f"\n{failures} of {len(passed)} checks FAILED." if failures else "\nAll checks passed.")
    return not failures


def _report_te(device: torch.device) -> bool:
    if device.type != "cuda":
        _print("Transformer Engine", "unavailable: it needs a GPU")
        return False
    try:
        importlib.import_module("transformer_engine.pytorch")
    except Exception as error:  # a broken installation raises all kinds
        _print("Transformer Engine", f"unavailable: {_describe(error)}")
        return False
    _print("Transformer Engine", importlib.import_module("transformer_engine").__version__)
    return True


def _check(
    operation: Operation, backends: Sequence[str], device: torch.device, has_te: bool
) -> list[bool]:
    print(operation.name, flush=True)
    inputs = inputs_of(operation)
    references = {"float64": true_results(operation, inputs)}
    if has_te and operation.name in IN_TE:
        try:
            references["TE"] = run(IN_TE[operation.name], operation, inputs, device)
        except Exception as error:
            _print("  TE", f"cannot run this: {_describe(error)}")

    passed = []
    for backend in backends:
        if reason := why_not(backend, device, operation.why_unsupported(device)):
            _print(f"  {backend}", f"unavailable: {reason}")
            continue
        try:
            found = run(partial(operation.function, backend=backend), operation, inputs, device)
            is_right, text = _judge(found, references)
        except Exception as error:  # whatever it is, the user came here to see it
            is_right, text = False, _describe(error)
        _print(f"  {backend}", f"{'ok' if is_right else 'FAILED':8}{text}")
        passed.append(is_right)
    return passed


def _judge(found: Results, references: dict[str, Results]) -> tuple[bool, str]:
    is_right, parts = True, []
    for source, expected in references.items():
        # TE rounds too, and may do so the other way.
        worst = difference(found, expected, slack=2 if source == "TE" else 1)
        is_right &= worst.share_of_limit <= 1
        verdict = "" if worst.share_of_limit <= 1 else ", over the limit"
        parts.append(f"{worst.error:.1e} from {source} ({worst.name}{verdict})")
    return is_right, "; ".join(parts)


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def _print(name: str, value: str) -> None:
    print(f"{name:{_NAME_WIDTH}}{value}", flush=True)
