"""The program that compute-sanitizer watches leaves no kernel out."""

from pathlib import Path

from bench import every_kernel
from tests.support.device import record

KERNELS = Path(__file__).parents[2] / "kernels"


def test_every_kernel_is_launched(backend):
    with record() as activity:
        every_kernel.check(backend)
    assert set(activity.kernel_names) == {path.stem for path in KERNELS.glob("cuda/*/*.cu")}
