"""Our module beside the real `te.RMSNorm`."""

import inspect

import pytest
import torch

from pytriton_ops import RMSNorm
from tests.nn.running import norm_launches, randomised
from tests.norm.inputs import BF16, DTYPES, FP16, FP32, normal
from tests.support.accuracy import assert_same_bits, reference, relative_rms_error
from tests.support.device import record
from tests.system.te_modules.importing import import_te

te = import_te()


def pair(*arguments, backend=None, **options):
    theirs = randomised(te.RMSNorm(*arguments, **options))
    ours = RMSNorm(*arguments, backend=backend, **options)
    ours.load_state_dict(theirs.state_dict(), strict=True)
    return ours, theirs


def results(norm, x):
    x = x.clone().requires_grad_()
    y = norm(x)
    return y, *torch.autograd.grad(y, (x, norm.weight), normal(*y.shape, dtype=y.dtype, seed=2))


def test_the_signature_begins_with_tes():
    ours, theirs, of_operation = (
        inspect.signature(kind.__init__).parameters
        for kind in (RMSNorm, te.RMSNorm, te.ops.RMSNorm)
    )
    positional = [name for name in theirs if name != "kwargs"]
    assert list(ours)[: len(positional)] == positional
    for name in {*positional, *of_operation}:
        assert ours[name].default == (theirs.get(name) or of_operation[name]).default


def test_every_name_that_tes_class_defines_is_here():
    assert {name for name in vars(te.RMSNorm) if not name.startswith("_")} <= set(dir(RMSNorm))


@pytest.mark.parametrize("zero_centered", [False, True])
def test_a_new_module_is_the_same(zero_centered):
    ours, theirs = (kind(8, 1e-3, True, FP16, zero_centered) for kind in (RMSNorm, te.RMSNorm))
    assert_same_bits(ours.weight, theirs.weight)
    assert ours.weight.device == theirs.weight.device
    assert ours.weight.sequence_parallel is theirs.weight.sequence_parallel
    for name in ("eps", "zero_centered_gamma", "sequence_parallel"):
        assert getattr(ours, name) == getattr(theirs, name)


@pytest.mark.parametrize("options", [{}, {"normalized_shape": 4, "hidden_size": 4}])
def test_the_same_errors(options):
    for kind in (RMSNorm, te.RMSNorm):
        with pytest.raises(RuntimeError):
            kind(**options)
        with pytest.raises(ValueError):
            kind(4)(normal(2, 2))


@pytest.mark.parametrize("sm_margin", [0, 3, {}, {"forward": 1, "backward": 2}])
def test_the_same_margins(sm_margin, monkeypatch):
    monkeypatch.setenv("NVTE_BWD_LAYERNORM_SM_MARGIN", "8")
    ours, theirs = pair(4, sm_margin=sm_margin)
    assert ours._sm_margins == theirs._sm_margins


def test_checkpoints_pass_both_ways():
    ours, theirs = pair((2, 4), params_dtype=BF16)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    for name, value in theirs.state_dict().items():
        assert_same_bits(ours.state_dict()[name], value)
        assert ours.state_dict()[name].device == value.device
    theirs.load_state_dict(randomised(ours).state_dict(), strict=True)
    assert_same_bits(theirs.weight, ours.weight)


@pytest.mark.parametrize("zero_centered", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1024,), (3, 43)], ids=["tuned", "general"])
def test_error_is_no_larger_than_tes(backend, shape, dtype, zero_centered):
    ours, theirs = pair(shape, dtype=dtype, zero_centered_gamma=zero_centered, backend=backend)
    x = normal(2, 16, *shape, dtype=dtype)
    with record() as seen:
        found = results(ours, x)
    assert norm_launches(seen) == (1, 1)
    dy = normal(*x.shape, dtype=dtype, seed=2)
    exact = reference(x, ours.weight, dy, zero_centered_gamma=zero_centered)
    true_values = exact.y.value, exact.dx.value, exact.dweight.value
    for our, their, true in zip(found, results(theirs, x), true_values, strict=True):
        assert (our.dtype, our.shape) == (their.dtype, their.shape)
        their_error = relative_rms_error(their, true)
        assert their_error < 4 * torch.finfo(dtype).eps  # else the limit means nothing
        assert relative_rms_error(our, true) <= 1.05 * their_error + 2.0**-24


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("weight_dtype", DTYPES)
@pytest.mark.parametrize("x_dtype", DTYPES)
def test_the_same_dtypes(x_dtype, weight_dtype, autocast):
    x = normal(8, 129, dtype=x_dtype)
    with torch.autocast("cuda", BF16, enabled=autocast):
        ours, theirs = (results(norm, x) for norm in pair(129, dtype=weight_dtype))
    coarsest = max(torch.finfo(result.dtype).eps for result in theirs)
    for our, their in zip(ours, theirs, strict=True):
        assert our.dtype == their.dtype
        assert relative_rms_error(our, their) < (4 if coarsest < 1e-6 else 1) * coarsest


def test_float32_input_is_not_rounded_first():
    ours, theirs = pair(129, dtype=BF16)
    x = normal(8, 129, dtype=FP32)
    true = reference(x, ours.weight, x).y.value
    assert relative_rms_error(ours(x), true) < 0.85 * relative_rms_error(theirs(x), true)
