"""Other kinds of tensor, in the place of each argument and each incoming gradient in turn."""

import pytest
import torch
from torch import Tensor
from torch.testing._internal.two_tensor import TwoTensor

from tests.system.composition.trial import Trial, assert_same, incoming_gradients, launching, naming


class Tagged(Tensor):
    """A subclass with no more than torch's default `__torch_function__`."""


def as_tagged(tensor):
    return tensor.as_subclass(Tagged)


def with_negative_bit(tensor):
    return tensor if tensor.dtype == torch.bool else torch._neg_view(-tensor)


def two_tensor(tensor):
    return TwoTensor(tensor, tensor.clone())


def tensor_state(trial):
    return [name for name, _ in trial.named_buffers()]


def in_every_place(wrap, entry, backend, also_state=False):
    plain = Trial(entry, backend)
    expected = plain.step(plain, plain.inputs())
    gradients = [f"incoming gradient {place}" for place in range(2 if entry.trained else 0)]
    for target in [*entry.inputs, *tensor_state(plain), *gradients]:
        trial = Trial(entry, backend)
        inputs = [
            wrap(x.detach()).requires_grad_(x.requires_grad) if name == target else x
            for name, x in zip(entry.inputs, trial.inputs(), strict=True)
        ]
        for name in tensor_state(trial):
            if also_state or name == target:
                setattr(trial, name, wrap(getattr(trial, name)))

        def backward(outputs, grads, target=target):
            named = ((f"incoming gradient {place}", grad) for place, grad in enumerate(grads))
            torch.autograd.backward(outputs, [wrap(g) if n == target else g for n, g in named])

        if target in tensor_state(trial) and getattr(trial, target).is_neg():
            with pytest.raises(ValueError, match="negative bit"):
                trial.step(trial, inputs)
            continue
        with naming(target), launching(entry, backend):
            assert_same(trial.step(trial, inputs, backward=backward), expected)


def zero_gradients(entry, backend):
    def run_with(make_zeros):
        def backward(outputs, grads):
            torch.autograd.backward(outputs, [make_zeros(grads[0]), *grads[1:]])

        trial = Trial(entry, backend)
        inputs = trial.inputs()
        for each in inputs:  # or a ZeroTensor that passes straight through would become `grad`
            each.grad = torch.zeros_like(each) if each.requires_grad else None
        return trial.step(trial, inputs, backward=backward)

    assert_same(
        run_with(lambda grad: torch._efficientzerotensor(grad.shape, device=grad.device)),
        run_with(torch.zeros_like),
    )


def free(tensor):
    tensor.untyped_storage().resize_(0)


def freed_storage(entry, backend):
    for place, name in enumerate([*entry.inputs, *tensor_state(Trial(entry, backend))]):
        trial = Trial(entry, backend)
        inputs = trial.inputs()
        free([*inputs, *trial.buffers()][place])
        with naming(name), pytest.raises((ValueError, RuntimeError), match="freed"):
            outputs = [each for each in trial(*inputs) if each.requires_grad]
            torch.autograd.backward(outputs, incoming_gradients(outputs))


def storage_freed_after_the_forward(entry, backend):
    """An argument that the backward does not read may go. Otherwise it must say so."""
    plain = Trial(entry, backend)
    expected = plain.step(plain, plain.inputs())
    for place, name in [*enumerate(entry.inputs), (-1, "the incoming gradient")]:
        trial = Trial(entry, backend)
        inputs = trial.inputs()

        def backward(outputs, grads, inputs=inputs, place=place):
            free([*inputs, grads[0]][place])
            torch.autograd.backward(outputs, grads)

        with naming(name):
            try:
                assert_same(trial.step(trial, inputs, backward=backward), expected)
            except (ValueError, RuntimeError) as error:
                assert "freed" in str(error)
