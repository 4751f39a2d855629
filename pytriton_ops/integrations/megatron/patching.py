"""Replaces the few functions of Megatron's that no spec slot reaches."""

from importlib import import_module
from typing import Any, ClassVar, get_args

from megatron.core.extensions.transformer_engine import HAVE_TE

from pytriton_ops.integrations.megatron import mtp
from pytriton_ops.integrations.megatron.cross_entropy import Form, FusedCrossEntropy
from pytriton_ops.integrations.megatron.exact_grads import followed_by_exact_sums
from pytriton_ops.integrations.megatron.stage_output import device_for_loss_scales
from pytriton_ops.integrations.megatron.version import require_known_version
from pytriton_ops.runtime.backends import check_backend_name
from pytriton_ops.runtime.checks import check_choice


class Patch:
    """What `patch` returns. As a context manager, it calls `undo` on leaving."""

    _in_place: ClassVar["Patch | None"] = None

    def __init__(self, replacements: dict[str, Any]) -> None:
        # All are looked up before any is set, so that a failure leaves Megatron as it was.
        places = [_locate(path) for path in replacements]
        self._originals = [(module, name, getattr(module, name)) for module, name in places]
        for (module, name), replacement in zip(places, replacements.values(), strict=True):
            setattr(module, name, replacement)
        Patch._in_place = self

    def undo(self) -> None:
        """Puts Megatron's own functions back. A second call does nothing."""
        if Patch._in_place is self:
            for module, name, original in self._originals:
                setattr(module, name, original)
            Patch._in_place = None

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def patch(
    *,
    mtp_loss: bool = True,
    cross_entropy: Form | None = None,
    check: bool = False,
    backend: str | None = None,
) -> Patch:
    """Sets the loss scales for any stage output, fuses the MTP loss, and finishes exact sums.

    Call it once in each process, before the model is built.

    Args:
        mtp_loss: False keeps Megatron's MTP loss.
        cross_entropy: That of the main loss and of the MTP depths. None keeps Megatron's, "logits"
            is `cross_entropy`, and "linear" is `linear_cross_entropy`, which saves the logits'
            memory and costs a fourth matrix product.
        check: Synchronise in these losses, and raise for malformed document boundaries, a bad
            weight in the mask, or a label out of range. Without it such boundaries give NaN, and
            the others what they give in Megatron.
        backend: That of these losses. By default `PYTRITON_OPS_BACKEND`, else the best.
    """
    require_known_version()
    check_backend_name(backend)
    check_choice("cross_entropy", cross_entropy, (*get_args(Form), None))
    if is_patched():
        raise RuntimeError(
            "Megatron is already patched; expected undo() on the earlier patch first"
        )

    tp_reduction = "distributed.finalize_model_grads._allreduce_non_tensor_model_parallel_grads"
    replacements: dict[str, Any] = {
        "pipeline_parallel.schedules.get_tensor_device": device_for_loss_scales,
        tp_reduction: followed_by_exact_sums(getattr(*_locate(tp_reduction))),
    }
    fused = None
    if cross_entropy:
        base = "models.common.language_module.language_module:LanguageModule"
        loss = f"{base}.compute_language_model_loss"
        fused = FusedCrossEntropy(cross_entropy, backend, check, getattr(*_locate(loss)))
        replacements[loss] = fused.from_logits
    if fused and fused.form == "linear":
        for method in (
            "gpt.gpt_model:GPTModel._postprocess",
            "hybrid.hybrid_model:HybridModel.forward",
        ):
            stock = getattr(*_locate(f"models.{method}"))
            replacements[f"models.{method}"] = fused.with_output_processor(stock)
    if mtp_loss:
        # The models import it by name, so it is replaced where they look.
        for model in ("gpt.gpt_model", "hybrid.hybrid_model"):
            replacements[f"models.{model}.process_mtp_loss"] = mtp.replacement(
                backend, check, fused
            )
    if not HAVE_TE:
        # The classes that it tests for are then mocks, and building an MTP layer raises.
        test = "transformer.multi_token_prediction.is_inference_column_parallel_linear"
        replacements[test] = lambda module: False
    return Patch(replacements)


def is_patched() -> bool:
    return Patch._in_place is not None


def _locate(path: str) -> tuple[Any, str]:
    """What holds `module.name` or `module:Class.name`, and the name."""
    owner, _, name = path.rpartition(".")
    module, _, kind = owner.partition(":")
    found = import_module(f"megatron.core.{module}")
    return getattr(found, kind) if kind else found, name
