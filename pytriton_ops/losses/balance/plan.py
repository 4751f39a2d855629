"""`fused_moe_aux_loss` as kernel launches."""

from typing import Any

import torch

from pytriton_ops.losses import tiling
from pytriton_ops.losses.balance.problem import (
    BackwardProblem,
    BalanceProblem,
    ForwardProblem,
    per_tokens_squared,
)
from pytriton_ops.runtime.plan import Kernel, Plan
from pytriton_ops.runtime.problem import TensorInfo


def forward(problem: ForwardProblem, plan: Plan) -> list[TensorInfo]:
    probs, loss = problem.probs, plan.new(*problem.results())
    vector, parts = _vector_and_blocks(probs, plan)
    sums = plan.workspace(parts)
    plan.launch(
        _kernel("balance_sum", problem, probs.dtype, vector),
        (parts,),
        probs=tiling.in_vectors(plan, probs, vector),
        **_matrix(problem, plan, probs),
        sums=sums,
    )
    finish = _kernel("balance_finish", problem, probs.dtype, vector)
    plan.launch(
        finish, (1,), dependent=True, sums=sums, parts=parts, **_scale(problem, plan), loss=loss
    )
    return [loss]


def backward(problem: BackwardProblem, plan: Plan) -> list[TensorInfo]:
    grad = plan.new(*problem.results())
    vector, blocks = _vector_and_blocks(grad, plan)
    plan.launch(
        _kernel("balance_backward", problem, grad.dtype, vector),
        (blocks,),
        loss_grad=problem.loss_grad,
        **_matrix(problem, plan, grad),
        **_scale(problem, plan),
        probs_grad=tiling.in_vectors(plan, grad, vector),
    )
    return [grad]


def _vector_and_blocks(matrix: TensorInfo, plan: Plan) -> tuple[int, int]:
    """The grid has a thread for every vector of a row, at least."""
    rows, columns = matrix.shape
    vector = tiling.vector_size(columns, matrix.dtype)
    whole_row = tiling.blocks_for(columns // vector, tiling.THREADS)
    return vector, max(whole_row, tiling.streaming_blocks(rows * columns // vector, plan.device))


def _kernel(name: str, problem: BalanceProblem, dtype: torch.dtype, vector: int) -> Kernel:
    return tiling.kernel(
        name,
        prob=dtype,
        count=problem.counts.dtype,
        total=tiling.dtype_of(problem.total),
        vector=vector,
        blocks_per_sm=tiling.STREAMING_BLOCKS_PER_SM,
    )


def _matrix(problem: BalanceProblem, plan: Plan, matrix: TensorInfo) -> dict[str, Any]:
    rows, columns = matrix.shape
    return {"counts": plan.dense(problem.counts), "rows": rows, "columns": columns}


def _scale(problem: BalanceProblem, plan: Plan) -> dict[str, Any]:
    factor = plan.derived(per_tokens_squared, problem.factor, problem.tokens)
    return {"total": problem.total, "factor": factor}
