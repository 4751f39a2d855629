"""The calls with which a module is probed.

A stand-in runs on the CPU with weights of our choosing, so the real module may be on any device,
sharded or not yet loaded, and neither its hooks nor the global random state notice anything.
"""

import math
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pytriton_ops.nn.replace.candidates import forward_arguments
from pytriton_ops.nn.replace.convention import Unsuitable

_ELEMENTS = 4096  # enough to tell the orders of rounding apart, which differ in a quarter of them
_ANY_WIDTH = (48,)  # for a module that has no shape of its own


class Trial(NamedTuple):
    label: str
    x_dtype: torch.dtype
    weight_dtype: torch.dtype
    autocast: bool = False
    gate_dtype: torch.dtype | None = None  # by default x's
    omits_gate: bool = False
    scale: float = 1.0  # of x and the weight

    @property
    def is_usual(self) -> bool:
        """No model can depend on an unusual call that the module refuses."""
        return self.x_dtype == self.weight_dtype and not (self.gate_dtype or self.omits_gate)

    def context(self) -> AbstractContextManager[Any]:
        return torch.autocast("cpu", torch.bfloat16, enabled=self.autocast)


FLOAT32 = Trial("in float32", torch.float32, torch.float32)
OTHER_TRIALS = (
    Trial("in bfloat16", torch.bfloat16, torch.bfloat16),
    Trial("in float16", torch.float16, torch.float16),
    Trial("with bfloat16 input and a float32 weight", torch.bfloat16, torch.float32),
    Trial("with float32 input and a bfloat16 weight", torch.float32, torch.bfloat16),
    Trial("under autocast", torch.float32, torch.float32, autocast=True),
    Trial("with huge values", torch.float32, torch.float32, scale=2.0**40),  # which some clamp
)
GATE_TRIALS = (
    Trial("with a float32 gate", torch.bfloat16, torch.bfloat16, gate_dtype=torch.float32),
    Trial("with a bfloat16 gate", torch.float32, torch.bfloat16, gate_dtype=torch.bfloat16),
    Trial("without a gate", torch.bfloat16, torch.bfloat16, omits_gate=True),
    Trial("without a gate", torch.bfloat16, torch.float32, omits_gate=True),
)
# A module may branch on its mode, or on the rank of its input.
MODES_AND_EXTRA_DIMS = ((True, (2,)), (False, (3, 2)), (False, ()))


class Inputs(NamedTuple):
    x: Tensor
    gate: Tensor | None
    weight: Tensor | None


class Refused(Unsuitable):
    """The module raised an exception."""


class Runner:
    """Makes a trial's inputs, and runs a stand-in for the module on them."""

    def __init__(self, module: nn.Module, shape: tuple[int, ...]) -> None:
        self._module = module
        self.shape = shape or _ANY_WIDTH
        self.has_weight = module._parameters.get("weight") is not None
        self.is_gated = len(forward_arguments(type(module))) == 2
        self._generator = torch.Generator().manual_seed(0)

    def inputs(self, trial: Trial, extra_dims: tuple[int, ...], eps: float) -> Inputs:
        scales = torch.tensor([1.0, 1000.0, 0.01, math.sqrt(eps) or 1.0], dtype=torch.float32)
        repeats = -(-_ELEMENTS // (len(scales) * math.prod((*extra_dims, *self.shape))))
        x = self.random(repeats * len(scales), *extra_dims, *self.shape)
        x *= trial.scale * scales.repeat(repeats).view(-1, *[1] * (x.dim() - 1))
        gate = weight = None
        if self.is_gated and not trial.omits_gate:
            gate = (2 * self.random(*x.shape)).to(trial.gate_dtype or trial.x_dtype)
        if self.has_weight:
            weight = (trial.scale * self.random(*self.shape)).to(trial.weight_dtype)
        return Inputs(x.to(trial.x_dtype), gate, weight)

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32)

    def run(self, trial: Trial, inputs: Inputs, training: bool = True) -> Tensor:
        stand_in = self.stand_in(inputs.weight, type(self._module), training)
        return self.call(stand_in, trial, inputs)

    def stand_in(self, weight: Any, kind: type, training: bool = True) -> nn.Module:
        stand_in: nn.Module = object.__new__(kind)
        parameters = {**self._module._parameters, **({} if weight is None else {"weight": weight})}
        vars(stand_in).update(vars(self._module), _parameters=parameters, training=training)
        return stand_in

    def call(self, stand_in: nn.Module, trial: Trial, inputs: Inputs) -> Tensor:
        tensors = [tensor for tensor in (inputs.x, inputs.gate) if tensor is not None]
        given = [tensor.clone() for tensor in tensors]
        try:
            with trial.context():
                y = type(self._module).forward(stand_in, *given)
        except Exception as error:
            message = f"{type(error).__name__}: {error}".splitlines()[0]
            raise Refused(f"it failed on a probe input on the CPU ({message})") from error
        if not isinstance(y, Tensor) or y.shape != inputs.x.shape:
            raise Unsuitable("it does not return one tensor of its input's shape")
        if not all(map(torch.equal, given, tensors)):
            raise Unsuitable("it changes its input in place")
        return y
