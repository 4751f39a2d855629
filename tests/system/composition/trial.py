"""Training steps of one entry, and what can be seen of them afterwards."""

import contextlib

import torch
from torch import Tensor, nn

import pytriton_ops as ops
from tests.support.accuracy import FP32_NOISE, wide
from tests.support.device import record


class Trial(nn.Module):
    """The entry as a module of its input tensors, with fresh state."""

    def __init__(self, entry, backend):
        super().__init__()
        self.entry, self.backend = entry, backend
        for name, make in entry.state.items():
            state = make()
            (self.register_buffer if isinstance(state, Tensor) else self.__setattr__)(name, state)
        for norm in self.children():
            norm.backend = backend

    def forward(self, *tensors):
        return self.with_number(self.entry.number, *tensors)

    def with_number(self, number, *tensors):
        arguments = dict(zip(self.entry.inputs, tensors, strict=True))
        state = {name: getattr(self, name) for name in self.entry.state}
        results = self.entry.call(backend=self.backend, number=number, **arguments, **state)
        results = (results,) if isinstance(results, Tensor) else results
        return tuple(each for each in results if each is not None)

    def between_operators(self, first, *others):
        """As in a model, where a compiler or a checkpoint has something on either side."""
        results = self(first * 2 if first.is_floating_point() else first, *others)
        return tuple(each * 2 if each.is_floating_point() else each for each in results)

    def before_a_curve(self, *tensors):
        """So that the incoming gradients depend on the inputs."""
        results = self.between_operators(*tensors)
        return tuple(each + (each / 8).sin() if each.requires_grad else each for each in results)

    def inputs(self, seed=0):
        tensors = self.entry.draw(seed)
        return [
            tensors[name].detach().cuda().requires_grad_(name in self.entry.trained)
            for name in self.entry.inputs
        ]

    def step(self, function, inputs, seed=0, backward=torch.autograd.backward):
        outputs = function(*inputs)
        seen = {f"output {place}": unwrapped(each) for place, each in enumerate(outputs)}
        self.update_scales(seed)
        if trained := [each for each in outputs if each.requires_grad]:
            backward(trained, incoming_gradients(trained, seed))
        return seen | self.gradients(inputs) | self.state()

    def update_scales(self, seed):
        """A trainer may do so between a forward and its backward."""
        for name in self.entry.state:
            if isinstance(scale := getattr(self, name), ops.LossScale):
                scale.update(seed + 2.0)

    def gradients(self, inputs):
        named = zip(self.entry.inputs, inputs, strict=True)
        return {
            f"gradient of {name}": unwrapped(torch.zeros_like(x) if x.grad is None else x.grad)
            for name, x in named
            if name in self.entry.trained
        }

    def state(self):
        ops.finish_exact_weight_grads(self)
        seen = {name: unwrapped(_tensor_of(getattr(self, name))) for name in self.entry.state}
        self.zero_grad()
        return seen

    def reset(self):
        """Undoes what tracing or warming up has added."""
        self.state()
        for name in self.entry.state:
            if isinstance(state := getattr(self, name), Tensor):
                state.zero_()
            elif isinstance(state, ops.ExactSum):
                state.reset()


def _tensor_of(state):
    if isinstance(state, nn.Module):
        return torch.zeros_like(state.weight) if state.weight.grad is None else state.weight.grad
    if isinstance(state, ops.ExactSum):
        return state.value()
    return state.value if isinstance(state, ops.LossScale) else state


def incoming_gradients(outputs, seed=0):
    generator = torch.Generator().manual_seed(100 + seed)
    return [
        (torch.rand(each.shape, generator=generator) + 0.5).to(each.device, each.dtype)
        for each in outputs
    ]


def unwrapped(tensor):
    """A plain float64 copy on the CPU. Both halves of a TwoTensor must agree."""
    tensor = tensor.detach()
    if hasattr(tensor, "b"):
        assert torch.equal(tensor.a, tensor.b)
        tensor = tensor.a
    tensor = tensor.trigger_wait() if hasattr(tensor, "trigger_wait") else tensor
    return wide(tensor.as_subclass(Tensor).clone())


def assert_same(found, expected, noise=4 * FP32_NOISE):
    """To within fp32 noise of each tensor's largest element, which zeros are far outside."""
    assert found.keys() == expected.keys()
    assert any(each.any() for each in expected.values()), "zeros would pass"
    for name, value in expected.items():
        assert found[name].shape == value.shape, f"{name} has shape {found[name].shape}"
        error, size = (found[name] - value).abs().max(), value.abs().max()
        assert error <= noise * size, f"{name} is off by {error:.3g}, in values up to {size:.3g}"


@contextlib.contextmanager
def launching(entry, backend):
    with record() as seen:
        yield
    ours = [name for name in seen.kernel_names if not name.startswith("triton_")]  # not Inductor's
    assert bool(ours) == (entry.has_kernels and backend != "torch"), f"launched {ours}"


@contextlib.contextmanager
def naming(what):
    try:
        yield
    except Exception as error:
        raise AssertionError(f"with {what}: {error}") from error
