"""Counts the matrix products inside our operators, with no mode that would change their path."""

from contextlib import contextmanager
from types import SimpleNamespace

import torch


@contextmanager
def products():
    """Afterwards, `multiplications` is the number that they took in all."""
    made = SimpleNamespace()
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, record_shapes=True) as profile:
        yield made

    def is_product(event):
        return event is not None and event.name in ("aten::mm", "aten::addmm", "aten::addmm_")

    def is_outermost(event):  # the simulator runs a product on the CPU inside each
        return event.cpu_parent is None or (
            not is_product(event.cpu_parent) and is_outermost(event.cpu_parent)
        )

    made.multiplications = 0
    for event in filter(is_outermost, filter(is_product, profile.events())):
        first = event.name != "aten::mm"
        (rows, inner), (_, columns) = event.input_shapes[first : first + 2]
        made.multiplications += rows * inner * columns
