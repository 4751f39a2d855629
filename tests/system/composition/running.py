"""Other ways to run the same function."""

import contextlib
import inspect
import io
from functools import partial

import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from tests.support.device import record
from tests.system.composition.trial import (
    Trial,
    assert_same,
    incoming_gradients,
    launching,
    naming,
    unwrapped,
)


def as_eager(convert, entry, backend, steps=2):
    """`convert` takes a trial's function and the trial, and returns a function to use instead."""
    plain, trial = Trial(entry, backend), Trial(entry, backend)
    function = convert(trial.between_operators, trial)
    trial.reset()
    for seed in range(steps):
        expected = plain.step(plain.between_operators, plain.inputs(seed), seed)
        with (
            naming(f"step {seed}"),
            launching(entry, backend) if seed == 0 else contextlib.nullcontext(),
        ):
            assert_same(trial.step(function, trial.inputs(seed), seed), expected)


class PassingDispatchMode(TorchDispatchMode):
    def __torch_dispatch__(self, operator, _types, arguments=(), keywords=None):
        return operator(*arguments, **(keywords or {}))


class PassingFunctionMode(TorchFunctionMode):
    def __torch_function__(self, function, _types, arguments=(), keywords=None):
        return function(*arguments, **(keywords or {}))


def under(mode, entry, backend):
    plain, trial = Trial(entry, backend), Trial(entry, backend)
    expected, inputs = plain.step(plain, plain.inputs()), trial.inputs()
    with launching(entry, backend), mode():
        found = trial.step(trial, inputs)
    assert_same(found, expected)


def fake_tensors(entry, backend, real_inputs):
    plain, trial = Trial(entry, backend), Trial(entry, backend)
    expected, inputs, before = plain(*plain.inputs()), trial.inputs(), trial.state()
    with record() as seen, FakeTensorMode(allow_non_fake_inputs=True) as mode:
        inputs = inputs if real_inputs else [mode.from_tensor(each) for each in inputs]
        outputs = trial(*inputs)
        if not real_inputs and (trained := [each for each in outputs if each.requires_grad]):
            torch.autograd.grad(trained, inputs[0], [torch.empty_like(each) for each in trained])
    assert seen.kernel_names == []
    assert all(torch.equal(value, before[name]) for name, value in trial.state().items())
    for found, real in zip(outputs, expected, strict=True):
        assert (found.shape, found.dtype, found.device) == (real.shape, real.dtype, real.device)
        assert found.requires_grad == real.requires_grad


def by_make_fx(function, trial, **options):
    return make_fx(lambda *tensors: function(*tensors), **options)(*trial.inputs(9))


def by_make_fx_with_its_backward(entry, backend):
    def gradients(trial, grads, inputs):
        outputs = [each for each in trial(*inputs) if each.requires_grad]
        trained = [each for each in [*inputs, *trial.parameters()] if each.requires_grad]
        return torch.autograd.grad(outputs, trained, grads)

    def seen(trial, function):
        trial.reset()
        found = function(grads, trial.inputs())
        return dict(enumerate(map(unwrapped, found))) | trial.state()

    plain, trial = Trial(entry, backend), Trial(entry, backend)
    grads = incoming_gradients([each for each in plain(*plain.inputs()) if each.requires_grad])
    program = make_fx(lambda grads, inputs: gradients(trial, grads, inputs))(grads, trial.inputs(9))
    with launching(entry, backend):
        found = seen(trial, program)
    assert_same(found, seen(plain, partial(gradients, plain)))


class Exportable(nn.Module):
    def __init__(self, trial):
        super().__init__()
        self.trial = trial

    def forward(self, *tensors):
        return self.trial.between_operators(*tensors)


def by_export(_function, trial, strict):
    return torch.export.export(Exportable(trial), tuple(trial.inputs(9)), strict=strict).module()


def by_export_and_a_file(_function, trial):
    file = io.BytesIO()
    torch.export.save(torch.export.export(Exportable(trial), tuple(trial.inputs(9))), file)
    return torch.export.load(io.BytesIO(file.getvalue())).module()


def is_ours(operator):
    return getattr(operator, "namespace", None) == "pytriton_ops"


def selective(saves):
    def policy(_context, operator, *_arguments, **_keywords):
        return saves(operator)

    contexts = partial(create_selective_checkpoint_contexts, policy)
    # A torch that has this option refuses to guess under `save_on_cpu`. True is its coming default.
    options = {"respect_saved_tensors_hooks"} & inspect.signature(checkpoint).parameters.keys()
    return partial(
        checkpoint, use_reentrant=False, context_fn=contexts, **dict.fromkeys(options, True)
    )


def offloaded(function, *tensors):
    with torch.autograd.graph.save_on_cpu():
        return function(*tensors)


CHECKPOINTS = {
    "reentrant": partial(checkpoint, use_reentrant=True),
    "non-reentrant": partial(checkpoint, use_reentrant=False),
    "selective, saving none": selective(lambda operator: False),
    "selective, saving ours": selective(is_ours),
    "selective, recomputing mul": selective(lambda op: op is not torch.ops.aten.mul.Tensor),
    "save_on_cpu": offloaded,
}


def checkpointed(*kinds):
    """Outermost first. Reentrant checkpoints give every floating output a gradient."""

    def convert(function, trial):
        is_trained = [each.requires_grad for each in function(*trial.inputs())]
        for kind in reversed(kinds):
            function = partial(then_saved, partial(CHECKPOINTS[kind], function))
        return lambda *tensors: tuple(
            each if trained else each.detach()
            for each, trained in zip(function(*tensors), is_trained, strict=True)
        )

    return convert


def then_saved(function, *tensors):
    """Saves a tensor after the function, so that an outer recompute must run all of it."""
    first, *others = function(*tensors)
    return first * torch.ones_like(first), *others


def compiled(**options):
    return lambda function, _trial: torch.compile(function, fullgraph=True, **options)


def compiled_around(kind, **options):
    def convert(function, _trial):
        inner = CHECKPOINTS[kind]
        return torch.compile(lambda *tensors: inner(function, *tensors), fullgraph=True, **options)

    return convert


def compiled_inside(kind, **options):
    """The call alone: torch's CUDA graphs fail in a checkpoint if they save a tensor they made."""

    def convert(function, trial):
        trial.forward = torch.compile(trial.forward, fullgraph=True, **options)
        return checkpointed(kind)(function, trial)

    return convert


def changing_number(compiler, entry, backend):
    plain, trial = Trial(entry, backend), Trial(entry, backend)
    counter = CompileCounterWithBackend(compiler)
    function = torch.compile(trial.with_number, backend=counter, fullgraph=True)
    for step in range(12):
        number = entry.number * (1 + step / 7)
        expected = plain.step(partial(plain.with_number, number), plain.inputs(step))
        assert_same(trial.step(partial(function, number), trial.inputs(step)), expected)
    assert counter.frame_count <= 2


def captured_by_hand(entry, backend):
    plain, trial = Trial(entry, backend), Trial(entry, backend)
    inputs, stream, graph = trial.inputs(9), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    grads = incoming_gradients([each for each in trial(*trial.inputs()) if each.requires_grad])
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.graph(graph, stream=stream):
        outputs = trial(*inputs)
        torch.autograd.backward([each for each in outputs if each.requires_grad], grads)
    trial.reset()
    for seed in range(2):
        for static, new in zip(inputs, trial.inputs(seed), strict=True):
            static.detach().copy_(new.detach())
        trial.update_scales(0)
        graph.replay()
        found = {f"output {place}": unwrapped(each) for place, each in enumerate(outputs)}
        found |= trial.gradients(inputs) | trial.state()
        assert_same(found, plain.step(plain, plain.inputs(seed)))
