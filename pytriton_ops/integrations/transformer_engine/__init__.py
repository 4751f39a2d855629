"""Our kernels under Transformer Engine's own modules. See docs/migrating-from-te.md."""

from pytriton_ops.integrations.patch import Patch
from pytriton_ops.integrations.transformer_engine.patching import patch
from pytriton_ops.integrations.transformer_engine.report import PatchReport

__all__ = ["Patch", "PatchReport", "patch"]
