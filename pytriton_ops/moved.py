"""Pickles name a class by its module. This table finds those that have moved since a release."""

import importlib
import sys

_MOVED = {
    "losses.mtp.MtpLoss": "losses.mtp.functional.MtpLoss",
    "losses.router.RouterLosses": "losses.router.functional.RouterLosses",
    "losses.targets.MtpTargets": "losses.mtp.targets.MtpTargets",
    "nn.exact_grads._ModuleSum": "nn.module_sum.ModuleSum",
    "nn.replace.adopted._blank": "nn.replace.classes._blank",
    "norm.exact.model._ModuleSum": "nn.module_sum.ModuleSum",
    "norm.module.RMSNorm": "nn.rms_norm.RMSNorm",
    "norm.replace.adoption._blank": "nn.replace.classes._blank",
    "norm.replace.report.ReplacementReport": "nn.replace.report.ReplacementReport",
}


def keep_old_paths() -> None:
    for old_path, new_path in _MOVED.items():
        old_module, _, old_name = f"pytriton_ops.{old_path}".rpartition(".")
        new_module, _, new_name = f"pytriton_ops.{new_path}".rpartition(".")
        home = importlib.import_module(new_module)
        setattr(sys.modules.setdefault(old_module, home), old_name, getattr(home, new_name))
