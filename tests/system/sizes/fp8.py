"""The FP8 norm at one width, forward and backward."""

from pytriton_ops import rms_norm_backward
from tests.norm.inputs import normal
from tests.norm.quantized import running
from tests.support.accuracy import assert_accurate, reference


def check_fp8(width, scaling, backend):
    """The bytes are held to the plain norm's, which is held to float64 at the same width."""
    x, weight = running.inputs(32, width)
    rstd = running.run_and_check(x, weight, backend, scaling).rstd
    dy = normal(*x.shape, dtype=x.dtype, seed=2)
    dx, dweight = rms_norm_backward(dy, x, rstd, weight, backend=backend)
    exact = reference(x, weight, dy)
    for name, found in {"rstd": rstd, "dx": dx, "dweight": dweight}.items():
        assert_accurate(found, getattr(exact, name), name)
