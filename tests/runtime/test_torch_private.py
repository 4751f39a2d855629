"""torch's private names stand in one file, and a torch without them is no silent failure."""

import re
from pathlib import Path

import pytest
import torch

from tests.support.processes import run_in_process

PACKAGE = Path(__file__).parents[2] / "pytriton_ops"
PRIVATE = re.compile(
    r"\btorch(\.\w+)*\._(?!_)|from torch\S* import .*\b_[a-zA-Z]|\bdist(\.\w+)*\._"
)


def test_only_one_file_names_them():
    naming = [path.name for path in PACKAGE.rglob("*.py") if PRIVATE.search(path.read_text())]
    assert naming == ["torch_private.py"]


def test_the_runtime_knows_no_operation():
    sources = "".join(path.read_text() for path in (PACKAGE / "runtime").glob("*.py"))
    assert set(re.findall(r"^\s*(?:from|import) pytriton_ops\.(\w+)", sources, re.M)) == {"runtime"}


def step_without(is_missing):
    """In a process that has not yet imported the package."""
    import pkgutil

    resolve = pkgutil.resolve_name

    def resolve_unless_missing(name):
        if name.startswith("torch") and re.search(is_missing, name):
            raise AttributeError(name)
        return resolve(name)

    pkgutil.resolve_name = resolve_unless_missing
    import pytriton_ops

    norm = pytriton_ops.RMSNorm(2, eps=0.0, device="cuda", backend="cuda")
    x = torch.tensor([[1.0, -1.0]], device="cuda").repeat(2000, 1)  # enough to need a workspace
    try:
        norm(3 * x).backward(torch.ones_like(x))
    except RuntimeError as error:
        return str(error)
    return norm.weight.grad.tolist()


def test_quicker_forms_have_public_routes():
    quicker = "_cuda_|_empty_strided|_FunctionBase|autocast|_foreach|_is_tracing|function_mode"
    assert run_in_process(step_without, quicker) == pytest.approx([2000, -2000], rel=2.0**-20)


def test_without_any_the_package_imports_and_a_call_names_what_it_needs():
    assert re.match(r"pytriton_ops needs torch\S*_\w+ here", run_in_process(step_without, "_"))
