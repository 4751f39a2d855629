"""Calls `install()`, for this process and its children, and runs a script as Python would."""

import argparse
import os
import runpy
import site
import sys
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any

from pytriton_ops.run import exit_report, flags
from pytriton_ops.run.installation import install

_RANK_FLAGS = ("--local-rank", "--local_rank")  # torch.distributed.launch's and DeepSpeed's


def main(arguments: Sequence[str] | None = None) -> None:
    options, command, is_module = _parse(arguments)
    os.environ[flags.VARIABLE] = flags.to_variable(options)
    if not _has_startup_hook():
        exit_report.say_once_per_job(
            "warning: Python processes that the script starts, as with spawn or Ray, will not be "
            "patched, since pytriton_ops.pth is not in this environment's site-packages. "
            "Install pytriton_ops there with pip, or call pytriton_ops.install() in each."
        )
    install(**options)
    sys.argv, process = command, os.getpid()
    try:
        (_run_module if is_module else _run_script)(command[0])
    finally:
        if os.getpid() == process:  # a child of `os.fork` leaves through here too
            exit_report.print_now()


def _parse(arguments: Sequence[str] | None) -> tuple[dict[str, Any], list[str], bool]:
    parser = argparse.ArgumentParser(
        prog="python -m pytriton_ops.run",
        usage="%(prog)s [options] [-m] SCRIPT [ARGS ...]",
        description="Runs a training script on the kernels of pytriton_ops, with no change to it.",
        allow_abbrev=False,
    )
    flags.add_flags(parser)
    for flag in _RANK_FLAGS:
        parser.add_argument(flag, dest=flag, metavar="N", help="is passed on to the script")
    parser.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT names a module")
    # One positional for both, or argparse would drop a `--` that follows the script.
    parser.add_argument("command", metavar="SCRIPT ARGS", nargs=argparse.REMAINDER)
    parsed = parser.parse_args(arguments)
    options, command = flags.options_of(parser, parsed), parsed.command
    if command[:1] == ["--"]:
        del command[0]
    if not command:
        parser.error("no SCRIPT is given; expected the path of a Python file")
    if not parsed.is_module and not os.path.isfile(command[0]):
        parser.error(f"SCRIPT is {command[0]!r}, which is no file; expected a Python file")
    command[1:1] = [f"{flag}={rank}" for flag in _RANK_FLAGS if (rank := getattr(parsed, flag))]
    return options, command, parsed.is_module


def _has_startup_hook() -> bool:
    folders = site.getsitepackages()
    if site.ENABLE_USER_SITE:
        folders.append(site.getusersitepackages())
    return any(os.path.isfile(os.path.join(folder, "pytriton_ops.pth")) for folder in folders)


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
