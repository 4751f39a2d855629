"""Programmatic dependent launch: a kernel's launch overlaps the end of the one before it."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def launch_dependents(DEPENDENT_LAUNCH: tl.constexpr) -> None:
    """Lets the next kernel start. It makes no write visible: only the wait below does."""
    if DEPENDENT_LAUNCH:
        gdc_launch_dependents()


@triton.jit
def wait_for_previous_kernel(WAIT: tl.constexpr) -> None:
    """A dependent launch may start early, and must call this before it touches memory."""
    if WAIT:
        gdc_wait()


@triton.jit
def wait_then_launch_dependents(OVERLAPS: tl.constexpr) -> None:
    """The start of a kernel that overlaps both of its neighbours in the stream."""
    wait_for_previous_kernel(OVERLAPS)
    launch_dependents(OVERLAPS)
