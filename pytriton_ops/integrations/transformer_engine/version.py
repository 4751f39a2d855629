"""Which Transformer Engine this package was written against."""

import transformer_engine

KNOWN_SERIES = "2.20"


def require_known_version() -> None:
    """The patch rests on the binding's signatures and on the layouts of quantised tensors."""
    if not transformer_engine.__version__.startswith(f"{KNOWN_SERIES}."):
        raise ImportError(
            f"Transformer Engine is at version {transformer_engine.__version__}; "
            f"pytriton_ops.integrations.transformer_engine knows only {KNOWN_SERIES}.x"
        )
