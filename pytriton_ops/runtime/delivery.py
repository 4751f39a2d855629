"""The one protocol by which a weight's gradient goes to a sink and not through autograd.

1. A sink gets the gradient only in a pass that wants it, and only if it accepts. In any other case
   autograd gets an ordinary gradient, or none is computed.
2. Autograd gets zeros or nothing in its place, so the weight's other gradients stay whole.
3. The sink notes that a gradient is waiting, and `optimizer_guard` holds the step to that.

A compiled backward runs whole, whatever its pass wants. There an operator takes these steps.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from pytriton_ops.runtime import backward_pass, torch_private
from pytriton_ops.runtime.gradient_sink import GradientSink, Into
from pytriton_ops.runtime.live_tensors import RUNS_ON_EVERY_CALL, keep_by_reference
from pytriton_ops.runtime.operator import Operator, Results
from pytriton_ops.runtime.schema import Entry, Schema

_BUFFER = "weight_grad_into"

# A graph holds only a sink's tensor, so the sink is found again by that.
_sinks: WeakValueDictionary[int, GradientSink] = WeakValueDictionary()


def make_known_to_graphs(sink: GradientSink) -> None:
    _sinks[sink.memory()] = sink


def _sink_of(buffer: Tensor, memory: int) -> GradientSink:
    known = _sinks.get(memory)
    return known if known is not None and known.memory() == memory else _PlainBuffer(buffer, memory)


class _PlainBuffer(GradientSink):
    def __init__(self, buffer: Tensor, memory: int) -> None:
        self._buffer, self._memory = buffer, memory

    def check(self, weight: Tensor) -> None:
        """The forward has checked the tensor."""

    def destination(self) -> Tensor:
        return self._buffer

    def memory(self) -> int:
        return self._memory


def _note_forward(buffer: Tensor) -> Tensor:
    memory = torch_private.storage_id(buffer)
    _sink_of(buffer, memory).note_forward()
    return torch.tensor(memory, device="cpu")


_IDENTIFY = "pytriton_ops::identify_memory"
_TAGS = [torch.Tag.pt2_compliant_tag, RUNS_ON_EVERY_CALL]
torch.library.define(_IDENTIFY, "(Tensor buffer) -> Tensor", tags=_TAGS)
torch.library.impl(_IDENTIFY, "default", _note_forward)
torch.library.register_fake(_IDENTIFY, lambda _: torch.empty((), dtype=torch.int64, device="cpu"))
_identify_memory = torch.fx.node.has_side_effect(torch.ops.pytriton_ops.identify_memory.default)


class _TracedBuffer(NamedTuple):
    buffer: Tensor
    memory: Tensor  # the forward reads it, since a compiled backward may be given a copy to add to


Kept = Tensor | GradientSink | _TracedBuffer | None


def split_destination(into: Into) -> tuple[Tensor | None, Kept]:
    """For a derivative's forward: what to give the operator, and what to keep for the backward."""
    if not isinstance(into, Tensor):
        return None, into
    if keep_by_reference(into):
        return None, _TracedBuffer(into, _identify_memory(into))
    return into, into


class Delivery:
    """A backward half whose last result is a weight's gradient, unless it is given a buffer.

    Args:
        flag: The name of its argument that says whether that gradient is wanted.
    """

    def __init__(self, operator: Operator, flag: str) -> None:
        self._operator = operator
        parameters = [each.name for each in operator.signature.parameters]
        self._buffer_at, self._weight_at = parameters.index(_BUFFER), parameters.index("weight")

        entry = Entry(f"{operator.name}_to_sink", without=[_BUFFER])
        self._schema = Schema(entry, operator.signature, {})
        self._flag_at = self._schema.names.index(flag)
        name = f"pytriton_ops::{entry.name}"
        first = f"Tensor(a!) {_BUFFER}", "Tensor memory", "Tensor[] inputs", "int edge_count"
        spelled = self._schema.spelled(operator.result_count, {}, first)
        torch.library.define(name, spelled, tags=_TAGS)
        torch.library.impl(name, "default", self._in_compiled_pass)
        torch.library.register_fake(name, lambda *given: self._ordinary(given[len(first) :]))
        self._compiled = getattr(torch.ops.pytriton_ops, entry.name).default

    def __call__(self, arguments: Sequence[Any], into: Kept, edge: Any) -> Results:
        """For a pass that wants the weight's gradient. `edge` is the node that would get it.

        The arguments are the operator's, with None for the buffer.
        """
        if isinstance(into, _TracedBuffer):
            inputs = torch_private.traced_inputs_behind(arguments[self._weight_at])
            edge_count = len(backward_pass.ends_behind([edge]))
            return self._compiled(*into, inputs, edge_count, *self._schema.flattened(arguments))
        sink = _sink_of(into, torch_private.storage_id(into)) if isinstance(into, Tensor) else into
        assert sink is not None
        leaves = backward_pass.leaves_behind([edge])
        if not sink.accepts(leaves):
            return self._operator(*arguments)
        buffer = into if isinstance(into, Tensor) else sink.destination()
        *others, _ = self._operator(*self._with_buffer(arguments, buffer))
        return *others, sink.note_added(leaves, arguments[self._weight_at])

    def _with_buffer(self, arguments: Sequence[Any], buffer: Tensor) -> Sequence[Any]:
        return *arguments[: self._buffer_at], buffer, *arguments[self._buffer_at + 1 :]

    def _ordinary(self, flat: Sequence[Any]) -> Results:
        return self._operator.through_dispatcher(self._schema.regrouped(flat))

    def _in_compiled_pass(
        self, buffer: Tensor, memory: Tensor, inputs: list[Tensor], edge_count: int, *flat: Any
    ) -> Results:
        """The weight is computed from these inputs of the region, and so many get a gradient."""
        found, sink = backward_pass.edges_of_compiled_inputs(inputs), _sink_of(buffer, int(memory))
        edges = found if len(found) == edge_count else None
        leaves = backward_pass.leaves_behind(edges or ())
        arguments = self._schema.regrouped(flat)
        weight = arguments[self._weight_at]
        if not backward_pass.compiled_pass_wants(edges):
            without = *flat[: self._flag_at], False, *flat[self._flag_at + 1 :]
            others, gradient = self._ordinary(without)[:-1], None
        elif sink.accepts(leaves):
            others = self._operator.through_dispatcher(self._with_buffer(arguments, buffer))[:-1]
            gradient = sink.note_added(leaves, weight)
        else:
            return self._operator.through_dispatcher(arguments)
        return *others, weight.new_zeros(weight.shape) if gradient is None else gradient
