"""What replace_rmsnorm keeps, what it finds by probing, and what it leaves."""

import copy
import functools
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pytriton_ops import RMSNorm, replace_rmsnorm
from tests.nn.running import HIDDEN, norm_launches, randomised, run_and_check
from tests.norm.inputs import BF16, FP32, normal
from tests.support.accuracy import assert_same_bits
from tests.support.device import record


def xhat(x, eps=1e-6):
    return x.float() * (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()


def plain(x, weight):
    return (xhat(x) * weight).to(x.dtype)


class SomeRMSNorm(nn.Module):
    """Its name and attributes say nothing about what it computes."""

    def __init__(self, formula=plain, shape=HIDDEN):
        super().__init__()
        self.formula = formula
        self.weight = nn.Parameter(torch.ones(shape, device="cuda"))

    def forward(self, hidden_states):
        return self.formula(hidden_states, self.weight)

    def reset_parameters(self):
        nn.init.constant_(self.weight, 7)

    def width(self):
        return len(self.weight)


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        (plain, (1e-6, False, False, "input")),
        (lambda x, w: w * xhat(x).to(x.dtype), (1e-6, False, True, "promoted")),
        (lambda x, w: (xhat(x) * (1 + w.float())).to(x.dtype), (1e-6, True, False, "input")),
        (lambda x, w: (w * xhat(x).to(x.dtype)).to(x.dtype), (1e-6, False, True, "input")),
        (lambda x, w: (xhat(x, 2.5e-12) * w).to(x.dtype), (2.5e-12, False, False, "input")),
        (lambda x, w: (xhat(x, 0.3) * w).to(x.dtype), (0.3, False, False, "input")),
        (lambda x, w: (xhat(x, 0.0) * w).to(x.dtype), (0.0, False, False, "input")),
        (lambda x, w: F.rms_norm(x, w.shape, w, 1e-5), (1e-5, False, False, "torch")),
    ],
)
def test_the_convention_comes_from_behaviour(formula, expected):
    norm = SomeRMSNorm(formula)
    norm.variance_epsilon = 0.5
    assert not replace_rmsnorm(norm).left
    assert expected == (
        norm.eps,
        norm.zero_centered_gamma,
        norm.round_before_weight,
        norm.output_dtype,
    )


def fails_on_the_cpu(x, weight):
    raise ValueError("no GPU")


def with_detached_scale(x, weight):
    return (x * (xhat(x) / x).detach() * weight).to(x.dtype)


NEAR_MISSES = {
    "offset in the weight's dtype": (lambda x, w: (xhat(x) * (1 + w)).to(x.dtype), "in bfloat16"),
    "eps outside the root": (
        lambda x, w: x / (x.square().mean(-1, keepdim=True).sqrt() + 1e-3) * w,
        "in float32",
    ),
    "16-bit statistics": (
        lambda x, w: x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * w,
        "in bfloat16",
    ),
    "centred": (lambda x, w: F.layer_norm(x, w.shape, w), "in float32"),
    "scaled": (lambda x, w: plain(x, w * 1.001), "in float32"),
    "grouped": (
        lambda x, w: (xhat(x.unflatten(-1, (2, -1))).flatten(-2) * w).to(x.dtype),
        "in float32",
    ),
    "always float32": (lambda x, w: xhat(x) * w, "in bfloat16"),
    "dropout": (lambda x, w: F.dropout(plain(x, w), 0.001), "in float32"),
    "depends on the rank": (lambda x, w: plain(x, w) * (1 + (x.dim() == 4)), "in float32"),
    "detached weight": (lambda x, w: plain(x, w.detach()), "no gradient"),
    "detached scale": (with_detached_scale, "gradients are not"),
    "in place": (lambda x, w: x.copy_(plain(x, w)), "in place"),
    "tuple": (lambda x, w: (plain(x, w), x), "one tensor"),
    "raises": (fails_on_the_cpu, "ValueError: no GPU"),
}


@pytest.mark.parametrize(("formula", "reason"), NEAR_MISSES.values(), ids=NEAR_MISSES)
def test_what_matches_no_convention_is_left(formula, reason):
    norm = SomeRMSNorm(formula)
    before = dict(vars(norm))
    report = replace_rmsnorm(norm)
    assert not report.replaced and reason in report.left[""]
    assert type(norm) is SomeRMSNorm and vars(norm) == before


class OptionalGateRMSNorm(SomeRMSNorm):
    def forward(self, x, gate=None):
        return super().forward(x if gate is None else x * gate)


class OptionalResidualRMSNorm(SomeRMSNorm):
    def forward(self, x, residual=None):
        return super().forward(x if residual is None else x + residual)


class TrainingNoiseRMSNorm(SomeRMSNorm):
    def forward(self, x):
        return F.dropout(super().forward(x), 0.1, self.training)


class Folded(nn.Module):
    """Has what marks TE's LayerNormLinear; tests/system/te_modules uses the real one."""

    def __init__(self):
        super().__init__()
        self.normalization = "RMSNorm"
        self.layer_norm_weight = nn.Parameter(torch.ones(4))


def changed(**attributes):
    norm = SomeRMSNorm()
    for name, value in attributes.items():
        norm._parameters.pop(name, None)
        setattr(norm, name, value)
    return norm


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (OptionalGateRMSNorm, "gated"),
        (OptionalResidualRMSNorm, "takes (x, residual)"),
        (lambda: TrainingNoiseRMSNorm().eval(), "no known convention"),
        (Folded, "folded into one of TE's linear layers"),
        (lambda: changed(bias=nn.Parameter(torch.zeros(4))), "more than a weight Parameter: bias"),
        (lambda: changed(weight=torch.ones(HIDDEN)), "more than a weight Parameter: weight"),
        (lambda: changed(forward=lambda x: x), "patched"),
        (lambda: SomeRMSNorm(shape=1), "shape (1,)"),
        (lambda: SomeRMSNorm(shape=(1, 1, HIDDEN)), "shape (1, 1, 128)"),
        (lambda: SomeRMSNorm(shape=0), "shape (0,)"),
        (lambda: SomeRMSNorm(shape=(2, HIDDEN)), "no known convention"),
        (lambda: RMSNorm(4), "already"),
    ],
)
def test_what_is_more_than_a_plain_norm_is_left(make, reason):
    model = nn.Sequential(make())
    kind = type(model[0])
    assert reason in replace_rmsnorm(model).left["0"]
    assert type(model[0]) is kind


@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize("eps", [None, 1e-3])
def test_torchs_norm(backend, affine, eps):
    norm = nn.RMSNorm(HIDDEN, eps, affine, device="cuda", dtype=BF16)
    original, x = copy.deepcopy(norm), normal(6, HIDDEN, dtype=BF16) / 1000
    replace_rmsnorm(norm, backend=backend)
    assert norm.eps == (eps or torch.finfo(FP32).eps) and norm.backend == backend
    run_and_check(norm, x, BF16)
    with torch.autocast("cuda", torch.float16):
        assert norm(x).dtype == original(x).dtype


def test_the_probe_does_not_confuse_modules_of_one_class():
    model = nn.Sequential(nn.RMSNorm(4, 1e-3), nn.RMSNorm(4, 1e-4), nn.RMSNorm(4, 1e-3, False))
    replace_rmsnorm(model)
    assert [norm.eps for norm in model] == [1e-3, 1e-4, 1e-3]
    assert [norm.elementwise_affine for norm in model] == [True, True, False]


def test_a_norm_without_a_weight_or_a_shape_takes_any_width():
    class WeightlessNorm(nn.Module):
        def forward(self, x):
            return xhat(x).to(x.dtype)

    norm = WeightlessNorm()
    replace_rmsnorm(norm)
    for width in (4, HIDDEN):
        run_and_check(norm, normal(6, width), FP32)


def test_objects_hooks_and_keys_stay():
    norm = randomised(SomeRMSNorm()).eval()
    model = nn.ModuleDict({"first": norm, "again": norm})
    weight, values, keys, calls = norm.weight, norm.weight.clone(), list(model.state_dict()), []
    weight.sequence_parallel = True
    handle = norm.register_forward_pre_hook(lambda *_: calls.append("before"))
    norm.register_forward_hook(lambda *_: calls.append("after"))
    norm.register_full_backward_hook(lambda *_: calls.append("backward"))
    weight.register_hook(lambda _: calls.append("weight"))

    assert list(replace_rmsnorm(model).replaced) == ["first"]
    assert calls == [] and weight.grad is None
    assert model.first is model.again is norm and isinstance(norm, RMSNorm) and not norm.training
    assert norm.weight is weight and list(model.state_dict()) == keys
    assert_same_bits(weight, values)
    run_and_check(norm, normal(6, HIDDEN), FP32)
    assert sorted(calls) == ["after", "backward", "before", "weight"]
    handle.remove()
    norm(normal(6, HIDDEN))
    assert calls[4:] == ["after"] and copy.deepcopy(norm).weight.sequence_parallel


def test_the_old_class_still_serves():
    norm, x = SomeRMSNorm(), normal(6, HIDDEN)
    replace_rmsnorm(norm)
    norm.reset_parameters()
    assert isinstance(norm, SomeRMSNorm) and norm.width() == HIDDEN and norm.weight[0] == 7
    assert_same_bits(norm(hidden_states=x), norm(x))
    assert_same_bits(norm(input=x), norm(x))
    with pytest.raises(TypeError, match="gate"):
        norm(x, gate=x)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda norm: pickle.loads(pickle.dumps(norm))])
def test_copies_of_a_replaced_norm(backend, clone):
    norm = randomised(SomeRMSNorm())
    replace_rmsnorm(norm, backend=backend)
    twin = clone(norm)
    assert type(twin) is type(norm) and twin.weight is not norm.weight and twin.backend == backend
    assert_same_bits(twin.weight, norm.weight)
    run_and_check(twin, normal(6, HIDDEN), FP32)


def test_a_wrapped_forward_as_accelerate_makes_it():
    def moving_input(module, x):
        return module._old_forward(x.cuda())

    norm = SomeRMSNorm()
    norm._old_forward, norm.forward = norm.forward, functools.partial(moving_input, norm)
    replace_rmsnorm(norm)
    with record() as seen:
        norm(torch.ones(6, HIDDEN))
    assert norm_launches(seen) == (1, 0)


def test_a_replaced_model_compiles_into_one_graph():
    torch.compiler.reset()
    model, x = (
        nn.Sequential(randomised(SomeRMSNorm()), nn.RMSNorm(HIDDEN).cuda()),
        normal(6, HIDDEN),
    )
    replace_rmsnorm(model, backend="cuda")
    with record() as seen:
        y = torch.compile(model, fullgraph=True, backend="aot_eager")(x)
    assert norm_launches(seen) == (2, 0)
    assert_same_bits(y, model(x))


def test_an_unloaded_model_is_replaced_and_its_weights_are_not_invented():
    with torch.device("meta"):
        norm = nn.RMSNorm(HIDDEN)
        assert replace_rmsnorm(norm).replaced
    with pytest.raises(ValueError, match="weight is on meta"):
        norm(normal(6, HIDDEN))
    norm.load_state_dict({"weight": normal(HIDDEN)}, assign=True)
    run_and_check(norm, normal(6, HIDDEN), FP32)


@pytest.mark.parametrize(
    "context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_the_callers_modes_do_not_matter_and_nothing_else_changes(context, monkeypatch):
    monkeypatch.setenv("PYTRITON_OPS_BACKEND", "triton")
    model = nn.Sequential(SomeRMSNorm(), TrainingNoiseRMSNorm())
    random_state = torch.get_rng_state()
    with context(), record() as seen:
        report = replace_rmsnorm(model)
    assert (list(report.replaced), list(report.left)) == (["0"], ["1"])
    assert seen.launches == seen.torch_ops == []
    assert torch.equal(torch.get_rng_state(), random_state)


def test_bad_arguments_change_nothing():
    norm = nn.RMSNorm(4)
    with pytest.raises(TypeError, match="model is of type list"):
        replace_rmsnorm([norm])
    with pytest.raises(ValueError, match="backend is 'fast'"):
        replace_rmsnorm(norm, backend="fast")
    assert type(norm) is nn.RMSNorm


def test_the_report():
    layers = nn.ModuleList(nn.ModuleDict({"norm2": SomeRMSNorm()}) for _ in range(3))
    others = {"final": SomeRMSNorm(), "gated": OptionalGateRMSNorm(), "other": nn.LayerNorm(4)}
    assert str(replace_rmsnorm(nn.ModuleDict({"layers": layers, **others}))).splitlines() == [
        "Replaced 4 of 5 norms.",
        "  SomeRMSNorm: xhat * weight, eps 1e-06, in the input's dtype",
        "    layers.*.norm2 (3)",
        "    final",
        "Left 1.",
        "  OptionalGateRMSNorm: it is gated",
        "    gated",
    ]
    assert str(replace_rmsnorm(nn.Linear(2, 2))) == "Found no RMSNorm modules."
