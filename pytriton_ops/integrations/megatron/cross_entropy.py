"""Megatron's language-model loss, on `cross_entropy` or `linear_cross_entropy`.

Megatron lays logits and hidden states out as [s, b, ...], and labels and losses as [b, s].
"""

import inspect
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any, Literal

from megatron.core import tensor_parallel
from megatron.core.tensor_observation import is_observing_tensor
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor

from pytriton_ops.losses.cross_entropy.functional import cross_entropy, linear_cross_entropy
from pytriton_ops.nn.main_grad import main_grad_of

Form = Literal["logits", "linear"]


@dataclass(frozen=True)
class FusedCrossEntropy:
    """What `patch` was asked for. The linear form falls back to the logits form."""

    form: Form
    backend: Any
    check: bool

    def in_place_of_loss(self, stock: Callable[..., Any]) -> Callable[..., Any]:
        """For `LanguageModule.compute_language_model_loss`, which the MTP depths call too."""

        @wraps(stock)
        def from_logits(
            model: Any, labels: Tensor, logits: Tensor, return_argmax: bool = False
        ) -> Any:
            if feature := _needs_megatrons_loss(model.config):
                warnings.warn(
                    f"the cross entropy is not fused with {feature}; Megatron's runs", stacklevel=2
                )
                return stock(model, labels, logits, return_argmax)
            options = self._options(model.tp_group, return_argmax)
            return _batch_first(cross_entropy(logits, labels.T, **options))

        return from_logits

    def with_output_processor(self, stock: Callable[..., Any]) -> Callable[..., Any]:
        """For a model's method that takes `labels` and an `output_processor`."""
        signature = inspect.signature(stock)

        @wraps(stock)
        def method(model: Any, *arguments: Any, **keywords: Any) -> Any:
            call = signature.bind(model, *arguments, **keywords)
            given = call.arguments
            wants_loss = model.post_process and given.get("labels") is not None
            is_free = wants_loss and given.get("output_processor") is None
            if is_free and self.takes_in(model.output_layer, "output_logits"):
                given["output_processor"] = self._main_loss
            return stock(*call.args, **call.kwargs)

        return method

    def takes_in(self, output_layer: Any, logits_name: str) -> bool:
        """Whether the linear form was asked for and can serve. If it cannot, a warning says why."""
        if self.form != "linear":
            return False
        if feature := _needs_whole_logits(output_layer, logits_name):
            warnings.warn(f"the logits stay whole, because of {feature}", stacklevel=2)
        return feature is None

    def through_layer(
        self,
        layer: Any,
        hidden: Tensor,
        weight: Tensor | None,
        labels: Tensor,
        return_argmax: bool = False,
    ) -> Any:
        """The layer is still called, with the loss in place of its product.

        Its hooks must run: they wait for a weight that is being gathered, or gather it.
        """

        def loss(*, input: Tensor, weight: Tensor, **settings: Any) -> Tensor:
            group = settings["tp_group"]
            # Each of these sums the ranks' shares of the hidden state's gradient.
            if settings["sequence_parallel"]:
                input = tensor_parallel.gather_from_sequence_parallel_region(input, group=group)
            elif settings["allreduce_dgrad"]:
                input = tensor_parallel.copy_to_tensor_model_parallel_region(input, group=group)
            into = main_grad_of(weight) if settings["gradient_accumulation_fusion"] else None
            if into is not None and is_tied:
                weight.zero_out_wgrad = True  # type: ignore[attr-defined]
            options = self._options(group, return_argmax)
            found = linear_cross_entropy(input, weight, labels.T, weight_grad_into=into, **options)
            losses, *argmax = found if return_argmax else (found,)
            predictions.extend(argmax)
            return losses

        # Megatron then adds the embedding's ordinary gradient, though ours went to `main_grad`.
        is_tied = weight is not None
        predictions: list[Tensor] = []
        layer._forward_impl = loss
        try:
            losses, _ = layer(hidden, weight=weight, runtime_gather_output=False)
        finally:
            del layer._forward_impl
        return _batch_first((losses, *predictions) if return_argmax else losses)

    def _main_loss(
        self,
        *,
        hidden_states: Tensor,
        output_layer: Any,
        output_weight: Tensor | None,
        labels: Tensor,
        scale_logits: Callable[[Tensor], Tensor],
        **_: Any,
    ) -> Tensor:
        # The scale of the logits is a number, so it may as well come before the product.
        return self.through_layer(output_layer, scale_logits(hidden_states), output_weight, labels)

    def _options(self, group: Any, return_argmax: bool) -> dict[str, Any]:
        own = {"backend": self.backend, "check": self.check}
        return {"group": group, "return_argmax": return_argmax, **own}


def _batch_first(results: Any) -> Any:
    """Megatron leaves the argmax as [s, b]."""
    if isinstance(results, Tensor):
        return results.T.contiguous()
    return results[0].T.contiguous(), results[1]


def _needs_megatrons_loss(config: TransformerConfig) -> str | None:
    if config.cross_entropy_mxfp8_grad:
        return "cross_entropy_mxfp8_grad"
    if config.batch_invariant_mode:  # which promises the bits of Megatron's inference
        return "batch_invariant_mode"
    return None


def _needs_whole_logits(layer: Any, logits_name: str) -> str | None:
    if type(layer).forward is not tensor_parallel.ColumnParallelLinear.forward:
        return f"the output layer's class, {type(layer).__name__}"
    reasons = {
        "the output layer's bias": layer.bias is not None,
        "defer_embedding_wgrad_compute": layer.config.defer_embedding_wgrad_compute,
        "generalized tensor parallelism": layer.gtp_remat_size > 1,
        "logit_dtype": layer.output_dtype not in (None, layer.config.params_dtype),
        f"an observer of {logits_name}": is_observing_tensor(logits_name),
    }
    found = next((name for name, applies in reasons.items() if applies), None)
    return found or _needs_megatrons_loss(layer.config)
