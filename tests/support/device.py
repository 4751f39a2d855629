"""Watching the GPU, whether it is real or simulated."""

import os
from contextlib import contextmanager

import torch

import gpusim
from tests.support.host_record import host_record, watch_launches

# `pytest --as-on-gpu` has the simulator take the branches that are written for a real GPU.
SIMULATED = gpusim.is_active() and not os.environ.get("TESTS_AS_ON_GPU")

if not SIMULATED:
    watch_launches()


class Activity:
    """What ran. `torch_ops` names torch's operators; `launches` holds the other kernels."""

    def __init__(self, seen):
        self._seen = seen

    @property
    def launches(self):
        return self._seen.launches

    @property
    def torch_ops(self):
        return self._seen.torch_ops

    @property
    def kernel_names(self):
        return [launch.name for launch in self.launches]


@contextmanager
def record():
    """Read the result once the block has ended. On a real GPU it is a `HostRecord`'s."""
    with gpusim.record() if SIMULATED else host_record() as seen:
        yield Activity(seen)


@contextmanager
def no_synchronisation():
    """Fails if the host waits for the device inside the block."""
    if SIMULATED:
        with gpusim.record() as counted:
            yield
        assert counted.synchronisations == 0, f"{counted.synchronisations} synchronisations"
        return
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
