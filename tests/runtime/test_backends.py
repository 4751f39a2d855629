"""Which backend serves a call, and what the user hears about it."""

import warnings

import pytest
import torch

from pytriton_ops import rms_norm
from pytriton_ops.runtime import backends, launch
from pytriton_ops.runtime.operator import forget_prepared_calls
from tests.support.device import record


@pytest.fixture(autouse=True)
def nothing_decided_yet():
    def forget():
        backends.why_not.cache_clear()
        backends._best_on_gpu.cache_clear()
        forget_prepared_calls()

    forget()
    yield
    forget()


@pytest.fixture
def backend_used(monkeypatch):
    """Makes a call and tells which compiler's kernel it bound."""
    bound, load = [], launch.load

    def load_and_note(variant, device_index):
        bound.append(variant.language)
        return load(variant, device_index)

    monkeypatch.setattr(launch, "load", load_and_note)

    def call(dtype=torch.float32, **options):
        bound.clear()
        x = torch.ones(2, 4, dtype=dtype, device="cuda")
        with record() as seen:
            rms_norm(x, **options)
        return bound[0] if seen.kernel_names else "torch"

    return call


def test_cuda_is_the_default(backend_used):
    assert backend_used() == "cuda"


def test_the_argument_chooses(backend_used, any_backend, monkeypatch):
    monkeypatch.setenv("PYTRITON_OPS_BACKEND", "triton" if any_backend == "cuda" else "cuda")
    assert backend_used(backend=any_backend) == any_backend


def test_the_variable_is_read_on_every_call(backend_used, monkeypatch):
    for name in backends.BACKENDS:
        monkeypatch.setenv("PYTRITON_OPS_BACKEND", name)
        assert backend_used() == name


def test_a_misspelt_variable(backend_used, monkeypatch):
    monkeypatch.setenv("PYTRITON_OPS_BACKEND", "cdua")
    with pytest.raises(ValueError, match="PYTRITON_OPS_BACKEND is 'cdua'; expected"):
        backend_used()


@pytest.mark.parametrize(
    ("made_as", "reason"),
    [({}, "on cpu"), ({"device": "cuda", "dtype": torch.float64}, "not float64")],
)
def test_a_backend_that_was_asked_for_and_cannot_run(backend, made_as, reason):
    with pytest.raises(RuntimeError, match=f"backend is '{backend}', which cannot run.*{reason}"):
        rms_norm(torch.ones(2, 4, **made_as), backend=backend)


def test_a_fallback_warns_once_with_the_reason(backend_used, monkeypatch):
    def missing():
        raise OSError("libnvrtc is missing")

    monkeypatch.setattr(backends, "nvrtc", missing)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert backend_used() == backend_used(sm_margin=1) == "triton"
    ours = [str(each.message) for each in caught if "backend" in str(each.message)]
    assert ["libnvrtc is missing" in message for message in ours] == [True]


def test_float64_on_the_gpu_falls_back_to_torch(backend_used):
    with pytest.warns(UserWarning, match="'torch' backend.*not float64"):
        assert backend_used(torch.float64) == "torch"


@pytest.mark.filterwarnings("error")
def test_the_cpu_is_no_fallback():
    assert rms_norm(torch.full((4,), 2.0), eps=0).tolist() == [1] * 4
