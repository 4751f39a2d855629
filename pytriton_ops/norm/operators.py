"""The norm's two halves. The gated forms take a gate where the others take a second summand."""

from typing import Any

from pytriton_ops.norm import plan, torch_backend
from pytriton_ops.norm.problem import BackwardProblem, ForwardProblem
from pytriton_ops.runtime import backward_pass
from pytriton_ops.runtime.live_tensors import RUNS_ON_EVERY_CALL
from pytriton_ops.runtime.operator import Operator, Results

_FORWARD: dict[str, Any] = {"results": 3, "plan": plan.forward, "plain": torch_backend.forward}
_BACKWARD: dict[str, Any] = {"results": 3, "plan": plan.backward, "plain": torch_backend.backward}


class _BackwardInto(Operator):
    """Adds the weight's gradient to a buffer, which its `ordinary` twin does not take."""

    def __init__(self, name: str, without: list[str]) -> None:
        self.ordinary = Operator(
            name, BackwardProblem, without=[*without, "weight_grad_into"], **_BACKWARD
        )
        super().__init__(
            f"{name}_into",
            BackwardProblem,
            without=without,
            mutates={"weight_grad_into": "Tensor(a!)"},
            tags=[RUNS_ON_EVERY_CALL],
            **_BACKWARD,
        )
        self._weight_at = self.signature.parameters.index(self.signature.named("weight"))

    def on_real_tensors(self, *arguments: Any) -> Results:
        """A compiled backward runs whole, even in a pass that does not want the weight."""
        if backward_pass.compiled_pass_skips(arguments[self._weight_at]):
            _buffer, wanted, *rest = arguments[5:]
            return self.ordinary.run(*arguments[:5], wanted._replace(dweight=False), *rest)
        return self.run(*arguments)


forward = Operator("rms_norm_forward", ForwardProblem, without=["gate", "gating"], **_FORWARD)
backward_into = _BackwardInto("rms_norm_backward", without=["gate", "gating"])
backward = backward_into.ordinary

gated_forward = Operator("gated_rms_norm_forward", ForwardProblem, without=["residual"], **_FORWARD)
gated_backward_into = _BackwardInto("gated_rms_norm_backward", without=["add"])
gated_backward = gated_backward_into.ordinary
