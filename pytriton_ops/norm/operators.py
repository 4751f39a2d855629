"""The norm's two halves."""

from typing import Any

from pytriton_ops.norm import plan, torch_backend
from pytriton_ops.norm.problem import BackwardProblem, ForwardProblem
from pytriton_ops.runtime import backward_pass
from pytriton_ops.runtime.operator import Operator, Results


class _BackwardInto(Operator):
    def on_real_tensors(self, *arguments: Any) -> Results:
        """A compiled backward runs whole, even in a pass that does not want the weight."""
        dy, x, rstd, weight, add, _, wanted, *rest = arguments
        if backward_pass.compiled_pass_skips(weight):
            return backward.run(dy, x, rstd, weight, add, wanted._replace(dweight=False), *rest)
        return self.run(*arguments)


forward = Operator(
    "rms_norm_forward", ForwardProblem, results=3, plan=plan.forward, plain=torch_backend.forward
)
_BACKWARD: dict[str, Any] = {"results": 3, "plan": plan.backward, "plain": torch_backend.backward}
backward = Operator("rms_norm_backward", BackwardProblem, without=["weight_grad_into"], **_BACKWARD)
backward_into = _BackwardInto(
    "rms_norm_backward_into",
    BackwardProblem,
    mutates={"weight_grad_into": "Tensor(a!)"},
    **_BACKWARD,
)
