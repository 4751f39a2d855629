"""Calls an MTP loss function on its own, as Megatron's models do."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.models.gpt import gpt_model
from megatron.core.transformer.multi_token_prediction import MTPLossLoggingHelper

from tests.integrations.megatron.support import HIDDEN, VOCAB


class HeadResult(NamedTuple):
    states_grad: torch.Tensor  # [1 + depth, s, b, hidden]
    weight_grad: torch.Tensor | None
    labels: list[torch.Tensor]  # that the cross entropy got at each depth
    loss_weights: list[torch.Tensor]  # the gradients of its results
    logged: dict[str, float]


class Log(dict):
    def add_scalar(self, name, value, _iteration):
        self[name] = float(value)


def run_heads(config, labels, loss_mask, **arguments):
    """Runs whichever function `GPTModel` would now call."""
    rows, length = arguments.get("input_ids", labels).shape
    generator = torch.Generator().manual_seed(0)
    states = torch.randn(1 + config.mtp_num_layers, length, rows, HIDDEN, generator=generator)
    weight = torch.randn(VOCAB, HIDDEN, generator=generator) / HIDDEN**0.5
    states, weight = (tensor.cuda().requires_grad_() for tensor in (states, weight))
    seen, losses = [], []

    def cross_entropy(labels, logits):
        seen.append(labels)
        losses.append(F.cross_entropy(logits.permute(1, 2, 0), labels, reduction="none"))
        losses[-1].retain_grad()
        return losses[-1]

    usual = {
        "hidden_states": states.flatten(0, 1),
        "output_layer": lambda x, weight, runtime_gather_output: (x @ weight.T, None),
        "output_weight": weight,
        "is_training": True,
        "compute_language_model_loss": cross_entropy,
        "cp_group": parallel_state.get_context_parallel_group(),
        "tp_group": parallel_state.get_tensor_model_parallel_group(),
    }
    main = gpt_model.process_mtp_loss(
        labels=labels, loss_mask=loss_mask, config=config, **usual | arguments
    )
    assert torch.equal(main, arguments.get("main_hidden_states", states[0]))
    main.backward(torch.zeros_like(main))

    log = Log()
    MTPLossLoggingHelper.track_mtp_metrics(1.0, 0, log)
    MTPLossLoggingHelper.reset_metrics_tracker()
    return HeadResult(states.grad, weight.grad, seen, [each.grad for each in losses], dict(log))
