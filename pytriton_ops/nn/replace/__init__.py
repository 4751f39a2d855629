"""Swaps the RMSNorm modules of a whole model for ours."""

from pytriton_ops.nn.replace.model import replace_rmsnorm
from pytriton_ops.nn.replace.report import ReplacementReport

__all__ = ["ReplacementReport", "replace_rmsnorm"]
