"""Our kernels under TE's modules. CI runs this over the stand-in, and `make test-te` over TE."""

# ruff: noqa: E402
import inspect
import sys
import types
import weakref
from unittest import mock

import pytest
import torch

from tests.system.te_modules.importing import import_te

te = import_te()

import transformer_engine_torch as tex
from transformer_engine.common import recipe as te_recipes

import gpusim
from pytriton_ops import quantized_rms_norm, rms_norm_forward
from pytriton_ops.integrations import comparison
from pytriton_ops.integrations.transformer_engine import functions, patch, patching, recipes
from tests.oracles import te_stand_in
from tests.oracles.te_stand_in import matrix_product, quantizing
from tests.support.accuracy import assert_accurate, assert_same_bits, reference, relative_rms_error
from tests.support.device import no_synchronisation, record

pytestmark = pytest.mark.filterwarnings("error:.*pytriton_ops")

ROWS, WIDTH = 64, 128
NAMES = ("rmsnorm_fwd", "rmsnorm_bwd", "rmsnorm_bwd_add")
SCALINGS = ("delayed", "current", "block", "mxfp8")
BF16, E4M3, E5M2 = te.DType.kBFloat16, te.DType.kFloat8E4M3, te.DType.kFloat8E5M2


@pytest.fixture(autouse=True)
def kernels_without_ptx(monkeypatch):
    """On the simulator, even the real binding needs the stand-ins for these."""
    if gpusim.is_active():
        monkeypatch.setattr(tex, "generic_gemm", matrix_product.generic_gemm)
        monkeypatch.setattr(tex, "quantize", quantizing.quantize)
        monkeypatch.setattr(tex, "dequantize", quantizing.dequantize)
        monkeypatch.setenv("NVTE_UNFUSED_FP8_UPDATE", "1")
        te_stand_in.allow_every_recipe(te.quantization)


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).bfloat16().cuda()


def inputs():
    return normal(ROWS, WIDTH), normal(WIDTH, seed=1)


def quantizer_for(scaling, dtype=E4M3, **fields):
    if scaling == "mxfp8" and not te.is_mxfp8_available():
        pytest.skip("needs a GPU with MXFP8")
    usage = {"rowwise": True, "columnwise": True}
    quantizer = {
        "delayed": lambda: te.Float8Quantizer(*torch.tensor([3.0, 0.5]).cuda(), dtype, **usage),
        "current": lambda: te.Float8CurrentScalingQuantizer(dtype, "cuda", **usage),
        "block": lambda: te.Float8BlockQuantizer(dtype, **usage, block_scaling_dim=1),
        "mxfp8": lambda: te.MXFP8Quantizer(dtype, **usage),
    }[scaling]()
    vars(quantizer).update(fields)
    return quantizer


def forward(quantizer, ln_out=None, rows=(ROWS,)):
    x, weight = inputs()
    return tex.rmsnorm_fwd(x.view(*rows, WIDTH), weight, 1e-5, ln_out, quantizer, BF16, 0, False)


def assert_only_ours(activity):
    assert any("norm" in name for name in activity.kernel_names)
    assert not any("transformer_engine" in name for name in activity.kernel_names)


def namespaces_with(function):
    modules = {name: each for name, each in sys.modules.items() if "transformer_engine" in name}
    return {name for name, each in modules.items() if each and function in vars(each).values()}


def test_every_name_is_rebound_and_put_back(monkeypatch):
    theirs = {name: getattr(tex, name) for name in NAMES}
    before = {name: namespaces_with(function) for name, function in theirs.items()}
    assert "transformer_engine.pytorch.ops.basic.rmsnorm" in before["rmsnorm_fwd"]
    late = types.ModuleType("late")
    with patch() as patched:
        assert {name: namespaces_with(getattr(tex, name)) for name in NAMES} == before
        assert not any(map(namespaces_with, theirs.values()))
        late.rmsnorm_fwd = tex.rmsnorm_fwd
        monkeypatch.setitem(sys.modules, "late", late)
        with pytest.raises(RuntimeError, match="already patched"):
            patch()
    assert {name: namespaces_with(function) for name, function in theirs.items()} == before
    assert late.rmsnorm_fwd is theirs["rmsnorm_fwd"]
    with patch():
        patched.undo()  # it is no longer the one in place
        assert tex.rmsnorm_fwd is not theirs["rmsnorm_fwd"]


def test_an_unknown_backend_is_refused():
    with pytest.raises(ValueError, match="backend is 'hip'"):
        patch(backend="hip")


def one_step():
    norm = te.RMSNorm(WIDTH, dtype=torch.bfloat16)
    x = inputs()[0].requires_grad_()
    (y := norm(x)).backward(normal(ROWS, WIDTH, seed=2))
    return y, x.grad


def checks_of(patched):
    return [part.check for part in patched.report.parts.values()]


def test_the_first_forward_checks_all_three_functions_once():
    with patch() as patched:
        forward(None)
        assert checks_of(patched) == ["passed", "passed", "passed", "not checked"]
        with record() as activity:
            one_step()
    assert_only_ours(activity)
    assert [part.on_kernels for part in patched.report.parts.values()] == [2, 1, 0, 0]


@pytest.mark.parametrize("name", NAMES[:2])
def test_a_function_that_means_something_else_stays_tes(monkeypatch, name):
    stock = getattr(tex, name)

    def scaled(*arguments):
        first, *rest = stock(*arguments)
        return [1.1 * first, *rest]

    for holder in namespaces_with(stock):
        monkeypatch.setattr(sys.modules[holder], name, scaled)
    expected = one_step()[NAMES.index(name)]
    with patch() as patched, pytest.warns(UserWarning, match=f"{name} .* is off by 0.09"):
        assert_same_bits(one_step()[NAMES.index(name)], expected)
    assert patched.report.returned_to_te == {"its check failed": 1}
    assert set(patched.report.served) == set(NAMES[:2]) - {name}


@pytest.mark.parametrize("by_variable", [False, True])
def test_one_switch_turns_every_check_off(monkeypatch, by_variable):
    monkeypatch.setenv("PYTRITON_OPS_SELF_CHECK", "0" if by_variable else "1")
    quantizer, (x, weight) = quantizer_for("block"), inputs()
    with patch(self_check=by_variable) as patched, no_synchronisation():
        tex.rmsnorm_fwd(x, weight, 1e-5, None, quantizer, BF16, 0, False)
    assert checks_of(patched) == 4 * ["not checked: it is switched off"]
    assert patched.report.fused == {"block": 1}


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_a_recompute_is_fused_though_no_check_runs_in_a_backward(monkeypatch, use_reentrant):
    layer = te.LayerNormLinear(
        WIDTH, WIDTH, bias=False, normalization="RMSNorm", params_dtype=torch.bfloat16
    )
    x = normal(128, WIDTH).requires_grad_()
    with patch() as patched:
        with te.autocast(recipe=te_recipes.Float8BlockScaling()):
            out = te.checkpoint(layer, x, use_reentrant=use_reentrant)
        monkeypatch.setattr(comparison, "first_difference", None)
        out.backward(x.detach())
    assert patched.report.fused == {"block": 2} and not patched.report.fell_back


def test_a_release_that_lacks_a_function_or_adds_an_argument(monkeypatch):
    without = types.ModuleType("binding")
    without.rmsnorm_fwd, without.rmsnorm_bwd = tex.rmsnorm_fwd, lambda *_, fast: "TE's"
    monkeypatch.setitem(sys.modules, "binding", without)
    monkeypatch.setattr(patching, "binding", without)
    with pytest.warns(UserWarning) as warned, patch() as patched:
        forward(quantizer_for("block"))
        assert without.rmsnorm_bwd(*range(6), fast=True) == "TE's"
    assert "has no attribute 'rmsnorm_bwd_add'" in str(warned[0].message)
    assert patched.report.returned_to_te == {"it was called with arguments that we do not know": 1}
    assert patched.report.fused == {"block": 1}


def test_a_release_whose_fp8_we_cannot_read_keeps_our_plain_norms(monkeypatch):
    monkeypatch.setitem(sys.modules, f"{patching.__package__}.fp8_output", None)
    with pytest.warns(UserWarning, match="the FP8 output"), patch() as patched:
        forward(None), forward(quantizer_for("block"))
    assert patched.report.served == {"rmsnorm_fwd": 1}
    assert patched.report.returned_to_te == {"the FP8 output is left to TE": 1}


def test_a_quantizer_that_lacks_a_field_goes_to_te(monkeypatch):
    del (quantizer := quantizer_for("current")).amax_epsilon
    assert_not_fused(monkeypatch, quantizer, "quantiser differs.*amax_epsilon")


def test_a_replaced_function_keeps_its_signature_and_keywords(monkeypatch):
    def theirs(input, weight, eps, ln_out, quantizer, otype, sm_margin, zero_centered_gamma):
        raise AssertionError

    monkeypatch.setattr(tex, "rmsnorm_fwd", theirs)
    arguments = inspect.signature(theirs).bind(*inputs(), 1e-5, None, None, BF16, 0, False)
    with patch(self_check=False):
        assert inspect.signature(tex.rmsnorm_fwd) == inspect.signature(theirs)
        assert_same_bits(tex.rmsnorm_fwd(**arguments.arguments)[0], rms_norm_forward(*inputs())[0])


def test_a_displaced_function_says_so():
    with patch() as patched, mock.patch.object(tex, "rmsnorm_fwd", normal):
        displaced = [part.displaced_by for part in patched.report.parts.values()]
    assert displaced == [f"{__name__}.normal", None, None, f"{__name__}.normal"]


@pytest.mark.parametrize("zero_centered", [False, True])
def test_a_norm_that_is_already_built(backend, zero_centered):
    (x, weight), dy = inputs(), normal(ROWS, WIDTH, seed=2)
    norm = te.RMSNorm(WIDTH, dtype=torch.bfloat16, zero_centered_gamma=zero_centered, sm_margin=8)
    norm.weight.data.copy_(weight)
    with patch(backend=backend, self_check=False) as patched, record() as activity:
        y = norm(x.requires_grad_())
        y.backward(dy)
    assert_only_ours(activity)
    assert patched.report.served == {"rmsnorm_fwd": 1, "rmsnorm_bwd": 1}
    expected = reference(x, weight, dy, zero_centered_gamma=zero_centered)
    assert_accurate(y, expected.y)
    assert_accurate(x.grad, expected.dx)
    assert_accurate(norm.weight.grad, expected.dweight)


def test_the_backward_with_a_residual():
    (x, weight), (dy, add) = inputs(), normal(2, ROWS, WIDTH, seed=2)
    block = te.ops.Sequential(te.ops.MakeExtraOutput(), te.ops.RMSNorm(WIDTH, dtype=x.dtype))
    block[1].weight.data.copy_(weight)
    with patch() as patched:
        torch.autograd.backward(block(x.requires_grad_()), [dy, add])
    assert patched.report.served == {"rmsnorm_fwd": 1, "rmsnorm_bwd_add": 1}
    assert_accurate(x.grad, reference(x, weight, dy, add=add).dx)


def test_counting_calls_does_not_recompile_a_caller():
    x, weight = inputs()

    @torch.compile(backend="eager")
    def doubled(x):
        return 2 * tex.rmsnorm_fwd(x, weight, 1e-5, None, None, BF16, 0, False)[0]

    with patch() as patched:
        doubled(x)
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_same_bits(doubled(x), 2 * rms_norm_forward(x, weight)[0])
    assert patched.report.served == {"rmsnorm_fwd": 2}


RECIPES = {
    "bf16": None,
    "delayed": te_recipes.DelayedScaling,
    "current": te_recipes.Float8CurrentScaling,
    "block": te_recipes.Float8BlockScaling,
    "mxfp8": te_recipes.MXFP8BlockScaling,
}


@pytest.mark.parametrize("precision", RECIPES)
def test_a_norm_inside_a_linear_layer(precision):
    if precision == "mxfp8" and not te.is_mxfp8_available():
        pytest.skip("needs a GPU with MXFP8")
    x, weight, dy = normal(128, WIDTH), inputs()[1], normal(128, 256, seed=2)
    layer = te.LayerNormLinear(
        WIDTH, 256, bias=False, normalization="RMSNorm", params_dtype=x.dtype
    )
    layer.layer_norm_weight.data.copy_(weight)
    layer.weight.data.copy_(normal(256, WIDTH, seed=3))
    is_fp8 = precision != "bf16"
    with patch() as patched:
        with te.autocast(enabled=is_fp8, recipe=RECIPES[precision]() if is_fp8 else None):
            out = layer(x.requires_grad_())
        out.backward(dy)
    assert patched.report.served == {"rmsnorm_fwd": 1, "rmsnorm_bwd": 1}
    assert patched.report.fused == ({precision: 1} if is_fp8 else {})

    matrix, dy = layer.weight.detach().cpu().double(), dy.cpu().double()
    exact = reference(x, weight, dy @ matrix)
    step = torch.finfo(torch.float8_e5m2 if is_fp8 else torch.bfloat16).eps
    assert relative_rms_error(out, exact.y.value @ matrix.T) < step / 2
    assert relative_rms_error(layer.weight.grad, dy.T @ exact.y.value) < step / 2  # by columns
    assert relative_rms_error(x.grad, exact.dx.value) < step / 2


@pytest.mark.parametrize(
    ("scaling", "fields"),
    [
        *((scaling, {"internal": internal}) for scaling in SCALINGS for internal in (False, True)),
        ("delayed", {"columnwise_usage": False}),
        ("current", {"dtype": E5M2, "force_pow_2_scales": True, "amax_epsilon": 64.0}),
        ("block", {"rowwise_usage": False, "force_pow_2_scales": False}),
        ("mxfp8", {"optimize_for_gemm": True}),
    ],
)
@pytest.mark.parametrize("rows", [(ROWS,), (ROWS // 2, 2)])
def test_a_fused_result_is_the_tensor_that_te_would_make(scaling, fields, rows):
    quantizer = quantizer_for(scaling, **fields)
    with patch(backend="cuda") as patched:
        forward(quantizer, rows=rows)
        with record() as activity:
            out, _, rstd = forward(quantizer, rows=rows)
    assert patched.report.fused == {scaling: 2}
    assert_only_ours(activity)

    y, expected_rstd = rms_norm_forward(*inputs())
    assert_same_bits(rstd, expected_rstd)
    y = y.view(*rows, WIDTH)
    empty = quantizer.make_empty(y.shape, dtype=y.dtype)
    assert (type(out), out.size(), out._dtype) == (type(empty), y.shape, y.dtype)
    assert vars(out).keys() == vars(empty).keys()
    for name, theirs in vars(empty).items():
        if isinstance(theirs, torch.Tensor):
            assert (vars(out)[name].shape, vars(out)[name].dtype) == (theirs.shape, theirs.dtype)
        elif name != "_quantizer":
            assert vars(out)[name] == theirs, name
    step = torch.finfo(quantizing.torch_dtype(quantizer.dtype)).eps
    for copy in (name for name, is_there in empty.get_usages().items() if is_there):
        assert relative_rms_error(quantizing.values_of(out, copy), y) < step / 2


def test_delayed_scaling_agrees_with_the_bindings_own_forward(monkeypatch):
    monkeypatch.undo()  # TE compiles this recipe's kernels itself, so the simulator runs them
    for_us, for_te = quantizer_for("delayed"), quantizer_for("delayed")
    theirs = forward(for_te)[0]
    with patch() as patched:
        ours = forward(for_us)[0]
    assert patched.report.fused == {"delayed": 1}
    for name in ("_data", "_transpose", "_scale_inv"):
        assert_same_bits(getattr(ours, name), getattr(theirs, name))
    assert for_us.amax.item() == pytest.approx(for_te.amax.item(), rel=1e-6)


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("rows", [(ROWS,), (ROWS // 2, 2)])
def test_te_can_free_a_result_by_emptying_its_tensors(scaling, rows):
    with patch(self_check=False):
        out, _, rstd = forward(quantizer_for(scaling, internal=True), rows=rows)
        y = forward(None, rows=rows)[0]
    tensors = [each for each in (*vars(out).values(), rstd, y) if isinstance(each, torch.Tensor)]
    storages = [weakref.ref(each.untyped_storage()) for each in tensors]
    for each in tensors:
        each.data = torch.empty(0, dtype=each.dtype, device="cuda")
    assert not any(storage() for storage in storages)


def test_the_check_runs_once_and_touches_nothing_of_the_users():
    quantizer, (x, weight) = quantizer_for("delayed"), inputs()
    states = torch.get_rng_state(), torch.cuda.get_rng_state()
    with patch():
        tex.rmsnorm_fwd(x, weight / 64, 1e-5, None, quantizer, BF16, 0, False)
        assert (quantizer.scale.item(), quantizer.amax.item()) == (3.0, 0.5)
        with no_synchronisation():
            tex.rmsnorm_fwd(x, weight, 1e-5, None, quantizer, BF16, 0, False)
    largest = reference(x, weight, x).y.value.abs().max().item()
    assert quantizer.amax.item() == pytest.approx(largest, rel=1e-6)
    assert all(map(torch.equal, states, (torch.get_rng_state(), torch.cuda.get_rng_state())))


def test_only_the_real_call_is_a_collective(monkeypatch):
    group, asked = object(), []

    def spy(*args, amax_group=None, **kwargs):
        asked.append(amax_group)
        return quantized_rms_norm(*args, **kwargs)

    monkeypatch.setattr(recipes, "quantized_rms_norm", spy)
    with patch():  # there is no process group, so a collective of TE's would fail the check
        forward(quantizer_for("current", with_amax_reduction=True, amax_reduction_group=group))
    assert asked == [None, group]


def changed(field, change):
    def faulty(*args, **kwargs):
        result = quantized_rms_norm(*args, **kwargs)
        return result._replace(**{field: change(getattr(result, field))})

    return faulty


def scrambled(tensor):
    return tensor.view(tensor.shape[::-1]).T.contiguous()


def two_steps_off(data):
    data = data.view(torch.uint8).clone()
    data[-1, -1] ^= 2
    return data


def one_step_off(data):
    data = data.view(torch.uint8).clone()
    data[-1, -1] ^= 1
    return data


def without_amax(*args, amax, **kwargs):
    return quantized_rms_norm(*args, amax=amax.clone(), **kwargs)


def never_swizzled(*args, **kwargs):
    return quantized_rms_norm(*args, **kwargs | {"swizzled_scales": False})


@pytest.mark.parametrize(
    ("scaling", "fault", "message"),
    [
        ("delayed", changed("data", two_steps_off), " _data differs"),
        ("delayed", changed("scale_inv", torch.reciprocal), " _scale_inv differs"),
        ("delayed", without_amax, "amax is off"),
        ("current", changed("data", one_step_off), " _data differs"),
        ("current", mock.Mock(side_effect=RuntimeError("no\nkernel")), "raised RuntimeError: no$"),
        ("block", changed("columnwise_scale_inv", scrambled), "_columnwise_scale_inv differs"),
        ("block", changed("columnwise_data", lambda data: data.T.contiguous().T), "or dtype"),
        (
            "block",
            changed("scale_inv", lambda scales: scales.flip(1)),
            "_rowwise_scale_inv differs",
        ),
        ("mxfp8", changed("columnwise_data", scrambled), "_columnwise_data differs"),
        ("mxfp8", never_swizzled, "_rowwise_scale_inv differs"),
    ],
)
def test_a_fault_in_the_fused_output_never_reaches_the_model(monkeypatch, scaling, fault, message):
    monkeypatch.setattr(recipes, "quantized_rms_norm", fault)
    report = assert_not_fused(monkeypatch, quantizer_for(scaling, optimize_for_gemm=True), message)
    assert report.parts["the FP8 output"].check.startswith(f"failed: with {scaling} scaling")


def assert_not_fused(monkeypatch, quantizer, message, *, by_te=None):
    """TE's quantiser follows our norm where that is TE's own path, and otherwise TE serves."""
    if by_te is None:
        by_te = isinstance(quantizer, te.Float8Quantizer | te.Float8CurrentScalingQuantizer)
    stock, theirs = tex.rmsnorm_fwd, mock.Mock()
    monkeypatch.setattr(tex, "rmsnorm_fwd", lambda *a: (stock if a[4] is None else theirs)(*a))
    with patch() as patched, pytest.warns(UserWarning, match=message) as warned:
        out, again = forward(quantizer), forward(quantizer)
    report = patched.report
    assert len(warned) == 1 and not report.fused
    assert report.returned_to_te.total() == theirs.call_count == 2 * by_te
    assert report.quantized_by_te.total() == report.served.total() == 2 * (not by_te)
    if by_te:
        assert out is again is theirs.return_value and theirs.call_args.args[4] is quantizer
    else:
        expected = quantizer.quantize_impl(rms_norm_forward(*inputs())[0])
        assert_same_bits(out[0]._rowwise_data, expected._rowwise_data)
    return report


@pytest.mark.parametrize("scaling", ["delayed", "block"])
def test_nothing_is_checked_during_a_capture(monkeypatch, scaling):
    quantizer = quantizer_for(scaling)
    capturing = mock.Mock(return_value=True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", capturing)
    assert_not_fused(monkeypatch, quantizer, "the call was being captured")
    with patch() as patched, pytest.warns(UserWarning, match="captured"):
        for capturing.return_value in (True, False, True):
            forward(quantizer)
    assert patched.report.fused == {scaling: 2}


def test_square_blocks_are_left_to_tes_quantizer(monkeypatch):
    assert_not_fused(monkeypatch, quantizer_for("block", block_scaling_dim=2), "square blocks")


def test_a_subclass_of_a_quantizer_goes_to_te(monkeypatch):
    quantizer = type("Custom", (te.MXFP8Quantizer,), {})(E4M3)
    assert_not_fused(monkeypatch, quantizer, "no fused kernel for Custom", by_te=True)


@pytest.mark.parametrize("hadamard", [False, True])
def test_nvfp4_follows_our_norm_only_where_te_runs_it_apart(monkeypatch, hadamard):
    quantizer = te.NVFP4Quantizer(with_rht=hadamard, with_post_rht_amax=hadamard)
    monkeypatch.setattr(tex, "quantize", lambda y, _: types.SimpleNamespace(_rowwise_data=y))
    assert_not_fused(monkeypatch, quantizer, "NVFP4Quantizer", by_te=not hadamard)


def test_an_output_buffer_goes_to_te():
    buffer = torch.zeros(ROWS, WIDTH, dtype=torch.bfloat16, device="cuda")
    with patch() as patched, pytest.warns(UserWarning, match="output buffer"):
        assert forward(None, ln_out=buffer)[0] is buffer
    assert_accurate(buffer, reference(*inputs(), buffer).y)
    assert patched.report.returned_to_te == {"the caller gave an output buffer": 1}
    assert "  1 not: the caller gave an output buffer" in str(patched.report).splitlines()


@pytest.mark.parametrize("reason", ["IN_WTYPE", "sm_75", "not a vector", "is quantised"])
def test_all_three_functions_return_what_we_would_serve_worse(monkeypatch, reason):
    x, weight = inputs()
    if reason == "IN_WTYPE":
        monkeypatch.setenv("NVTE_ZERO_CENTERED_GAMMA_IN_WTYPE", "1")
        monkeypatch.setenv("NVTE_NORM_FWD_USE_CUDNN", "1")
    elif reason == "sm_75":
        monkeypatch.setattr(functions, "why_not", lambda *_: "cuda:0 is sm_75")
    elif reason == "not a vector":
        weight = weight[None]
    else:
        x = quantizer_for("current")(x)
    calls = {
        "rmsnorm_fwd": (x, weight, 1e-5, None, None, BF16, 8, True),
        "rmsnorm_bwd": ("dy", x, "rstd", weight, 8, True),
        "rmsnorm_bwd_add": ("dy", x, "add", "rstd", weight, 8, True),
    }
    for name in NAMES:
        monkeypatch.setattr(tex, name, lambda *arguments, name=name: (name, *map(id, arguments)))
    with patch() as patched, pytest.warns(UserWarning, match=reason):
        for name, arguments in calls.items():
            assert getattr(tex, name)(*arguments) == (name, *map(id, arguments))
    assert patched.report.returned_to_te.total() == 3 and not patched.report.served
