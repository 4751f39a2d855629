"""The constructor reads its arguments as TE's does."""

import inspect

import pytest
import torch

from pytriton_ops import RMSNorm
from tests.nn.running import HIDDEN
from tests.norm.inputs import BF16, MANY_ROWS, margin_leaving, normal
from tests.support.device import record


def margins(norm):
    with pytest.warns(DeprecationWarning):
        return norm.fwd_rmsnorm_sm_margin, norm.bwd_rmsnorm_sm_margin, norm.inf_rmsnorm_sm_margin


def test_positional_arguments_are_tes():
    parameters = inspect.signature(RMSNorm).parameters.values()
    assert [p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD] == [
        "normalized_shape",
        "eps",
        "sequence_parallel",
        "params_dtype",
        "zero_centered_gamma",
        "hidden_size",
    ]
    norm = RMSNorm([2, 4], 1e-3, True, BF16, True)
    assert (norm.weight.shape, norm.eps, norm.weight.dtype) == ((2, 4), 1e-3, BF16)
    assert norm.weight.sequence_parallel is True and not norm.weight.any()


def test_defaults_are_tes():
    with torch.cuda.device(torch.cuda.device_count() - 1):
        norm = RMSNorm(4)
        assert norm.weight.device == torch.device("cuda", torch.cuda.current_device())
    assert norm.eps == 1e-5 and norm.weight.dtype == torch.float32
    assert norm.weight.tolist() == [1] * 4 and not hasattr(norm.weight, "sequence_parallel")


def test_default_device_without_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert RMSNorm(4).weight.device.type == "cpu"


def test_old_names_warn_at_the_callers_line():
    with pytest.warns(DeprecationWarning) as caught:
        norm = RMSNorm(hidden_size=4)
        norm.bwd_rmsnorm_sm_margin = 3
        assert norm.bwd_rmsnorm_sm_margin == 3
        norm.weight.data.fill_(5)
        norm.reset_parameters(defer_init=True)
        assert norm.weight.tolist() == [5] * 4
        norm.reset_rms_norm_parameters()
        assert norm.weight.tolist() == [1] * 4
    assert [warning.filename for warning in caught] == [__file__] * 5


def test_fast_setattr():
    norm = RMSNorm(4)
    norm.fast_setattr("name", "final")
    assert norm.name == "final"


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"normalized_shape": None}, RuntimeError, "exactly one"),
        ({"hidden_size": 4}, RuntimeError, "exactly one"),
        ({"dtype": BF16, "params_dtype": BF16}, RuntimeError, "params_dtype"),
        ({"normalized_shape": 4.0}, TypeError, "normalized_shape is 4.0"),
        ({"normalized_shape": (4, 0)}, ValueError, r"normalized_shape is \(4, 0\)"),
        ({"normalized_shape": ()}, ValueError, r"normalized_shape is \(\)"),
        ({"eps": -1.0}, ValueError, "eps is -1.0"),
        ({"eps": None}, TypeError, "eps is of type NoneType"),
        ({"sequence_parallel": "cuda"}, TypeError, "sequence_parallel is 'cuda'"),
        ({"dtype": torch.int32}, TypeError, "dtype is torch.int32"),
        ({"backend": "cudnn"}, ValueError, "backend is 'cudnn'"),
        ({"output_dtype": BF16}, ValueError, "output_dtype is torch.bfloat16"),
        ({"sm_margin": -1}, ValueError, "sm_margin is -1"),
        ({"sm_margin": {"bwd": 1}}, ValueError, "sm_margin has keys"),
        ({"sm_margin": {"forward": "8"}}, TypeError, r"sm_margin\['forward'\] is of type str"),
        ({"zero_centered_gamma": True, "elementwise_affine": False}, ValueError, "a weight"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        RMSNorm(**{"normalized_shape": 4, **arguments})


def test_sm_margin_and_the_environment(monkeypatch):
    assert margins(RMSNorm(4, sm_margin=2)) == (2, 2, 2)
    monkeypatch.setenv("NVTE_BWD_LAYERNORM_SM_MARGIN", "8")
    monkeypatch.setenv("NVTE_INF_LAYERNORM_SM_MARGIN", "9")
    assert margins(RMSNorm(4, sm_margin=2)) == (2, 8, 9)
    assert margins(RMSNorm(4, sm_margin={"backward": 1})) == (0, 1, 9)
    monkeypatch.setenv("NVTE_FWD_LAYERNORM_SM_MARGIN", "lots")
    with pytest.raises(ValueError, match="NVTE_FWD_LAYERNORM_SM_MARGIN is 'lots'"):
        RMSNorm(4)


@pytest.mark.simulator
def test_the_margin_shrinks_the_backward(backend):
    def blocks(sm_margin):
        y = RMSNorm(HIDDEN, dtype=BF16, sm_margin=sm_margin, backend=backend)(x)
        with record() as seen:
            y.backward(x.detach())
        return seen.launches[0].grid[0]

    x = normal(MANY_ROWS, HIDDEN, dtype=BF16).requires_grad_()
    margin = margin_leaving(1)
    assert blocks({"backward": margin}) == blocks(margin) < blocks(0) == blocks({"forward": margin})


def test_repr_shows_what_is_unusual():
    assert repr(RMSNorm(4)) == "RMSNorm((4,), eps=1e-05)"
    norm = RMSNorm(4, zero_centered_gamma=True, backend="triton")
    assert repr(norm) == "RMSNorm((4,), eps=1e-05, zero_centered_gamma=True, backend='triton')"
