"""The fused norm and losses inside Megatron-Core. See docs/reference/megatron.md."""

from pytriton_ops.integrations.megatron.norm import MegatronRMSNorm
from pytriton_ops.integrations.megatron.patching import patch
from pytriton_ops.integrations.megatron.report import SpecReport
from pytriton_ops.integrations.megatron.router import FusedLossRouter
from pytriton_ops.integrations.megatron.spec import convert_spec
from pytriton_ops.integrations.patch import Patch

__all__ = ["FusedLossRouter", "MegatronRMSNorm", "Patch", "SpecReport", "convert_spec", "patch"]
