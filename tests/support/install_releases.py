"""Installs one list of releases.toml: `python -m tests.support.install_releases ci`, or `long`."""

import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.releases import folder_of

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib  # which pytest brings

TABLE = tomllib.loads(Path(__file__).with_name("releases.toml").read_text())
PIP = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]


def install(folder, requirements):
    """The list is written last, so a folder that is unfinished or out of date is made again."""
    listed, text = folder / "installed.txt", "\n".join(requirements)
    if not (listed.exists() and listed.read_text() == text):
        shutil.rmtree(folder, ignore_errors=True)
        options = ["--no-deps", "--target", folder]
        subprocess.run([*PIP, *options, *requirements], check=True)
        listed.write_text(text)


if __name__ == "__main__":
    for library, row in TABLE.items():
        for version in row.get(sys.argv[1], ()):
            install(folder_of(library, version), [f"{library}=={version}", *row.get("with", ())])
