"""Which architecture to compile for, on a GPU that may be newer than the compilers.

An architecture is a number such as 90 for sm_90; all but its last digit is its major version.
"""

from collections.abc import Iterable

# Those that every supported Triton compiles for. It cannot be asked, and may abort on any other.
_KNOWN_TO_TRITON = (80, 86, 87, 89, 90, 100, 103, 120, 121)
# From here on, Triton's machine code runs only on the very GPU that it was made for. This one's PTX
# has all that our kernels use, and nothing that a later GPU lacks.
PORTABLE_PTX_ARCH = 90


def nearest_known(arch: int, known: Iterable[int]) -> int | None:
    """Machine code runs on later minor versions of its own major version, and on nothing else."""
    return max((each for each in known if each // 10 == arch // 10 and each <= arch), default=None)


def triton_target(arch: int) -> int | None:
    """If it is `PORTABLE_PTX_ARCH` for a later GPU, the driver must compile the PTX."""
    if arch in _KNOWN_TO_TRITON or arch < PORTABLE_PTX_ARCH:
        return nearest_known(arch, _KNOWN_TO_TRITON)
    return PORTABLE_PTX_ARCH if arch // 10 <= max(_KNOWN_TO_TRITON) // 10 else None
