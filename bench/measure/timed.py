"""What a pass costs on a GPU: device time, eager wall time and peak memory."""

import gc
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from bench import reference
from bench.cases import Case
from bench.inputs import Inputs, make_inputs
from bench.measure import overlap
from bench.measure.replay import Replay, each_buffer, effort, reported, stream
from bench.providers import PROVIDERS, Unavailable
from bench.providers.implementation import Implementation
from bench.results import Figures

_EAGER_SAMPLES = 3


def measure(provider: str, case: Case) -> dict[str, Figures]:
    with _on_own_stream():
        implementation, layers = _checked(provider, case)
        forward = each_buffer(lambda i: implementation.forward(layers[i]))
        if case.fp8:
            replay = _capture(case, "forward", forward, len(layers))
            timing = replay.time() | {"working_set_bytes": _bytes(case, "forward", layers)}
            _check_replay(case, layers[-1], replay)
            return {"forward": timing}
        backward = _backward_round(implementation, layers)

        def both(results: list[Any]) -> None:
            """In training's order, so that no backward finds its input still in L2."""
            forward(results)
            for index, outputs in enumerate(results):
                gradients = implementation.backward(layers[index], outputs)
                results[index] = (*(output.detach() for output in outputs), *gradients)

        figures = {}
        for which, one_round in (("forward", forward), ("backward", backward), ("both", both)):
            replay = _capture(case, which, one_round, len(layers))
            figures[which] = replay.time() | {"working_set_bytes": _bytes(case, which, layers)}
            if which == "both":
                _check_replay(case, layers[-1], replay)
            if which == "backward" and case.is_norm:
                figures[which] |= _beside_communication(provider, case, layers, replay)
            del replay
            if implementation.own_host_code:
                figures[which]["eager_us"] = _eager_us(one_round, len(layers))
        for which, peak in _peak_bytes(implementation, layers[0]).items():
            figures[which]["peak_bytes"] = peak
        return figures


def measure_one_pass(provider: str, case: Case, which: str) -> dict[str, Figures]:
    """Device time alone, for a sweep."""
    with _on_own_stream():
        implementation, layers = _checked(provider, case)
        if which == "forward":
            one_round = each_buffer(lambda i: implementation.forward(layers[i]))
        else:
            one_round = _backward_round(implementation, layers)
        return {which: _capture(case, which, one_round, len(layers)).time()}


def measure_memory(provider: str, case: Case) -> dict[str, Figures]:
    """It needs only torch's allocator, so the simulator gives a GPU's figure."""
    implementation, inputs = PROVIDERS[provider].build(case), make_inputs(case)
    implementation.backward(inputs, implementation.forward(inputs))  # compiles
    return {"both": {"peak_bytes": _peak_bytes(implementation, inputs)["both"]}}


def compile_only(provider: str, case: Case) -> dict[str, Figures]:
    """Fills the caches on disk. Many processes can do that at once, though only one can time."""
    implementation, inputs = PROVIDERS[provider].build(case), make_inputs(case)
    implementation.backward(inputs, implementation.forward(inputs))
    torch.cuda.synchronize()
    return {}


def measure_copy(case: Case | None) -> dict[str, Figures]:
    """The faster of the driver's copy and an elementwise kernel, at a case's size or at 1 GiB."""
    moved = case.floor_bytes("forward") if case else 2 * effort().copy_bytes
    with _on_own_stream():
        buffers = effort().buffers(moved)
        sources = [torch.randn(max(1, moved // 8), device="cuda") for _ in range(buffers)]
        rounds = effort().rounds(moved, buffers)
        copies = (lambda i: sources[i].clone(), lambda i: sources[i].neg())
        times = [Replay(each_buffer(copy), buffers, rounds).time() for copy in copies]
    fastest = min(times, key=lambda figures: figures["device_us"] or 0)
    return {"forward": fastest | {"moved_bytes": moved}}


@contextmanager
def _on_own_stream() -> Iterator[None]:
    with torch.cuda.stream(stream()):
        yield
    torch.cuda.synchronize()


def _checked(provider: str, case: Case) -> tuple[Implementation, list[Inputs]]:
    """The implementation, found to be right, and the inputs of enough layers to overflow L2."""
    implementation, inputs = PROVIDERS[provider].build(case), make_inputs(case)
    if implementation.synchronises:
        raise Unavailable("it waits for the device, so no CUDA graph can time it")
    implementation.check(case, inputs)
    buffers = effort().buffers(min(filter(None, map(case.floor_bytes, ("forward", "backward")))))
    return implementation, [inputs, *(inputs.copy() for _ in range(buffers - 1))]


def _backward_round(
    implementation: Implementation, layers: Sequence[Inputs]
) -> Callable[[list[Any]], None]:
    """It keeps the forward's results, and so must outlive any graph that is captured from it."""
    outputs = [implementation.forward(inputs) for inputs in layers]
    return each_buffer(lambda i: implementation.backward(layers[i], outputs[i]))


def _capture(
    case: Case, which: str, one_round: Callable[[list[Any]], None], buffers: int
) -> Replay:
    return Replay(one_round, buffers, effort().rounds(case.floor_bytes(which), buffers))


def _bytes(case: Case, which: str, layers: Sequence[Inputs]) -> int:
    return len(layers) * case.floor_bytes(which)


def _check_replay(case: Case, inputs: Inputs, replay: Replay) -> None:
    """A kernel that went to another stream would be missing from the graph, and seem fast."""
    results: Sequence[Tensor | None] = replay.results[-1]
    for result in results:
        if result is not None:
            result.fill_(torch.nan if result.is_floating_point() else -1)
    replay.run()
    reference.check(case, inputs, results)


def _beside_communication(
    provider: str, case: Case, layers: Sequence[Inputs], replay: Replay
) -> Figures:
    held = overlap.held_sms()
    figures: Figures = {"held_sms": held, "overlapped_us": overlap.time_beside_holder(replay)}
    if PROVIDERS[provider].takes_sm_margin:
        implementation = PROVIDERS[provider].build(case, sm_margin=held)
        implementation.check(case, layers[0])
        one_round = _backward_round(implementation, layers)
        with_margin = _capture(case, "backward", one_round, len(layers))
        figures["overlapped_with_margin_us"] = overlap.time_beside_holder(with_margin)
    return figures


def _eager_us(one_round: Callable[[list[Any]], None], buffers: int) -> float | None:
    """Calls back to back with one wait at the end: the slower of the host and the device."""
    results: list[Any] = [None] * buffers
    rounds = max(1, min(effort().max_calls, 32) // buffers)
    samples = []
    for _ in range(1 + _EAGER_SAMPLES):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(rounds):
            one_round(results)
        torch.cuda.synchronize()
        samples.append(1e6 * (time.perf_counter() - start) / (rounds * buffers))
    return reported(statistics.median(samples[1:]))  # the first filled the allocator's cache


@cache
def _trivial_leaf() -> Tensor:
    return torch.ones(1, device="cuda", requires_grad=True)


def start_peak() -> int:
    """Starts the allocator's peak afresh, and returns the bytes that it holds now."""
    # What is freed meanwhile would hide as much, and autograd's thread frees its last work late.
    trivial = _trivial_leaf()
    torch.autograd.grad(trivial * 2, trivial, trivial.detach())
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    return torch.cuda.memory_allocated()


def _peak_bytes(implementation: Implementation, inputs: Inputs) -> dict[str, int]:
    """Beyond what was allocated when the pass began; results count."""
    before_forward = start_peak()
    outputs = implementation.forward(inputs)
    in_forward = torch.cuda.max_memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    before_backward = torch.cuda.memory_allocated()
    implementation.backward(inputs, outputs)
    in_backward = torch.cuda.max_memory_allocated()
    return {
        "forward": in_forward - before_forward,
        "backward": in_backward - before_backward,
        "both": max(in_forward, in_backward) - before_forward,
    }
