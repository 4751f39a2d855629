"""The RMSNorm functions, and what an integration may use besides them."""

from pytriton_ops.norm.autograd import GatedRMSNormFunction, RMSNormFunction
from pytriton_ops.norm.functional import check_settings, rms_norm
from pytriton_ops.norm.gated import gated_rms_norm

__all__ = [
    "GatedRMSNormFunction",
    "RMSNormFunction",
    "check_settings",
    "gated_rms_norm",
    "rms_norm",
]
