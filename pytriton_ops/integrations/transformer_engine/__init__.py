"""Our kernels under Transformer Engine's modules. See docs/reference/transformer-engine.md."""

from pytriton_ops.integrations.patch import Patch
from pytriton_ops.integrations.transformer_engine.patching import patch
from pytriton_ops.integrations.transformer_engine.report import PatchReport

__all__ = ["Patch", "PatchReport", "patch"]
