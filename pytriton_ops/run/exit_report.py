"""Decides which processes print their report. It uses no collective, so no rank can hang here."""

import multiprocessing.util
import os
import sys
from collections.abc import Sequence
from typing import Protocol

from pytriton_ops.integrations.part import Part
from pytriton_ops.integrations.rank import this_rank


class Reported(Protocol):
    """An installation. Its `repr` is its report."""

    is_undone: bool

    @property
    def parts(self) -> list[Part]: ...


class _ExitReport:
    def __init__(self) -> None:
        self.installations: Sequence[Reported] = []
        self.already_said = ""

    def arrange(self) -> None:
        # Forked children of multiprocessing skip `atexit`. This runs in them and in any other.
        multiprocessing.util.Finalize(None, self.print, exitpriority=0)

    def start_in_forked_child(self) -> None:
        self.already_said = self.text()  # what it inherits is for its parent to report
        self.arrange()

    def covered(self) -> list[Reported]:
        """An undone one is covered if it was used, since its routers may still be."""
        return [
            each
            for each in self.installations
            if not each.is_undone or any(part.was_called for part in each.parts)
        ]

    def text(self) -> str:
        return "\n".join(map(repr, self.covered()))

    def print(self, even_if_empty: bool = False) -> None:
        parts = [part for each in self.covered() for part in each.parts]
        # A data loader's workers inherit rank 0, and may import a trainer that they never use.
        is_trainer = _is_main_process() or any(part.was_called for part in parts)
        is_expected = this_rank() == "0" and (even_if_empty or (parts and is_trainer))
        # Rank 0 speaks for all about what the release rules out.
        is_due = is_expected or any(part.fell_back and not part.release_limit for part in parts)
        if is_due and (text := self.text()) not in ("", self.already_said):
            self.already_said = text
            say(f"report of rank {this_rank()}, process {os.getpid()}\n{text}")


_report = _ExitReport()


def print_at_exit(installations: Sequence[Reported]) -> None:
    _report.installations = installations
    _report.arrange()
    multiprocessing.util.register_after_fork(_report, _ExitReport.start_in_forked_child)


def print_now() -> None:
    """Even if no trainer was imported. It is printed again at exit only if it has changed."""
    _report.print(even_if_empty=True)


def say(text: str) -> None:
    """To stderr, since the script's output is its own, and in one write, since ranks share it."""
    print(f"pytriton_ops: {text}\n", end="", file=sys.stderr, flush=True)


def say_once_per_job(text: str) -> None:
    if this_rank() == "0" and _is_main_process():
        say(text)


def _is_main_process() -> bool:
    """`parent_process()` is still None while a spawned child imports the script."""
    return multiprocessing.current_process().name == "MainProcess"
