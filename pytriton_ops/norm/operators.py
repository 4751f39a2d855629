"""The norm's two halves, and the registered operators that lead to each."""

from pytriton_ops.norm import plan, torch_backend
from pytriton_ops.norm.problem import BackwardProblem, ForwardProblem
from pytriton_ops.runtime.delivery import Delivery
from pytriton_ops.runtime.live_tensors import RUNS_ON_EVERY_CALL
from pytriton_ops.runtime.operator import Operator
from pytriton_ops.runtime.schema import Entry, Retired

ROUND_BEFORE_WEIGHT = Retired("bool", False, lambda _: {"rounding": "before_weight"})

_OPTIONS = """zero_centered_gamma round_before_weight out_dtype residual_dtype sm_margin backend
    layout_independent rounding group_size"""
_GATED_OPTIONS = f"activation gate_first {_OPTIONS}"
_WANTED = "dx_dtype second_dx_dtype dweight eps"
_GATING = "gate", "activation", "gate_first"
_INTO = "weight_grad_into"

forward = Operator(
    ForwardProblem,
    Entry("rms_norm_forward", f"x residual weight {_INTO} eps {_OPTIONS} eps_tensor", _GATING),
    Entry(
        "gated_rms_norm_forward",
        f"x gate weight {_INTO} eps {_GATED_OPTIONS} eps_tensor",
        without=["residual"],
    ),
    results=3,
    plan=plan.forward,
    in_torch=torch_backend.forward,
    retired={"round_before_weight": ROUND_BEFORE_WEIGHT},
)
backward = Operator(
    BackwardProblem,
    Entry("rms_norm_backward", f"dy x rstd weight add {_WANTED} {_OPTIONS}", [*_GATING, _INTO]),
    Entry(
        "rms_norm_backward_into",
        f"dy x rstd weight add {_INTO} {_WANTED} {_OPTIONS}",
        without=_GATING,
        tags=[RUNS_ON_EVERY_CALL],
    ),
    Entry(
        "gated_rms_norm_backward",
        f"dy x gate rstd weight {_WANTED} {_GATED_OPTIONS}",
        without=["add", _INTO],
    ),
    Entry(
        "gated_rms_norm_backward_into",
        f"dy x gate rstd weight {_INTO} {_WANTED} {_GATED_OPTIONS}",
        without=["add"],
        tags=[RUNS_ON_EVERY_CALL],
    ),
    results=3,
    plan=plan.backward,
    in_torch=torch_backend.backward,
    mutates={_INTO: "Tensor(a!)"},
    retired={"round_before_weight": ROUND_BEFORE_WEIGHT, "eps": Retired("float", 0.0)},
)
backward_to_sink = Delivery(backward, "dweight")
