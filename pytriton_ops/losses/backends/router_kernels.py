"""The router losses as kernel launches."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from pytriton_ops.losses.backends import plans
from pytriton_ops.losses.backends.interface import SCORE_FUNCTIONS, RouterBatch, RouterForward
from pytriton_ops.losses.backends.launching import (
    Aligned,
    Kernel,
    Language,
    Option,
    device_of,
    launch,
)
from pytriton_ops.losses.backends.tensors import dense, dtype_of, floats_beside, in_vectors
from pytriton_ops.losses.router.running_counts import RunningCounts

_BACKWARD_WAVES = 8  # it writes no parts, so short blocks cost nothing and even out the tail


@dataclass(frozen=True)
class RouterKernels:
    language: Language

    def router_forward(
        self,
        batch: RouterBatch,
        topk: int,
        aux_coeff: float,
        group: dist.ProcessGroup | None,
        running: RunningCounts | None,
    ) -> RouterForward:
        if batch.sequence_ids is None:
            return self._over_the_batch(batch, topk, aux_coeff, group, running)
        return self._over_sequences(batch, topk, aux_coeff, group)

    def _over_the_batch(
        self,
        batch: RouterBatch,
        topk: int,
        aux_coeff: float,
        group: dist.ProcessGroup | None,
        running: RunningCounts | None,
    ) -> RouterForward:
        logits = batch.logits
        tokens, experts = logits.shape
        device, plan = device_of(logits), plans.router_plan(experts, logits.dtype)

        parts = plan.blocks(tokens, device)
        counts = logits.new_empty((parts, experts + 1), dtype=torch.int32)
        sums = floats_beside(logits, parts, experts), floats_beside(logits, parts)
        ticket = counts.new_empty(1)
        kernel = _row_kernel("router_tally", logits, plan, **_scoring(batch, batch.z_coeff != 0))
        kernel = kernel.before_a_dependent(device)
        inputs = in_vectors(logits, plan.vector), dense(batch.valid), tokens, topk
        launch(self.language, device, kernel, (parts,), *inputs, counts, *sums, ticket)

        if group is not None:
            counts = counts.sum(0, keepdim=True)
            dist.all_reduce(counts, group=group)

        blocks = plans.blocks_for(experts, plans.FINISH_EXPERTS)
        result = _new_result(logits, logits.new_empty((1, experts), dtype=torch.int64))
        launch(
            self.language,
            device,
            Kernel.of("router_finish", plans.FINISH_THREADS, experts=experts, count=counts.dtype),
            (blocks,),
            *(counts, counts.shape[0], *sums, parts, floats_beside(logits, blocks), ticket),
            *(running or (None, False, False)),
            *(topk, aux_coeff, batch.z_coeff),
            *result,
            dependent=group is None,
        )
        return result

    def _over_sequences(
        self, batch: RouterBatch, topk: int, aux_coeff: float, group: dist.ProcessGroup | None
    ) -> RouterForward:
        logits, sequences = batch.logits, batch.sequences
        tokens, experts = logits.shape
        device, plan = device_of(logits), plans.router_plan(experts, logits.dtype)
        ids = dense(batch.sequence_ids)
        inputs = in_vectors(logits, plan.vector), dense(batch.valid), ids, tokens, sequences
        parts, cells = plan.blocks(tokens, device), sequences * experts

        # Each sequence's counts, then the sequences' lengths, then the number of bad ids.
        counts = logits.new_zeros(cells + sequences + 1, dtype=torch.int64)
        kernel = _row_kernel("sequence_count", logits, plan, id=dtype_of(ids))
        block_tokens = plan.block_tokens(tokens, device)
        launch(self.language, device, kernel, (parts,), *inputs, topk, block_tokens, counts)
        if group is not None:
            dist.all_reduce(counts, group=group)

        sums = floats_beside(logits, 2, parts)
        scoring = _scoring(batch, batch.z_coeff != 0)
        kernel = _row_kernel("sequence_weigh", logits, plan, id=dtype_of(ids), **scoring)
        kernel = kernel.before_a_dependent(device)
        launch(self.language, device, kernel, (parts,), *inputs, counts, sums)

        result = _new_result(logits, counts[:cells].view(sequences, experts))
        launch(
            self.language,
            device,
            Kernel.of("sequence_finish", plans.THREADS, experts=experts),
            (plans.streaming_blocks(cells, device),),
            *(counts, sequences, sums, parts, topk, aux_coeff, batch.z_coeff),
            *(result.aux, result.z, result.weights),
            dependent=True,
        )
        return result

    def router_backward(
        self, batch: RouterBatch, weights: Tensor, aux_grad: Tensor | None, z_grad: Tensor | None
    ) -> Tensor:
        logits, ids = batch.logits, dense(batch.sequence_ids)
        tokens, experts = logits.shape
        device, plan = device_of(logits), plans.router_plan(experts, logits.dtype)
        scoring = _scoring(batch, batch.z_coeff != 0 and z_grad is not None)
        grad = logits.new_empty(logits.shape)
        launch(
            self.language,
            device,
            _row_kernel("router_backward", logits, plan, id=dtype_of(ids), **scoring),
            (plan.blocks(tokens, device, _BACKWARD_WAVES),),
            *(in_vectors(logits, plan.vector), dense(batch.valid), ids, tokens, batch.sequences),
            *(Aligned(weights, 4 * min(plan.vector, 4)), aux_grad, z_grad),
            in_vectors(grad, plan.vector),
        )
        return grad


def _row_kernel(name: str, logits: Tensor, plan: plans.RouterPlan, **options: Option) -> Kernel:
    options.update(logit=logits.dtype, experts=logits.shape[1])
    mapping = ("vector", plan.vector), ("lanes", plan.lanes), ("blocks_per_sm", plan.blocks_per_sm)
    return Kernel(name, plan.threads, tuple(options.items()), mapping)


def _scoring(batch: RouterBatch, z_loss: bool) -> dict[str, Option]:
    return {"score": SCORE_FUNCTIONS.index(batch.score_function), "z_loss": z_loss}


def _new_result(logits: Tensor, counts: Tensor) -> RouterForward:
    weights = floats_beside(logits, counts.numel() + 1)
    return RouterForward(floats_beside(logits), floats_beside(logits), counts, weights)
