"""Gives every MoE layer the fused router, for scripts whose specs cannot be reached."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

from pytriton_ops.integrations.megatron.router import PART, FusedLossRouter, TopKRouter
from pytriton_ops.integrations.patch import Patch
from pytriton_ops.runtime.backends import Backend, check_backend_name

LIBRARY = "Megatron's router"


def make_patch(*, backend: Backend | None = None, self_check: bool = True) -> Patch:
    """While it is in place, a layer whose spec names `TopKRouter` builds a `FusedLossRouter`."""
    check_backend_name(backend)
    return Patch(partial(_add_part, backend), LIBRARY, self_check=self_check)


def _add_part(backend: Backend | None, patch: Patch) -> None:
    with patch.part(PART) as part:
        from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules

        if not any(slot.name == "router" for slot in dataclasses.fields(MoESubmodules)):
            reason = "this release's MoESubmodules has no slot for a router"
            part.note_absent_from_release(reason, warns=True)
            return

        def build(
            stock: Callable[..., None],
            layer: Any,
            config: Any,
            submodules: Any = None,
            *args: Any,
            **kwargs: Any,
        ) -> None:
            if getattr(submodules, "router", None) is TopKRouter:
                fused = partial(FusedLossRouter, backend=backend, part=part)
                submodules = dataclasses.replace(submodules, router=fused)
            stock(layer, config, submodules, *args, **kwargs)
            if not isinstance(layer.router, FusedLossRouter):
                name = type(layer.router).__qualname__
                part.step_aside(f"layers built with {name}, in place of Megatron's TopKRouter")

        patch.replace(part, MoELayer, "__init__", build)
