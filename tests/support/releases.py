"""Other releases of the libraries that we patch, for a process that has not imported them yet."""

import sys
from pathlib import Path

FOLDER = Path(sys.prefix, "releases")


def folder_of(library, version):
    return FOLDER / f"{library}-{version}"


def why_missing(library, version):
    if not folder_of(library, version).is_dir():
        return f"needs {library} {version}: run `make setup-stacks`"
    return None


def use_release(library, version):
    sys.path.insert(0, str(folder_of(library, version)))
