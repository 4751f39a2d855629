"""What the kernels have no rule for. The automatic backend serves, and a named one refuses."""

import warnings

import pytest
import torch
from torch.autograd import forward_ad

from tests.support.accuracy import FP32_NOISE
from tests.system.composition.trial import Trial, assert_same, incoming_gradients, unwrapped

STEP = 2.0**-9  # of the finite differences


def falling_back(check):
    def check_both(entry, backend):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "pytriton_ops")
            check(entry, "torch" if backend == "torch" else None)
        if entry.has_kernels and backend != "torch":
            with pytest.raises(RuntimeError, match=f"backend.*{backend}|{backend}.*backend"):
                check(entry, backend)

    return check_both


def first_gradient(trial, inputs, create_graph):
    outputs = [each for each in trial.before_a_curve(*inputs) if each.requires_grad]
    grads = incoming_gradients(outputs)
    return torch.autograd.grad(outputs, inputs[0], grads, create_graph=create_graph)[0]


def second_derivative(entry, backend):
    """Against differences of the kernels' own gradient, of fourth order since that is in fp32."""
    trial = Trial(entry, backend)
    inputs = trial.inputs()
    # The same for a whole row, plus its own values, so that no top-k choice changes on the way.
    direction = inputs[0].detach() + 0.5
    (found,) = torch.autograd.grad(first_gradient(trial, inputs, True), inputs[0], direction)

    def difference(distance):
        ends = []
        for sign in 1, -1:
            plain = Trial(entry, None)
            first, *others = plain.inputs()
            ends.append(
                first_gradient(plain, [first + sign * distance * direction, *others], False)
            )
        return (unwrapped(ends[0]) - unwrapped(ends[1])) / (2 * distance)

    expected = (4 * difference(STEP) - difference(2 * STEP)) / 3
    assert_same({"product": unwrapped(found)}, {"product": expected}, noise=FP32_NOISE / STEP * 8)


def of_first_input(trial):
    """The trial as a function of its first input, that input, and eager's gradient for it."""
    first, *others = (each.detach() for each in trial.inputs())
    plain = Trial(trial.entry, None)
    inputs = plain.inputs()
    outputs = plain(*inputs)
    places = [place for place, each in enumerate(outputs) if each.requires_grad]
    grads = incoming_gradients([outputs[place] for place in places])

    def weighted(outputs):
        return sum((outputs[place] * grad).sum() for place, grad in zip(places, grads, strict=True))

    return (
        lambda x: weighted(trial(x, *others)),
        first,
        *torch.autograd.grad(weighted(outputs), inputs[0]),
    )


def func_gradient(transform, entry, backend):
    function, x, expected = of_first_input(Trial(entry, backend))
    assert_same({"gradient": unwrapped(transform(function)(x))}, {"gradient": unwrapped(expected)})


def forward_mode(entry, backend):
    function, x, gradient = of_first_input(Trial(entry, backend))
    with forward_ad.dual_level():  # along the gradient, where nothing cancels
        found = forward_ad.unpack_dual(function(forward_ad.make_dual(x, gradient))).tangent
    assert_same({"slope": unwrapped(found)}, {"slope": unwrapped(gradient.square().sum())})


def vectorised(entry, backend):
    plain, trial = Trial(entry, None), Trial(entry, backend)
    samples = [[each.detach() for each in trial.inputs(seed)] for seed in range(2)]
    found = torch.func.vmap(trial)(*map(torch.stack, zip(*samples, strict=True)))
    expected = map(torch.stack, zip(*(plain(*sample) for sample in samples), strict=True))
    assert_same(*(dict(enumerate(map(unwrapped, each))) for each in (found, expected)))


def functionalised(entry, backend):
    plain, trial = Trial(entry, None), Trial(entry, backend)
    inputs = [each.detach() for each in trial.inputs()]
    results = torch.func.functionalize(trial)(*inputs), plain(*inputs)
    assert_same(*(dict(enumerate(map(unwrapped, each))) for each in results))
