"""Compares each form of the cross entropy with Megatron's, over the tensor-parallel ranks."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pytriton_ops.integrations.comparison import Pairs, with_gradients
from pytriton_ops.integrations.megatron.stand_ins import config_with, stand_in

_LENGTH, _BATCH, _HIDDEN, _SHARD = 4, 2, 32, 64


def compare_logits_form(
    ours: Callable[..., Tensor],
    stock: Callable[..., Tensor],
    model: Any,
    like: Tensor,
    generator: torch.Generator,
) -> Pairs:
    """Both are given the model, the labels and the logits."""
    group, width = model.tp_group, like.shape[-1]
    labels = torch.randint(width * group.size(), (_BATCH, _LENGTH), generator=generator)
    labels = labels.to(like.device)
    generator.manual_seed(1 + group.rank())
    # Megatron's own fusion rounds every gradient to bf16.
    dtype = torch.bfloat16 if model.config.cross_entropy_loss_fusion else like.dtype
    logits = 3 * torch.randn(_LENGTH, _BATCH, width, generator=generator)
    logits = logits.to(like.device, dtype).requires_grad_()
    # Megatron overwrites the logits.
    losses = ours(model, labels, logits.clone()), stock(model, labels, logits.clone())
    return with_gradients("the loss", losses, {"the logits": logits}, _token_weights(labels))


def compare_linear_form(
    fused: Any,
    layer: Any,
    model: Any,
    postprocess: Callable[..., Tensor] | None,
    generator: torch.Generator,
) -> Pairs:
    """With `postprocess`, all that the model does between its last layer and its loss is seen."""
    group, device = model.tp_group, torch.device("cuda", torch.cuda.current_device())

    def exact(*shape: int) -> Tensor:
        """Their products need no rounding, in whichever order they are summed."""
        return (torch.randint(-1, 2, shape, generator=generator) / 2).to(device, torch.bfloat16)

    labels = torch.randint(
        _SHARD * group.size(), (_BATCH, _LENGTH * group.size()), generator=generator
    )
    labels, hidden = labels.to(device), exact(_LENGTH * group.size(), _BATCH, _HIDDEN)
    if layer.sequence_parallel:
        hidden = hidden.chunk(group.size())[group.rank()]
    generator.manual_seed(1 + group.rank())
    bias = None if layer.bias is None else exact(_SHARD).requires_grad_()
    layer = stand_in(
        layer,
        bias=bias,
        input_size=_HIDDEN,
        output_size_per_partition=_SHARD,
        gradient_accumulation_fusion=False,
        gather_output=False,
        output_dtype=None,
    )

    def stock_loss(labels: Tensor, logits: Tensor) -> Tensor:
        return fused.stock(model, labels, logits)

    def stock(hidden: Tensor, weight: Tensor) -> Tensor:
        if postprocess is None:
            return stock_loss(labels, layer(hidden, weight=weight)[0])
        twin = stand_in(
            model,
            # The scale of the logits would be rounded at another point.
            config=config_with(model.config, mtp_num_layers=None, use_mup=False),
            output_layer=layer,
            share_embeddings_and_output_weights=True,
            shared_embedding_or_output_weight=lambda: weight,
            compute_language_model_loss=stock_loss,
        )
        _, *parameters = inspect.signature(postprocess).parameters.values()
        required = {each.name: None for each in parameters if each.default is each.empty}
        return postprocess(twin, **{**required, "hidden_states": hidden, "labels": labels})

    hidden, weight = hidden.clone().requires_grad_(), exact(_SHARD, _HIDDEN).requires_grad_()
    losses = fused.through_layer(layer, hidden, weight, labels), stock(hidden, weight)
    leaves = {"the hidden states": hidden, "the weight": weight}
    leaves |= {} if bias is None else {"the bias": bias}
    return with_gradients("the loss", losses, leaves, _token_weights(labels))


def _token_weights(labels: Tensor) -> Tensor:
    return torch.linspace(0.5, 1, labels.numel(), device=labels.device)
