"""Routers on their own, and a batch whose losses are known by hand."""

import torch
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.moe.moe_logging import get_moe_metrics_tracker

from pytriton_ops.integrations.megatron import FusedLossRouter
from pytriton_ops.integrations.part import Part
from tests.integrations.megatron.support import tiny_config
from tests.losses import reference
from tests.losses.reference import A, B

# Two experts, top-1, coefficients of 1, and the tokens [a, a, a, b].
BATCH = [A, A, A, B]
AUX, Z = reference.AAAB_AUX, reference.AAAB_Z
AUX_GRAD, Z_GRAD = torch.tensor(reference.AAAB_AUX_GRAD), torch.tensor(reference.AAAB_Z_GRAD)


def router_of(kind=FusedLossRouter, *, is_mtp_layer=False, backend=None, checks=False, **fields):
    usual = {
        "num_moe_experts": 2,
        "moe_ffn_hidden_size": 16,
        "moe_router_topk": 1,
        "moe_router_pre_softmax": True,
        "moe_aux_loss_coeff": 1.0,
        "finalize_model_grads_func": finalize_model_grads,
    }
    router = kind(
        config=tiny_config(**usual | fields),
        pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
        is_mtp_layer=is_mtp_layer,
        **(
            {"backend": backend, "part": Part("the router", checks)}
            if kind is FusedLossRouter
            else {}
        ),
    )
    router.set_layer_number(1)
    return router.cuda()


def logits_of(tokens):
    return torch.tensor(tokens, device="cuda")[:, None].requires_grad_()


def backward_through(probs):
    """Only the attached losses then give a gradient."""
    probs.backward(torch.zeros_like(probs))


def logged():
    """Each metric as Megatron reports it: reduced over the ranks, and cleared."""
    totals = {}
    get_moe_metrics_tracker().report(1.0, 0, num_moe_layers=1, total_loss_dict=totals)
    return {name: float(value) for name, value in totals.items()}


class _LogitTable(MegatronModule):
    """A model whose one trained parameter is the logits of BATCH."""

    share_embeddings_and_output_weights = False
    model_type = None

    def __init__(self, router):
        super().__init__(router.config)
        self.router = router.requires_grad_(False)
        self.logits = torch.nn.Parameter(logits_of(BATCH).detach())
        self.logits.sequence_parallel = True

    def set_input_tensor(self, _):
        pass

    def forward(self, rows, packed):
        return self.router.routing(self.logits[rows], packed_seq_params=packed)[0]


def trainer_of(router):
    """Returns a function that runs one step on some rows of BATCH, and gives their gradient."""
    table = _LogitTable(router)
    model = DistributedDataParallel(router.config, DistributedDataParallelConfig(), table)

    def step(rows=slice(None), microbatches=1, packed=None):
        # Sequence-parallel ranks all report the tokens that they share.
        tokens = len(BATCH[rows]) * router.config.tensor_model_parallel_size

        def loss_func(probs):
            return 0 * probs.sum(), torch.tensor(tokens, dtype=torch.int, device="cuda"), {}

        model.zero_grad_buffer()
        get_forward_backward_func()(
            forward_step_func=lambda _, model: (model(rows, packed), loss_func),
            data_iterator=None,
            model=model,
            num_microbatches=microbatches,
            seq_length=len(BATCH),
            micro_batch_size=1,
        )
        return table.logits.main_grad[:, 0].cpu()

    return step
