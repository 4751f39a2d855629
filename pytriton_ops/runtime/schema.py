"""How an operator is registered with torch.

Stored programs name a registered operator and give its arguments by position. So those names and
positions never change, while the problem's fields behind them may.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from pytriton_ops.runtime.signature import REQUIRED, Parameter, Signature


class Entry(NamedTuple):
    """A registered operator. A call goes to the first entry that is `without` none of its tensors.

    Attributes:
        name: It has no overloads, since TorchScript does not store which one it called.
        stored: The arguments that releases have had, in their order. Any others follow, in the
            order of the problem's fields.
        without: Optional tensors and options that are not for this entry.
        results: The places of those that it has, if the operator has since gained others.
    """

    name: str
    stored: str = ""
    without: Collection[str] = ()
    tags: Sequence[torch.Tag] = ()
    results: Sequence[int] = ()


class Retired(NamedTuple):
    """An argument that only stored programs use."""

    type: str
    unused: Any  # what a call passes for it
    meaning: Callable[[Any], Mapping[str, Any]] = lambda _value: {}  # as other arguments


class Schema:
    """Converts between a problem's arguments and those of one entry."""

    def __init__(self, entry: Entry, signature: Signature, retired: Mapping[str, Retired]) -> None:
        self.entry, self._signature = entry, signature
        stored = entry.stored.split()
        self._retired = {name: retired[name] for name in stored if name in retired}
        known = {leaf.name: leaf for leaf in signature.leaves} | {
            name: Parameter(name, name, each.type, False, each.unused)
            for name, each in self._retired.items()
        }
        self.names = (*stored, *[name for name in known if name not in (*stored, *entry.without)])
        self._parameters = [known[name] for name in self.names]
        self._places = tuple(map(list(known).index, self.names))
        self._unused = tuple(each.unused for each in self._retired.values())
        self._defaults = {
            name: None if leaf.default is REQUIRED else leaf.default for name, leaf in known.items()
        }
        self._must_be_none = tuple(
            place
            for place, each in enumerate(signature.parameters)
            if each.name in entry.without and each.type == "Tensor"
        )

    def spelled(self, results: int, mutates: Mapping[str, str], first: Sequence[str] = ()) -> str:
        """As torch takes it, which allows a default only if all later arguments have one."""
        spelled: list[str] = []
        has_default = True
        for each in reversed(self._parameters):
            has_default = has_default and each.default is not REQUIRED
            kind = mutates.get(each.name, each.type + "?" * each.is_optional)
            spelled.insert(0, f"{kind} {each.name}" + f"={each.default!r}" * has_default)
        return f"({', '.join([*first, *spelled])}) -> ({', '.join(['Tensor'] * results)})"

    def takes(self, arguments: Sequence[Any]) -> bool:
        return all(arguments[place] is None for place in self._must_be_none)

    def flattened(self, arguments: Sequence[Any]) -> list[Any]:
        values = [*self._signature.to_leaves(arguments), *self._unused]
        return [values[place] for place in self._places]

    def regrouped(self, flat: Sequence[Any]) -> list[Any]:
        """torch leaves out the last arguments where they have their defaults."""
        values = self._defaults.copy()
        values.update(zip(self.names, flat, strict=False))
        for name, retired in self._retired.items():
            if values[name] is not retired.unused:
                values.update(retired.meaning(values[name]))
        return self._signature.from_leaves(iter(values.values()))
