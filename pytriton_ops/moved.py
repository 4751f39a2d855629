"""Pickles name a class by its module. This table finds those that have moved since a release."""

import importlib
import sys

_MOVED = {
    "losses.mtp.MtpLoss": "losses.mtp.functional",
    "losses.router.RouterLosses": "losses.router.functional",
    "losses.targets.MtpTargets": "losses.mtp.targets",
    "norm.exact.model._ModuleSum": "nn.exact_grads",
    "norm.module.RMSNorm": "nn.rms_norm",
    "norm.replace.adoption._blank": "nn.replace.adopted",
    "norm.replace.report.ReplacementReport": "nn.replace.report",
}


def keep_old_paths() -> None:
    for old_path, new_module in _MOVED.items():
        old_module, _, name = f"pytriton_ops.{old_path}".rpartition(".")
        home = importlib.import_module(f"pytriton_ops.{new_module}")
        setattr(sys.modules.setdefault(old_module, home), name, getattr(home, name))
