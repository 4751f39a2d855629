"""Other backward passes."""

import warnings
from functools import partial

import torch

from tests.system.composition.trial import Trial, assert_same, launching, unwrapped


def probed(convert, entry, backend, steps=1):
    """Each input's gradient alone, on a retained graph, and then the whole backward."""
    plain, trial = Trial(entry, backend), Trial(entry, backend)
    function = convert(trial.between_operators, trial)
    for seed in range(steps):
        expected, inputs, alone = plain.step(plain.between_operators, plain.inputs()), [], {}

        def backward(outputs, grads, inputs=inputs, alone=alone, seed=seed):
            for name, x in zip(entry.inputs, inputs, strict=True):
                # A pass that names the weight adds to its buffer, as it should.
                if x.requires_grad and not (name == "weight" and entry.state) and seed != 2:
                    (grad,) = torch.autograd.grad(outputs, x, grads, retain_graph=True)
                    alone[f"gradient of {name}"] = unwrapped(grad)
            torch.autograd.backward(outputs, grads)

        inputs += trial.inputs()
        with torch._functorch.config.patch(donated_buffer=False):
            found = trial.step(function, inputs, backward=backward)
        assert_same(found, expected)
        assert_same(found | alone, expected)


def split_backward(entry, backend):
    """As in a zero-bubble pipeline: a pass for the first input, and a later one for the rest."""
    plain, trial = Trial(entry, backend), Trial(entry, backend)
    inputs = trial.inputs()
    first, *rest = [each for each in [*inputs, *trial.parameters()] if each.requires_grad]

    def backward(outputs, grads):
        for part in filter(None, [[first], rest]):
            torch.autograd.backward(outputs, grads, retain_graph=True, inputs=part)

    assert_same(trial.step(trial, inputs, backward=backward), plain.step(plain, plain.inputs()))


def repeated_backward(entry, backend):
    """Half the gradient twice. An attached loss is sent once, whatever comes in."""
    plain, trial = Trial(entry, backend), Trial(entry, backend)

    def backward(outputs, grads):
        for _ in range(2):
            torch.autograd.backward(outputs, [grad / 2 for grad in grads], retain_graph=True)

    expected = plain.step(plain, plain.inputs())
    assert_same(trial.step(trial, trial.inputs(), backward=backward), expected)


def creating_a_graph(entry, backend):
    plain, trial = Trial(entry, backend), Trial(entry, backend)
    expected = plain.step(plain.before_a_curve, plain.inputs())
    backward = partial(torch.autograd.backward, create_graph=True)
    with launching(entry, backend), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Using backward.. with create_graph")
        found = trial.step(trial.before_a_curve, trial.inputs(), backward=backward)
    assert_same(found, expected)
