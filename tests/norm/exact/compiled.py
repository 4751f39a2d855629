"""Plans an exact backward for any architecture, with no device."""

import torch

from pytriton_ops.norm.exact.digits import PLANES
from pytriton_ops.norm.problem import Options
from tests.norm.compiled import DEVICES, backward_problem, info, launches_of


def exact_steps(backend, arch, shape, dtype, *, offset=0, gaps=False, **options):
    """The kernel for dx, then the one for the sum."""
    x = info(shape, dtype, offset=offset, gaps=gaps)
    state = info((PLANES, shape[-1]), torch.int64)
    problem = backward_problem(x, info(shape[-1:], dtype), Options(**options), into=state)
    return launches_of(problem, backend, DEVICES[arch])
