"""Which part of the project may import which. Imports inside functions count too."""

import ast
import graphlib
from functools import cache
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def imports_under(folder):
    """For each module, the dotted names that it imports. `from a import b` gives `a.b`."""
    found = {}
    for path in [*folder.rglob("*.py"), *folder.rglob("*.pyi")]:
        package = ".".join(path.parent.relative_to(folder.parent).parts)
        names = found[f"{package}.{path.stem}".removesuffix(".__init__")] = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                names |= {each.name for each in node.names}
            elif isinstance(node, ast.ImportFrom):
                source = resolve_name("." * node.level + (node.module or ""), package)
                names |= {f"{source}.{each.name}" for each in node.names}
    return found


@cache
def imports_of(top):
    return imports_under(ROOT / top)


def check_for_cycles(imports):
    def module_of(name):
        return name if name in imports else name.rpartition(".")[0]

    graph = {module: set(map(module_of, names)) for module, names in imports.items()}
    graphlib.TopologicalSorter(graph).prepare()


def is_within(name, package):
    return f"{name}.".startswith(f"{package}.")


def test_the_package_has_no_import_cycle():
    assert "pytriton_ops.nn.replace.model" in imports_of("pytriton_ops")
    check_for_cycles(imports_of("pytriton_ops"))


def test_a_cycle_through_a_function_and_a_relative_import_is_found(tmp_path):
    (folder := tmp_path / "package").mkdir()
    (folder / "first.py").write_text("from package.second import late")
    (folder / "second.py").write_text("def late():\n    from . import first")
    with pytest.raises(graphlib.CycleError):
        check_for_cycles(imports_under(folder))


@pytest.mark.parametrize(
    ("importer", "forbidden", "allowed"),
    [
        ("pytriton_ops.runtime", "pytriton_ops", ["runtime", "_C"]),
        ("pytriton_ops.losses", "pytriton_ops", ["losses", "runtime"]),
        ("pytriton_ops", "gpusim", []),
        ("pytriton_ops", "tests", []),
        *((folder, "tests", []) for folder in ("bench", "examples", "gpusim", "peers", "scripts")),
    ],
)
def test_imports_go_one_way(importer, forbidden, allowed):
    imports = imports_of(importer.partition(".")[0])
    modules = [module for module in imports if is_within(module, importer)]
    wrong = [
        f"{module} imports {name}"
        for module in modules
        for name in imports[module]
        if is_within(name, forbidden)
        and not any(is_within(name, f"{forbidden}.{each}") for each in allowed)
    ]
    assert modules and not wrong
