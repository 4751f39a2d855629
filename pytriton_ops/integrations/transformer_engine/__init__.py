"""Our kernels under Transformer Engine's own modules. See docs/migrating-from-te.md."""

# ruff: noqa: E402
from pytriton_ops.integrations.transformer_engine.version import require_known_version

# First, since on another version the imports below may fail without saying why.
require_known_version()

from pytriton_ops.integrations.transformer_engine.patching import Patch, patch
from pytriton_ops.integrations.transformer_engine.report import PatchReport

__all__ = ["Patch", "PatchReport", "patch"]
