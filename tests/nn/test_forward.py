"""What the module computes, and in which dtype."""

import copy

import pytest
import torch

from pytriton_ops import RMSNorm
from tests.nn.running import HIDDEN, norm_launches, randomised, run_and_check
from tests.norm.inputs import BF16, DTYPES, FP16, FP32, Worked, assert_equals, normal
from tests.support.accuracy import assert_accurate, assert_same_bits, reference
from tests.support.device import no_synchronisation, record


def worked_norm(**options):
    norm = RMSNorm(4, Worked.eps, **options)
    norm.load_state_dict({"weight": torch.tensor(Worked.weight)})
    return norm


@pytest.mark.parametrize(
    ("device", "backend"), [("cuda", "cuda"), ("cuda", "triton"), ("cuda", "torch"), ("cpu", None)]
)
def test_worked_example(device, backend):
    norm = worked_norm(device=device, backend=backend)
    x, _, dy = Worked.inputs(device)
    y = norm(input=x)
    y.backward(dy)
    assert_equals(y, Worked.y)
    assert_equals(x.grad, Worked.dx)
    assert_equals(norm.weight.grad, Worked.dweight)


@pytest.mark.parametrize("weight_dtype", DTYPES)
@pytest.mark.parametrize("x_dtype", DTYPES)
@pytest.mark.parametrize("autocast", [False, True])
def test_tes_dtype_rule_without_copies(backend, autocast, x_dtype, weight_dtype):
    norm = randomised(RMSNorm(HIDDEN, dtype=weight_dtype, backend=backend))
    x = normal(6, HIDDEN, dtype=x_dtype)
    with torch.autocast("cuda", BF16, enabled=autocast):
        seen = run_and_check(norm, x, BF16 if autocast else weight_dtype)
    assert seen.torch_ops == []


def test_autocast_is_that_of_the_inputs_device():
    on_gpu, on_cpu = RMSNorm(HIDDEN), RMSNorm(HIDDEN, device="cpu")
    x = normal(6, HIDDEN)
    with torch.autocast("cpu", BF16):
        assert (on_gpu(x).dtype, on_cpu(x.cpu()).dtype) == (FP32, BF16)
    with torch.autocast("cuda", FP16):
        assert (on_gpu(x).dtype, on_cpu(x.cpu()).dtype) == (FP16, FP32)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_the_other_dtype_rules(device, autocast):
    for x_dtype in (*DTYPES, torch.float64):
        for weight_dtype in (*DTYPES, torch.float64):
            x = torch.ones(2, 4, dtype=x_dtype, device=device)
            native = torch.nn.RMSNorm(4, device=device, dtype=weight_dtype)
            with torch.autocast(device, BF16, enabled=autocast):
                rules = {"input": x, "promoted": x * native.weight, "torch": native(x)}
                for rule, like in rules.items():
                    options = {"device": device, "dtype": weight_dtype, "backend": "torch"}
                    assert RMSNorm(4, output_dtype=rule, **options)(x).dtype == like.dtype


@pytest.mark.parametrize(
    ("options", "weight", "column", "expected"),
    [
        ({}, 3.0, 0, 3.59375),
        ({"rounding": "before_weight"}, 3.0, 0, 3.609375),
        ({"zero_centered_gamma": True}, 2.0**-8, 1, 1.609375),
    ],
)
def test_order_of_rounding(any_backend, options, weight, column, expected):
    norm = RMSNorm(4, Worked.eps, dtype=BF16, backend=any_backend, **options)
    torch.nn.init.constant_(norm.weight, weight)
    assert norm(torch.tensor(Worked.x[0], dtype=BF16, device="cuda"))[column] == expected


def test_several_normalised_dimensions_and_an_offset(any_backend):
    norm = randomised(RMSNorm((4, HIDDEN // 4), zero_centered_gamma=True, backend=any_backend))
    run_and_check(norm, normal(2, 3, 4, HIDDEN // 4), FP32)


def test_without_a_weight(any_backend):
    norm = RMSNorm(HIDDEN, elementwise_affine=False, sequence_parallel=True, backend=any_backend)
    norm.reset_parameters()
    assert norm.weight is None and not list(copy.deepcopy(norm).parameters())
    run_and_check(norm, normal(6, HIDDEN, dtype=BF16), BF16)


@pytest.mark.parametrize("returns_residual", [False, True])
def test_several_dimensions_without_a_weight(returns_residual):
    x = normal(6, 4, HIDDEN // 4, dtype=BF16)
    results = RMSNorm(x.shape[1:], elementwise_affine=False, returns_residual=returns_residual)(x)
    y, residual = results if returns_residual else (results, x)
    assert_accurate(y, reference(x, torch.ones(x.shape[1:]), x).y)
    assert_same_bits(residual, x)


@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize("shape", [(2, 2), (4,), (3, 4)])
def test_a_wrong_shape_is_refused_before_any_launch(affine, shape):
    norm, x = RMSNorm((2, 4), elementwise_affine=affine), normal(*shape)
    with record() as seen, pytest.raises(ValueError) as caught:
        norm(x)
    assert str(shape) in str(caught.value) and "(2, 4)" in str(caught.value)
    assert seen.launches == []


def test_what_is_no_tensor_is_refused():
    with pytest.raises(TypeError, match="input is of type list"):
        RMSNorm(4)([1.0] * 4)


def test_a_backend_that_cannot_run_is_an_error(backend):
    with pytest.raises(RuntimeError, match="need a CUDA device"):
        RMSNorm(4, device="cpu", backend=backend)(torch.ones(4))


def test_returning_the_residual(backend):
    norm = worked_norm(returns_residual=True, backend=backend)
    x, _, dy = Worked.inputs()
    with record() as seen, no_synchronisation():
        y, residual = norm(x)
        dx, dweight = torch.autograd.grad((y, residual), (x, norm.weight), (dy, dy))
    assert norm_launches(seen) == (1, 1) and seen.torch_ops == []
    assert_same_bits(residual, x)
    assert_equals(dx, Worked.dx, plus=1)
    assert_equals(dweight, Worked.dweight)


def test_no_rows(any_backend):
    norm = RMSNorm(HIDDEN, backend=any_backend)
    norm(normal(0, HIDDEN)).sum().backward()
    assert norm.weight.grad.tolist() == [0] * HIDDEN


def test_a_weight_changed_before_the_backward_is_an_error():
    norm = worked_norm()
    y = norm(Worked.inputs()[0])
    norm.reset_parameters()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"elementwise_affine": False},
        {"returns_residual": True},
        {"output_dtype": "torch"},
        {"output_dtype": "promoted", "rounding": "before_weight"},
    ],
    ids=str,
)
def test_compiles_into_one_graph_and_follows_autocast(options):
    def results(module):
        outputs = module(x)
        y = outputs[0] if isinstance(outputs, tuple) else outputs
        return y, *torch.autograd.grad(y, [x, *norm.parameters()], x.detach().to(y.dtype))

    torch.compiler.reset()
    norm, x = RMSNorm(HIDDEN, **options), normal(6, HIDDEN, dtype=BF16).requires_grad_()
    compiled = torch.compile(norm, fullgraph=True, backend="aot_eager")
    for autocast in (False, True):
        with torch.autocast("cuda", FP16, enabled=autocast):
            with record() as seen:
                found = results(compiled)
            assert norm_launches(seen) == (1, 1)
            for actual, expected in zip(found, results(norm), strict=True):
                assert_same_bits(actual, expected)


@pytest.mark.parametrize("change", [setattr, RMSNorm.fast_setattr])
def test_an_attribute_that_changes_between_calls_takes_effect(change):
    norm, x = RMSNorm(4, eps=0.0), torch.full((1, 4), 3.0, device="cuda")
    assert norm(x).round().tolist() == [[1] * 4]
    change(norm, "zero_centered_gamma", True)
    assert norm(x).round().tolist() == [[2] * 4]
    with torch.autocast("cuda", torch.bfloat16):
        assert norm(x).dtype == torch.bfloat16
