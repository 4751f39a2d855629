"""Runs rows of the matrix in one process group, and holds their results against the reference."""

import gc
import os
import warnings
from importlib.util import find_spec
from typing import NamedTuple

import pytest
import torch

from tests.conftest import CACHE
from tests.support.accuracy import relative_rms_error
from tests.support.device import SIMULATED
from tests.support.gloo import share_groups
from tests.support.processes import run_ranks
from tests.system.layouts import megatron_reference
from tests.system.layouts.megatron_case import shard

needs_megatron = pytest.mark.skipif(not find_spec("megatron"), reason="needs megatron-core")

# An error relative to a whole tensor, in units of the dtype's epsilon. A gradient passes through
# about a hundred operators. In fp32 each may add an error; in bf16 their errors add as a root.
TOLERANCES = {
    torch.float32: 128 * torch.finfo(torch.float32).eps,
    torch.bfloat16: 128**0.5 * torch.finfo(torch.bfloat16).eps / 2,
}


class RankResult(NamedTuple):
    losses: list[dict[str, float] | None]  # None but on the last stage
    gradients: dict
    kernels: set[str]


def can_run(case):
    return SIMULATED or case.pp == 1


def skip_unless_it_can_run(case):
    if not can_run(case):
        pytest.skip("a pipeline needs the simulator: gloo cannot send from a real GPU's memory")


def run_cases(cases, world_size, timeout=1200):
    """The results, by rank, of each case that can run."""
    cases = list(filter(can_run, cases))
    by_rank = run_ranks(_train_all, world_size, cases, timeout=timeout)
    return dict(zip(cases, zip(*by_rank, strict=True), strict=True))


def _train_all(rank, world_size, cases):
    warnings.simplefilter("ignore")  # Megatron's, about TE and Apex
    # Norm recompute builds a small extension of Megatron's.
    os.environ["TORCH_EXTENSIONS_DIR"] = str(CACHE / "extensions")
    from tests.system.layouts.megatron_training import train

    share_groups()
    gc.freeze()  # so that collecting each case's garbage is quick
    results = []
    for case in cases:
        try:
            results.append(RankResult(*train(case)))
        except Exception as error:
            raise RuntimeError(f"in the case {case.name!r}") from error
    return results


def errors_of(case, ranks):
    """The worst relative error of each logged loss and each gradient, on any rank."""
    expected = megatron_reference.train(case, len(ranks))
    errors = {}

    def note(name, error):
        errors[name] = max(errors.get(name, 0.0), torch.inf if error != error else error)

    for rank in ranks:
        for logged, wanted in zip(rank.losses, expected.losses, strict=True):
            if logged is not None:
                assert logged.keys() == wanted.keys()
                for name, value in wanted.items():
                    note(name, abs(logged[name] / value - 1))
        for place, gradient in rank.gradients.items():
            note(place.name, relative_rms_error(gradient, shard(expected.gradients, place)))
    assert errors.keys() == expected.gradients.keys() | expected.losses[0].keys()
    return errors


def assert_matches_reference(case, ranks):
    tolerance = TOLERANCES[case.dtype] * case.steps**0.5  # every step rounds the weights again
    errors = errors_of(case, ranks)
    for kind, suffix in (("loss", "loss"), ("gradient", "weight")):
        worst = max(error for name, error in errors.items() if name.endswith(suffix))
        print(f"{case.name}: the worst relative error of a {kind} is {worst:.2g}")
    wrong = {name: error for name, error in errors.items() if error > tolerance}
    assert not wrong, f"relative errors over {tolerance:.2g}: {wrong}"


def assert_kernels_ran(case, ranks):
    launched = " ".join(set().union(*(rank.kernels for rank in ranks)))
    wanted = {"rms_norm": True, "router": case.has_moe, "mtp": case.mtp > 0}
    wanted["cross_entropy"] = case.cross_entropy is not None
    for family, is_used in wanted.items():
        assert (family in launched) == (is_used and case.backend != "stock"), (family, launched)
