"""The RMSNorm functions, and what an integration may use besides them."""

from pytriton_ops.norm.autograd import RMSNormFunction
from pytriton_ops.norm.call import check_settings
from pytriton_ops.norm.functional import gated_rms_norm, rms_norm

__all__ = ["RMSNormFunction", "check_settings", "gated_rms_norm", "rms_norm"]
