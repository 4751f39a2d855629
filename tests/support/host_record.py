"""What ran on a real GPU, as the host sees it.

Our kernels are noted at the launcher, since the profiler's GPU trace can lose kernels. torch's
operators come from the profiler's host side. A dispatch mode would see them too, but it would send
our functions through their registered operators, and so keep the plain eager path from the tests.
"""

from contextlib import contextmanager
from functools import cache, cached_property
from typing import NamedTuple

import torch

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
        """Those on the CPU too, since the profiler does not say where a tensor is."""
        events = sorted(self._profile.function_events, key=lambda event: event.time_range.start)
        return [e.name for e in events if _does_work(e) and not _is_part_of_another(e)]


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


def _does_work(event):
    shapes = [shape for shape in event.input_shapes if shape]
    has_elements = not shapes or any(0 not in shape for shape in shapes)
    return has_elements and event.name in _working_operators()


def _is_part_of_another(event):
    while event := event.cpu_parent:
        if event.name in _working_operators():
            return True
    return False
