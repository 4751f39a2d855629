"""Runs rows of the plain-torch layout matrix, and compares them with the one-rank reference."""

from collections import Counter

import torch

from tests.support.accuracy import relative_rms_error
from tests.support.processes import run_ranks
from tests.system.layouts import torch_reference

# On the relative error of a whole tensor, in units of the dtype's epsilon. In fp32 every operation
# rounds differently. In bf16 the two sides mostly round alike, in the forward.
TOLERANCE = {
    torch.float32: 64 * torch.finfo(torch.float32).eps,
    torch.bfloat16: 4 * torch.finfo(torch.bfloat16).eps,
}


def _on_each_rank(rank, world_size, cases):
    from tests.system.layouts.torch_training import train  # only the ranks pay for its imports

    return [train(case) for case in cases]


def run_cases(cases, timeout=600):
    """For each case, its steps' (losses, gradients). All cases share one group of processes."""
    by_rank = run_ranks(_on_each_rank, cases[0].ranks, cases, timeout=timeout)
    results = {}
    for case, ranks in zip(cases, zip(*by_rank, strict=True), strict=True):
        histories, kernels = zip(*ranks, strict=True)
        assert all({"rms_norm_forward", "router_backward"} <= names for names in kernels), case
        assert all(("rms_norm_exact_dweight" in names) == case.exact for names in kernels), case
        results[case] = [_joined(step) for step in zip(*histories, strict=True)]
    return results


def _joined(ranks):
    losses, shards = Counter(), {}
    for own_losses, own_shards in ranks:
        losses.update(own_losses)
        for name, shard in own_shards.items():
            shards.setdefault(name, []).append(shard)
    return losses, {name: torch.cat(pieces) for name, pieces in shards.items()}


def errors(case, history):
    """The relative error of every loss and every gradient, by (step, name)."""
    found = {}
    for step, (ours, expected) in enumerate(zip(history, torch_reference.train(case), strict=True)):
        ours, expected = ({**losses, **gradients} for losses, gradients in (ours, expected))
        assert ours.keys() == expected.keys()
        for name in expected:
            pair = (torch.as_tensor(side[name]) for side in (ours, expected))
            found[step, name] = relative_rms_error(*pair)
    return found


def assert_matches_reference(case, history):
    limit = TOLERANCE[case.compute_dtype]
    wrong = {
        key: f"{error:.2g}" for key, error in errors(case, history).items() if not error <= limit
    }
    assert not wrong, f"{case}: relative errors above {limit:.2g}: {wrong}"
