"""The RMSNorm functions, and what an integration may use besides them."""

from pytriton_ops.norm.autograd import RMSNormFunction
from pytriton_ops.norm.functional import check_settings, rms_norm

__all__ = ["RMSNormFunction", "check_settings", "rms_norm"]
