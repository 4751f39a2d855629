"""The two halves of each form of the cross entropy, and the registered operators that lead there.

The entries with fewer results are those that stored programs name.
"""

from pytriton_ops.losses.cross_entropy import linear_plan, plan, torch_backend
from pytriton_ops.losses.cross_entropy.linear_problem import (
    LinearBackwardProblem,
    LinearForwardProblem,
)
from pytriton_ops.losses.cross_entropy.problem import BackwardProblem, ForwardProblem
from pytriton_ops.runtime.delivery import Delivery
from pytriton_ops.runtime.live_tensors import RUNS_ON_EVERY_CALL
from pytriton_ops.runtime.operator import Operator
from pytriton_ops.runtime.schema import Entry, Retired

_SETTINGS = """labels label_smoothing z_coeff coefficients ignore_index vocab_start vocab_size
    backend"""
_TENSORS = "label_smoothing_tensor z_coeff_tensor"
_FORWARD = f"{_SETTINGS} return_argmax group_name allow_unknown_labels {_TENSORS}"
_LINEAR_FORWARD = f"hidden weight weight_grad_into {_FORWARD}"
_LINEAR_BACKWARD = f"{_SETTINGS} wants_hidden wants_weight {_TENSORS}"
_EAGER_ONLY = "overwrites_kept", "kept_is_spent"
_BACKWARD = Entry(
    "linear_cross_entropy_backward",
    f"loss_grad statistics hidden weight {_LINEAR_BACKWARD}",
    without=["weight_grad_into", *_EAGER_ONLY],
)
_BACKWARD_INTO = Entry(
    "linear_cross_entropy_backward_into",
    f"loss_grad statistics hidden weight weight_grad_into {_LINEAR_BACKWARD}",
    without=_EAGER_ONLY,
    tags=[RUNS_ON_EVERY_CALL],
)
_RETIRED = {
    "coefficients": Retired(
        "Tensor?", None, lambda both: dict(zip(_TENSORS.split(), both.unbind(), strict=True))
    )
}

forward = Operator(
    ForwardProblem,
    Entry("cross_entropy_forward_with_entropy", f"logits {_FORWARD}"),
    Entry("cross_entropy_forward", f"logits {_FORWARD}", results=(0, 1, 2)),
    results=4,
    plan=plan.forward,
    in_torch=torch_backend.forward,
    retired=_RETIRED,
)
backward = Operator(
    BackwardProblem,
    Entry("cross_entropy_backward", f"loss_grad statistics logits {_SETTINGS} {_TENSORS}"),
    results=1,
    plan=plan.backward,
    in_torch=torch_backend.backward,
    retired=_RETIRED,
)
linear_forward = Operator(
    LinearForwardProblem,
    Entry("linear_cross_entropy_forward_keeping", _LINEAR_FORWARD),
    Entry("linear_cross_entropy_forward", _LINEAR_FORWARD, results=(0, 1, 2)),
    results=5,
    plan=linear_plan.forward,
    in_torch=torch_backend.linear_forward,
    retired=_RETIRED,
)
linear_backward = Operator(
    LinearBackwardProblem,
    _BACKWARD._replace(name=f"{_BACKWARD.name}_with_bias"),
    _BACKWARD_INTO._replace(name=f"{_BACKWARD_INTO.name}_with_bias"),
    _BACKWARD._replace(results=(0, 2)),
    _BACKWARD_INTO._replace(results=(0, 2)),
    results=3,
    plan=linear_plan.backward,
    in_torch=torch_backend.linear_backward,
    mutates={"weight_grad_into": "Tensor(a!)"},
    retired=_RETIRED,
)
linear_backward_to_sink = Delivery(linear_backward, "wants_weight")
