"""What the launcher can take over. Each part has a flag that turns it off."""

import sys
from argparse import Namespace
from collections.abc import Callable
from typing import NamedTuple


class Part(NamedTuple):
    """`install` runs once the script has imported `package`. What it returns is printed last."""

    name: str
    package: str
    description: str
    install: Callable[[Namespace], object]

    @property
    def flag(self) -> str:
        return f"--no-{self.name}"


def _te_norms(options: Namespace) -> object:
    if "transformer_engine.pytorch" not in sys.modules:  # TE hides a failure to import it
        return "Nothing was taken over, since transformer_engine.pytorch did not import."
    from pytriton_ops.integrations.transformer_engine import patch

    return patch(backend=options.backend).report


def _megatron(options: Namespace) -> object:
    from pytriton_ops.integrations.megatron import patch

    form = options.cross_entropy
    patch(cross_entropy=form, backend=options.backend)
    return f"Patched, with the {form} form of the cross entropy." if form else "Patched."


def _router(options: Namespace) -> object:
    from pytriton_ops.integrations.megatron.default_router import make_patch

    return make_patch(backend=options.backend).apply().report


PARTS = (
    Part("te", "transformer_engine", "the RMSNorms of Transformer Engine", _te_norms),
    Part("megatron", "megatron.core", "the MTP loss and the loss scales of Megatron", _megatron),
    Part("router", "megatron.core", "the router losses of Megatron", _router),
)
