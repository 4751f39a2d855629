"""The page of supported versions and the pins agree with the table that the tests read."""

import re
from pathlib import Path

from packaging.version import Version

from tests.support.install_releases import TABLE

ROOT = Path(__file__).parents[1]


def row_of(library, row):
    by_command = [row["main"]], row.get("environments", []) + row.get("ci", []), row.get("long", [])
    series = sorted(Version(each).release[:2] for versions in by_command for each in versions)
    supported = " to ".join(f"{major}.{minor}" for major, minor in (series[0], series[-1]))
    return [library, supported, *map(", ".join, by_command)]


def test_the_page_shows_the_table():
    page = (ROOT / "docs/reference/versions.md").read_text()
    table = re.search(r"(^\|.*\n)+", page, re.MULTILINE)[0]
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:]]
    assert sorted(rows) == sorted(row_of(*each) for each in TABLE.items())


def test_the_environments_are_pinned_to_the_table():
    def lines_of(name):
        return (ROOT / name).read_text().splitlines()

    for library in TABLE.keys() - {"transformer-engine"}:
        assert f"{library}=={TABLE[library]['main']}" in lines_of("constraints.txt")
    oldest, newest = TABLE["torch"]["environments"]
    assert f"torch=={oldest}" in lines_of("requirements-oldest.txt")
    assert f"torch=={newest}" in lines_of("requirements-newest.txt")
    (torchtitan,) = TABLE["torchtitan"]["environments"]
    assert f"NEWEST_TORCHTITAN_VERSION := {torchtitan}" in lines_of("Makefile")
    assert f"TE_VERSION := {TABLE['transformer-engine']['main']}" in lines_of("Makefile")
