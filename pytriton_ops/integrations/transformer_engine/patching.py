"""Replaces TE's three RMSNorm functions, wherever a module holds them."""

from functools import partial

import transformer_engine.pytorch  # noqa: F401  # it loads the binding
import transformer_engine_torch as binding

from pytriton_ops.integrations.patch import Patch, Unsupported
from pytriton_ops.integrations.transformer_engine.report import PatchReport
from pytriton_ops.runtime.backends import Backend, check_backend_name

LIBRARY = "Transformer Engine"


def patch(*, backend: Backend | None = None, self_check: bool = True) -> Patch:
    """Runs the RMSNorm of every TE module on our kernels, in models that are already built too.

    Args:
        backend: "cuda", "triton" or "torch". By default `PYTRITON_OPS_BACKEND`, else the best.
        self_check: Whether each function, and each FP8 recipe, is compared with TE's once.
    """
    return make_patch(backend=backend, self_check=self_check).apply()


def make_patch(*, backend: Backend | None = None, self_check: bool = True) -> Patch:
    """The patch, not yet in place."""
    check_backend_name(backend)
    report = PatchReport()
    add_parts = partial(_add_parts, report, backend)
    return Patch(add_parts, LIBRARY, report=report, self_check=self_check)


def _add_parts(report: PatchReport, backend: Backend | None, patch: Patch) -> None:
    """Each import is inside its part, since a release may lack what the module needs."""
    functions = None
    for name in ("rmsnorm_fwd", "rmsnorm_bwd", "rmsnorm_bwd_add"):
        with patch.part(name) as part:
            from pytriton_ops.integrations.transformer_engine.functions import NormFunctions

            functions = functions or NormFunctions(report, backend)
            ours = functions.in_place_of(name, getattr(binding, name))
            patch.replace(part, binding, name, ours, ends_graph=True)  # as a C++ function does
    with patch.part("the FP8 output") as part:
        from pytriton_ops.integrations.transformer_engine.fp8_output import Fp8Output

        if functions is None or report.parts["rmsnorm_fwd"].why_absent:
            raise Unsupported("it is written by rmsnorm_fwd, which could not be replaced")
        functions.fp8_output = Fp8Output(part, report)
        part.watchers += report.parts["rmsnorm_fwd"].watchers
