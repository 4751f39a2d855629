"""What a run of the script did, seen from outside the patch."""

from collections import Counter
from contextlib import contextmanager
from typing import NamedTuple

from tests.oracles.te_stand_in.binding import NORM_CALLS
from tests.support.device import record


class Result(NamedTuple):
    losses: list
    gradients: dict
    norms: int
    folded_norms: int
    routers: int
    kernels: Counter
    calls_of_te: Counter


@contextmanager
def watch():
    seen = {}
    NORM_CALLS.clear()
    with record() as activity:
        yield seen
    seen.update(kernels=Counter(activity.kernel_names), calls_of_te=NORM_CALLS.copy())


def count_modules(model):
    import transformer_engine.pytorch as te
    from megatron.core.transformer.moe.router import Router

    modules = list(model.modules())
    folded = sum(isinstance(each, te.LayerNormLinear) for each in modules)
    alone = sum(isinstance(each, te.RMSNorm) for each in modules)
    routers = sum(isinstance(each, Router) for each in modules)
    return alone + folded, folded, routers
