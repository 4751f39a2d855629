"""The norms of mamba-ssm and flash-linear-attention are read, since they need a GPU.

The stand-ins have those packages' names, arguments and attributes, and refuse the CPU as they do.
"""

import copy
import pickle
import sys
from types import FunctionType, ModuleType

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pytriton_ops import replace_rmsnorm
from tests.nn.running import HIDDEN, norm_launches, randomised
from tests.norm.inputs import BF16, FP32, normal
from tests.support.accuracy import assert_same_bits, relative_rms_error
from tests.support.device import record


def rms_norm(x, weight, eps, residual=None, prenorm=False, group_size=None):
    assert x.is_cuda
    total = x.double() if residual is None else x.double() + residual
    groups = total.unflatten(-1, (-1, group_size or x.shape[-1]))
    y = (groups / (groups.square().mean(-1, keepdim=True) + eps).sqrt()).flatten(-2)
    y = (y if weight is None else y * weight).to(x.dtype)
    return (y, total.to(x.dtype)) if prenorm else y


def rmsnorm_fn(x, z, weight, eps, group_size, norm_before_gate):
    gate = 1 if z is None else F.silu(z.double())
    before, after = (1, gate) if norm_before_gate else (gate, 1)
    return (rms_norm(x.double() * before, weight, eps, group_size=group_size) * after).to(x.dtype)


def rms_norm_gated(x, g, weight, eps, activation, residual):
    gate = torch.sigmoid(g.double()) if activation == "sigmoid" else F.silu(g.double())
    return (rms_norm(x.double(), weight, eps, residual) * gate).to(x.dtype)


def grouped(self, x, z=None):
    return rmsnorm_fn(x, z, self.weight, self.eps, self.group_size, self.norm_before_gate)


def gated(self, x, g, residual=None, prenorm=False, residual_in_fp32=False):
    return rms_norm_gated(x, g, self.weight, self.eps, self.activation, residual)


def offset(self, x, residual=None, prenorm=False, residual_in_fp32=False):
    weight = self.weight.float() + 1 if self.zero_centered_weight else self.weight
    return rms_norm(x, weight, self.eps, residual, prenorm)


def plain(self, x, residual=None, prenorm=False, residual_in_fp32=False):
    return rms_norm_fn(x, self.weight, self.eps, residual, prenorm)  # noqa: F821


def with_a_new_setting(self, x, z=None):
    return self.scale * rmsnorm_fn(x, z, self.weight, self.eps, None, True)


MAMBAS_GATED = "mamba_ssm.ops.triton.layernorm_gated.RMSNorm"
MAMBAS_PLAIN = "mamba_ssm.ops.triton.layer_norm.RMSNorm"
FLAS_GROUPED = "fla.modules.norm.layernorm_gated.RMSNormGated"
FLAS_GATED = "fla.modules.fused_norm_gate.FusedRMSNormGated"
FLAS_PLAIN = "fla.modules.norm.layernorm.RMSNorm"


@pytest.fixture
def stand_in(monkeypatch):
    def make(path, forward, width=HIDDEN, **attributes):
        home, _, name = path.rpartition(".")
        module = ModuleType(home)
        vars(module)["__builtins__"] = __builtins__
        functions = rms_norm, rmsnorm_fn, rms_norm_gated
        vars(module).update({each.__name__: each for each in functions}, rms_norm_fn=rms_norm)
        forward = FunctionType(forward.__code__, vars(module), "forward", forward.__defaults__)
        forward.__qualname__ = f"{name}.forward"
        members = {"forward": forward, "__module__": home, "__repr__": lambda _: name}
        setattr(module, name, type(name, (nn.Module,), members))
        monkeypatch.setitem(sys.modules, home, module)
        monkeypatch.setitem(sys.modules, home.partition(".")[0], ModuleType("package"))

        norm = getattr(module, name)()
        norm.register_parameter("bias", None)
        weight = nn.Parameter(torch.ones(width, device="cuda"))
        for key, value in {"weight": weight, "eps": 1e-5, **attributes}.items():
            norm.register_parameter(key, value) if key == "weight" else setattr(norm, key, value)
        return norm

    return make


def test_mambas_gated_norm(stand_in):
    norm = stand_in(MAMBAS_GATED, grouped, 4, group_size=2, norm_before_gate=False)
    report = replace_rmsnorm(norm)
    assert report.unprobed == ("",) and repr(norm).endswith("by pytriton_ops)")
    x, z = torch.tensor([[[1, 2, 3, 4]], [[1, -1, 2, 0.5]]], device="cuda")
    for each in norm, pickle.loads(pickle.dumps(norm)):
        with record() as seen:
            y = each(x, z=z)
        assert norm_launches(seen) == (1, 0)
        assert y[0].tolist() == pytest.approx([1.139096, -0.838100, 1.376536, 0.324266], abs=1e-6)


KINDS = [  # and the number of tensors that each is given
    (MAMBAS_GATED, grouped, {"group_size": None, "norm_before_gate": True}, 2),
    (MAMBAS_GATED, grouped, {"group_size": 32, "norm_before_gate": False}, 1),
    (MAMBAS_PLAIN, plain, {"drop": None}, 1),
    (FLAS_GROUPED, grouped, {"group_size": 32, "norm_before_gate": False}, 2),
    (FLAS_GATED, gated, {"activation": "swish"}, 2),
    (FLAS_GATED, gated, {"activation": "sigmoid", "weight": None}, 2),
    (FLAS_PLAIN, offset, {"zero_centered_weight": True}, 1),
]


@pytest.mark.parametrize(("path", "forward", "attributes", "count"), KINDS)
def test_values_and_gradients_stay(stand_in, path, forward, attributes, count):
    norm = stand_in(path, forward, **attributes)
    original = copy.deepcopy(norm if norm.weight is None else randomised(norm))
    report, before = replace_rmsnorm(norm), dict(vars(original))

    def results(module):
        inputs = [each.requires_grad_() for each in normal(count, 6, HIDDEN, dtype=BF16)]
        y, dy = module(*inputs), normal(6, HIDDEN, dtype=BF16, seed=2)
        return y, *torch.autograd.grad(y, [*inputs, *module.parameters()], dy)

    with record() as seen:
        found = results(norm)
    expected = results(original)
    assert norm_launches(seen) == (1, 1) and (found[0] != expected[0]).float().mean() < 0.01
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.dtype == theirs.dtype
        assert relative_rms_error(ours, theirs) < torch.finfo(BF16).eps
    report.undo()
    assert vars(norm).keys() == before.keys()
    assert all(getattr(norm, name) == value for name, value in attributes.items())


def test_a_call_with_a_residual_goes_to_the_norms_own_forward(stand_in):
    norm = randomised(stand_in(FLAS_PLAIN, offset, zero_centered_weight=False))
    original, (x, residual) = copy.deepcopy(norm), normal(2, 6, HIDDEN)
    replace_rmsnorm(norm, backend="cuda")
    with record() as seen:
        for ours, theirs in zip(norm(x, residual, True), original(x, residual, True), strict=True):
            assert_same_bits(ours, theirs)
        assert_same_bits(norm(x, residual=residual), original(x, residual))
        assert_same_bits(norm(x, None, prenorm=False), norm(x=x))
    assert norm_launches(seen) == (2, 0)
    norm.exact_weight_grad = True
    with pytest.raises(RuntimeError, match="which only its own forward takes"):
        norm(x, residual)


def test_the_compiler_gets_our_kernels_in_place_of_theirs(stand_in):
    torch.compiler.reset()
    norm, (x, g) = stand_in(FLAS_GATED, gated, activation="swish"), normal(2, 6, HIDDEN)
    expected = norm(x, g)
    replace_rmsnorm(norm)
    with record() as seen:
        y = torch.compile(norm, fullgraph=True, backend="eager")(x, g, prenorm=False)
    assert norm_launches(seen) == (1, 0)
    assert relative_rms_error(y, expected) < 16 * torch.finfo(FP32).eps


@pytest.mark.parametrize(
    ("path", "forward", "attributes", "reason"),
    [
        (MAMBAS_GATED, with_a_new_setting, {"scale": 2}, "its forward reads scale"),
        (FLAS_GATED, grouped, {}, r"its forward takes \(x, z\)"),
        (FLAS_GATED, gated, {"activation": "gelu"}, "'gelu', is no known convention"),
        (FLAS_PLAIN, offset, {"bias": nn.Parameter(torch.ones(4))}, "Parameter: bias"),
        (MAMBAS_PLAIN, plain, {"drop": nn.Dropout()}, "Parameter: drop"),
    ],
)
def test_what_reading_cannot_vouch_for_is_left(stand_in, path, forward, attributes, reason):
    with pytest.warns(UserWarning, match=reason):
        assert not replace_rmsnorm(stand_in(path, forward, **attributes)).replaced
