"""Tiny Megatron models, and the global state that they need."""

import gc
import inspect
import os
import textwrap
from contextlib import contextmanager
from unittest import mock

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import (
    get_gpt_decoder_block_spec,
    get_gpt_mtp_block_spec,
)
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from megatron.core.transformer.multi_token_prediction import MTPLossAutoScaler, MTPLossLoggingHelper
from megatron.core.transformer.transformer_config import TransformerConfig

from pytriton_ops.integrations.megatron import convert_spec, patch
from tests.support.gloo import add_coalesced_all_reduce

VOCAB, HIDDEN = 32, 32
MOE_AND_MTP = {
    "num_moe_experts": 4,
    "moe_ffn_hidden_size": 16,
    "moe_layer_freq": [0, 1],
    "mtp_num_layers": 1,
}


@contextmanager
def only_rank():
    add_coalesced_all_reduce()
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        try:
            with layout():
                yield
        finally:
            dist.destroy_process_group()


@contextmanager
def layout(**sizes):
    parallel_state.initialize_model_parallel(create_gloo_process_groups=False, **sizes)
    model_parallel_cuda_manual_seed(0)
    try:
        # Megatron compiles its own small fusions, which takes minutes.
        with torch.compiler.set_stance("force_eager"):
            yield
    finally:
        parallel_state.destroy_model_parallel()
        reset_globals()
        gc.collect()  # models hold their groups, and each of those a thread that polls


def moe_metrics():
    """The tracker's own dict, on any release."""
    if hasattr(moe_utils, "get_moe_metrics_tracker"):
        return moe_utils.get_moe_metrics_tracker().metrics
    return moe_utils.get_moe_layer_wise_logging_tracker()


def reset_globals():
    moe_metrics().clear()
    MTPLossLoggingHelper.tracker.clear()
    MoEAuxLossAutoScaler.main_loss_backward_scale = None
    MTPLossAutoScaler.set_loss_scale(torch.tensor(1.0))


def forked(owner, name, old, new):
    """A context in which one of Megatron's functions has other source, as it may in a fork."""
    function = getattr(owner, name)
    source, made = textwrap.dedent(inspect.getsource(function)), {}
    assert old in source
    source = f"from __future__ import annotations\n{source.replace(old, new)}"
    exec(source, inspect.unwrap(function).__globals__, made)
    return mock.patch.object(owner, name, made[name])


def tiny_config(kind=TransformerConfig, **fields):
    usual = {
        "num_layers": 2,
        "hidden_size": HIDDEN,
        "ffn_hidden_size": 16,
        "num_attention_heads": 4,
        "normalization": "RMSNorm",
        "qk_layernorm": True,
        "add_bias_linear": False,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "transformer_impl": "local",
        "moe_token_dispatcher_type": "alltoall",
    }
    return kind(**usual | fields)


def tiny_gpt(config, convert=None, seed=0):
    """With Megatron's own modules, unless `convert` holds options for `convert_spec`."""
    with_te = config.transformer_impl == "transformer_engine"
    block = get_gpt_decoder_block_spec(config, with_te)
    mtp = get_gpt_mtp_block_spec(config, block, with_te) if config.mtp_num_layers else None
    if convert is not None:
        block, mtp = (convert_spec(spec, config, **convert)[0] for spec in (block, mtp))
    with patch():
        model = GPTModel(
            config, block, VOCAB, 16, position_embedding_type="none", mtp_block_spec=mtp
        )
    return randomized(model.cuda(), seed)


@torch.no_grad()
def randomized(model, seed):
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        parameter.copy_(1 + 0.2 * noise if noise.dim() == 1 else noise / noise.shape[1] ** 0.5)
    return model


def token_losses(model):
    text = torch.randint(VOCAB, (2, 17), generator=torch.Generator().manual_seed(0)).cuda()
    positions = torch.arange(16, device="cuda").expand(2, 16)
    return model(text[:, :-1], positions, None, labels=text[:, 1:].contiguous())


def checkpoint_keys(model):
    return {entry.key for entry in model.sharded_state_dict().values()}


def save(model, folder):
    os.makedirs(folder, exist_ok=True)
    dist_checkpointing.save(model.sharded_state_dict(), str(folder))


def load(model, folder):
    """Fails on a key that only one side has."""
    state = dist_checkpointing.load(model.sharded_state_dict(), str(folder), strict="raise_all")
    model.load_state_dict(state, strict=True)
