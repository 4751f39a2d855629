"""Finds a module's convention by running it. Names mislead: Gemma3 has an offset, Gemma4 none.

A stand-in runs on the CPU with weights of our choosing, so the real module may be on any device,
sharded or not yet loaded, and neither its hooks nor the global random state notice anything.
"""

import itertools
import math
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pytriton_ops.nn.output_dtype import OUTPUT_DTYPES
from pytriton_ops.nn.replace.convention import Convention, Unsuitable
from pytriton_ops.norm.functional import rms_norm

_ELEMENTS = 4096  # enough to tell the orders of rounding apart, which differ in a quarter of them
_STRAY_SHARE = 0.01  # of elements, where another order of summing has tipped a rounding
_ANY_WIDTH = (48,)  # for a module that has no shape of its own


class _Trial(NamedTuple):
    label: str
    x_dtype: torch.dtype
    weight_dtype: torch.dtype
    autocast: bool = False

    def context(self) -> AbstractContextManager[Any]:
        return torch.autocast("cpu", torch.bfloat16, enabled=self.autocast)


_FLOAT32 = _Trial("in float32", torch.float32, torch.float32)
_OTHER_TRIALS = (
    _Trial("in bfloat16", torch.bfloat16, torch.bfloat16),
    _Trial("in float16", torch.float16, torch.float16),
    _Trial("with bfloat16 input and a float32 weight", torch.bfloat16, torch.float32),
    _Trial("with float32 input and a bfloat16 weight", torch.float32, torch.bfloat16),
    _Trial("under autocast", torch.float32, torch.float32, autocast=True),
)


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
        self._module = module
        self._shape = shape or _ANY_WIDTH
        self._has_weight = module._parameters.get("weight") is not None
        self._generator = torch.Generator().manual_seed(0)

    @_undisturbed()
    def convention(self) -> Convention:
        """The convention whose results, dtypes and gradients are the module's, or `Unsuitable`."""
        candidates = list(self._candidates())
        for trial in (_FLOAT32, *_OTHER_TRIALS):
            # A module may branch on its mode, or on the rank of its input.
            for training, extra_dims in ((True, (2,)), (False, (3, 2)), (False, ())):
                x, weight = self._inputs(trial, extra_dims, candidates[0].eps)
                try:
                    y = self._run(trial, x, weight, training)
                except Unsuitable:
                    if trial.x_dtype == trial.weight_dtype:
                        raise
                    continue  # no model can depend on a mix of dtypes that the module refuses
                candidates = [
                    c for c in candidates if _agree(y, self._expected(c, trial, x, weight))
                ]
                if not candidates:
                    raise Unsuitable(f"its results {trial.label} match no known convention")
        self._check_gradients(candidates[0])
        return candidates[0]

    @_undisturbed()
    def is_the_same_as(self, kind: type, attributes: dict[str, Any]) -> bool:
        """Whether the module's forward still works in a subclass that has these attributes."""
        x, weight = self._inputs(_FLOAT32, (2,), 1.0)
        changed = self._stand_in(weight, kind)
        vars(changed).update(attributes)
        try:
            return torch.equal(self._call(changed, _FLOAT32, x), self._run(_FLOAT32, x, weight))
        except Unsuitable:
            return False

    def _candidates(self) -> Iterator[Convention]:
        """The simplest come first."""
        with _TorchNormWatcher() as watcher:
            y = self._run(_FLOAT32, *self._inputs(_FLOAT32, (), 0.0))
        # On the CPU, torch's rule for CUDA autocast does not show.
        rules = ["torch"] if watcher.result is y else ["input", "promoted", "te"]
        choices = (False, True) if self._has_weight else (False,)
        eps = self._eps()
        for offset, rounds, rule in itertools.product(choices, choices, rules):
            yield Convention(eps, self._has_weight, offset, rounds, rule)

    def _eps(self) -> float:
        """A row of c becomes gamma * c / sqrt(c² + eps), and so two such rows give eps."""
        small, large = 2.0**-40, 2.0**20
        x = torch.stack([torch.full(self._shape, c, dtype=torch.float32) for c in (small, large)])
        weight = torch.ones_like(x[0]) if self._has_weight else None
        y = self._run(_FLOAT32, x, weight).detach().flatten(1).double()
        measured = max(small**2 * (float(y[1, 0] / y[0, 0]) ** 2 - 1), 0.0)
        if not math.isfinite(measured):
            raise Unsuitable(f"its results {_FLOAT32.label} match no known convention")
        # The measurement has about six digits. The module usually holds the rest.
        held = [value for value in vars(self._module).values() if isinstance(value, float)]
        for eps in (*held, 0.0, torch.finfo(torch.float32).eps):
            if eps >= 0 and math.isclose(eps, measured, rel_tol=1e-5, abs_tol=1e-5 * small**2):
                return eps
        return float(f"{measured:.5e}")

    def _inputs(
        self, trial: _Trial, extra_dims: tuple[int, ...], eps: float
    ) -> tuple[Tensor, Tensor | None]:
        scales = torch.tensor([1.0, 1000.0, 0.01, math.sqrt(eps) or 1.0], dtype=torch.float32)
        repeats = -(-_ELEMENTS // (len(scales) * math.prod((*extra_dims, *self._shape))))
        x = self._random(repeats * len(scales), *extra_dims, *self._shape)
        x *= scales.repeat(repeats).view(-1, *[1] * (x.dim() - 1))
        weight = self._random(*self._shape).to(trial.weight_dtype) if self._has_weight else None
        return x.to(trial.x_dtype), weight

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32)

    def _run(self, trial: _Trial, x: Tensor, weight: Any, training: bool = True) -> Tensor:
        return self._call(self._stand_in(weight, type(self._module), training), trial, x)

    def _stand_in(self, weight: Any, kind: type, training: bool = True) -> nn.Module:
        stand_in: nn.Module = object.__new__(kind)
        parameters = {**self._module._parameters, **({} if weight is None else {"weight": weight})}
        vars(stand_in).update(vars(self._module), _parameters=parameters, training=training)
        return stand_in

    def _call(self, stand_in: nn.Module, trial: _Trial, x: Tensor) -> Tensor:
        given = x.clone()
        try:
            with trial.context():
                y = type(self._module).forward(stand_in, given)
        except Exception as error:
            message = f"{type(error).__name__}: {error}".splitlines()[0]
            raise Unsuitable(f"it failed on a probe input on the CPU ({message})") from error
        if not isinstance(y, Tensor) or y.shape != x.shape:
            raise Unsuitable("it does not return one tensor of its input's shape")
        if not torch.equal(given, x):
            raise Unsuitable("it changes its input in place")
        return y

    def _expected(self, convention: Convention, trial: _Trial, x: Tensor, weight: Any) -> Tensor:
        with trial.context():
            out_dtype = OUTPUT_DTYPES[convention.output_dtype](x, weight)
        y = rms_norm(
            x.flatten(-len(self._shape)),
            None if weight is None else weight.flatten(),
            convention.eps,
            zero_centered_gamma=convention.zero_centered_gamma,
            round_before_weight=convention.round_before_weight,
            out_dtype=out_dtype,
            backend="torch",
        )
        return y.view(x.shape)

    def _check_gradients(self, convention: Convention) -> None:
        x, weight = self._inputs(_FLOAT32, (2,), 1.0)
        inputs = [tensor.requires_grad_() for tensor in (x, weight) if tensor is not None]
        dy = self._random(*x.shape)
        expected = torch.autograd.grad(self._expected(convention, _FLOAT32, x, weight), inputs, dy)
        y = self._run(_FLOAT32, x, weight)
        try:
            found = torch.autograd.grad(y, inputs, dy)
        except RuntimeError as error:
            raise Unsuitable("it gives its input or its weight no gradient") from error
        for theirs, ours in zip(found, expected, strict=True):
            if not (theirs - ours).norm() <= 1e-4 * ours.norm():
                raise Unsuitable("its gradients are not those of an RMSNorm")


def _agree(found: Tensor, expected: Tensor) -> bool:
    """Equal up to fp32 noise, but for a few elements that are a 16-bit rounding or two apart."""
    if found.dtype != expected.dtype:
        return False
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
