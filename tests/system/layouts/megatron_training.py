"""Trains the matrix's model on one rank of many, through Megatron's own schedules."""

from functools import partial

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.multi_token_prediction import MTPLossLoggingHelper

from pytriton_ops.integrations.megatron import patch
from tests.integrations.megatron.support import layout
from tests.losses.reference import positions_of_rank
from tests.support.device import record
from tests.system.layouts import megatron_case as sizes
from tests.system.layouts.megatron_model import build
from tests.system.layouts.megatron_reference import METRIC_NAMES


def train(case):
    """Returns each step's logged losses, the last step's gradients, and the kernels launched."""
    is_stock = case.backend == "stock"
    with (
        layout_of(case),
        patch(
            mtp_loss=not is_stock,
            cross_entropy=case.cross_entropy,
            backend=None if is_stock else case.backend,
        ) as patched,
    ):
        return _train(case, patched.report)


def layout_of(case):
    return layout(
        tensor_model_parallel_size=case.tp,
        pipeline_model_parallel_size=case.pp,
        context_parallel_size=case.cp,
        expert_model_parallel_size=case.ep,
        expert_tensor_parallel_size=case.expert_tp,
    )


def _train(case, report):
    from tests.system.layouts.megatron_dict_stage import DictStage  # older releases cannot

    model, parameters, reports = build(case)
    stage = DictStage(model) if case.dict_output else None
    losses = []
    with record() as activity:
        for _ in range(case.steps):
            losses.append(_step(case, model, stage))
            gradients = {place: p.main_grad / case.grad_scale for place, p in parameters.items()}
            for place, parameter in parameters.items():
                parameter.data -= sizes.LEARNING_RATE * gradients[place]
    for each in (report, *reports):  # else the check alone may have launched the kernels
        assert not each.fell_back, each
        assert all(part.check == "passed" for part in each.parts.values() if part.on_kernels), each
    return losses, gradients, set(activity.kernel_names)


def _step(case, model, stage):
    replica = parallel_state.get_data_parallel_rank()
    indices = range(replica, sizes.MICROBATCHES, parallel_state.get_data_parallel_world_size())
    batches = [sizes.microbatch(case.batch, index) for index in indices]
    model.zero_grad_buffer()
    sums = get_forward_backward_func()(
        forward_step_func=partial(forward_step, case, stage),
        data_iterator=iter(batches),
        model=model,
        num_microbatches=len(batches),
        seq_length=batches[0].tokens.shape[1],
        micro_batch_size=batches[0].tokens.shape[0],
        **(stage.schedule_arguments if stage else {}),
    )
    if model.ddp_config.use_distributed_optimizer:
        _gather_gradient_shards(model)
    return _logged_losses(case, sums, len(batches))


def forward_step(case, stage, batches, model):
    batch = next(batches)
    held = positions_of_rank(
        batch.boundaries, "zigzag", parallel_state.get_context_parallel_rank(), case.cp
    )
    tokens, labels, loss_mask, padding = (
        None if tensor is None else tensor[:, held].cuda() for tensor in batch[:4]
    )
    packed = None
    if case.batch == "packed":
        boundaries = torch.tensor(batch.boundaries, dtype=torch.int32, device="cuda")
        packed = PackedSeqParams("thd", boundaries, boundaries)
    output = model(
        tokens,
        held.expand(tokens.shape).cuda(),
        None,
        labels=labels,
        loss_mask=loss_mask,
        padding_mask=padding,
        packed_seq_params=packed,
    )

    def loss_func(token_losses):
        total, count = (token_losses * loss_mask).sum(), loss_mask.sum()
        return total, count.int(), torch.stack([total.detach(), count])

    return stage.output(output) if stage else output, loss_func


def _gather_gradient_shards(model):
    """The distributed optimizer leaves each rank only its own part of a reduced bucket."""
    for buffer in model.buffers + model.expert_parallel_buffers:
        group = buffer.data_parallel_group
        for bucket in buffer.buckets:
            own = bucket.grad_data.chunk(group.size())[group.rank()].clone()
            dist.all_gather_into_tensor(bucket.grad_data, own, group=group)


def _logged_losses(case, sums, microbatches):
    """As Megatron's training loop reports them, on the last stage."""
    logged = {}
    if case.has_moe:
        moe_utils.get_moe_metrics_tracker().report(
            loss_scale=1 / microbatches,
            iteration=0,
            total_loss_dict=logged,
            force_initialize=True,
            track_names=[*(METRIC_NAMES[kind] for kind in case.balance), "z_loss"],
            num_layers=sizes.LAYERS,
            moe_layer_freq=list(case.moe_layers),
            mtp_num_layers=case.mtp or None,
        )
    MTPLossLoggingHelper.track_mtp_metrics(1 / microbatches, 0, None, None, logged)
    if not parallel_state.is_pipeline_last_stage():
        return None
    total = sum(sums)
    dist.all_reduce(total, group=parallel_state.get_data_parallel_group(with_context_parallel=True))
    logged["lm loss"] = total[0] / total[1]
    return {name: float(value) for name, value in logged.items() if "ce_loss" not in name}
