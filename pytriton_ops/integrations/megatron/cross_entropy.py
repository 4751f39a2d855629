"""Megatron's language-model loss, on `cross_entropy` or `linear_cross_entropy`.

Megatron lays logits and hidden states out as [s, b, ...], and labels and losses as [b, s].
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.models.common.language_module.language_module import LanguageModule
from torch import Tensor

from pytriton_ops.integrations.megatron import user_code
from pytriton_ops.integrations.megatron.cross_entropy_check import (
    compare_linear_form,
    compare_logits_form,
)
from pytriton_ops.integrations.megatron.features import find, takes
from pytriton_ops.integrations.megatron.output_weight import fused_destination
from pytriton_ops.integrations.part import Part
from pytriton_ops.integrations.patch import Patch
from pytriton_ops.losses.cross_entropy.functional import cross_entropy, linear_cross_entropy

_is_observing = find("tensor_observation:is_observing_tensor") or (lambda name: False)


class FusedCrossEntropy:
    """Puts the logits form in, for the MTP depths too. The linear form falls back to it."""

    def __init__(self, patch: Patch, part: Part, backend: Any, check: bool) -> None:
        self.backend, self.check, self._part = backend, check, part
        self._linear_part: Part | None = None
        self._max_kept_bytes = 0
        self.stock = LanguageModule.compute_language_model_loss
        patch.replace(part, LanguageModule, "compute_language_model_loss", self._ours_or_stock)
        self._replacement = LanguageModule.compute_language_model_loss

    def add_linear_form(self, patch: Patch, part: Part, max_kept_bytes: int) -> None:
        gpt = find("models.gpt.gpt_model:GPTModel")
        if not takes(gpt._postprocess, "output_processor"):
            reason = "this GPTModel takes no output_processor, so the logits form runs"
            part.note_absent_from_release(reason, warns=True)
            return
        for model, method in (
            (gpt, "_postprocess"),
            (find("models.hybrid.hybrid_model:HybridModel"), "forward"),
        ):
            if model is not None:
                signature = inspect.signature(getattr(model, method))
                patch.replace(part, model, method, partial(self._with_output_processor, signature))
        self._linear_part, self._max_kept_bytes = part, max_kept_bytes

    def _ours_or_stock(
        self,
        stock: Callable[..., Any],
        model: Any,
        labels: Tensor,
        logits: Tensor,
        *rest: Any,
        **more: Any,
    ) -> Any:
        feature = self._needs_stock_loss(model)
        if len(rest) > takes(stock, "return_argmax") or more.keys() - {"return_argmax"}:
            feature = "an argument that it does not know"
        compare = partial(compare_logits_form, self._from_logits, stock, model, logits)
        if feature:
            self._part.step_aside(f"it is not fused with {feature}")
        elif self._part.is_trusted(compare, [model.tp_group]):
            return self._part.run(self._from_logits, model, labels, logits, *rest, **more)
        return stock(model, labels, logits, *rest, **more)

    def _from_logits(
        self, model: Any, labels: Tensor, logits: Tensor, return_argmax: bool = False
    ) -> Any:
        options = self._options(model.tp_group, return_argmax)
        return _batch_first(cross_entropy(logits, labels.T, **options))

    def _with_output_processor(
        self,
        signature: inspect.Signature,
        stock: Callable[..., Any],
        model: Any,
        *arguments: Any,
        **keywords: Any,
    ) -> Any:
        """For a model's method that takes `labels`."""
        assert self._linear_part is not None
        call = signature.bind(model, *arguments, **keywords)
        given = call.arguments
        wants_loss = model.post_process and given.get("labels") is not None
        if not wants_loss or given.get("output_processor") is not None:
            return stock(model, *arguments, **keywords)
        is_head = "hidden_states" in given and user_code.is_megatrons(stock)
        steps = model.output_layer, model._scale_logits, model.compute_language_model_loss
        if "output_processor" not in signature.parameters:
            self._keep_logits(f"a {type(model).__name__} that takes no output_processor")
        elif self.takes_in(*steps, "output_logits", stock if is_head else None):
            given["output_processor"] = self._main_loss
        return stock(*call.args, **call.kwargs)

    def takes_in(
        self,
        output_layer: Any,
        scale_logits: Any,
        loss: Any,
        logits_name: str,
        postprocess: Callable[..., Tensor] | None = None,
    ) -> bool:
        """Whether the linear form was asked for and can run. If it cannot, the report says why."""
        if self._linear_part is None:
            return False
        if feature := self._needs_whole_logits(output_layer, scale_logits, loss, logits_name):
            self._keep_logits(feature)
            return False
        compare = partial(compare_linear_form, self, output_layer, loss.__self__, postprocess)
        return self._linear_part.is_trusted(compare, [loss.__self__.tp_group])

    def _keep_logits(self, feature: str) -> None:
        assert self._linear_part is not None
        self._linear_part.step_aside(f"the logits stay whole, because of {feature}")

    def through_layer(
        self,
        layer: Any,
        hidden: Tensor,
        weight: Tensor | None,
        labels: Tensor,
        scale_logits: Callable[[Tensor], Tensor] | None = None,
        return_argmax: bool = False,
    ) -> Any:
        """The layer is still called, with the loss in place of its product.

        The data-parallel wrapper's hooks must run: they gather the weight, or wait for it.
        """

        def loss(*, input: Tensor, weight: Tensor, bias: Tensor | None, **settings: Any) -> Tensor:
            group = settings["tp_group"]
            # Each of these sums the ranks' shares of the hidden state's gradient.
            if settings["sequence_parallel"]:
                input = tensor_parallel.gather_from_sequence_parallel_region(input, group=group)
            elif settings["allreduce_dgrad"]:
                input = tensor_parallel.copy_to_tensor_model_parallel_region(input, group=group)
            fuses = settings["gradient_accumulation_fusion"]
            into = fused_destination(weight) if fuses else None
            options = self._options(group, return_argmax) | {
                "bias": bias if bias is None else scaled(bias),
                "logits_dtype": settings.get("output_dtype"),
                "max_kept_bytes": self._max_kept_bytes,
            }
            found = part.run(
                linear_cross_entropy, input, weight, labels.T, weight_grad_into=into, **options
            )
            losses, *argmax = found if return_argmax else (found,)
            predictions.extend(argmax)
            return losses

        assert self._linear_part is not None
        part = self._linear_part
        predictions: list[Tensor] = []
        # The scale of the logits is a number, so it may as well come before the product.
        scaled = scale_logits or (lambda tensor: tensor)
        layer._forward_impl = loss
        try:
            losses, _ = layer(scaled(hidden), weight=weight, runtime_gather_output=False)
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
        return self.through_layer(output_layer, hidden_states, output_weight, labels, scale_logits)

    def _options(self, group: Any, return_argmax: bool = False) -> dict[str, Any]:
        own = {"backend": self.backend, "check": self.check, "allow_unknown_labels": True}
        return {"group": group, "return_argmax": return_argmax, **own}

    def _needs_stock_loss(self, model: Any) -> str | None:
        config = model.config
        if hasattr(model, "vocab_parallel_cross_entropy"):
            whose, loss = "the model's own", model.vocab_parallel_cross_entropy
        else:
            whose, loss = "a replaced", tensor_parallel.vocab_parallel_cross_entropy
        return _first_that_applies(
            {
                "a replaced compute_language_model_loss": not user_code.is_megatrons(self.stock),
                f"{whose} vocab_parallel_cross_entropy": not user_code.is_megatrons(loss),
                "cross_entropy_mxfp8_grad": getattr(config, "cross_entropy_mxfp8_grad", False),
                # It promises the bits of Megatron's inference.
                "batch_invariant_mode": getattr(config, "batch_invariant_mode", False),
            }
        )

    def _needs_whole_logits(
        self, layer: Any, scale_logits: Any, loss: Any, logits_name: str
    ) -> str | None:
        if found := user_code.in_output_layer(layer):
            return found
        if getattr(loss, "__func__", None) is not self._replacement:
            return "the model's own compute_language_model_loss"
        if scale_logits is not None and not user_code.is_megatrons(scale_logits):
            return "the model's own _scale_logits"
        dtype = getattr(layer, "output_dtype", None)
        reasons = {
            "defer_embedding_wgrad_compute": layer.config.defer_embedding_wgrad_compute,
            "generalized tensor parallelism": getattr(layer, "gtp_remat_size", 1) > 1,
            f"a logit_dtype of {dtype}": dtype
            not in (None, layer.config.params_dtype, torch.float32),
            "config_logger_dir": bool(getattr(layer.config, "config_logger_dir", "")),
            f"an observer of {logits_name}": _is_observing(logits_name),
        }
        return _first_that_applies(reasons) or self._needs_stock_loss(loss.__self__)


def _first_that_applies(reasons: dict[str, bool]) -> str | None:
    return next((name for name, applies in reasons.items() if applies), None)


def _batch_first(results: Any) -> Any:
    """Megatron leaves the argmax as [s, b]."""
    if isinstance(results, Tensor):
        return results.T.contiguous()
    return results[0].T.contiguous(), results[1]
