"""What `convert_spec` did, and what its modules have done since."""

from dataclasses import dataclass, field
from typing import Any

from pytriton_ops.integrations.part import Part
from pytriton_ops.integrations.patch import Report


@dataclass(repr=False)
class SpecReport(Report):
    """Slots by their path in the spec. The layers of a block share the path `layer_specs[*]`.

    Attributes:
        replaced: What each replaced slot held.
        left: Why each other norm or router stays.
        parts: The calls and checks of the modules that are built from the converted spec.
    """

    replaced: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)
    parts: dict[str, Part] = field(default_factory=dict, kw_only=True, compare=False)

    def __repr__(self) -> str:
        lines = [f"Replaced {len(self.replaced)}, left {len(self.left)}."]
        lines += [f"  replaced {path}: was {old}" for path, old in self.replaced.items()]
        lines += [f"  left {path}: {reason}" for path, reason in self.left.items()]
        return "\n".join([*lines, *map(str, self.parts.values())])

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"parts": {}, **state})
