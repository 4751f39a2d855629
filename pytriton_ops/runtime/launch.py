"""Turns a plan into a prepared call, which `csrc` runs: the same way for CUDA and Triton."""

import struct
from collections.abc import Callable, Sequence
from functools import cache
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from pytriton_ops import _C
from pytriton_ops.runtime import cuda, torch_private, triton
from pytriton_ops.runtime.device import describe_device
from pytriton_ops.runtime.kernel import Binary, Multiple, Scalar, Variant
from pytriton_ops.runtime.plan import HostStep, Launch, Plan, Workspace
from pytriton_ops.runtime.problem import Integer, Number, TensorInfo


def _on_device(index: int, function: Callable[..., Any], *arguments: Any) -> Any:
    with torch.cuda.device(index):
        return function(*arguments)


_DEVICE = _C.DeviceFunctions(
    current_device=torch_private.current_device,
    current_stream=torch_private.current_stream,
    on_device=_on_device,
    allocate=torch_private.allocate_on_current_gpu,
    free=torch_private.free_on_gpu,
)
TENSORS = _C.Tensors(torch_private.dlpack_api, [Tensor, torch.nn.Parameter], Tensor.is_neg)

_READINGS = {TensorInfo: _C.Reading.ADDRESS, Number: _C.Reading.FLOAT, Integer: _C.Reading.INTEGER}


def prepare(
    plan: Plan, argument_names: Sequence[str], results: Sequence[TensorInfo | None]
) -> Callable[..., tuple[Any, ...]]:
    """Compiles and loads what the plan needs. The function that it returns takes the arguments."""
    prepared = _Builder(plan.device.index, argument_names)
    for step in plan.steps:
        if isinstance(step, Launch):
            prepared.add_launch(step)
        elif isinstance(step, Workspace):
            prepared.add_workspace(step)
        else:
            prepared.add_host_step(step)
    prepared.call.set_results([info and prepared.slot_of(info.name) for info in results])
    return prepared.call.run


def compile_variant(variant: Variant, arch: int) -> Binary:
    return (cuda if variant.language == "cuda" else triton).compile_variant(variant, arch)


@cache
def load(variant: Variant, device_index: int) -> tuple[_C.Kernel, Binary]:
    binary = compile_variant(variant, describe_device(device_index).arch)
    kernel = _C.Kernel(device_index, binary.cubin, binary.name, binary.threads, binary.shared_bytes)
    return kernel, binary._replace(cubin=b"")


class _Builder:
    def __init__(self, device_index: int, argument_names: Sequence[str]) -> None:
        self._device_index = device_index
        self._slots = {name: slot for slot, name in enumerate(argument_names)}
        self.call = _C.PreparedCall(TENSORS, _DEVICE, device_index, len(argument_names))

    def slot_of(self, name: str) -> int:
        if name not in self._slots:  # an item of a list, such as "losses[1]"
            whole, _, index = name.removesuffix("]").partition("[")
            self.add_host_step(HostStep(itemgetter(int(index)), (whole,), name))
        return self._slots[name]

    def add_host_step(self, step: HostStep) -> None:
        self.call.add_host_step(step.function, [self.slot_of(name) for name in step.inputs])
        self._slots[step.result] = len(self._slots)

    def add_workspace(self, workspace: Workspace) -> None:
        self.call.add_workspace(workspace.bytes)
        self._slots[workspace.name] = len(self._slots)

    def add_launch(self, launch: Launch) -> None:
        kernel, binary = load(launch.kernel, self._device_index)
        parameters = [_members(launch, parameter) for parameter in binary.parameters]
        words, reads = [], []
        for position, member in enumerate(member for each in parameters for member in each):
            value = member.value if isinstance(member, Multiple) else member
            if isinstance(value, (TensorInfo, Number, Integer)):
                kind = TensorInfo if getattr(value, "is_on_device", False) else type(value)
                reads.append((position, self.slot_of(value.name), _READINGS[kind]))
                value = 0
            packed = struct.pack("f" if isinstance(value, float) else "q", value)
            words.append(int.from_bytes(packed, "little"))
        grid = (*launch.grid, 1, 1)[:3]
        launcher = _C.Launcher(kernel, grid, list(map(len, parameters)), launch.dependent)
        self.call.add_launch(launcher, words, reads)


def _members(launch: Launch, parameter: tuple[str, int | None] | None) -> list[Scalar]:
    argument = launch.arguments[parameter[0]] if parameter else None
    if parameter is None or argument is None:
        return [0]
    members = argument if isinstance(argument, list) else [argument]
    return members if parameter[1] is None else [members[parameter[1]]]
