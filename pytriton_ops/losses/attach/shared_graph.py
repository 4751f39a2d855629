"""Tells whether tensors were computed from a common node of autograd's graph."""

from collections import deque
from collections.abc import Sequence
from typing import Any

from torch import Tensor

_LABEL = "pytriton_ops.component"


class _Component:
    """Stands for connected nodes that a search has walked to the end, so no later one does."""

    def __init__(self) -> None:
        self.merged_into: _Component | None = None

    def current(self) -> "_Component":
        root = self
        while root.merged_into is not None:
            root = root.merged_into
        if root is not self:
            self.merged_into = root
        return root


def share_a_graph(tensor: Tensor, others: Sequence[Tensor]) -> bool:
    """Searches from both ends by turns, so that near relatives meet in a few steps."""
    queues = deque([tensor.grad_fn]), deque(other.grad_fn for other in others)
    seen: tuple[set[Any], set[Any]] = set(), set()
    while any(queues):
        for side, queue in enumerate(queues):
            node = queue.popleft() if queue else None
            # A leaf's node has no edges and frees nothing, so sharing it is harmless.
            if node is None or not (edges := node.next_functions):
                continue
            label = node.metadata.get(_LABEL)  # type: ignore[attr-defined]
            found = node if label is None else label.current()
            if found in seen[1 - side]:
                return True
            if label is None and found not in seen[side]:
                queue.extend(parent for parent, _ in edges)
            seen[side].add(found)
    for walked in seen:
        _merge(walked)
    return False


def _merge(walked: set[Any]) -> None:
    component = next((each for each in walked if isinstance(each, _Component)), _Component())
    for each in walked - {component}:
        if isinstance(each, _Component):
            each.merged_into = component
        else:
            each.metadata[_LABEL] = component
