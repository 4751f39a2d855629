"""One step of the layout matrix's model, with or without any code of ours, on any release."""

import copy
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import NamedTuple
from unittest import mock

import torch
from megatron.core import package_info, parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import multi_token_prediction
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.torch_norm import WrappedTorchNorm

from pytriton_ops.integrations.megatron import patch
from tests.integrations.megatron.support import moe_metrics
from tests.system.layouts.megatron_case import MICROBATCHES, microbatch
from tests.system.layouts.megatron_model import build
from tests.system.layouts.megatron_training import forward_step, layout_of

VERSION = f"{package_info.MAJOR}.{package_info.MINOR}.{package_info.PATCH}"
SERIES = package_info.MINOR


class Step(NamedTuple):
    tensors: dict  # the gradients, the loss and what this rank has logged
    parts: dict  # of the patch and of the block's spec
    checks_after_evaluation: dict


def step(case, evaluates_first=False):
    with layout_of(case), ExitStack() as stack:
        if case.backend == "stock":
            parts = _make_stock_megatron_run(stack)
        else:
            patched = patch(cross_entropy=case.cross_entropy, backend=case.backend)
            parts = stack.enter_context(patched).report.parts
        model, parameters, reports = build(case)
        parts = {**parts, **(reports[0].parts if reports else {})}
        if evaluates_first:
            with torch.no_grad():
                _run_schedule(case, model.eval(), forward_only=True)
        checks = {name: part.check for name, part in parts.items()}

        model.train().zero_grad_buffer()
        sums = _run_schedule(case, model)
        tensors = {place.name: each.main_grad.clone() for place, each in parameters.items()}
        return Step(tensors | logged() | ({"loss": sum(sums)} if sums else {}), parts, checks)


def stock_step(case, **options):
    return step(replace(case, backend="stock"), **options)


def logged():
    """As this rank has recorded it."""
    found = {
        name: (entry["values"] if isinstance(entry, dict) else entry.values)
        for name, entry in moe_metrics().items()
    }
    tracker = multi_token_prediction.MTPLossLoggingHelper.tracker
    found |= {f"MTP {key}": tracker[key] for key in ("values", "loss_values") if key in tracker}
    return {name: values.clone() for name, values in found.items()}


def _run_schedule(case, model, **options):
    replicas = parallel_state.get_data_parallel_world_size()
    indices = range(parallel_state.get_data_parallel_rank(), MICROBATCHES, replicas)[:2]
    batches = [microbatch(case.batch, index) for index in indices]
    return get_forward_backward_func()(
        forward_step_func=partial(forward_step, case, None),
        data_iterator=iter(batches),
        model=model,
        num_microbatches=len(batches),
        seq_length=batches[0].tokens.shape[1],
        micro_batch_size=batches[0].tokens.shape[0],
        **options,
    )


def _make_stock_megatron_run(stack):
    """Without TE, some releases cannot route or build MTP, and none has a norm for SP."""
    torch_norm = WrappedTorchNorm.__new__

    def sequence_parallel_norm(kind, config, *arguments, **keywords):
        whole = copy.copy(config)
        whole.sequence_parallel = False
        norm = torch_norm(kind, whole, *arguments, **keywords)
        norm.weight.sequence_parallel = config.sequence_parallel
        return norm

    for owner, name, value in (
        (WrappedTorchNorm, "__new__", sequence_parallel_norm),
        (moe_utils, "te_general_gemm", None),
        (multi_token_prediction, "is_inference_column_parallel_linear", lambda _: False),
    ):
        stack.enter_context(mock.patch.object(owner, name, value, create=True))
    return {}
