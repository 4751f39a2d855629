"""Device time beside a kernel that holds some SMs. It takes no bandwidth, as a collective would."""

import statistics
from functools import cache
from pathlib import Path

import torch

import gpusim
from bench.measure.replay import Replay, effort, reported
from pytriton_ops import _C
from pytriton_ops.runtime.cuda import nvrtc
from pytriton_ops.runtime.device import describe_device

_SOURCE = Path(__file__).with_name("hold_sms.cu")
_PATIENCE = 20  # how many times slower than alone the work may run before the holder gives up
_EXTRA_PATIENCE_US = 200_000  # for a host that is slow to launch it


def held_sms() -> int:
    """An eighth of the GPU: 16 of an H100's 132."""
    return max(1, describe_device(0).sm_count // 8)


def time_beside_holder(replay: Replay) -> float | None:
    """The median microseconds per call. None if the work waited for the holder to leave.

    A cooperative launch that needs the whole GPU does that.
    """
    replays = max(2, effort().replays // 2)
    alone_us = replay.sample(1)[0] * replay.calls * (replays + 1)
    # A poll takes about a microsecond. The simulator runs one kernel at a time, so none can wait.
    polls = 2 if gpusim.is_active() else int(_PATIENCE * alone_us) + _EXTRA_PATIENCE_US

    device, blocks = describe_device(0), held_sms()
    signals = torch.zeros(3, dtype=torch.int32, device="cuda")
    address = signals.data_ptr()
    # Loading a kernel may wait for all that run, so all three are loaded before one starts.
    hold = _C.Launcher(_kernel("hold_sms", device.shared_bytes), (blocks, 1, 1), [1, 1], False)
    wait = _C.Launcher(_kernel("wait_for_holder"), (1, 1, 1), [1, 1, 1], False)
    release = _C.Launcher(_kernel("release_holder"), (1, 1, 1), [1], False)
    holder_stream = _holder_stream().cuda_stream
    own_stream = torch.cuda.current_stream().cuda_stream
    torch.cuda.synchronize()
    hold.run(holder_stream, [address, polls])
    try:
        wait.run(own_stream, [address, blocks, polls])
        samples = replay.sample(replays)
    finally:
        release.run(own_stream, [address])
        torch.cuda.synchronize()
    arrived, released, gave_up = signals.tolist()
    if (arrived, released) != (blocks, 1):
        raise RuntimeError(f"{arrived} of the {blocks} blocks that hold SMs ran")
    return None if gave_up else reported(statistics.median(samples))


@cache
def _kernel(name: str, shared_bytes: int = 0) -> _C.Kernel:
    return _C.Kernel(0, _cubin(describe_device(0).arch), name, 1, shared_bytes)


@cache
def _cubin(arch: int) -> bytes:
    options = ("-lineinfo", f"--gpu-architecture=sm_{arch}")
    return nvrtc().compile(_SOURCE.name, {_SOURCE.name: _SOURCE.read_text()}, options)


@cache
def _holder_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream(priority=-1)
