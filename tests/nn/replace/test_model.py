"""What replace_rmsnorm keeps, what it finds by probing, and what it leaves."""

import copy
import functools
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pytriton_ops import GatedRMSNorm, RMSNorm, replace_rmsnorm
from pytriton_ops.runtime import backends
from tests.nn.running import HIDDEN, norm_launches, randomised, run_and_check
from tests.norm.inputs import BF16, FP32, normal
from tests.support.accuracy import assert_same_bits
from tests.support.device import record

pytestmark = pytest.mark.filterwarnings("ignore:replace_rmsnorm replaced nothing")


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
        (plain, (1e-6, False, "once", "input")),
        (lambda x, w: w * xhat(x).to(x.dtype), (1e-6, False, "before_weight", "promoted")),
        (
            lambda x, w: (xhat(x) * (1 + w.float())).to(x.dtype),
            (1e-6, True, "once", "input"),
        ),
        (
            lambda x, w: (w * xhat(x).to(x.dtype)).to(x.dtype),
            (1e-6, False, "before_weight", "input"),
        ),
        (lambda x, w: (xhat(x, 2.5e-12) * w).to(x.dtype), (2.5e-12, False, "once", "input")),
        (lambda x, w: (xhat(x, 0.3) * w).to(x.dtype), (0.3, False, "once", "input")),
        (lambda x, w: (xhat(x, 0.0) * w).to(x.dtype), (0.0, False, "once", "input")),
        (lambda x, w: F.rms_norm(x, w.shape, w, 1e-5), (1e-5, False, "once", "torch")),
    ],
)
def test_the_convention_comes_from_behaviour(formula, expected):
    norm = SomeRMSNorm(formula)
    norm.variance_epsilon = 0.5
    assert not replace_rmsnorm(norm).left
    assert (norm.eps, norm.zero_centered_gamma, norm.rounding, norm.output_dtype) == expected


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
    "interleaved groups": (
        lambda x, w: (xhat(x.unflatten(-1, (-1, 2)).mT).mT.flatten(-2) * w).to(x.dtype),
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


class GatedByRMSNorm(SomeRMSNorm):
    def forward(self, x, z=None):
        return self.formula(x, self.weight, z)


def gate_last(activation):
    return lambda x, w, z: (xhat(x) * w * activation(z.float())).to(x.dtype)


def mamba2(x, w, z):
    gated = x if z is None else x * F.silu(z.float())
    return w * grouped(gated).to(x.dtype)


def grouped(x):
    return xhat(x.unflatten(-1, (-1, 32))).flatten(-2)


def qwen(x, w, z):
    return (w * xhat(x).to(x.dtype) * F.silu(z.float())).to(x.dtype)


def t5(x, w):
    return w * xhat(x).to(w.dtype)


def deepseek(x, w):
    return x * (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt().to(x.dtype) * w


@pytest.mark.parametrize(
    ("make", "described"),
    [
        (lambda: GatedByRMSNorm(gate_last(torch.sigmoid)), "xhat * weight * sigmoid(gate), eps"),
        (lambda: GatedByRMSNorm(qwen), "round(round(xhat) * weight) * silu(gate), eps"),
        (
            lambda: GatedByRMSNorm(mamba2),
            "round(xhat) * weight, where x is input * silu(gate), in groups of 32, eps 1e-06",
        ),
        (
            lambda: SomeRMSNorm(lambda x, w: (grouped(x) * (1 + w.float())).to(x.dtype)),
            "xhat * (1 + weight), in groups of 32",
        ),
        (lambda: SomeRMSNorm(shape=(2, HIDDEN)), "xhat * weight, in groups of 128"),
        (lambda: SomeRMSNorm(t5), "round(xhat, weight.dtype) * weight, eps 1e-06, in the weight's"),
        (lambda: SomeRMSNorm(deepseek), "x * round(rstd) * weight"),
    ],
    ids=["Kimi", "Qwen3.5", "Mamba2", "Qwen4", "per head", "T5", "DeepSeek V4"],
)
def test_gates_groups_and_orders_of_rounding(make, described):
    original = randomised(make()).bfloat16()
    norm = copy.deepcopy(original)
    assert described in replace_rmsnorm(norm).replaced[""]
    count = 2 if isinstance(norm, GatedRMSNorm) else 1
    inputs = normal(count, 32, *norm.weight.shape, dtype=BF16)
    with record() as seen:
        y, expected = norm(*inputs), original(*inputs)
    assert norm_launches(seen) == (1, 0) and y.dtype == expected.dtype
    assert (y != expected).float().mean() < 0.01  # another order would change a quarter


def test_a_gate_goes_by_the_originals_name_or_is_left_out():
    original, (x, z) = GatedByRMSNorm(mamba2), normal(2, 6, HIDDEN)
    norm = copy.deepcopy(original)
    replace_rmsnorm(norm)
    assert_same_bits(norm(z=z, x=x), norm(x, z))
    torch.testing.assert_close(norm(x), original(x))
    with pytest.warns(UserWarning, match="do not take such input"):
        backends._best_on_gpu.cache_clear()
        assert_same_bits(norm(x, z[0]), original(x, z[0]))


def doubles_without_a_gate(x, w, z):
    return plain(x, 2 * w) if z is None else gate_last(F.silu)(x, w, z)


class ThreeInputRMSNorm(SomeRMSNorm):
    def forward(self, x, gate=None, residual=None):
        return super().forward(x)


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
        (lambda: GatedByRMSNorm(gate_last(F.gelu)), "no known convention of a gated norm"),
        (lambda: GatedByRMSNorm(gate_last(lambda z: F.silu(z.detach()))), "no gradient"),
        (lambda: GatedByRMSNorm(doubles_without_a_gate), "without a gate match no"),
        (ThreeInputRMSNorm, "takes (x, gate, residual)"),
        (OptionalResidualRMSNorm, "takes (x, residual)"),
        (lambda: TrainingNoiseRMSNorm().eval(), "no known convention"),
        (Folded, "folded into one of TE's linear layers"),
        (lambda: changed(bias=nn.Parameter(torch.zeros(4))), "more than a weight Parameter: bias"),
        (lambda: changed(weight=torch.ones(HIDDEN)), "more than a weight Parameter: weight"),
        (lambda: changed(forward=lambda x: x), "patched"),
        (lambda: SomeRMSNorm(shape=1), "shape (1,)"),
        (lambda: SomeRMSNorm(shape=(1, 1, HIDDEN)), "shape (1, 1, 128)"),
        (lambda: SomeRMSNorm(shape=0), "shape (0,)"),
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
    report = replace_rmsnorm(norm)
    with record() as seen:
        norm(torch.ones(6, HIDDEN))
        report.undo()
        assert norm(torch.ones(6, HIDDEN)).is_cuda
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
    with pytest.raises(TypeError, match="filter is of type str"):
        replace_rmsnorm(norm, filter="q_norm")
    assert type(norm) is nn.RMSNorm


def test_a_filter_chooses():
    model = nn.ModuleDict({"q": SomeRMSNorm(), "k": SomeRMSNorm(shape=4), "v": SomeRMSNorm()})
    report = replace_rmsnorm(model, filter=lambda name, norm: name != "v" and norm.width() > 4)
    assert [isinstance(norm, RMSNorm) for norm in model.values()] == [True, False, False]
    assert list(report.left) == ["k", "v"] and "the filter" in report.left["k"]


def test_replacing_nothing_warns_unless_it_was_done_before(recwarn):
    with pytest.warns(UserWarning, match=r"(?s)replaced nothing.*not a tensor and its gate"):
        replace_rmsnorm(ThreeInputRMSNorm())
    norm = SomeRMSNorm()
    assert [len(replace_rmsnorm(norm).replaced) for _ in range(2)] == [1, 0]
    assert not recwarn


@pytest.mark.parametrize(
    "make",
    [SomeRMSNorm, lambda: GatedByRMSNorm(qwen), lambda: nn.RMSNorm(4, elementwise_affine=False)],
)
def test_undo_restores_the_class_and_every_attribute(make):
    norm = make()
    kind, before, weights = type(norm), dict(vars(norm)), dict(norm._parameters)
    report = replace_rmsnorm(norm)
    norm(*normal(1 + isinstance(norm, GatedRMSNorm), 6, *norm.normalized_shape))
    for _ in range(2):
        report.undo()
        assert (type(norm), vars(norm), norm._parameters) == (kind, before, weights)


def test_undo_refuses_before_it_changes_anything():
    model = nn.Sequential(SomeRMSNorm(), SomeRMSNorm())
    report = replace_rmsnorm(model)
    with pytest.raises(RuntimeError, match="this report is a copy"):
        pickle.loads(pickle.dumps(report)).undo()
    nn.utils.parametrize.register_parametrization(model[1], "weight", nn.Identity())
    with pytest.raises(RuntimeError, match="1 has become a ParametrizedSomeRMSNorm"):
        report.undo()
    assert isinstance(model[0], RMSNorm)


def test_the_new_class_takes_the_old_ones_arguments():
    norm = SomeRMSNorm()
    replace_rmsnorm(norm)
    child = type("Child", (type(norm),), {})(plain, shape=HIDDEN)
    assert type(child).__name__ == "Child"
    run_and_check(child, normal(6, HIDDEN), FP32)
    other = type(norm)(t5, shape=4)
    assert type(other) is type(norm) and (other.width(), other.rounding) == (4, "to_weight_dtype")
    assert type(type(norm)(fails_on_the_cpu)) is SomeRMSNorm


def test_the_report():
    layers = nn.ModuleList(nn.ModuleDict({"norm2": SomeRMSNorm()}) for _ in range(3))
    others = {"final": SomeRMSNorm(), "three": ThreeInputRMSNorm(), "other": nn.LayerNorm(4)}
    assert str(replace_rmsnorm(nn.ModuleDict({"layers": layers, **others}))).splitlines() == [
        "Replaced 4 of 5 norms.",
        "  SomeRMSNorm: xhat * weight, eps 1e-06, in the input's dtype",
        "    layers.*.norm2 (3)",
        "    final",
        "Left 1.",
        "  ThreeInputRMSNorm: its forward takes (x, gate, residual): not a tensor and its gate",
        "    three",
    ]
    assert str(replace_rmsnorm(nn.Linear(2, 2))) == "Found no RMSNorm modules."
