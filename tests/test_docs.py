"""The code in the README and the docs runs and prints what they show, and every link resolves.

A page's Python blocks run top to bottom in one namespace. `<!-- not run: reason -->` on the line
before a block exempts it. In the guide, each text block is output of that page's code.
"""

import contextlib
import io
import re
from importlib.util import find_spec
from pathlib import Path

import pytest

import pytriton_ops
from tests.support.processes import run_in_process

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.rglob("*.md"))]
SOURCES = ("bench", "examples", "gpusim", "kernels", "pytriton_ops", "scripts", "startup", "tests")
OPTIONAL_PACKAGES = ("megatron", "torchtitan", "transformers")
BLOCK = re.compile(r"(<!-- not run: .+? -->\n+)?^```(\w*)\n((?s:.*?))^```", re.MULTILINE)


def name_of(page):
    return str(page.relative_to(ROOT))


def blocks_of(page, language):
    blocks = BLOCK.findall(page.read_text())
    return [body for exempt, kind, body in blocks if kind == language and not exempt]


def run_page(page):
    namespace = {"__name__": "page"}
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        for code in blocks_of(page, "python"):
            exec(compile(code, page.name, "exec"), namespace)
    return printed.getvalue()


@pytest.mark.parametrize("page", [page for page in PAGES if blocks_of(page, "python")], ids=name_of)
def test_the_code_runs_and_prints_what_is_shown(page, tmp_path, monkeypatch):
    for package in OPTIONAL_PACKAGES:
        imported = re.compile(rf"^(from|import) (\S+\.)?{package}\b", re.MULTILINE)
        if any(map(imported.search, blocks_of(page, "python"))) and not find_spec(package):
            pytest.skip(f"needs {package}")
    monkeypatch.chdir(tmp_path)
    printed = run_in_process(run_page, page)
    if page.parent.name == "guide":
        shown = blocks_of(page, "text")
        assert shown and all(text in printed for text in shown), printed


def prose_of(page):
    return BLOCK.sub("", page.read_text())


def links_of(page):
    """The relative ones, each as a file and an anchor, which may be empty."""
    targets = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page))
    return [((page.parent / (path or page.name)).resolve(), anchor) for path, anchor in targets]


def anchors_of(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    return [
        (path.name, anchor)
        for path, anchor in links_of(page)
        if not path.exists() or (anchor and anchor not in anchors_of(path))
    ]


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_and_anchors_resolve(page):
    assert broken_links(page) == []


def test_a_broken_link_or_anchor_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# TE's `rms_norm`\n```sh\n# comment\n```\n"
        "[a](#tes-rms_norm) [b](page.md#comment) [c](#gone) [d](gone.md) [e](page.md)\n"
    )
    assert broken_links(page) == [("page.md", "comment"), ("page.md", "gone"), ("gone.md", "")]


def test_the_readme_leads_to_every_page():
    readme, *others = (page.resolve() for page in PAGES)
    assert set(others) <= {path for path, _ in links_of(readme)}


def test_the_pages_that_other_files_name_exist():
    files = [path for folder in SOURCES for path in (ROOT / folder).rglob("*.py")]
    files += [ROOT / "Makefile", ROOT / "tests/support/releases.toml", *PAGES]
    named = {name for path in files for name in re.findall(r"docs/[\w/-]+\.\w+", path.read_text())}
    assert named and [name for name in named if not (ROOT / name).exists()] == []


def test_the_reference_names_everything_public():
    reference = "".join(page.read_text() for page in (DOCS / "reference").glob("*.md"))
    named = set(re.findall(r"(?:`|^## )(\w+)", reference, re.MULTILINE))
    assert set(pytriton_ops.__all__) - named == set()


def test_no_published_count_is_a_lower_bound():
    assert "≥" not in (DOCS / "results.md").read_text()
