"""The norm's two halves. The gated forms take a gate where the others take a second summand."""

from typing import Any

from pytriton_ops.norm import plan, torch_backend
from pytriton_ops.norm.problem import BackwardProblem, ForwardProblem
from pytriton_ops.runtime.delivery import Delivery
from pytriton_ops.runtime.live_tensors import RUNS_ON_EVERY_CALL
from pytriton_ops.runtime.operator import Operator

_FORWARD: dict[str, Any] = {"results": 3, "plan": plan.forward, "plain": torch_backend.forward}
_BACKWARD: dict[str, Any] = {"results": 3, "plan": plan.backward, "plain": torch_backend.backward}


def _backward(name: str, without: list[str]) -> Delivery:
    ordinary = Operator(name, BackwardProblem, without=[*without, "weight_grad_into"], **_BACKWARD)
    into = Operator(
        f"{name}_into",
        BackwardProblem,
        without=without,
        mutates={"weight_grad_into": "Tensor(a!)"},
        tags=[RUNS_ON_EVERY_CALL],
        **_BACKWARD,
    )
    return Delivery(ordinary, into, "dweight")


forward = Operator("rms_norm_forward", ForwardProblem, without=["gate", "gating"], **_FORWARD)
backward_to_sink = _backward("rms_norm_backward", without=["gate", "gating"])
backward, backward_into = backward_to_sink.ordinary, backward_to_sink.into

gated_forward = Operator("gated_rms_norm_forward", ForwardProblem, without=["residual"], **_FORWARD)
gated_backward_to_sink = _backward("gated_rms_norm_backward", without=["add"])
gated_backward = gated_backward_to_sink.ordinary
