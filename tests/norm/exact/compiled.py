"""Plans an exact backward for any architecture, with no device."""

import torch

from pytriton_ops.norm.exact.digits import PLANES
from pytriton_ops.norm.kernel_backend import KERNELS
from pytriton_ops.norm.plan import plan_backward
from pytriton_ops.norm.problem import BackwardProblem, Options, Wanted
from pytriton_ops.norm.rules import RULES
from tests.norm.compiled import DEVICES, info


def exact_steps(backend, arch, shape, dtype, *, offset=0, gaps=False, **options):
    """The kernel for dx, then the one for the sum."""
    x = info(shape, dtype, offset=offset, gaps=gaps)
    weight, rstd = info(shape[-1:], dtype), info(shape[:-1], torch.float32)
    state = info((PLANES, shape[-1]), torch.int64)
    wanted = Wanted(dtype, None, True)
    problem = BackwardProblem(x, weight, Options(**options), x, rstd, None, state, wanted)
    return plan_backward(problem, KERNELS[backend], DEVICES[arch], RULES).steps
