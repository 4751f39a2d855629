"""What `replace_rmsnorm` did, for people and for programs."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from pytriton_ops.nn.replace.adoption import Adoption


@dataclass(frozen=True, repr=False)
class ReplacementReport:
    """Each module goes by its name in the model.

    Attributes:
        replaced: The original class, and the convention that was found.
        left: The class of each norm that was not replaced, and the reason.
        unprobed: The replaced norms whose settings were read, since their forward needs a GPU.
    """

    replaced: dict[str, str]
    left: dict[str, str]
    _adoptions: dict[str, Adoption] | None = field(default=None, compare=False)
    unprobed: tuple[str, ...] = ()

    @property
    def displaced(self) -> dict[str, str]:
        """The forward that has since taken the place of each of these replaced norms'."""
        found = {name: each.displaced_by() for name, each in (self._adoptions or {}).items()}
        return {name: other for name, other in found.items() if other}

    def undo(self) -> None:
        """Gives each replaced norm its class and forward back. Weights stay as they are now."""
        if self._adoptions is None:
            raise RuntimeError("this report is a copy; expected the one that replace_rmsnorm gave")
        for name, adoption in self._adoptions.items():
            adoption.check_can_undo(name)
        for adoption in self._adoptions.values():
            adoption.undo()
        self._adoptions.clear()

    def __getstate__(self) -> dict[str, Any]:
        """A stored report does not take the model's norms with it."""
        return {"replaced": self.replaced, "left": self.left, "unprobed": self.unprobed}

    def __repr__(self) -> str:
        if not self.replaced and not self.left:
            return "Found no RMSNorm modules."
        lines = [f"Replaced {len(self.replaced)} of {len(self.replaced) + len(self.left)} norms."]
        lines += _grouped(self.replaced)
        if self.left:
            lines += [f"Left {len(self.left)}.", *_grouped(self.left)]
        if displaced := self.displaced:
            lines += [f"Other code has displaced {len(displaced)}.", *_grouped(displaced)]
        return "\n".join(lines)


def _grouped(descriptions: dict[str, str]) -> list[str]:
    """Each description once, over its modules, with those that differ only in an index merged."""
    names = defaultdict(list)
    for name, description in descriptions.items():
        names[description].append(name)
    lines = []
    for description, group in names.items():
        lines.append(f"  {description}")
        patterns = [re.sub(r"(?<![^.])\d+(?![^.])", "*", name) for name in group]
        for pattern, count in Counter(patterns).items():
            only_name = group[patterns.index(pattern)] or "(the model itself)"
            lines.append(f"    {pattern} ({count})" if count > 1 else f"    {only_name}")
    return lines
