"""What the forward and backward of a part of a model cost, in each of several variants."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
from torch import Tensor

import gpusim
from bench.measure.counted import operator_traffic
from bench.measure.timed import start_peak
from bench.providers import Unavailable
from bench.reference import WrongResult

_TIMED_STEPS, _SAMPLES = 20, 5
_TOLERANCE = 8 * 2.0**-7  # the variants round to bf16 at different places, many times over

Step = Callable[[], tuple[Tensor, ...]]  # returns the output and every gradient
Variant = Callable[[], AbstractContextManager[Step]]


class Cost(NamedTuple):
    """Each of torch's own operators counts as one launch. A GPU gives a time and no counts."""

    peak_bytes: int  # beyond the inputs and weights; the gradients count
    launches: int | None = None
    moved_bytes: int | None = None
    milliseconds: float | None = None


def costs(variants: Mapping[str, Variant]) -> Iterator[tuple[str, Cost | str]]:
    """Each must give the first one's results. One that cannot run here gives the reason."""
    expected: list[Tensor] = []
    for name, variant in variants.items():
        try:
            with variant() as step:
                cost, results = (_count if gpusim.is_active() else _time)(step)
        except ModuleNotFoundError as error:
            yield name, f"{error.name} is not installed"
        except Unavailable as reason:
            yield name, str(reason)
        else:
            expected = expected or results
            _check(name, results, expected)
            yield name, cost


def table(title: str, variants: Mapping[str, Variant]) -> Iterator[str]:
    how = "counted" if gpusim.is_active() else "timed"
    yield f"{title}, {how} on {torch.cuda.get_device_name()}.\n"
    columns = ["Launches", "MB moved"] if gpusim.is_active() else ["ms"]
    yield f"| Forward and backward | {' | '.join(columns)} | Peak MB |"
    yield "|---|" + "--:|" * (len(columns) + 1)
    for name, cost in costs(variants):
        if isinstance(cost, str):
            yield f"| {name} | not measured: {cost} |"
        elif cost.moved_bytes is None:
            yield f"| {name} | {cost.milliseconds:.3f} | {cost.peak_bytes / 1e6:.1f} |"
        else:
            moved, peak = cost.moved_bytes / 1e6, cost.peak_bytes / 1e6
            yield f"| {name} | {cost.launches} | {moved:.1f} | {peak:.1f} |"


def _count(step: Step) -> tuple[Cost, list[Tensor]]:
    before = start_peak()
    with gpusim.record() as record, operator_traffic() as operators:
        results = step()
    moved = sum(launch.bytes_read + launch.bytes_written for launch in record.launches)
    launches, peak = len(record.launches), torch.cuda.max_memory_allocated() - before
    return Cost(peak, launches + len(operators), moved + sum(operators)), _on_cpu(results)


def _time(step: Step) -> tuple[Cost, list[Tensor]]:
    """Wall time, since in eager mode the host's share is part of what the swap changes."""
    results, samples = _on_cpu(step()), []
    before = start_peak()
    for _ in range(_SAMPLES):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(_TIMED_STEPS):
            step()
        torch.cuda.synchronize()
        samples.append(1e3 * (time.perf_counter() - start) / _TIMED_STEPS)
    peak = torch.cuda.max_memory_allocated() - before
    return Cost(peak, milliseconds=statistics.median(samples)), results


def _on_cpu(results: Sequence[Tensor]) -> list[Tensor]:
    return [result.detach().cpu() for result in results]


def _check(name: str, results: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    for place, (found, true) in enumerate(zip(results, expected, strict=True)):
        error = (found.float() - true).square_().sum().sqrt() / true.float().square().sum().sqrt()
        if not error <= _TOLERANCE:  # also if it is NaN
            raise WrongResult(
                f"result {place} of {name} is off by {error:.2g} of its size; "
                f"expected at most {_TOLERANCE:.2g}"
            )
