"""`install()` amid the real imports, in which Megatron-Core, TE and our integration nest."""

import importlib
import sys
from importlib.util import find_spec

import pytest
from wrapt import register_post_import_hook

from pytriton_ops import install
from tests.oracles import te_stand_in
from tests.support.processes import run_in_process

pytestmark = pytest.mark.long  # each imports Megatron-Core and TE


def _install_and_import(first, inside):
    te_stand_in.install()
    made = []
    register_post_import_hook(lambda _: made.append(install()), inside)
    importlib.import_module(first)
    importlib.import_module("megatron.core")
    (installation,) = made
    assert set(installation.reports) == {"te", "megatron", "router"}
    assert not any(part.fell_back for part in installation.parts), installation

    def is_patched():
        binding = sys.modules["transformer_engine_torch"]
        layer = sys.modules["megatron.core.transformer.moe.moe_layer"].MoELayer
        return [hasattr(each, "__wrapped__") for each in (binding.rmsnorm_fwd, layer.__init__)]

    assert is_patched() == [True, True]
    installation.undo()
    assert is_patched() == [False, False]


@pytest.mark.parametrize(
    ("first", "inside"),
    [
        ("megatron.core", "transformer_engine.pytorch"),  # where the start-up hook calls it
        ("pytriton_ops.integrations.megatron", "sys"),  # before any import
    ],
)
def test_every_part_goes_in(first, inside):
    if reason := te_stand_in.unavailable_reason():
        pytest.skip(reason)
    if not find_spec("megatron"):
        pytest.skip("needs megatron-core")
    run_in_process(_install_and_import, first, inside)
