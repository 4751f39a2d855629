"""What `replace_rmsnorm` did, for people and for programs."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass


@dataclass(frozen=True, repr=False)
class ReplacementReport:
    """Both dicts are keyed by the module's name in the model.

    Attributes:
        replaced: The original class, and the convention that was found.
        left: The class of each norm that was not replaced, and the reason.
    """

    replaced: dict[str, str]
    left: dict[str, str]

    def __repr__(self) -> str:
        if not self.replaced and not self.left:
            return "Found no RMSNorm modules."
        lines = [f"Replaced {len(self.replaced)} of {len(self.replaced) + len(self.left)} norms."]
        lines += _grouped(self.replaced)
        if self.left:
            lines += [f"Left {len(self.left)}.", *_grouped(self.left)]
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
