"""The table of operations is complete, its references are its own, and its floors are floors."""

import ast
from functools import partial
from pathlib import Path

import pytest

import gpusim
import pytriton_ops as ops
from pytriton_ops.operations import references
from pytriton_ops.operations.table import OPERATIONS
from pytriton_ops.self_check.comparison import inputs_of, run
from tests.system.composition.entries import ENTRIES

RECORDS = {
    "MtpLoss",
    "MtpTargets",
    "QuantizedNorm",
    "ReplacementReport",
    "RouterLosses",
    "LossScale",
}
# These end in the operations, or only raise.
AROUND_OPERATIONS = {"RMSNorm", "GatedRMSNorm", "finish_exact_weight_grads", "replace_rmsnorm"}
AROUND_OPERATIONS |= {"install", "check_indices"}


def test_every_public_operation_has_an_entry():
    in_table = {name for operation in OPERATIONS.values() for name in operation.public_names}
    without_kernels = {name.split()[0] for name, entry in ENTRIES.items() if not entry.has_kernels}
    assert in_table == set(ops.__all__) - without_kernels - RECORDS - AROUND_OPERATIONS


def test_the_references_use_nothing_of_the_package():
    assert {each.reference.__module__ for each in OPERATIONS.values()} == {references.__name__}
    source = Path(references.__file__).read_text()
    imports = [n for n in ast.walk(ast.parse(source)) if isinstance(n, ast.ImportFrom)]
    assert "pytriton_ops" not in source and not any(each.level for each in imports)


@pytest.mark.simulator
@pytest.mark.parametrize("operation", OPERATIONS.values(), ids=list(OPERATIONS))
def test_a_floor_is_under_what_the_kernels_move(operation):
    inputs = inputs_of(operation)
    with gpusim.record() as record:
        run(partial(operation.function, backend="cuda"), operation, inputs, "cuda")
    moved = sum(launch.bytes_read + launch.bytes_written for launch in record.launches)
    assert 0 < sum(operation.floor(operation.size, **operation.options)) <= moved
