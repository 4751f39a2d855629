"""What a pass does on the simulator: launches, traffic, instructions and resources."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import gpusim
from bench import reference
from bench.cases import Case
from bench.inputs import make_inputs
from bench.providers import PROVIDERS
from bench.results import Figures
from gpusim.twins.operator import Twin
from gpusim.twins.views import tensors_in

_OVERWRITE_FIRST_ARGUMENT = ("copy_", "fill_", "zero_")


def measure(provider: str, case: Case) -> dict[str, Figures]:
    implementation = PROVIDERS[provider].build(case)
    inputs = make_inputs(case)
    original = inputs.copy() if implementation.overwrites_inputs else inputs
    if implementation.is_compiled:  # the compiler runs operators of its own
        implementation.backward(inputs, implementation.forward(inputs))
    outputs, forward = _count(case, "forward", lambda: implementation.forward(inputs))
    if case.fp8:
        reference.check(case, inputs, outputs)
        return {"forward": forward}
    gradients, backward = _count(case, "backward", lambda: implementation.backward(inputs, outputs))
    reference.check(case, original, (*outputs, *implementation.completed(gradients)))
    return {"forward": forward, "backward": backward}


def _count(case: Case, which: str, run: Callable[[], Any]) -> tuple[Any, Figures]:
    with gpusim.record() as record, operator_traffic() as operators:
        results = run()
    launches = record.launches
    moved = sum(launch.bytes_read + launch.bytes_written for launch in launches)
    requested = sum(each.requested_bytes_read + each.requested_bytes_written for each in launches)
    floor = case.floor_bytes(which)
    figures: Figures = {
        "launches": len(launches) + len(operators),
        "torch_operators": len(operators),
        "traffic": round((moved + sum(operators)) / floor, 5),
        "requested_traffic": round((requested + sum(operators)) / floor, 5),
        # In whole KiB, since loading a kernel for the first time allocates a few bytes too.
        "workspace_bytes": (record.allocated_bytes - _storage_bytes(results)) // 1024 * 1024,
    }
    if launches:
        figures |= _kernel_figures(launches, case)
    return results, figures


def _kernel_figures(launches: Sequence[gpusim.Launch], case: Case) -> Figures:
    sm_count = torch.cuda.get_device_properties(0).multi_processor_count
    main = max(launches, key=lambda launch: launch.bytes_read + launch.bytes_written)
    blocks = math.prod(main.grid)
    blocks_per_sm = min(main.resident_blocks_per_sm, math.ceil(blocks / sm_count))
    instructions = sum(launch.instructions for launch in launches) / case.elements
    warp_instructions = sum(launch.warp_instructions for launch in launches) / case.rows
    # A cooperative kernel's count would include the time that its blocks spin.
    spins = any(launch.cooperative for launch in launches)
    return {
        "instructions_per_element": None if spins else round(instructions, 2),
        "warp_instructions_per_row": None if spins else round(warp_instructions, 1),
        "registers": max(launch.registers for launch in launches),
        "spill_bytes": max(launch.stack_bytes for launch in launches),
        "bytes_in_flight_per_sm": main.peak_load_bytes_in_flight * blocks_per_sm,
        "busy_sms": min(blocks, sm_count),
    }


@contextmanager
def operator_traffic() -> Iterator[list[int]]:
    """The least that each of torch's own operators moves: its arguments and results.

    The simulator cannot see into them, and a dispatch mode would change what providers do.
    """
    traffic: list[int] = []
    run = Twin.__call__

    def run_and_count(twin: Twin, *args: Any, **kwargs: Any) -> Any:
        result = run(twin, *args, **kwargs)
        read = args[1:] if twin.name in _OVERWRITE_FIRST_ARGUMENT else args
        options = [value for name, value in kwargs.items() if name not in twin.output_names]
        operands, results = list(tensors_in((read, options))), list(tensors_in(result))
        once = sum(map(_distinct_bytes, (*operands, *results)))
        if once and (torch.Tag.pointwise in twin.operator.tags or twin.name == "copy_") and results:
            again = (_distinct_bytes(t) * (_reads(t, results[0], once) - 1) for t in operands)
            traffic.append(once + sum(again))
        elif once:
            traffic.append(once)
        return result

    with mock.patch.object(Twin, "__call__", run_and_count):
        yield traffic


def _reads(operand: Tensor, result: Tensor, moved: int) -> int:
    """How often an elementwise operator that moves so many bytes reads an operand from memory.

    It walks the result in the order of memory. An operand that is broadcast along a dimension is
    read again at each step along it, if more than L2 holds passes in one step.
    """
    if not result.is_cuda or operand.dim() == 0 or result.numel() == 0:
        return 1
    l2_bytes = torch.cuda.get_device_properties(result.device).L2_cache_size
    strides = operand.expand(result.shape).stride()
    reads, steps = 1, 1
    for dim in sorted(range(result.dim()), key=result.stride, reverse=True):
        steps *= result.shape[dim]
        if strides[dim] == 0 and moved / steps > l2_bytes:
            reads *= result.shape[dim]
    return reads


def _distinct_bytes(tensor: Tensor) -> int:
    if not tensor.is_cuda or tensor.numel() == 0:
        return 0
    sizes = [size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride]
    return math.prod(sizes) * tensor.element_size()


def _storage_bytes(results: Sequence[Tensor | None]) -> int:
    storages = [tensor.untyped_storage() for tensor in results if tensor is not None]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
