"""One call that gives a Hugging Face model the fused norms and the fused router loss."""

from pytriton_ops.integrations.transformers.patching import PatchReport, patch

__all__ = ["PatchReport", "patch"]
