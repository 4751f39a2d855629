"""The GPUs that can be simulated."""

import ctypes


class Profile(ctypes.Structure):
    """Mirrors `Profile` in native/api/device.h."""

    _fields_ = (
        ("name", ctypes.c_char * 64),
        ("architecture", ctypes.c_int),
        ("sm_count", ctypes.c_int),
        ("shared_bytes_per_block", ctypes.c_int),
        ("threads_per_sm", ctypes.c_int),
        ("blocks_per_sm", ctypes.c_int),
        ("l2_bytes", ctypes.c_int),
        ("memory_gib", ctypes.c_int),
        ("clock_khz", ctypes.c_int),
        ("memory_clock_khz", ctypes.c_int),
        ("memory_bus_bits", ctypes.c_int),
    )


_H100 = Profile(
    name=b"Simulated H100 (gpusim)",
    architecture=90,
    sm_count=132,
    shared_bytes_per_block=227 << 10,
    threads_per_sm=2048,
    blocks_per_sm=32,
    l2_bytes=50 << 20,
    memory_gib=80,
    clock_khz=1_980_000,
    memory_clock_khz=2_619_000,
    memory_bus_bits=5120,
)


def _h100_with(**changes: bytes | int) -> Profile:
    return Profile(**{name: getattr(_H100, name) for name, *_ in Profile._fields_} | changes)


PROFILES = {
    "h100": _H100,
    "h200": _h100_with(
        name=b"Simulated H200 (gpusim)",
        l2_bytes=60 << 20,
        memory_gib=140,
        memory_clock_khz=3_201_000,
        memory_bus_bits=6016,
    ),
    "a100": Profile(
        name=b"Simulated A100 (gpusim)",
        architecture=80,
        sm_count=108,
        shared_bytes_per_block=163 << 10,
        threads_per_sm=2048,
        blocks_per_sm=32,
        l2_bytes=40 << 20,
        memory_gib=80,
        clock_khz=1_410_000,
        memory_clock_khz=1_593_000,
        memory_bus_bits=5120,
    ),
    "l40s": Profile(
        name=b"Simulated L40S (gpusim)",
        architecture=89,
        sm_count=142,
        shared_bytes_per_block=99 << 10,
        threads_per_sm=1536,
        blocks_per_sm=24,
        l2_bytes=96 << 20,
        memory_gib=48,
        clock_khz=2_520_000,
        memory_clock_khz=9_001_000,
        memory_bus_bits=384,
    ),
    # GPUs that the compilers do not know: one of a known major version, and one of an unknown.
    "sm_109": _h100_with(name=b"Simulated future GPU (gpusim)", architecture=109),
    "sm_190": _h100_with(name=b"Simulated future GPU (gpusim)", architecture=190),
}
