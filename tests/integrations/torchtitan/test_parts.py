"""The norms check themselves, step aside, report and pickle, on either release of torchtitan."""

import atexit
import copy
import logging
import os
import pickle
from dataclasses import dataclass
from unittest import mock

import pytest
import torch

pytest.importorskip("torchtitan", reason="needs torchtitan, and so Python 3.11 or later")

from torch._dynamo.testing import CompileCounter
from torchtitan.config.override import OverrideConfig, apply_overrides
from torchtitan.models.common import RMSNorm

from pytriton_ops.integrations.torchtitan import FusedRMSNorm, fused_rms_norm, report, reporting
from pytriton_ops.integrations.torchtitan.fused_norm import (
    FusedNorm,
    find_stock_norm,
    register_override,
)
from tests.norm.inputs import normal
from tests.support.device import record
from tests.support.processes import run_in_process


@pytest.fixture(autouse=True)
def empty_report():
    torch.cuda.init()
    with mock.patch.dict(report().parts, clear=True):
        yield


def build(**options):
    return fused_rms_norm(RMSNorm.Config(normalized_shape=8), **options).build()


def forked(monkeypatch):
    """Gives the stock norm another formula, as a fork might."""
    stock = RMSNorm.forward
    monkeypatch.setattr(RMSNorm, "forward", lambda self, x: stock(self, x) * 1.001)


def test_it_is_checked_once_as_the_trainer_builds_it():
    before = torch.get_rng_state(), torch.cuda.get_rng_state()
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("meta"), record() as seen:
            norm, _ = build(), build()
    finally:
        torch.set_default_dtype(torch.float32)
    part = report().parts["RMSNorm"]
    assert (part.check, part.on_kernels) == ("passed", 0)
    assert seen.kernel_names.count("rms_norm_forward") == 1
    assert norm.weight.is_meta and norm.eps == 1e-5
    assert all(map(torch.equal, before, (torch.get_rng_state(), torch.cuda.get_rng_state())))


def test_on_a_mismatch_the_stock_forward_runs(monkeypatch):
    forked(monkeypatch)
    with pytest.warns(
        UserWarning, match="leaves RMSNorm to the stock code.*output is off by 0.001"
    ):
        norm = build().cuda()
    x = normal(4, 8)
    with record() as seen:
        assert torch.equal(norm(input=x), RMSNorm.forward(norm, x))
    assert seen.kernel_names == []
    assert report().parts["RMSNorm"].off_kernels == {"its check failed": 1}


def test_an_argument_that_we_do_not_know_reaches_the_stock_forward():
    class Scaled(RMSNorm):
        def forward(self, input, *, scale=1.0):
            return super().forward(input) * scale

    class Fused(FusedNorm, Scaled, stock=Scaled):
        _fused = FusedRMSNorm._fused

    norm, x = Fused.Config(normalized_shape=8).build().cuda(), normal(4, 8)
    with pytest.warns(UserWarning, match=r"its forward takes \['input', 'scale'\]"):
        assert torch.equal(norm(x, scale=2.0), 2 * RMSNorm.forward(norm, x))


def test_a_setting_that_we_do_not_know_has_a_check_of_its_own():
    class Shifted(RMSNorm):
        @dataclass(kw_only=True, slots=True)
        class Config(RMSNorm.Config):
            shift: float = 0.0

        def __init__(self, config):
            super().__init__(config)
            self.shift = config.shift

        def forward(self, input):
            return super().forward(input) + self.shift

    class Fused(FusedNorm, Shifted, stock=Shifted):
        _fused = FusedRMSNorm._fused

    Fused.Config(normalized_shape=8).build()
    with pytest.warns(UserWarning, match="its check failed"):
        Fused.Config(normalized_shape=8, shift=1.0).build()
    found = {name: part.fell_back for name, part in report().parts.items()}
    assert found == {"Shifted": False, "Shifted with shift=1.0": True}


def test_an_override_whose_model_is_missing_replaces_nothing():
    with pytest.warns(UserWarning, match="gone.model:Norm cannot be imported: No module"):
        missing = find_stock_norm("gone.model:Norm")

    class Fused(FusedNorm, missing, stock=missing):
        _fused = FusedRMSNorm._fused

    register_override(Fused, f"{__name__}.fused_missing")
    names = OverrideConfig(imports=[f"{__name__}.fused_missing"])
    assert apply_overrides(names, RMSNorm.Config(normalized_shape=8)) == []
    assert repr(report()).startswith("Norm: left to the stock code")


def test_it_has_the_stock_name_and_its_copies_count_in_the_same_report():
    config = pickle.loads(pickle.dumps(FusedRMSNorm.Config(normalized_shape=8, sm_margin=2)))
    norm = config.build().cuda()
    assert type(norm).__name__ == "RMSNorm"
    for each in (norm, copy.deepcopy(norm), pickle.loads(pickle.dumps(norm))):
        assert (type(each), each.sm_margin) == (FusedRMSNorm, 2)
        each(normal(4, 8))
    assert report().parts["RMSNorm"].on_kernels == 3


def test_a_users_subclass_keeps_its_name_and_its_forward():
    class Doubled(FusedRMSNorm):
        def forward(self, input):
            return 2 * super().forward(input)

    norm, x = Doubled(FusedRMSNorm.Config(normalized_shape=8)).cuda(), normal(4, 8)
    assert type(norm).__name__ == "Doubled"
    assert torch.equal(norm(x), 2 * build().cuda()(x))
    assert report().parts["RMSNorm"].on_kernels == 2


def test_it_compiles_into_one_graph():
    torch.compiler.reset()
    norm, x, counter = build().cuda(), normal(4, 8), CompileCounter()
    compiled = torch.compile(lambda x: norm(input=norm(x)), backend=counter, fullgraph=True)
    for _ in range(2):
        assert torch.equal(compiled(x), norm(norm(x)))
    part = report().parts["RMSNorm"]
    assert (counter.frame_count, part.in_graphs, part.on_kernels) == (1, {"compiled"}, 4)


def built_before_cuda_and_then_exiting(log):
    norm = build()
    states = [torch.cuda.is_initialized(), report().parts["RMSNorm"].check]
    norm.cuda()(normal(4, 8))
    logging.basicConfig(filename=log, level=logging.INFO, force=True)
    for rank in "0", "1":
        os.environ["RANK"] = rank
        reporting._log_report()
    norm.cpu()(torch.ones(4, 8))
    os.environ["RANK"] = "2"
    atexit._run_exitfuncs()
    return states


def test_the_check_waits_for_a_gpu_and_rank_0_and_any_that_fell_back_log_at_exit(tmp_path):
    log = tmp_path / "log"
    assert run_in_process(built_before_cuda_and_then_exiting, log) == [False, "not checked"]
    first, second = log.read_text().split("WARNING")
    assert "on rank 0:\nRMSNorm: 1 eager calls on our kernels\n  check: passed" in first
    assert "on rank 1" not in first
    assert "on rank 2" in second and "1 not: no kernel was launched" in second
