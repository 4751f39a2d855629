"""Gives every MoE layer the fused router, for scripts whose specs cannot be reached."""

import dataclasses
from collections import Counter
from functools import partial, wraps
from typing import Any

from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.transformer.transformer_config import TransformerConfig

from pytriton_ops.integrations.megatron.router import FusedLossRouter
from pytriton_ops.runtime.backends import Backend


@dataclasses.dataclass(frozen=True)
class RouterReport:
    """The routers that have been built, by class."""

    built: Counter[type] = dataclasses.field(default_factory=Counter)

    def __str__(self) -> str:
        left = {kind: n for kind, n in self.built.items() if not issubclass(kind, FusedLossRouter)}
        lines = [
            f"Fused {self.built.total() - sum(left.values())} of {self.built.total()} routers."
        ]
        lines += [
            f"  left {n}: {kind.__name__} is not Megatron's TopKRouter" for kind, n in left.items()
        ]
        return "\n".join(lines)


def replace_default_router(backend: Backend | None) -> RouterReport:
    """From now on, a layer whose spec names `TopKRouter` builds a `FusedLossRouter`."""
    report, build = RouterReport(), MoELayer.__init__
    fused = partial(FusedLossRouter, backend=backend)

    @wraps(build)
    def build_with_fused_router(
        self: MoELayer,
        config: TransformerConfig,
        submodules: MoESubmodules | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if submodules is not None and submodules.router is TopKRouter:
            submodules = dataclasses.replace(submodules, router=fused)
        build(self, config, submodules, *args, **kwargs)
        report.built[type(self.router)] += 1

    MoELayer.__init__ = build_with_fused_router
    return report
