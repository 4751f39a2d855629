"""A run's results, and their file format.

A file that one release wrote must load in every later one. So keys and figures may be added, and
readers ignore those that they do not know; any other change takes a new `FORMAT` and a conversion
in `load`.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bench.cases import Case

FORMAT = 2
KINDS = ("counted", "timed", "host", "first-call")

Figures = dict[str, Any]


@dataclass(frozen=True)
class Measurement:
    kind: str
    provider: str
    case: Case
    which: str  # the pass: "forward", "backward" or "both"
    figures: Figures


@dataclass(frozen=True)
class Omission:
    """Something that was asked for and not measured. `failed` if it ran and went wrong."""

    kind: str
    provider: str
    case: Case
    reason: str
    failed: bool = False


@dataclass
class Results:
    date: str
    machine: dict[str, Any]
    versions: dict[str, str]
    measurements: list[Measurement] = field(default_factory=list)
    omissions: list[Omission] = field(default_factory=list)

    @property
    def simulated(self) -> bool:
        return bool(self.machine["simulated"])

    def of(self, kind: str, which: str | None = None) -> list[Measurement]:
        return [m for m in self.measurements if m.kind == kind and which in (None, m.which)]

    def figures(self, kind: str, provider: str, case: Case, which: str) -> Figures:
        """Empty if that was not measured."""
        found = (m for m in self.of(kind, which) if (m.provider, m.case) == (provider, case))
        return next((m.figures for m in found), {})

    def add(self, entries: Iterable[Measurement | Omission]) -> None:
        for entry in entries:
            if isinstance(entry, Measurement):
                self.measurements.append(entry)
            else:
                self.omissions.append(entry)

    def is_comparable_with(self, other: "Results") -> bool:
        """Whether both ran on the same kind of device, and agree on the packages that both had."""
        versions_agree = all(other.versions.get(n, v) == v for n, v in self.versions.items())
        return versions_agree and other.machine["device"] == self.machine["device"]

    def filled_in_from(self, older: "Results") -> "Results":
        """Adds what only `older` tried."""
        ours: list[Measurement | Omission] = [*self.measurements, *self.omissions]
        theirs: list[Measurement | Omission] = [*older.measurements, *older.omissions]
        tried = {(entry.kind, entry.provider, entry.case) for entry in ours}
        # Host times compare only within the process that interleaved them.
        stale_kind = "host" if self.of("host") else None
        merged = Results(self.date, older.machine | self.machine, older.versions | self.versions)
        merged.add(ours)
        merged.add(
            e for e in theirs if (e.kind, e.provider, e.case) not in tried and e.kind != stale_kind
        )
        return merged


def save(results: Results, path: Path) -> None:
    """Writes one entry a line, in a fixed order, so that a rerun makes a readable diff."""
    head = {
        "format": FORMAT,
        "date": results.date,
        "machine": results.machine,
        "versions": results.versions,
    }
    lists = {
        "measurements": [
            _key(m) | {"pass": m.which, "figures": m.figures} for m in results.measurements
        ],
        "omissions": [
            _key(o) | {"reason": o.reason, "failed": o.failed} for o in results.omissions
        ],
    }
    parts = [f' "{name}": {json.dumps(value)}' for name, value in head.items()]
    for name, entries in lists.items():
        lines = sorted(f"\n  {json.dumps(entry, allow_nan=False)}" for entry in entries)
        parts.append(f' "{name}": [{",".join(lines)}\n ]')
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("{\n" + ",\n".join(parts) + "\n}\n")


def load(path: Path) -> Results:
    try:
        stored = json.loads(path.read_text())
        if stored["format"] > FORMAT:
            raise ValueError(f"its format is {stored['format']}; expected {FORMAT} or earlier")
        if stored["format"] == 1:
            _convert_format_1(stored)
        return Results(
            stored["date"],
            stored["machine"],
            stored["versions"],
            [Measurement(*_read_key(m), m["pass"], m["figures"]) for m in stored["measurements"]],
            [Omission(*_read_key(o), o["reason"], o["failed"]) for o in stored["omissions"]],
        )
    except KeyError as error:
        raise ValueError(f"{path} holds no benchmark results: it lacks {error}") from error
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} cannot be read as benchmark results: {error}") from error


def _convert_format_1(stored: dict[str, Any]) -> None:
    """Its traffic was counted with an endless cache, where L2 may have let more through."""
    for measurement in stored.get("measurements", ()):
        if "traffic" in measurement["figures"]:
            measurement["figures"]["traffic_is_lower_bound"] = True


def _key(entry: Measurement | Omission) -> dict[str, Any]:
    return {
        "kind": entry.kind,
        "operation": entry.case.operation,
        "shape": entry.case.shape,
        "dtype": entry.case.dtype,
        "provider": entry.provider,
    }


def _read_key(entry: dict[str, Any]) -> tuple[str, str, Case]:
    rows, width = entry["shape"]
    return entry["kind"], entry["provider"], Case(entry["operation"], (rows, width), entry["dtype"])
