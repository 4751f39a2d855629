"""Keeps docs/results.md, its charts and the results behind them in step."""

import re
import sys
from pathlib import Path

from bench import chart, tables
from bench.results import Results, load, save

DOCS = Path(__file__).parent.parent / "docs"
_NO_GPU = "No run on a real GPU is stored, so the targets for an H100 are not measured."


def stored_path(simulated: bool, docs: Path = DOCS) -> Path:
    return docs / "results" / f"{'simulator' if simulated else 'gpu'}.json"


def publish(results: Results, docs: Path = DOCS) -> None:
    """What this run did not try is kept from the stored one, if it had the same packages."""
    path = stored_path(results.simulated, docs)
    if path.exists() and results.is_comparable_with(stored := load(path)):
        results = results.filled_in_from(stored)
    elif path.exists():
        print(f"{path} had another device or other versions: none of it is kept", file=sys.stderr)
    save(results, path)
    chart.draw(load(path), path.with_suffix(".svg"))
    (docs / "results.md").write_text(page(docs))


def page(docs: Path = DOCS) -> str:
    """The page, with its generated parts made afresh from the stored results."""
    text = (docs / "results.md").read_text()
    for simulated in (True, False):
        path = stored_path(simulated, docs)
        if path.exists():
            picture = f"![The backward pass of each provider](results/{path.stem}.svg)"
            body = f"{picture}\n\n{tables.page_report(load(path))}"
        else:
            body = "No run is stored." if simulated else _NO_GPU
        start, end = f"<!-- generated from {path.name} -->", "<!-- end -->"
        block = re.search(f"{re.escape(start)}.*?{end}", text, re.DOTALL)
        if block is None:
            raise ValueError(f"{docs / 'results.md'} lacks the lines {start} and {end}")
        text = f"{text[: block.start()]}{start}\n\n{body}\n\n{end}{text[block.end() :]}"
    return text
