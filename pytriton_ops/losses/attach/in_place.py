"""Refuses a gradient that an in-place operation has made wrong.

An eager result shares its original's memory, and autograd does not know. A change through one of
the two therefore gives the other a new value with its old history. That does no harm if the other
was gone by then, or if the result was the one changed and the original is not used again.
"""

import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor


class InPlaceWatch:
    """Watches until either tensor is freed, and keeps neither alive."""

    def __init__(self, original: Tensor, result: Tensor) -> None:
        self.version, self.output_index = original._version, original.output_nr
        self.node = weakref.ref(result.grad_fn)
        self.changes, self.result_was_changed = 0, False
        self.gradient_from_result: Tensor | None = None
        this = weakref.ref(self)

        def stop(_: Any) -> None:
            if (watch := this()) is not None:
                watch._look()
                watch.tensors = ()

        self.tensors: Sequence[Any] = weakref.ref(original, stop), weakref.ref(result, stop)

    def _look(self) -> None:
        original, result = [each() for each in self.tensors] or (None, None)
        if (survivor := original if result is None else result) is None:
            return
        self.changes = survivor._version - self.version
        if self.changes and (node := self.node()) is not None:
            self.result_was_changed = (
                survivor.grad_fn is node.next_functions[0][0]
                if result is None
                else result.grad_fn is not node
            )

    def note_gradient_from_result(self, gradient: Tensor | None) -> None:
        self._look()
        if self.changes == 1 and self.result_was_changed:
            self.gradient_from_result = gradient

    def check(self, gradients: Sequence[Tensor | None]) -> None:
        """A hook on the node that made the original."""
        self._look()
        gradient, harmless = gradients[self.output_index], self.gradient_from_result
        self.gradient_from_result = None
        if self.changes and gradient is not None and gradient is not harmless:
            raise RuntimeError(
                "a tensor that attach_loss or keep_in_graph took or returned was modified by an "
                "inplace operation while the other, which shares its memory, was still in use; "
                "clone it first, or use the out-of-place operation"
            )


def watch_for_changes(original: Tensor, result: Tensor) -> InPlaceWatch | None:
    owner = original if original._base is None else original._base
    if owner.grad_fn is None or result.grad_fn is None:
        return None  # there is no history to go out of date
    watch = InPlaceWatch(owner, result)
    owner.grad_fn.register_prehook(watch.check)
    return watch
