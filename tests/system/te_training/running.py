"""Trains cases with the launcher and without it, and compares the two."""

import contextlib
import io
import pickle
import runpy
import sys
import tempfile
from collections import Counter
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
from torch.distributed import _coalescing_manager

from pytriton_ops.run import launcher
from tests.oracles import te_stand_in
from tests.support.accuracy import relative_rms_error
from tests.support.processes import run_ranks
from tests.system.te_training.cases import STEPS

SCRIPT = str(Path(__file__).with_name("script.py"))
BF16_STEP = torch.finfo(torch.bfloat16).eps
BF16_TOLERANCE = 4 * BF16_STEP


class Run(NamedTuple):
    """One rank's results, by case."""

    ours: dict
    stock: dict | None
    printed: str


def train(cases, backend, *, with_stock=True, flags=()):
    """Without a stock run before it, the script is the first to import TE and Megatron."""
    if reason := te_stand_in.unavailable_reason():
        pytest.skip(reason)
    if not find_spec("megatron"):
        pytest.skip("needs megatron-core")
    ranks = 1 if cases[0].layout == "alone" else 2
    return run_ranks(
        _on_rank, ranks, cases, ["--backend", backend, *flags], with_stock, timeout=3600
    )


def _on_rank(rank, ranks, cases, flags, with_stock):
    te_stand_in.install()
    torch.distributed._coalescing_manager = _one_by_one_for_te
    also_in_bf16 = {*cases, *(case._replace(precision="bf16") for case in cases)}
    with tempfile.NamedTemporaryFile() as file:
        sys.argv = [SCRIPT, file.name, *sorted(map(str, also_in_bf16))]
        stock = runpy.run_path(SCRIPT, run_name="__main__")["results"] if with_stock else None
        with contextlib.redirect_stderr(io.StringIO()) as printed:
            launcher.main([*flags, SCRIPT, file.name, *map(str, cases)])
        return Run(pickle.load(file), stock, printed.getvalue())


def _one_by_one_for_te(group=None, device=None, async_ops=False):
    """TE gathers block-scaled data and scales as one NCCL group. gloo has no such groups."""
    if device is None:
        return _coalescing_manager(group, device, async_ops)
    return contextlib.nullcontext(SimpleNamespace(wait=lambda: None))


def assert_taken_over(result, case):
    """Every norm ran on our kernels and none on TE's, and so did the routers and the MTP loss."""
    launched = Counter()
    for name, count in result.kernels.items():
        assert "transformer_engine" not in name
        launched.update(
            {kind: count for kind in ("norm", "quantized", "router", "mtp") if kind in name}
        )
    assert not result.calls_of_te
    assert launched["norm"] + launched["quantized"] >= 2 * STEPS * result.norms > 0
    assert bool(launched["quantized"]) == (case.precision != "bf16")
    assert bool(launched["mtp"]) == (case.shape in ("deepseek_v3", "hybrid"))
    assert bool(launched["router"]) == (case.shape != "llama")
    assert set(result.routers) <= {"FusedLossRouter"}


def assert_trains_alike(runs, case):
    """One last bit of a norm's output changes the later roundings, so the runs are not equal."""
    for run in runs:
        ours, stock = run.ours[str(case)], run.stock[str(case)]
        assert_taken_over(ours, case)
        assert stock.calls_of_te.total() == 2 * STEPS * stock.norms
        assert ours.losses == pytest.approx(stock.losses, rel=BF16_STEP / 2)
        if case.precision == "bf16":
            assert _errors(ours, stock).max() < BF16_TOLERANCE, case
            continue
        # FP8's own noise is the yardstick. Two independent draws of it differ by its root of 2.
        unquantized = run.stock[str(case._replace(precision="bf16"))]
        noise = _errors(stock, unquantized)
        assert noise.max() * 2**0.5 < 1, f"zeros would pass in {case}"
        assert (_errors(ours, stock) < noise * 2**0.5).all(), case
        assert _errors(ours, unquantized).mean() < 1.1 * noise.mean(), case


def _errors(found, expected):
    """The relative error of each parameter's gradient."""
    assert list(found.gradients) == list(expected.gradients)
    pairs = zip(found.gradients.values(), expected.gradients.values(), strict=True)
    return torch.tensor([relative_rms_error(*map(torch.from_numpy, pair)) for pair in pairs])


def assert_reported(runs, cases):
    """Rank 0's report counts every norm, and shows each folded one as fused under FP8."""
    results = {case: runs[0].ours[str(case)] for case in cases}
    forwards = STEPS * sum(result.norms for result in results.values())
    routers = sum(result.routers.total() for result in results.values())
    fused = Counter()
    for case, result in results.items():
        if case.precision != "bf16":
            fused[case.precision] += STEPS * result.folded_norms
    lines = [line.strip() for line in runs[0].printed.splitlines()]
    assert f"Served {2 * forwards} calls, and returned 0 to TE." in lines
    assert f"Fused {routers} of {routers} routers." in lines
    assert all(f"fused with FP8 {n}: {scaling} scaling" in lines for scaling, n in fused.items())
    assert "quantised by TE" not in runs[0].printed
    assert not any("pytriton_ops:" in run.printed for run in runs[1:])
