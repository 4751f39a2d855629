"""Bad input is named before anything is launched."""

import pytest
import torch

from pytriton_ops import ExactSum, cross_entropy, linear_cross_entropy
from tests.losses.cross_entropy.reference import inputs, linear_inputs
from tests.support.device import record

SHARED = [
    ({"labels": [1, 2]}, TypeError, "labels is of type list"),
    ({"labels": torch.Tensor.float}, TypeError, "labels has dtype torch.float32"),
    ({"labels": torch.Tensor.cpu}, ValueError, "labels is on cpu"),
    ({"labels": lambda t: t[:3]}, ValueError, r"labels has shape \(3,\); expected \(4,\)"),
    ({"ignore_index": None}, TypeError, "ignore_index is of type NoneType"),
    ({"ignore_index": 2**63}, ValueError, "ignore_index is 9223372036854775808"),
    ({"label_smoothing": 1.5}, ValueError, "label_smoothing is 1.5; expected 0 to 1"),
    ({"label_smoothing": float("nan")}, ValueError, "label_smoothing is nan"),
    ({"z_coeff": float("inf")}, ValueError, "z_coeff is inf; expected a finite number"),
    ({"z_coeff": float("nan")}, ValueError, "z_coeff is nan"),
    ({"z_coeff": "1"}, TypeError, "z_coeff is of type str"),
    ({"logit_scale": 0.0}, ValueError, r"logit_scale is 0.0; expected 1e-18 to 1e\+18"),
    ({"logit_scale": "1"}, TypeError, "logit_scale is of type str"),
    ({"softcap": -30}, ValueError, "softcap is -30; expected 1e-18"),
    ({"softcap": float("inf")}, ValueError, "softcap is inf"),
    ({"return_entropy": None}, TypeError, "return_entropy is None"),
    ({"group": 0}, TypeError, "group is of type int"),
    ({"vocab_size": 41}, ValueError, "vocab_size is 41; expected 1 to 40"),
    ({"vocab_start": 8}, ValueError, "vocab_start is 8; expected 0"),
    ({"return_argmax": "yes"}, TypeError, "return_argmax is 'yes'"),
    ({"backend": "cudnn"}, ValueError, "backend is 'cudnn'"),
    ({"labels": lambda t: t + 1, "check": True}, IndexError, r"labels\[1\] is -99"),
]
OF_LOGITS = [
    ({"logits": torch.Tensor.long}, TypeError, "logits has dtype torch.int64"),
    ({"logits": lambda t: t[0, 0]}, ValueError, r"logits has shape \(\)"),
    ({"logits": lambda t: t[:, :0]}, ValueError, "the vocabulary has 0 classes"),
    ({"logits": torch.Tensor.double}, RuntimeError, "not float64"),
]
OF_THE_LAYER = [
    ({"hidden": None}, TypeError, "hidden is of type NoneType"),
    ({"weight": lambda t: t[0]}, ValueError, r"weight has shape \(8,\)"),
    ({"hidden": lambda t: t[:, :5]}, ValueError, r"weight has shape \(40, 8\); expected \(40, 5"),
    ({"weight": torch.Tensor.half}, TypeError, "weight has dtype torch.float16"),
    ({"bias": lambda t: t[1:]}, ValueError, r"bias has shape \(39,\); expected \(40,\)"),
    ({"bias": torch.Tensor.half}, TypeError, "bias has dtype torch.float16"),
    ({"bias": 0.5}, TypeError, "bias is of type float"),
    ({"logits_dtype": torch.float16}, TypeError, "logits_dtype is torch.float16; expected"),
    ({"max_kept_bytes": -1}, ValueError, "max_kept_bytes is -1"),
    ({"max_kept_bytes": 1e6}, TypeError, "max_kept_bytes is of type float"),
    ({"skip_ignored": "yes"}, TypeError, "skip_ignored is 'yes'"),
    ({"weight_grad_into": torch.Tensor.half}, TypeError, "weight_grad_into has dtype"),
    ({"weight_grad_into": lambda t: t[1:]}, ValueError, "weight_grad_into has shape"),
    ({"weight_grad_into": lambda t: ExactSum(8, device="cuda")}, TypeError, "of type ExactSum"),
]


def assert_refused(function, given, changes, error, message):
    changed = {name: new(given[name]) if callable(new) else new for name, new in changes.items()}
    with record() as seen, pytest.raises(error, match=message):
        function(**given | {"backend": "cuda"} | changed)
    assert not seen.launches and (not seen.torch_ops or "check" in changes)


@pytest.mark.parametrize("case", SHARED + OF_LOGITS, ids=lambda case: case[-1])
def test_cross_entropy(case):
    logits, labels, _ = inputs(4, 40)
    assert_refused(cross_entropy, {"logits": logits, "labels": labels}, *case)


@pytest.mark.parametrize("case", SHARED + OF_THE_LAYER, ids=lambda case: case[-1])
@pytest.mark.parametrize("skip_ignored", [False, True])
def test_linear_cross_entropy(case, skip_ignored):
    given = dict(zip(["hidden", "weight", "labels"], linear_inputs((4,), 8, 40), strict=False))
    given["weight_grad_into"] = torch.zeros_like(given["weight"])
    given |= {"bias": torch.zeros(40, device="cuda"), "skip_ignored": skip_ignored}
    assert_refused(linear_cross_entropy, given, *case)
