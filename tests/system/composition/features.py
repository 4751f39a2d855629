"""What torch offers. Each check takes an entry and a backend, and compares with plain eager calls.

Those, in turn, are compared with float64 by each operation's own tests.
"""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.utils.flop_counter import FlopCounterMode

from tests.system.composition import passes, running, tensors, transforms


class Feature(NamedTuple):
    check: Callable
    applies: Callable = lambda entry: True
    kind: str | None = None  # what an entry's `refuses` calls it
    needs_graphs: bool = False  # and so a process with the caching allocator
    samples: int = 2  # the entries that it meets in `make test`; fewer for a variant or if slow


def run(feature, entry, backend):
    torch.compiler.reset()
    refusal = entry.refuses.get(feature.kind)
    with pytest.raises(Exception, match=refusal) if refusal else contextlib.nullcontext():
        feature.check(entry, backend)


def is_trained(entry):
    return bool(entry.trained)


def way(convert, applies=lambda entry: True, steps=2, **fields):
    return Feature(partial(running.as_eager, convert, steps=steps), applies, **fields)


def graphed(convert, applies=lambda entry: True, samples=1):
    """The compiler warms up on the first step, records on the second, and then replays."""
    return way(convert, applies, steps=4, needs_graphs=True, samples=samples)


def transform(check, applies=is_trained, **fields):
    return Feature(transforms.falling_back(check), applies, kind="transform", **fields)


def adds_to_no_object(entry):
    """A TwoTensor runs each operator twice, so what is added to must be a TwoTensor too."""
    return not entry.sums_exactly


def has_number(entry):
    return entry.number is not None


def has_state(entry):
    return is_trained(entry) and bool(entry.state)


def has_kernels(entry):
    return entry.has_kernels


AOT, GRAPHS = {"backend": "aot_eager"}, {"mode": "reduce-overhead"}
NESTINGS = [
    (outer, inner)
    for outer in running.CHECKPOINTS
    for inner in running.CHECKPOINTS
    if "selective" not in outer or "selective" not in inner
]

FEATURES = {
    "TwoTensor": Feature(
        partial(tensors.in_every_place, tensors.two_tensor, also_state=True), adds_to_no_object
    ),
    "AsyncCollectiveTensor": Feature(partial(tensors.in_every_place, AsyncCollectiveTensor)),
    "__torch_function__ subclass": Feature(partial(tensors.in_every_place, tensors.as_tagged)),
    "negative bit": Feature(partial(tensors.in_every_place, tensors.with_negative_bit)),
    "ZeroTensor gradient": Feature(tensors.zero_gradients, is_trained),
    "freed storage": Feature(tensors.freed_storage, has_kernels),
    "storage freed after the forward": Feature(
        tensors.storage_freed_after_the_forward,
        lambda entry: has_kernels(entry) and is_trained(entry),
    ),
    "dispatch mode": Feature(partial(running.under, running.PassingDispatchMode)),
    "function mode": Feature(partial(running.under, running.PassingFunctionMode)),
    "FlopCounterMode": Feature(partial(running.under, partial(FlopCounterMode, display=False))),
    "autocast": Feature(
        partial(running.under, partial(torch.autocast, "cuda", torch.bfloat16)),
        lambda entry: not entry.follows_autocast,
    ),
    "fake tensors": Feature(partial(running.fake_tensors, real_inputs=False)),
    "real tensors under FakeTensorMode": Feature(partial(running.fake_tensors, real_inputs=True)),
    "make_fx": way(running.by_make_fx),
    "make_fx before dispatch": way(partial(running.by_make_fx, pre_dispatch=True)),
    "make_fx with the backward": Feature(running.by_make_fx_with_its_backward, is_trained),
    "export": way(partial(running.by_export, strict=False)),
    "strict export": way(partial(running.by_export, strict=True)),
    "stored export": way(running.by_export_and_a_file, lambda entry: not entry.state, samples=1),
    **{
        f"checkpoint: {kind}": way(running.checkpointed(kind), is_trained)
        for kind in running.CHECKPOINTS
    },
    **{
        f"checkpoint: {outer} around {inner}": way(
            running.checkpointed(outer, inner), is_trained, samples=1
        )
        for outer, inner in NESTINGS
    },
    "compile: eager": way(running.compiled(backend="eager"), samples=1),
    "compile: dynamic": way(running.compiled(dynamic=True, **AOT)),
    "compile: default": way(running.compiled(), samples=1),
    "compile: max-autotune-no-cudagraphs": way(
        running.compiled(mode="max-autotune-no-cudagraphs"), samples=0
    ),
    "compile: reduce-overhead": graphed(running.compiled(**GRAPHS)),
    "compile: max-autotune": graphed(running.compiled(mode="max-autotune"), samples=0),
    "compile: cudagraphs": graphed(running.compiled(backend="cudagraphs")),
    **{
        f"compile {name} checkpoint: {kind}": way(convert(kind, **AOT), is_trained, samples=1)
        for name, convert in {
            "around": running.compiled_around,
            "inside": running.compiled_inside,
        }.items()
        for kind in ("reentrant", "non-reentrant", "selective, saving ours")
        if name == "around" or "selective" not in kind
    },
    "reduce-overhead inside a checkpoint": graphed(
        running.compiled_inside("non-reentrant", **GRAPHS), has_state
    ),
    "a changing number": Feature(partial(running.changing_number, "aot_eager"), has_number),
    "a changing number in Inductor": Feature(
        partial(running.changing_number, "inductor"), has_number, samples=1
    ),
    "torch.cuda.graph": Feature(running.captured_by_hand, needs_graphs=True, samples=1),
    "probes": Feature(partial(passes.probed, lambda function, _trial: function), is_trained),
    "compiled probes": Feature(partial(passes.probed, running.compiled(**AOT)), is_trained),
    "probes under reduce-overhead": Feature(
        partial(passes.probed, running.compiled(**GRAPHS), steps=4),
        has_state,
        needs_graphs=True,
        samples=1,
    ),
    "split backward": Feature(passes.split_backward, is_trained),
    "repeated backward": Feature(passes.repeated_backward, is_trained),
    "create_graph": Feature(passes.creating_a_graph, is_trained),
    "second derivative": Feature(
        transforms.falling_back(transforms.second_derivative), is_trained, "second derivative"
    ),
    "func.grad": transform(partial(transforms.func_gradient, torch.func.grad)),
    "func.jacfwd": transform(partial(transforms.func_gradient, torch.func.jacfwd)),
    "func.vmap": transform(transforms.vectorised, lambda entry: True),
    "func.functionalize": transform(transforms.functionalised, lambda entry: True),
    "forward AD": transform(transforms.forward_mode),
}
