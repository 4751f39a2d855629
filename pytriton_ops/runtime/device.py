"""What launch plans need to know about a GPU."""

from dataclasses import dataclass
from functools import cache

from pytriton_ops import _C

# Values of the driver's CUdevice_attribute.
_SM_COUNT, _L2_BYTES, _MAJOR, _MINOR, _SHARED_BYTES_OPT_IN = 16, 38, 75, 76, 97
_THREADS_PER_SM = 39


@dataclass(frozen=True)
class Device:
    index: int
    arch: int  # 90 for sm_90
    sm_count: int
    shared_bytes: int  # the most that one block may use
    l2_bytes: int
    threads_per_sm: int

    @property
    def has_dependent_launch(self) -> bool:
        return self.arch >= 90


@cache
def describe_device(index: int) -> Device:
    def attribute(which: int) -> int:
        return _C.device_attribute(index, which)

    return Device(
        index=index,
        arch=10 * attribute(_MAJOR) + attribute(_MINOR),
        sm_count=attribute(_SM_COUNT),
        shared_bytes=attribute(_SHARED_BYTES_OPT_IN),
        l2_bytes=attribute(_L2_BYTES),
        threads_per_sm=attribute(_THREADS_PER_SM),
    )
