"""Runs torchtitan's real Trainer from a command line, and records what each step computes."""

import shlex
import tempfile
import zlib
from collections import Counter
from typing import NamedTuple
from unittest import mock

import torch

from tests.support.accuracy import relative_rms_error
from tests.support.device import record
from tests.support.processes import run_ranks
from tests.system.layouts.torch_matrix import TOLERANCE

OVERRIDE = "pytriton_ops.integrations.torchtitan.fused_rms_norm"
_COMMON = """
    --module tests.integrations.torchtitan.tiny --training.steps 2 --training.seq_len 16
    --training.global_batch_size 8 --training.local_batch_size 4 --training.disable_cuda_graphs
    --training.max_norm 1e9 --training.mixed_precision_param float32 --debug.seed 0
"""


class Result(NamedTuple):
    values: dict  # the loss and every gradient, by (step, name)
    kernels: Counter
    norm_types: set


def train(command_line):
    from torch.distributed.fsdp import FSDPModule
    from torch.distributed.tensor.debug import _clear_sharding_prop_cache
    from torchtitan.config import ConfigManager

    _clear_sharding_prop_cache()  # it would hand this Trainer the meshes of an earlier one
    # As torchtitan does when it makes the process group itself.
    torch.autograd.set_multithreading_enabled(False)
    with tempfile.TemporaryDirectory() as folder:
        arguments = ["--dump_folder", folder, *shlex.split(f"{_COMMON} {command_line}")]
        trainer = ConfigManager().parse_args(arguments).build()
        modules = [module for part in trainer.model_parts for module in part.modules()]
        for module in modules:
            if isinstance(module, FSDPModule):
                module.set_force_sum_reduction_for_comms(True)  # gloo cannot scale as it sums
        values = _train_recording(trainer)
    norms = [module for module in modules if isinstance(module, torch.nn.RMSNorm)]
    return Result(*values, {type(norm).__name__.removeprefix("FSDP") for norm in norms})


def _train_recording(trainer):
    values, parameters = {}, _same_parameters_in_every_layout(trainer)

    def before_optimizer(*_):
        for name, parameter in parameters.items():
            values[trainer.step, name] = parameter.grad.full_tensor().cpu()

    def log(step, loss, *_, **__):
        if not trainer.parallel_dims.pp_enabled or trainer.pp_has_last_stage:
            values[step, "loss"] = torch.tensor(loss)

    next(iter(trainer.optimizers)).register_step_pre_hook(before_optimizer)
    trainer.metrics_processor.log = log
    with record() as activity, mock.patch("torchtitan.trainer.time.sleep"):
        trainer.train()
    trainer.close()
    return values, Counter(activity.kernel_names)


@torch.no_grad()
def _same_parameters_in_every_layout(trainer):
    from torch.distributed.tensor import distribute_tensor

    parameters = {
        name.replace("._checkpoint_wrapped_module", "").replace("._orig_mod", ""): parameter
        for part in trainer.model_parts
        for name, parameter in part.named_parameters()
    }
    for name, parameter in parameters.items():
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        value = 0.2 * torch.randn(parameter.shape, generator=generator) + ("norm" in name)
        layout = parameter.device_mesh, parameter.placements
        parameter.copy_(distribute_tensor(value.cuda(), *layout, src_data_rank=None))
    return parameters


def _on_each_rank(rank, world_size, command_lines):
    return [train(line) for line in command_lines]


def run(world_size, command_lines, **options):
    """For each command line, every rank's result. All share one group of processes."""
    by_rank = run_ranks(_on_each_rank, world_size, command_lines, timeout=600, **options)
    return list(zip(*by_rank, strict=True))


def assert_same_training(ranks, stock_ranks, dtype=torch.float32):
    """The tolerance is that of the plain-torch layout matrix."""
    expected = {key: value for rank in stock_ranks for key, value in rank.values.items()}
    assert {key for rank in ranks for key in rank.values} == expected.keys()
    assert (2, "loss") in expected
    for rank in stock_ranks:
        assert rank.norm_types == {"RMSNorm"} and not rank.kernels["rms_norm_forward"]
    for rank in ranks:
        assert rank.norm_types == {"FusedRMSNorm"}
        assert rank.kernels["rms_norm_forward"] >= rank.kernels["rms_norm_backward_split"] > 0
        errors = {key: relative_rms_error(rank.values[key], expected[key]) for key in rank.values}
        wrong = {key: error for key, error in errors.items() if not error <= TOLERANCE[dtype]}
        assert not wrong
