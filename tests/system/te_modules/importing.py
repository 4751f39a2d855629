"""Imports TE's torch modules, or skips the test file that asked for them."""

import importlib
import importlib.util

import pytest

from peers import te_library


def import_te():
    if importlib.util.find_spec("transformer_engine") is None:
        pytest.skip("needs transformer_engine.pytorch: run `make test-te`", allow_module_level=True)
    # TE's own loader binds every symbol at once, and its GEMMs name a newer cuBLAS than torch's.
    te_library.unavailable_reason()
    try:
        return importlib.import_module("transformer_engine.pytorch")
    except (ImportError, OSError, RuntimeError) as error:
        pytest.skip(f"transformer_engine.pytorch does not import: {error}", allow_module_level=True)
