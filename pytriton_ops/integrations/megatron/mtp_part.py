"""Chooses between our MTP loss and Megatron's, and compares the two."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from megatron.core.transformer import multi_token_prediction as stock_module
from torch import Tensor

from pytriton_ops.integrations.comparison import Pairs
from pytriton_ops.integrations.megatron.features import find, takes
from pytriton_ops.integrations.megatron.stand_ins import swapped
from pytriton_ops.integrations.megatron.user_code import is_megatrons
from pytriton_ops.integrations.part import Part
from pytriton_ops.integrations.patch import Patch, Unsupported

_NEEDS = (
    "transformer.multi_token_prediction:_accepts_return_argmax",
    "transformer.multi_token_prediction:_compute_mtp_acceptance_counts",
    "transformer.multi_token_prediction:_MTPHeadGradInjector",
    "transformer.cuda_graphs:is_graph_warmup",
    "packed_seq_params:resolve_cp_group",
    "tensor_observation:observe_tensor",
)
_INSIDE_THE_MODEL = "this release computes it inside the model's own code"
_LENGTH, _BATCH, _VOCAB = 16, 2, 16


def put_in(patch: Patch, part: Part, **options: Any) -> None:
    """`options` are the last arguments of our `process_mtp_loss`."""
    if not hasattr(stock_module, "process_mtp_loss"):
        part.note_absent_from_release(_INSIDE_THE_MODEL, warns=False)
    elif reason := _why_it_differs():
        part.release_limit = reason
        patch.replace(part, stock_module, "process_mtp_loss", partial(_left, part, reason))
    elif not is_megatrons(stock_module.process_mtp_loss):
        raise Unsupported("process_mtp_loss has already been replaced")
    else:
        from pytriton_ops.integrations.megatron.mtp import process_mtp_loss

        signature = inspect.signature(stock_module.process_mtp_loss)

        def either(stock: Callable[..., Tensor], *given: Any, **named: Any) -> Tensor:
            bound = signature.bind(*given, **named).arguments
            arguments = {k: v for k, v in bound.items() if v is not None or takes(ours.func, k)}
            if _is_fused(part, ours, stock, arguments):
                return part.run(ours, **arguments)
            return stock(*given, **named)

        ours = partial(process_mtp_loss, **options)
        patch.replace(part, stock_module, "process_mtp_loss", either)


def _why_it_differs() -> str | None:
    log = getattr(stock_module.MTPLossLoggingHelper, "save_metrics_to_tracker", None)
    if log is None or not takes(log, "num_tokens"):
        return "this release divides by each rank's own count of tokens"
    if missing := [path.partition(":")[2] for path in _NEEDS if find(path) is None]:
        return f"this release lacks {', '.join(missing)}"
    return None


def _left(
    part: Part, reason: str, stock: Callable[..., Tensor], *given: Any, **named: Any
) -> Tensor:
    part.step_aside(reason, warns=False)
    return stock(*given, **named)


def _is_fused(
    part: Part, ours: "partial[Tensor]", stock: Callable[..., Tensor], arguments: dict[str, Any]
) -> bool:
    config = arguments["config"]
    if arguments["labels"] is None and arguments.get("input_ids") is None:
        return False  # there is no loss
    features = {f"the argument {name}": not takes(ours.func, name) for name in arguments}
    features["mtp_kl_loss_weight > 0"] = getattr(config, "mtp_kl_loss_weight", 0) > 0
    features["mtp_ce_loss_weight = 0"] = getattr(config, "mtp_ce_loss_weight", 1) == 0
    for feature, applies in features.items():
        if applies:
            part.step_aside(f"it is not fused with {feature}")
            return False

    groups = {name: arguments.get(name) for name in ("cp_group", "tp_group")}
    if getattr(arguments.get("packed_seq_params"), "local_cp_size", None) is not None:
        groups["cp_group"] = None  # a pack's ranks need not make their first call together
    common = {"config": config, "metric_avg_group": arguments.get("metric_avg_group"), **groups}
    pair = partial(ours, fused=None, check=False), stock
    compare = partial(_compare, pair, common, arguments["hidden_states"].device)
    return part.is_trusted(compare, groups.values())


def _compare(
    pair: tuple[Callable[..., Tensor], ...],
    common: dict[str, Any],
    device: torch.device,
    generator: torch.Generator,
) -> Pairs:
    """The ranks' masks differ, so a denominator of another meaning shows."""
    if common["cp_group"] is not None:
        generator.manual_seed(common["cp_group"].rank())
    rows = (1 + common["config"].mtp_num_layers) * _LENGTH
    logits = torch.randn(rows, _BATCH, _VOCAB, generator=generator).to(device)
    labels = torch.randint(_VOCAB, (_BATCH, _LENGTH), generator=generator).to(device)
    mask = (torch.rand(_BATCH, _LENGTH, generator=generator) > 0.3).float().to(device)

    def cross_entropy(labels: Tensor, logits: Tensor) -> Tensor:
        return -logits.transpose(0, 1).log_softmax(-1).gather(-1, labels[..., None])[..., 0]

    def results(process: Callable[..., Tensor]) -> tuple[Tensor, Tensor]:
        leaf, logged = logits.clone().requires_grad_(), {}  # type: ignore[var-annotated]
        with swapped(stock_module.MTPLossLoggingHelper, tracker=logged):
            main = process(
                hidden_states=leaf,
                labels=labels,
                loss_mask=mask,
                output_layer=lambda states, **_: (states, None),
                output_weight=logits,
                is_training=True,
                compute_language_model_loss=cross_entropy,
                **common,
            )
        main.backward(torch.zeros_like(main))
        assert leaf.grad is not None
        return logged["loss_values"], leaf.grad

    one = torch.ones((), device=device)
    with swapped(stock_module.MTPLossAutoScaler, main_loss_backward_scale=one):
        losses, gradients = zip(*map(results, pair), strict=True)
    return {"the logged loss": losses, "the gradient": gradients}
