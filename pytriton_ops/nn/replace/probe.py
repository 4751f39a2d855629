"""Finds a module's convention by running it. Names mislead: Gemma3 has an offset, Gemma4 none.

Each trial rules out the candidates whose results differ from the module's.
"""

import itertools
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, get_args

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pytriton_ops.nn.output_dtype import OUTPUT_DTYPES
from pytriton_ops.nn.replace.candidates import forward_arguments
from pytriton_ops.nn.replace.convention import Convention, Gating, Unsuitable
from pytriton_ops.nn.replace.trials import (
    FLOAT32,
    GATE_TRIALS,
    MODES_AND_EXTRA_DIMS,
    OTHER_TRIALS,
    Inputs,
    Refused,
    Runner,
    Trial,
)
from pytriton_ops.norm.functional import gated_rms_norm
from pytriton_ops.norm.problem import Activation, Rounding
from pytriton_ops.norm.torch_backend import activated

_STRAY_SHARE = 0.01  # of elements, where another order of summing has tipped a rounding
_TINY = 2.0**-40  # its square is far below any eps


@contextmanager
def _undisturbed() -> Iterator[None]:
    with (
        torch.device("cpu"),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.random.fork_rng(devices=[]),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")  # torch's own norm warns about mixed dtypes
        yield


class Probe:
    def __init__(self, module: nn.Module, shape: tuple[int, ...]) -> None:
        self._module, self._takes_any_width = module, not shape
        self._runner = Runner(module, shape)

    @_undisturbed()
    def convention(self) -> Convention:
        """The convention whose results, dtypes and gradients are the module's, or `Unsuitable`."""
        formulas = self._matching(list(self._formulas()), FLOAT32)
        candidates = [each for formula in formulas for each in self._precisions_of(formula)]
        for trial in (*OTHER_TRIALS, *(GATE_TRIALS if self._runner.is_gated else ())):
            candidates = self._matching(candidates, trial)
        self._check_gradients(candidates[0])
        return candidates[0]

    @_undisturbed()
    def is_the_same_as(self, kind: type, attributes: dict[str, Any]) -> bool:
        """Whether the module's forward still works in a subclass that has these attributes."""
        inputs = self._runner.inputs(FLOAT32, (2,), 1.0)
        changed = self._runner.stand_in(inputs.weight, kind)
        vars(changed).update(attributes)
        try:
            y = self._runner.call(changed, FLOAT32, inputs)
            return torch.equal(y, self._runner.run(FLOAT32, inputs))
        except Unsuitable:
            return False

    # The candidates. The simplest come first.

    def _formulas(self) -> Iterator[Convention]:
        """Those that float32 can tell apart."""
        gatings = itertools.starmap(Gating, itertools.product(get_args(Activation), (False, True)))
        group_size, apparent_eps = self._group_size(), self._apparent_eps()
        for gating in gatings if self._runner.is_gated else [None]:
            factor = 1.0  # by which a gate of 1 has scaled x
            if gating and gating.gate_first:
                factor = float(activated(torch.ones((), dtype=torch.float64), gating.activation))
            eps = self._eps_near(apparent_eps * factor**2)
            for offset in (False, True) if self._runner.has_weight else (False,):
                yield Convention(
                    eps, self._runner.has_weight, offset, group_size=group_size, gating=gating
                )

    def _precisions_of(self, formula: Convention) -> Iterator[Convention]:
        with _TorchNormWatcher() as watcher:
            y = self._runner.run(FLOAT32, self._runner.inputs(FLOAT32, (), 0.0))
        # On the CPU, torch's rule for CUDA autocast does not show.
        rules = ["torch"] if watcher.result is y else ["input", "promoted", "te", "weight"]
        for rounding, rule in itertools.product(get_args(Rounding), rules):
            yield formula._replace(rounding=rounding, output_dtype=rule)

    def _group_size(self) -> int | None:
        """A large first element shrinks the others of its group, and only those."""
        x = torch.ones(2, *self._runner.shape, dtype=torch.float32)
        x.view(2, -1)[1, 0] = 2.0**20
        y = self._rows_with_unit_factors(x)
        size, width = 1 + int((y[0, 1:] != y[1, 1:]).sum()), y.shape[1]
        if width % size or self._takes_any_width:  # at another width its groups might be others
            return None
        # The module's own code goes on reading its attribute.
        return size if size < width or getattr(self._module, "group_size", None) == size else None

    def _apparent_eps(self) -> float:
        """A row of c becomes gamma * c / sqrt(c² + eps), and so two such rows give eps."""
        x = torch.stack(
            [torch.full(self._runner.shape, c, dtype=torch.float32) for c in (_TINY, 2.0**20)]
        )
        y = self._rows_with_unit_factors(x)
        measured = max(_TINY**2 * (float(y[1, 0] / y[0, 0]) ** 2 - 1), 0.0)
        if not math.isfinite(measured):
            raise self._mismatch(FLOAT32)
        return measured

    def _eps_near(self, measured: float) -> float:
        """The measurement has about six digits. The module usually holds the rest."""
        held = [value for value in vars(self._module).values() if isinstance(value, float)]
        for eps in (*held, 0.0, torch.finfo(torch.float32).eps):
            if eps >= 0 and math.isclose(eps, measured, rel_tol=1e-5, abs_tol=1e-5 * _TINY**2):
                return eps
        return float(f"{measured:.5e}")

    def _rows_with_unit_factors(self, x: Tensor) -> Tensor:
        gate = torch.ones_like(x) if self._runner.is_gated else None
        weight = torch.ones_like(x[0]) if self._runner.has_weight else None
        return self._runner.run(FLOAT32, Inputs(x, gate, weight)).detach().flatten(1).double()

    # Comparing.

    def _matching(self, candidates: list[Convention], trial: Trial) -> list[Convention]:
        refusals = []
        for training, extra_dims in MODES_AND_EXTRA_DIMS:
            inputs = self._runner.inputs(trial, extra_dims, candidates[0].eps)
            try:
                y = self._runner.run(trial, inputs, training)
            except Refused as refusal:  # Falcon-H1's takes no input of four dimensions
                refusals.append(refusal)
                continue
            with trial.context():
                dtypes = {
                    rule: choose(inputs.x, inputs.weight) for rule, choose in OUTPUT_DTYPES.items()
                }
            candidates = [each for each in candidates if dtypes[each.output_dtype] == y.dtype]
            formulas = [each._replace(output_dtype="input") for each in candidates]
            agrees = {each: _agree(y, self._ours(each, inputs, y.dtype)) for each in set(formulas)}
            candidates = list(itertools.compress(candidates, map(agrees.get, formulas)))
            if not candidates:
                raise self._mismatch(trial)
        if trial.is_usual and len(refusals) == len(MODES_AND_EXTRA_DIMS):
            raise refusals[0]
        return candidates

    def _mismatch(self, trial: Trial) -> Unsuitable:
        arguments = ", ".join(forward_arguments(type(self._module)))
        of = f" of a gated norm, and it takes ({arguments})" if self._runner.is_gated else ""
        return Unsuitable(f"its results {trial.label} match no known convention{of}")

    def _check_gradients(self, convention: Convention) -> None:
        inputs = self._runner.inputs(FLOAT32, (2,), 1.0)
        leaves = [tensor.requires_grad_() for tensor in inputs if tensor is not None]
        dy = self._runner.random(*inputs.x.shape)
        expected = torch.autograd.grad(self._ours(convention, inputs, dy.dtype), leaves, dy)
        y = self._runner.run(FLOAT32, inputs)
        try:
            found = torch.autograd.grad(y, leaves, dy)
        except RuntimeError as error:
            raise Unsuitable("it gives an input or its weight no gradient") from error
        for theirs, ours in zip(found, expected, strict=True):
            if not (theirs - ours).norm() <= 1e-4 * ours.norm():
                raise Unsuitable("its gradients are not those of an RMSNorm")

    def _ours(self, convention: Convention, inputs: Inputs, out_dtype: torch.dtype) -> Tensor:
        x, gate, weight = (
            each if each is None else each.flatten(-len(self._runner.shape)) for each in inputs
        )
        y = gated_rms_norm(
            x,  # type: ignore[arg-type]
            gate,
            weight,
            convention.eps,
            **(convention.gating or Gating("silu", False))._asdict(),
            group_size=convention.group_size,
            zero_centered_gamma=convention.zero_centered_gamma,
            rounding=convention.rounding,
            out_dtype=out_dtype,
            backend="torch",
        )
        return y.view(inputs.x.shape)


def _agree(found: Tensor, expected: Tensor) -> bool:
    """Equal up to fp32 noise, but for a few elements that are a 16-bit rounding or two apart."""
    found, expected = found.detach().float(), expected.float()
    equal = torch.isclose(found, expected, rtol=1e-5, atol=0.0)
    near = torch.allclose(found, expected, rtol=2**-6, atol=1e-6)
    return near and int((~equal).sum()) <= _STRAY_SHARE * equal.numel()


class _TorchNormWatcher(TorchFunctionMode):
    """Keeps the last result of torch's own RMSNorm function."""

    result: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.rms_norm, nn.functional.rms_norm):
            self.result = result
        return result
