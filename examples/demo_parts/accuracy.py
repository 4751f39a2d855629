"""Gives a model's own activations and gradients to our kernels, to TE's and to float64."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from peers import te_library
from pytriton_ops import RMSNorm, rms_norm_backward, rms_norm_forward

KERNEL_BACKENDS = ("cuda", "triton")
_RESULTS = ("y", "dx", "dweight")


class Sample(NamedTuple):
    """One call of one norm."""

    x: Tensor
    weight: Tensor
    dy: Tensor
    eps: float
    zero_centered_gamma: bool

    def to(self, dtype: torch.dtype) -> "Sample":
        return self._replace(x=self.x.to(dtype), weight=self.weight.to(dtype), dy=self.dy.to(dtype))


@contextmanager
def sampling_norms(model: nn.Module) -> Iterator[list[Sample]]:
    """Collects a sample from each norm in a forward and backward pass."""
    samples = []

    def keep(norm: RMSNorm, x: Tensor, dy: Tensor) -> None:
        weight = norm.weight.detach().flatten()
        x, dy = (tensor.detach().reshape(-1, len(weight)).contiguous() for tensor in (x, dy))
        samples.append(Sample(x, weight, dy, norm.eps, norm.zero_centered_gamma))

    def after_forward(norm: Any, inputs: tuple[Tensor, ...], y: Tensor) -> None:
        y.register_hook(partial(keep, norm, inputs[0]))

    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, RMSNorm) and module.weight is not None:
                hooks.enter_context(module.register_forward_hook(after_forward))
        yield samples


def relative_error(found: Tensor, expected: Tensor) -> float:
    found, expected = found.cpu().double(), expected.cpu().double()
    return float((found - expected).norm() / expected.norm().clamp_min(1e-300))


def print_comparison(samples: list[Sample]) -> None:
    providers: dict[str, Callable[[Sample], tuple[Tensor, ...]]] = {
        backend: partial(_run, rms_norm_forward, rms_norm_backward, backend=backend)
        for backend in KERNEL_BACKENDS
    }
    pairs = [(backend, "float64") for backend in KERNEL_BACKENDS]
    if reason := te_library.unavailable_reason():
        print(f"\nTransformer Engine is left out: {reason}")
    else:
        providers["TE"] = partial(_run, te_library.rmsnorm_forward, te_library.rmsnorm_backward)
        pairs += [("TE", "float64"), *[(backend, "TE") for backend in KERNEL_BACKENDS]]
    providers["float64"] = _in_float64

    print(f"\nRelative RMS error on the activations and gradients of {len(samples)} norms")
    print(" " * 18 + "".join(f"{name:>12}" for name, _ in pairs))
    print(" " * 18 + "".join(f"{'vs ' + baseline:>12}" for _, baseline in pairs))
    for dtype_name in ("bfloat16", "float32"):
        squares: dict[Any, float] = defaultdict(float)
        for sample in samples:
            rounded = sample.to(getattr(torch, dtype_name))
            results = {name: provide(rounded) for name, provide in providers.items()}
            for name, baseline in pairs:
                errors = map(relative_error, results[name], results[baseline])
                for result, error in zip(_RESULTS, errors, strict=True):
                    squares[result, name, baseline] += error**2 / len(samples)
        for result in _RESULTS:
            cells = [f"{math.sqrt(squares[result, name, base]):>12.2e}" for name, base in pairs]
            print(f"{dtype_name:<10}{result:<8}" + "".join(cells), flush=True)


def _run(
    forward: Callable[..., Any], backward: Callable[..., Any], sample: Sample, **options: Any
) -> tuple[Tensor, ...]:
    x, weight, dy, eps, options["zero_centered_gamma"] = sample
    y, rstd = forward(x, weight, eps, **options)
    return y, *backward(dy, x, rstd, weight, **options)


def _in_float64(sample: Sample) -> tuple[Tensor, ...]:
    x, weight = (tensor.cpu().double().requires_grad_() for tensor in (sample.x, sample.weight))
    rstd = (x.square().mean(-1, keepdim=True) + sample.eps).rsqrt()
    y = x * rstd * (weight + sample.zero_centered_gamma)
    return y.detach(), *torch.autograd.grad(y, (x, weight), sample.dy.cpu().double())
