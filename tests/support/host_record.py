"""What ran on a real GPU, as the host sees it.

Our kernels are noted at the launcher, since the profiler's GPU trace can lose kernels. torch's
operators come from the profiler's host side. A dispatch mode would see them too, but it would send
our functions through their registered operators, and so keep the plain eager path from the tests.
"""

from contextlib import contextmanager
from functools import cache, cached_property
from typing import NamedTuple

import torch
from torch._C._profiler import _TensorMetadata

from gpusim.twins import operators_with_kernels
from pytriton_ops import _C

_open_records = []


class NamedLaunch(NamedTuple):
    """Only the simulator knows more of a launch than its name."""

    name: str


class HostRecord:
    """Other packages' kernels are missing from it, as are those that a CUDA graph replays."""

    def __init__(self):
        self.launches = []
        self._profile = torch.autograd.profiler.profile(record_shapes=True)

    @cached_property
    def torch_ops(self):
        """From the tree of events, since the flat list does not say where a tensor is."""
        events = _outermost_working(self._profile.kineto_results.experimental_event_tree())
        return [event.name for event in sorted(events, key=lambda event: event.start_time_ns)]


@contextmanager
def host_record():
    opened = HostRecord()
    _open_records.append(opened)
    try:
        with opened._profile:
            yield opened
    finally:
        _open_records.remove(opened)


@cache
def watch_launches():
    _C.observe_launches(_note_launch)


def _note_launch(name):
    for opened in _open_records:
        opened.launches.append(NamedLaunch(name))


@cache
def _working_operators():
    return {overload.partition(".")[0] for overload in operators_with_kernels()}


def _outermost_working(events):
    for event in events:
        if event.name not in _working_operators():
            yield from _outermost_working(event.children)
        elif _does_device_work(event):
            yield event


def _does_device_work(event):
    if tensors := _tensors_of(event):
        has_elements = any(0 not in tensor.sizes for tensor in tensors)
    else:  # a factory, which hands another operator a result that is yet to be resized
        tensors, has_elements = [t for child in event.children for t in _tensors_of(child)], True
    return has_elements and any(tensor.device.type == "cuda" for tensor in tensors)


def _tensors_of(event):
    inputs = getattr(event.extra_fields, "inputs", [])  # only operators have any
    items = [item for each in inputs for item in (each if isinstance(each, list) else [each])]
    return [item for item in items if isinstance(item, _TensorMetadata)]
