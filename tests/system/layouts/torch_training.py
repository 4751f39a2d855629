"""Trains the tiny model on one rank of a layout: FSDP2, torch's pipelines, context parallelism."""

from collections import Counter
from functools import cache

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage
from torch.distributed.pipelining.schedules import PipelineScheduleSingle, get_schedule_class

from pytriton_ops import finish_exact_weight_grads
from tests.support.device import record
from tests.system.layouts.torch_model import Context, Stage


@cache
def _meshes(pp, dp, cp):
    """Over which stages are passed on, parameters are sharded, and sequences are split."""
    coarse = init_device_mesh("cuda", (pp, dp * cp), mesh_dim_names=("pp", "shard"))
    fine = init_device_mesh("cuda", (pp * dp, cp), mesh_dim_names=("rest", "cp"))
    return coarse["pp"], coarse["shard"], fine["cp"]


class Run:
    def __init__(self, case):
        self.case = case
        self.pp_mesh, self.shard_mesh, cp_mesh = _meshes(case.pp, case.dp, case.cp)
        self.context = Context(case, cp_mesh.get_group())
        self._set_scales()

        schedule_class = get_schedule_class(case.schedule)
        is_single = issubclass(schedule_class, PipelineScheduleSingle)
        count = case.pp * (1 if is_single else 2)
        own = range(self.pp_mesh.get_local_rank(), count, case.pp)
        self.is_first, self.is_last = 0 in own, count - 1 in own
        size = case.layers // count
        self.parts = [
            self._sharded(Stage(self.context, range(i * size, (i + 1) * size))) for i in own
        ]
        self.optimizer = case.new_optimizer([p for part in self.parts for p in part.parameters()])
        if case.pp > 1:
            stages = [
                PipelineStage(
                    part, i, count, torch.device("cuda", 0), group=self.pp_mesh.get_group()
                )
                for i, part in zip(own, self.parts, strict=True)
            ]
            self.schedule = schedule_class(
                stages[0] if is_single else stages,
                case.microbatches,
                loss_fn=lambda loss, _: loss.sum(),
                scale_grads=case.schedule_averages,
            )

    def _set_scales(self):
        case, context = self.case, self.context
        microbatches = 1 if case.schedule_averages else case.microbatches
        right = {"num_microbatches": microbatches, "cp_size": case.cp, "per_token": case.per_token}
        moe, mtp = dict(right), dict(right)
        if case.mistake == "moe without cp":
            moe["cp_size"] = 1
        elif case.mistake == "moe without microbatches":
            moe["num_microbatches"] = 1
        elif case.mistake == "mtp without microbatches":
            mtp["num_microbatches"] = 1
        context.moe_scale.update(**moe)
        context.mtp_scale.update(**mtp)
        context.main_scale = 1 if case.per_token else case.cp / microbatches

        # Exact sums get by hand what FSDP2 and the schedule do to the other gradients.
        self.exact_scale = 1 / case.microbatches if case.schedule_averages else 1
        if not case.per_token:
            self.exact_scale /= case.dp * (1 if case.mistake == "exact without cp" else case.cp)

    def _sharded(self, stage):
        case = self.case
        if case.precision == "bf16":
            stage.bfloat16()
        policy = MixedPrecisionPolicy(param_dtype=case.compute_dtype, reduce_dtype=torch.float32)
        for module in [*stage.blocks.values(), stage]:
            # Zero-bubble schedules find a stage's weights only while those are gathered.
            reshard = None if case.pp == 1 else False
            fully_shard(
                module, mesh=self.shard_mesh, mp_policy=policy, reshard_after_forward=reshard
            )
            module.set_force_sum_reduction_for_comms(True)  # gloo cannot average
            if case.per_token:
                module.set_gradient_divide_factor(1.0)
        return stage

    def step(self, step):
        """Returns this rank's share of each loss, and its shards of the gradients."""
        case, batch = self.case, self.case.batch(step)
        self.optimizer.zero_grad()
        self.context.log.clear()
        self._forward_and_backward(batch[self.shard_mesh.get_local_rank() // case.cp])
        finish_exact_weight_grads(self.parts, self.shard_mesh, scale=self.exact_scale)

        parameters = dict(item for part in self.parts for item in part.named_parameters())
        divisor = case.dp * case.microbatches
        if case.per_token:
            divisor = sum(int(each.mask.sum()) for rank in batch for each in rank)
            torch._foreach_div_([value.grad.to_local() for value in parameters.values()], divisor)
        losses = Counter()
        for (name, *_), value in self.context.log.items():
            losses[name] += value.item() / divisor
        shards = {name: value.grad.to_local().cpu() for name, value in parameters.items()}
        self.optimizer.step()
        return losses, shards

    def _forward_and_backward(self, microbatches):
        local = [
            [tensor[:, self.context.positions(tensor.shape[1])].cuda() for tensor in microbatch]
            for microbatch in microbatches
        ]
        if self.case.pp == 1:
            for index, (tokens, labels, mask) in enumerate(local):
                self.parts[0](tokens, labels=labels, mask=mask, index=index).sum().backward()
            return
        tokens, labels, mask = (torch.cat(tensors) for tensors in zip(*local, strict=True))
        self.schedule.step(
            *([tokens] if self.is_first else []),
            target=labels if self.is_last else None,
            return_outputs=False,
            labels=labels,
            mask=mask,
            index=torch.arange(len(local)),
        )


def train(case):
    """The steps' results, and the kernels that ran."""
    assert dist.get_world_size() == case.ranks
    torch.use_deterministic_algorithms(case.deterministic)
    run = Run(case)
    with record() as activity:
        history = [run.step(step) for step in range(case.steps)]
    torch.use_deterministic_algorithms(False)
    return history, set(activity.kernel_names)
