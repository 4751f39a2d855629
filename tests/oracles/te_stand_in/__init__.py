"""Runs Transformer Engine's real Python modules without building its torch binding.

`binding.py` stands in for that. Its norms are TE's shipped kernels, its quantisers are the
plain-torch references, and its matrix product dequantises.
"""

import os
import sys
from pathlib import Path

from wrapt import register_post_import_hook

from peers import te_library
from tests.support.releases import folder_of

PACKAGE = Path(sys.prefix, "te-python")


def unavailable_reason():
    if not (PACKAGE / "transformer_engine").is_dir():
        return "needs TE's Python package: run `make setup`"
    return None


def install(version=None):
    """Call it in a process of its own: Megatron behaves differently once it can import TE.

    The norm kernels are those of the release that we develop against, whatever the `version`.
    """
    from tests.oracles.te_stand_in import binding

    te_library.open_library()
    os.environ.update(
        NVTE_PROJECT_BUILDING="1",  # or TE would look for its libraries beside its package
        NVTE_TORCH_COMPILE="0",
        NVTE_UNFUSED_FP8_UPDATE="1",  # TE then updates delayed scales in Python
        NVTE_FLASH_ATTN="0",
        NVTE_FUSED_ATTN="0",
        NVTE_MASKED_SOFTMAX_FUSION="0",
    )
    package = PACKAGE if version is None else folder_of("transformer-engine", version)
    sys.path.append(str(package))
    sys.modules["transformer_engine_torch"] = binding.module(
        package / "transformer_engine" / "pytorch"
    )
    sys.modules["transformer_engine.jax"] = None
    register_post_import_hook(_load_no_binding, "transformer_engine.common")
    register_post_import_hook(allow_every_recipe, "transformer_engine.pytorch.quantization")


def allow_every_recipe(quantization):
    """A matrix product that dequantises needs no Blackwell."""
    quantization.check_mxfp8_support = lambda: (True, "")


def _load_no_binding(common):
    common.load_framework_extension = lambda framework: None
