"""torch's private names stand in one file, and the installed torch has each of them."""

import ast
import pkgutil
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.support.processes import run_in_process

PACKAGE = Path(__file__).parents[2] / "pytriton_ops"
NODES = list(ast.walk(ast.parse((PACKAGE / "runtime" / "torch_private.py").read_text())))
PRIVATE = re.compile(
    r"\btorch(\.\w+)*\._(?!_)|from torch\S* import .*\b_[a-zA-Z]|\bdist(\.\w+)*\._"
)


def test_only_one_file_names_them():
    naming = [path.name for path in PACKAGE.rglob("*.py") if PRIVATE.search(path.read_text())]
    assert naming == ["torch_private.py"]


def test_what_it_imports_inside_functions_exists():
    imports = [node for node in NODES if isinstance(node, ast.ImportFrom)]
    found = {
        name.name: pkgutil.resolve_name(f"{node.module}.{name.name}")
        for node in imports
        for name in node.names
    }
    for node in NODES:
        if isinstance(node, ast.Attribute) and (owner := getattr(node.value, "id", "")) in found:
            assert hasattr(found[owner], node.attr), ast.unparse(node)
    assert "comptime" in found


def holders_of_private_names():
    """One of each kind of object. torch sets the marks that we set, by its public functions."""
    from torch._dynamo.comptime import ComptimeVar
    from torch.distributed.tensor import DTensor

    class Function(torch.autograd.Function):
        pass

    tensor = torch.ones(2, 2)
    torch._dynamo.mark_static_address(tensor)
    return [
        *(torch, torch._C, torch._C._autograd, torch._C._dynamo.guards, dist.distributed_c10d),
        *(torch.autograd, torch.autograd.forward_ad, torch.autograd.Variable, Function),
        *(tensor, tensor.untyped_storage(), DTensor, ComptimeVar, torch.ops.aten.relu.default),
        torch.nested.nested_tensor([tensor], layout=torch.jagged),
        torch.nn.Module(),
        torch.optim.SGD([tensor]),
        torch.compiler.assume_constant_result(lambda: None),
    ]


def test_each_private_attribute_exists():
    """Importing the file looks up only those outside its functions."""
    from pytriton_ops.runtime import torch_private

    texts = {getattr(node, "attr", getattr(node, "value", None)) for node in NODES}
    names = {text for text in texts if isinstance(text, str) and re.fullmatch(r"_\w+", text)}
    names -= vars(torch_private).keys()  # its own
    names.remove("_global")  # the start of those that `hooks_around` reads
    assert torch_private.hooks_around(torch.nn.Module()) == []
    assert {"_ragged_idx", "_current_level"} < names
    holders = holders_of_private_names()
    assert [name for name in names if not any(hasattr(each, name) for each in holders)] == []


def step_on_a_smaller_build():
    """In a process that has not yet imported the package."""
    torch.version.cuda = None
    for name in [name for name in vars(torch._C) if name.startswith("_cuda_")]:
        delattr(torch._C, name)
    del torch._C._c10d_init, dist.distributed_c10d
    import pytriton_ops

    norm = torch.nn.RMSNorm(2, eps=0.0)
    pytriton_ops.replace_rmsnorm(norm)
    norm(torch.tensor([[3.0, -3.0]])).sum().backward()
    return norm.weight.grad.tolist()


def test_a_torch_without_cuda_or_distributed_runs_on_the_cpu():
    assert run_in_process(step_on_a_smaller_build) == pytest.approx([1, -1], rel=2.0**-20)
