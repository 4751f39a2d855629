"""A program that a tracer recorded from the forward alone still trains on the attached loss."""

import io

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.pipelining import SplitPoint, pipeline
from torch.fx.experimental.proxy_tensor import make_fx

from pytriton_ops import attach_loss, keep_in_graph


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.third, self.router = (nn.Linear(4, 4) for _ in range(4))
        self.unused = nn.Parameter(torch.full((2,), torch.inf))

    def forward(self, x):
        hidden = self.first(x)
        hidden = attach_loss(hidden, self.router(hidden).square().mean(), 0.5)
        return self.third(keep_in_graph(self.second(hidden), self.unused))


def stored_and_opened(program):
    torch.export.save(program, file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue()))


def in_two_stages(model, x):
    pipe = pipeline(model, (x,), split_spec={"third": SplitPoint.BEGINNING})
    return nn.Sequential(pipe.get_stage_module(0), pipe.get_stage_module(1))


TRACERS = {
    "export": lambda model, x: torch.export.export(model, (x,), strict=False).module(),
    "strict export": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
    "stored": lambda model, x: stored_and_opened(torch.export.export(model, (x,))).module(),
    "decomposed": lambda model, x: torch.export.export(model, (x,)).run_decompositions().module(),
    "export, then compile": lambda model, x: torch.compile(
        torch.export.export(model, (x,)).module(), backend="aot_eager", fullgraph=True
    ),
    "pipeline": in_two_stages,
}


def gradients(model, x):
    x = x.clone().requires_grad_()
    model(x).square().sum().backward()
    by_name = {".".join(name.split(".")[-2:]): p.grad for name, p in model.named_parameters()}
    return {"x": x.grad} | {n: g for n, g in by_name.items() if "unused" not in n}, [
        grad for name, grad in by_name.items() if "unused" in name
    ]


@pytest.mark.parametrize("tracer", TRACERS)
def test_the_gradients_are_eagers(tracer):
    x = torch.randn(3, 4, generator=torch.Generator().manual_seed(1))
    found, unused = gradients(TRACERS[tracer](Model(), x), x)
    expected, _ = gradients(Model(), x)
    assert all(grad.any() for grad in expected.values())
    torch.testing.assert_close(found, expected)
    assert [grad.tolist() for grad in unused] == [[0, 0]]


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_which_outputs_need_a_gradient_is_decided_when_the_program_runs(pre_dispatch):
    def layer(x, mask, w):
        return attach_loss((x * 2, mask * 2), w.square(), 3.0)

    program = make_fx(layer, pre_dispatch=pre_dispatch)(*torch.ones(3, 1).unbind())
    x, w = (torch.ones(1, requires_grad=True) for _ in range(2))
    hidden, mask = program(x, torch.ones(1), w)
    hidden.backward()
    assert (x.grad.item(), w.grad.item(), mask.requires_grad) == (2, 6, False)


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_a_float_scale_that_changes_on_every_step(compiler):
    torch.compiler.reset()
    counter = CompileCounterWithBackend(compiler)
    layer = torch.compile(lambda x, w, s: attach_loss(x * 2, w, s), backend=counter, fullgraph=True)
    for step in range(12):
        x, w = (torch.ones(1, device="cuda", requires_grad=True) for _ in range(2))
        layer(x, w, step + 0.5).backward()
        assert w.grad.item() == step + 0.5
    assert counter.frame_count <= 2


def test_a_compiled_result_is_no_view_even_of_an_input():
    x, w = (torch.ones(2, device="cuda", requires_grad=True) for _ in range(2))
    assert torch.compile(attach_loss, fullgraph=True)(x, w)._base is None


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize("grad_is_enabled", [False, True], ids=["no_grad", "frozen"])
@pytest.mark.parametrize("attach", [attach_loss, keep_in_graph])
def test_compiled_with_no_gradient_wanted_the_outputs_pass_through(attach, grad_is_enabled, count):
    torch.compiler.reset()
    outputs = list(torch.arange(2.0 * count).chunk(count))
    other = torch.ones((), requires_grad=not grad_is_enabled)
    with torch.set_grad_enabled(grad_is_enabled):
        found = torch.compile(attach, backend="eager", fullgraph=True)(outputs, other)
    torch.testing.assert_close(found, outputs)
