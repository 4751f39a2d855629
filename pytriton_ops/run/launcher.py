"""Runs a script as Python would, and patches each library when the script imports it.

Importing them here instead would come before the script's changes to `sys.path` and to the
environment, which decide which Megatron it gets and how TE behaves.
"""

import argparse
import os
import runpy
import sys
import textwrap
from collections.abc import Sequence
from functools import partial
from importlib.machinery import SourceFileLoader
from types import ModuleType

from pytriton_ops.run.import_hook import when_imported
from pytriton_ops.run.parts import PARTS, Part
from pytriton_ops.runtime.backends import BACKENDS


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parse(arguments)
    parts = [part for part in PARTS if part.name not in options.turned_off]
    outcomes: dict[Part, object] = {
        part: f"Nothing was taken over, since the script did not import {part.package}."
        for part in parts
    }

    def install(part: Part) -> None:
        try:
            outcomes[part] = part.install(options)
        except ImportError as error:
            # Libraries guard their optional imports, and would go on without the package.
            outcomes[part] = "Failed."
            sys.exit(f"pytriton_ops.run: {error}. Pass {part.flag} to run without this part.")
        _say(f"taking over {part.description}")

    for part in parts:
        when_imported(part.package, partial(install, part))
    sys.argv = options.command
    try:
        (_run_module if options.is_module else _run_script)(options.command[0])
    finally:
        for part, outcome in outcomes.items():
            _say(f"{part.description}\n{textwrap.indent(str(outcome), '  ')}")


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m pytriton_ops.run",
        usage="%(prog)s [options] [-m] SCRIPT [ARGS ...]",
        description="Runs a training script on the kernels of pytriton_ops, with no change to it.",
        allow_abbrev=False,
    )
    for part in PARTS:
        parser.add_argument(
            part.flag,
            dest="turned_off",
            action="append_const",
            const=part.name,
            default=[],
            help=f"leave {part.description} alone",
        )
    parser.add_argument(
        "--cross-entropy",
        choices=["logits", "linear"],
        help="fuse Megatron's cross entropy; linear keeps no logits, for a fourth matrix product",
    )
    parser.add_argument(
        "--backend", choices=BACKENDS, help="by default PYTRITON_OPS_BACKEND, else the best"
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT names a module")
    # One positional for both, or argparse would drop a `--` that follows the script.
    parser.add_argument("command", metavar="SCRIPT ARGS", nargs=argparse.REMAINDER)
    options = parser.parse_args(arguments)
    if options.command[:1] == ["--"]:
        del options.command[0]
    if options.cross_entropy and "megatron" in options.turned_off:
        parser.error("--cross-entropy is given with --no-megatron; expected only one of them")
    if not options.command:
        parser.error("no SCRIPT is given; expected the path of a Python file")
    if not options.is_module and not os.path.isfile(options.command[0]):
        parser.error(f"SCRIPT is {options.command[0]!r}, which is no file; expected a Python file")
    return options


def _run_script(path: str) -> None:
    """`runpy.run_path` would leave `__file__` relative, and take `__main__` back at the end."""
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(path))  # where `-m` put the working folder
    script = sys.modules["__main__"] = ModuleType("__main__")
    script.__file__ = path = os.path.abspath(path)
    script.__loader__ = loader = SourceFileLoader("__main__", path)
    exec(loader.source_to_code(loader.get_data(path), path), vars(script))


def _run_module(name: str) -> None:
    runpy.run_module(name, run_name="__main__", alter_sys=True)


def _say(text: str) -> None:
    """On rank 0 only, and to stderr, since the script's output is its own."""
    if os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) == "0":
        print(f"pytriton_ops: {text}", file=sys.stderr, flush=True)
