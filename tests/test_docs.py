"""The code in the README and the docs runs, and their links lead somewhere.

A page's Python blocks run top to bottom in one namespace. `<!-- not run: reason -->` on the line
before a block exempts it.
"""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest

import pytriton_ops
from tests.support.processes import run_in_process

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
OPTIONAL_PACKAGES = ("megatron", "torchtitan", "transformers")
BLOCK = re.compile(r"(<!-- not run: .+? -->\n+)?^```python\n((?s:.*?))^```", re.MULTILINE)


def code_of(page):
    return [code for exempt, code in BLOCK.findall(page.read_text()) if not exempt]


def run_page(page):
    namespace = {"__name__": "page"}
    for code in code_of(page):
        exec(compile(code, page.name, "exec"), namespace)


@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, monkeypatch):
    for package in OPTIONAL_PACKAGES:
        imported = re.compile(rf"^(from|import) (\S+\.)?{package}\b", re.MULTILINE)
        if any(map(imported.search, code_of(page))) and not find_spec(package):
            pytest.skip(f"needs {package}")
    monkeypatch.chdir(tmp_path)
    run_in_process(run_page, page)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_names_everything_public():
    reference = (ROOT / "docs/api.md").read_text()
    assert [name for name in pytriton_ops.__all__ if f"`{name}" not in reference] == []
