"""What the table says of one operation."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Size(NamedTuple):
    """Rows by hidden size, tokens by experts or vocabulary entries, or tokens by MTP depth."""

    rows: int
    width: int
    dtype: torch.dtype


class Inputs(NamedTuple):
    tensors: dict[str, Tensor]  # by keyword; those that get a gradient require one
    output_grads: tuple[Tensor, ...] = ()  # for the leading outputs; the others have no gradient


class Floor(NamedTuple):
    """The bytes that any implementation must move, leaving out weights and statistics."""

    forward: int
    backward: int


@dataclass(frozen=True)
class Operation:
    """Each of its four functions also takes the options as keywords.

    Attributes:
        name: The public names that it runs, joined by "and". A comma may follow, and a variant.
        function: Ours. It takes the input tensors and `backend`, and returns a tensor or several.
        reference: The same in torch's plain operators, to be run in float64.
        inputs: Draws them for a size, from torch's default generator.
        floor: For a size.
        outputs: The names of the results.
        size: That of the self-check.
        changing: The float options that a trainer may change on every step.
        is_by_rows: Whether each row of a result depends only on that row and the weight.
        why_unsupported: The reason, if its kernels cannot run on a device.
    """

    name: str
    function: Callable[..., Any]
    reference: Callable[..., Any]
    inputs: Callable[..., Inputs]
    floor: Callable[..., Floor]
    outputs: tuple[str, ...]
    size: Size
    options: Mapping[str, Any] = field(default_factory=dict)
    changing: tuple[str, ...] = ()
    is_by_rows: bool = False
    why_unsupported: Callable[[torch.device], str | None] = lambda _: None

    @property
    def public_names(self) -> list[str]:
        return self.name.partition(",")[0].split(" and ")


def tensor_passes(forward: int, backward: int) -> Callable[..., Floor]:
    """The floor of passes that each read or write so many whole tensors."""

    def floor(size: Size, **_: Any) -> Floor:
        tensor = size.rows * size.width * size.dtype.itemsize
        return Floor(forward * tensor, backward * tensor)

    return floor
