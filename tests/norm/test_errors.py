"""Bad input is refused before any launch, with a message that says what to change."""

import re

import pytest
import torch

from pytriton_ops import add_rms_norm, rms_norm, rms_norm_backward
from pytriton_ops.norm.problem import MAX_HIDDEN
from tests.support.device import record


def ones(*shape, dtype=torch.float32, device="cuda"):
    return torch.ones(shape, dtype=dtype, device=device)


def assert_refused(function, arguments, message):
    with record() as seen, pytest.raises((TypeError, ValueError), match=re.escape(message)):
        function(**arguments)
    assert (seen.kernel_names, seen.torch_ops) == ([], [])


FORWARD_CASES = {
    "weight has shape (4,); expected the last dimensions of x, which has shape (2, 2)": lambda: {
        "x": ones(2, 2)
    },
    "weight has shape (); expected": lambda: {"weight": ones()},
    "weight has shape (1, 2, 4); expected": lambda: {"weight": ones(1, 2, 4)},
    "x has shape (); expected at least one": lambda: {"x": ones(), "weight": None},
    "hidden size is 0; expected 1 to": lambda: {"x": ones(2, 0), "weight": None},
    f"hidden size is {MAX_HIDDEN + 1}": lambda: {"x": ones(0, MAX_HIDDEN + 1), "weight": None},
    "x has dtype torch.int32; expected torch.float32": lambda: {"x": ones(2, 4, dtype=torch.int32)},
    "weight has dtype torch.int64; expected": lambda: {"weight": ones(4, dtype=torch.int64)},
    "weight is on cpu; expected cuda:0": lambda: {"weight": ones(4, device="cpu")},
    "x is of type list; expected a tensor": lambda: {"x": [1.0]},
    "x is of type NoneType; expected a tensor": lambda: {"x": None},
    "weight is of type tuple; expected a tensor": lambda: {"weight": (4,)},
    "eps is -1e-05; expected": lambda: {"eps": -1e-5},
    "eps is nan; expected": lambda: {"eps": float("nan")},
    "eps is of type NoneType; expected a number": lambda: {"eps": None},
    "eps is of type list; expected a number": lambda: {"eps": [0.1]},
    "out_dtype is torch.int8; expected": lambda: {"out_dtype": torch.int8},
    "sm_margin is -1; expected at least 0": lambda: {"sm_margin": -1},
    "sm_margin is of type dict; expected an int": lambda: {"sm_margin": {"backward": 8}},
    "backend is 'cudnn'; expected 'cuda'": lambda: {"backend": "cudnn"},
    "zero_centered_gamma is True but weight is None": lambda: {
        "weight": None,
        "zero_centered_gamma": True,
    },
    "weight_grad_into is given but weight is None": lambda: {
        "weight": None,
        "weight_grad_into": ones(4),
    },
    "weight_grad_into has dtype torch.bfloat16; expected torch.float32": lambda: {
        "weight_grad_into": ones(4, dtype=torch.bfloat16)
    },
    "weight_grad_into has shape (5,); expected": lambda: {"weight_grad_into": ones(5)},
    "weight_grad_into has strides (2,); expected": lambda: {"weight_grad_into": ones(8)[::2]},
    "weight_grad_into is on cpu": lambda: {"weight_grad_into": ones(4, device="cpu")},
    "weight_grad_into requires a gradient": lambda: {"weight_grad_into": ones(4).requires_grad_()},
    "weight_grad_into is of type str": lambda: {"weight_grad_into": "main_grad"},
}
ADD_CASES = {
    "residual has shape (1, 4); expected (2, 4)": lambda: {"residual": ones(1, 4)},
    "residual is on cpu": lambda: {"residual": ones(2, 4, device="cpu")},
    "residual_dtype is of type str; expected": lambda: {"residual_dtype": "fp32"},
}
BACKWARD_CASES = {
    "dy has shape (4,); expected (2, 4)": lambda: {"dy": ones(4)},
    "add has shape (3, 4); expected": lambda: {"add": ones(3, 4)},
    "rstd has shape (3,); expected (2,)": lambda: {"rstd": ones(3)},
    "rstd has dtype torch.float16; expected": lambda: {"rstd": ones(2, dtype=torch.float16)},
    "rstd is on cpu": lambda: {"rstd": ones(2, device="cpu")},
    "rstd is of type NoneType": lambda: {"rstd": None},
}


@pytest.mark.parametrize("message", FORWARD_CASES)
def test_forward(any_backend, message):
    good = {"x": ones(2, 4), "weight": ones(4), "backend": any_backend}
    assert_refused(rms_norm, good | FORWARD_CASES[message](), message)


@pytest.mark.parametrize("message", ADD_CASES)
def test_fused_add(any_backend, message):
    good = {"x": ones(2, 4), "residual": ones(2, 4), "backend": any_backend}
    assert_refused(add_rms_norm, good | ADD_CASES[message](), message)


@pytest.mark.parametrize("message", BACKWARD_CASES)
def test_backward(any_backend, message):
    good = {"dy": ones(2, 4), "x": ones(2, 4), "rstd": ones(2), "backend": any_backend}
    assert_refused(rms_norm_backward, good | BACKWARD_CASES[message](), message)


def test_a_margin_that_leaves_no_sm(backend):
    arguments = {"x": ones(2, 4), "sm_margin": 1000, "backend": backend}
    assert_refused(rms_norm, arguments, "sm_margin is 1000; expected less than")
