"""Megatron's language-model loss, on `cross_entropy` or `linear_cross_entropy`.

Megatron lays logits and hidden states out as [s, b, ...], and labels and losses as [b, s].
"""

import inspect
import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any, Literal

from megatron.core import tensor_parallel
from megatron.core.config_logger import has_config_logger_enabled
from megatron.core.tensor_observation import is_observing_tensor
from torch import Tensor

from pytriton_ops.integrations.megatron import user_code
from pytriton_ops.integrations.megatron.output_weight import fused_destination
from pytriton_ops.losses.cross_entropy.functional import cross_entropy, linear_cross_entropy

Form = Literal["logits", "linear"]


class FusedCrossEntropy:
    """What `patch` was asked for. The linear form falls back to the logits form.

    Args:
        stock: `LanguageModule.compute_language_model_loss`, which the MTP depths call too.
            `from_logits` takes its place.
    """

    def __init__(self, form: Form, backend: Any, check: bool, stock: Callable[..., Any]) -> None:
        self.form, self.backend, self.check, self._stock = form, backend, check, stock

        @wraps(stock)  # so Megatron offers `return_argmax` only if `stock` takes it
        def from_logits(model: Any, labels: Tensor, logits: Tensor, *rest: Any, **more: Any) -> Any:
            if feature := self._needs_stock_loss(model):
                warnings.warn(
                    f"the cross entropy is not fused with {feature}; Megatron's runs", stacklevel=2
                )
                return stock(model, labels, logits, *rest, **more)
            options = self._options(model.tp_group, *rest, **more)
            return _batch_first(cross_entropy(logits, labels.T, **options))

        self.from_logits = from_logits

    def with_output_processor(self, stock: Callable[..., Any]) -> Callable[..., Any]:
        """For a model's method that takes `labels` and an `output_processor`."""
        signature = inspect.signature(stock)

        @wraps(stock)
        def method(model: Any, *arguments: Any, **keywords: Any) -> Any:
            call = signature.bind(model, *arguments, **keywords)
            given = call.arguments
            wants_loss = model.post_process and given.get("labels") is not None
            is_free = wants_loss and given.get("output_processor") is None
            if is_free and self.takes_in(
                model.output_layer,
                model._scale_logits,
                model.compute_language_model_loss,
                "output_logits",
            ):
                given["output_processor"] = self._main_loss
            return stock(*call.args, **call.kwargs)

        return method

    def takes_in(self, output_layer: Any, scale_logits: Any, loss: Any, logits_name: str) -> bool:
        """Whether the linear form was asked for and can serve. If it cannot, a warning says why."""
        if self.form != "linear":
            return False
        if feature := self._needs_whole_logits(output_layer, scale_logits, loss, logits_name):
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

        The data-parallel wrapper's hooks must run: they gather the weight, or wait for it.
        """

        def loss(*, input: Tensor, weight: Tensor, **settings: Any) -> Tensor:
            group = settings["tp_group"]
            # Each of these sums the ranks' shares of the hidden state's gradient.
            if settings["sequence_parallel"]:
                input = tensor_parallel.gather_from_sequence_parallel_region(input, group=group)
            elif settings["allreduce_dgrad"]:
                input = tensor_parallel.copy_to_tensor_model_parallel_region(input, group=group)
            fuses = settings["gradient_accumulation_fusion"]
            into = fused_destination(weight) if fuses else None
            options = self._options(group, return_argmax)
            found = linear_cross_entropy(input, weight, labels.T, weight_grad_into=into, **options)
            losses, *argmax = found if return_argmax else (found,)
            predictions.extend(argmax)
            return losses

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

    def _options(self, group: Any, return_argmax: bool = False) -> dict[str, Any]:
        own = {"backend": self.backend, "check": self.check, "allow_unknown_labels": True}
        return {"group": group, "return_argmax": return_argmax, **own}

    def _needs_stock_loss(self, model: Any) -> str | None:
        return _first_that_applies(
            {
                "a replaced compute_language_model_loss": not user_code.is_megatrons(self._stock),
                "the model's own vocab_parallel_cross_entropy": not user_code.is_megatrons(
                    model.vocab_parallel_cross_entropy
                ),
                "cross_entropy_mxfp8_grad": model.config.cross_entropy_mxfp8_grad,
                # It promises the bits of Megatron's inference.
                "batch_invariant_mode": model.config.batch_invariant_mode,
            }
        )

    def _needs_whole_logits(
        self, layer: Any, scale_logits: Any, loss: Any, logits_name: str
    ) -> str | None:
        if found := user_code.in_output_layer(layer):
            return found
        if getattr(loss, "__func__", None) is not self.from_logits:
            return "the model's own compute_language_model_loss"
        if scale_logits is not None and not user_code.is_megatrons(scale_logits):
            return "the model's own _scale_logits"
        reasons = {
            "the output layer's bias": layer.bias is not None,
            "defer_embedding_wgrad_compute": layer.config.defer_embedding_wgrad_compute,
            "generalized tensor parallelism": layer.gtp_remat_size > 1,
            "logit_dtype": layer.output_dtype not in (None, layer.config.params_dtype),
            "config_logger_dir": has_config_logger_enabled(layer.config),
            f"an observer of {logits_name}": is_observing_tensor(logits_name),
        }
        return _first_that_applies(reasons) or self._needs_stock_loss(loss.__self__)


def _first_that_applies(reasons: dict[str, bool]) -> str | None:
    return next((name for name, applies in reasons.items() if applies), None)


def _batch_first(results: Any) -> Any:
    """Megatron leaves the argmax as [s, b]."""
    if isinstance(results, Tensor):
        return results.T.contiguous()
    return results[0].T.contiguous(), results[1]
