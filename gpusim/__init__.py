"""A simulated GPU: torch sees `cuda:0` and `cuda:1`, and compiled kernels run on the CPU.

It shows that code is right and counts its work; it gives no time.
See docs/development/simulator.md.
"""

from gpusim.driver import is_active
from gpusim.installation import has_real_gpu, install, install_if_no_gpu
from gpusim.recording import Launch, Record, record, schedule

__all__ = [
    "Launch",
    "Record",
    "has_real_gpu",
    "install",
    "install_if_no_gpu",
    "is_active",
    "record",
    "schedule",
]
