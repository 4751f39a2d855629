"""A model that ran before replace_rmsnorm runs after it, with the same results."""

import copy
import io
import pickle
from contextlib import contextmanager

import pytest
import torch
from torch import fx, nn
from torch.autograd import forward_ad
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.fx.passes.shape_prop import ShapeProp
from torch.fx.passes.split_module import split_module
from torch.utils.checkpoint import checkpoint

from pytriton_ops import finish_exact_weight_grads, replace_rmsnorm
from pytriton_ops.runtime import backends
from tests.nn.replace.norms import GemmaRMSNorm, LlamaRMSNorm, MambaRMSNormGated
from tests.nn.running import HIDDEN, norm_launches, randomised
from tests.norm.inputs import FP32, normal
from tests.support.accuracy import relative_rms_error
from tests.support.device import record
from tests.support.processes import run_ranks

NORMS = 4


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.torchs = randomised(nn.RMSNorm(HIDDEN, 1e-5))
        self.llamas = randomised(LlamaRMSNorm(HIDDEN))
        self.gemmas = randomised(GemmaRMSNorm(HIDDEN))
        self.mambas = randomised(MambaRMSNormGated(HIDDEN))

    def forward(self, x):
        x = self.torchs(x) + x
        x = self.llamas(hidden_states=x) + x
        return self.mambas(self.gemmas(x), gate=x)


def before_and_after(backend=None, make=Model):
    before = make().cuda()
    after = copy.deepcopy(before)
    assert not replace_rmsnorm(after, backend=backend).left
    return before, after


def rows(seed=0):
    return normal(6, HIDDEN, seed=seed)


def step(model, x=None):
    x = (rows() if x is None else x).detach().requires_grad_()
    y = model(x)
    weights = [weight for _, weight in sorted(model.named_parameters())]
    return y, *torch.autograd.grad(y, [x, *weights], normal(*y.shape, seed=3).to(y.dtype))


def assert_same_results(found, expected):
    """To within fp32 noise through four norms and their derivatives."""
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert relative_rms_error(ours, theirs) < 32 * torch.finfo(FP32).eps


@contextmanager
def warns_once(reason):
    backends._best_on_gpu.cache_clear()
    with pytest.warns(UserWarning, match=reason) as caught:
        yield
    assert sum("pytriton_ops uses" in str(each.message) for each in caught) == 1


def saved_and_loaded(program, save, load):
    file = io.BytesIO()
    save(program, file)
    file.seek(0)
    return load(file)


def scripted(model):
    return saved_and_loaded(torch.jit.script(model), torch.jit.save, torch.jit.load)


def traced(model):
    return saved_and_loaded(torch.jit.trace(model, rows(1)), torch.jit.save, torch.jit.load)


def exported(model, strict=False):
    program = torch.export.export(model, (rows(1),), strict=strict)
    return saved_and_loaded(program, torch.export.save, torch.export.load).module()


def compiled(model):
    torch.compiler.reset()
    return torch.compile(model, fullgraph=True, backend="aot_eager")


# FX.


def split_in_two(model):
    graph = fx.symbolic_trace(model)
    nodes = list(graph.graph.nodes)
    return split_module(graph, model, lambda node: 2 * nodes.index(node) // len(nodes))


FX_TOOLS = {
    "trace": fx.symbolic_trace,
    "pickle": lambda model: pickle.loads(pickle.dumps(fx.symbolic_trace(model))),
    "transform": lambda model: fx.Transformer(fx.symbolic_trace(model)).transform(),
    "split": split_in_two,
}


@pytest.mark.parametrize("tool", FX_TOOLS.values(), ids=FX_TOOLS)
def test_fx_keeps_the_kernels(backend, tool):
    before, after = before_and_after(backend)
    expected, graph = step(tool(before)), tool(after)
    with record() as seen:
        found = step(graph)
    assert norm_launches(seen) == (NORMS, NORMS)
    assert_same_results(found[:2], expected[:2])


def test_fx_shapes_and_a_scripted_graph():
    before, after = before_and_after()
    graph = fx.symbolic_trace(after)
    ShapeProp(graph).propagate(rows())
    assert {node.meta["tensor_meta"].shape for node in graph.graph.nodes} == {rows().shape}
    assert_same_results(step(scripted(graph)), step(before))


def test_fx_runs_each_hook_once_and_those_of_torchs_norm_on_real_tensors():
    models, sums = before_and_after(), []
    for model in models:
        model.llamas.register_forward_hook(lambda _norm, _inputs, y: y + 1)
        model.torchs.register_forward_hook(lambda _norm, _inputs, y: sums.append(y.sum().item()))
    with warns_once("hooks"):
        before, after = map(fx.symbolic_trace, models)
    assert_same_results(step(after), step(before))
    assert len(sums) == 2


def test_fx_of_the_norm_itself():
    before, after = before_and_after(make=lambda: randomised(LlamaRMSNorm(HIDDEN)))
    assert_same_results(step(fx.symbolic_trace(after)), step(before))


# TorchScript, export and compile.


@pytest.mark.parametrize(("tool", "reason"), [(scripted, "TorchScript"), (traced, "jit.trace")])
def test_torchscript_gets_plain_operators_and_the_model_keeps_its_kernels(tool, reason):
    before, after = before_and_after()
    step(after)
    with warns_once(reason):
        program = tool(after)
    assert "pytriton_ops::" not in str(program.inlined_graph)
    assert_same_results(step(program), step(before))
    with record() as seen:
        step(after)
    assert norm_launches(seen) == (NORMS, NORMS)


def test_scripting_refuses_a_named_backend_and_settings_that_it_would_drop():
    with pytest.raises(RuntimeError, match="backend is 'cuda', which cannot run"):
        torch.jit.script(before_and_after("cuda")[1])
    for name, value in (("zero_centered_gamma", True), ("exact_weight_grad", True)):
        _, after = before_and_after()
        setattr(after.llamas, name, value)
        with pytest.raises(RuntimeError, match=f"{name}={value}.* cannot be scripted"):
            torch.jit.script(after)


TRACERS = {
    "jit.trace": traced,
    "export": exported,
    "strict export": lambda model: exported(model, strict=True),
    "compile": compiled,
}


@pytest.mark.parametrize("named", [None, "cuda"])
@pytest.mark.parametrize("tool", TRACERS.values(), ids=TRACERS)
def test_a_tracer_records_the_kernels_of_a_named_backend(tool, named):
    before, after = before_and_after(named)
    program = tool(after)
    with record() as seen:
        found = step(program)
    assert norm_launches(seen) == ((NORMS, NORMS) if named else (0, 0))
    assert_same_results(found, step(before))


def test_the_environment_names_a_backend_for_the_compiler_too(monkeypatch):
    monkeypatch.setenv("PYTRITON_OPS_BACKEND", "cuda")
    with record() as seen:
        step(compiled(before_and_after()[1]))
    assert norm_launches(seen) == (NORMS, NORMS)


def test_the_compiler_is_not_left_a_norm_whose_settings_have_changed():
    before, after = before_and_after()
    before.gemmas.eps = after.gemmas.eps = 0.5
    after.torchs.fuse_wgrad_accumulation = after.llamas.exact_weight_grad = True
    with record() as seen:
        for model in (before, compiled(after.cuda())):  # moving it makes the exact sum
            model(rows()).backward(rows(3))
    finish_exact_weight_grads(after)
    assert norm_launches(seen)[0] == 2  # Gemma's own forward reads that eps
    assert_same_results(*([each.grad for each in model.parameters()] for model in (after, before)))


def test_an_original_that_our_attributes_would_break_never_serves():
    class SquaredEpsRMSNorm(LlamaRMSNorm):
        eps = 0.5

        def forward(self, x):
            y = x.float() * (x.float().square().mean(-1, keepdim=True) + self.eps**2).rsqrt()
            return (y * self.weight).to(x.dtype)

    before, after = before_and_after(make=lambda: SquaredEpsRMSNorm(HIDDEN))
    assert after.eps == 0.25
    assert_same_results(step(compiled(after)), step(before))


# Transforms and higher derivatives.


def loss_of(model):
    return lambda weights, x: (torch.func.functional_call(model, weights, x) * x.cos()).sum()


def per_sample_gradients(model):
    gradient = torch.func.grad(loss_of(model))
    return torch.vmap(gradient, (None, 0))(dict(model.named_parameters()), rows()).values()


def ensemble(model):
    weights = {name: torch.stack([each, 2 * each]) for name, each in model.named_parameters()}
    return [torch.vmap(torch.func.functional_call, (None, 0, None))(model, weights, rows())]


def dual_numbers(model):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(rows(), rows(1))))


def derivatives(order):
    def run(model):
        x = rows().requires_grad_()
        value = model(x)
        for seed in range(1, order + 1):
            (value,) = torch.autograd.grad(value, x, rows(seed), create_graph=True)
        return value, *torch.autograd.grad(value, list(model.parameters()), rows(9))

    return run


TRANSFORMS = {
    "vmap": lambda model: [torch.vmap(model)(rows())],
    "per-sample gradients": per_sample_gradients,
    "ensemble": ensemble,
    "jvp": lambda model: torch.func.jvp(model, (rows(),), (rows(1),)),
    "jacrev": lambda model: [torch.func.jacrev(model)(rows()[0])],
    "hessian": lambda model: [torch.func.hessian(lambda x: model(x)[0])(rows()[0])],
    "functionalize": lambda model: [torch.func.functionalize(model)(rows())],
    "forward AD": dual_numbers,
    "second derivative": derivatives(1),
    "third derivative": derivatives(2),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_a_transform_gets_plain_operators_unless_a_backend_is_named(transform):
    before, after = before_and_after()
    expected = transform(before)
    with warns_once("transforms|second derivative"):
        assert_same_results(transform(after), expected)
    with pytest.raises(RuntimeError, match="backend is 'cuda', which cannot run"):
        transform(before_and_after("cuda")[1])


@pytest.mark.parametrize("named", [None, "torch"])
def test_a_compiled_transform(named):
    before, after = before_and_after(named)
    weights = dict(before.named_parameters())
    found = compiled(torch.func.grad(loss_of(after), 1))(weights, rows())
    assert_same_results([found], [torch.func.grad(loss_of(before), 1)(weights, rows())])


def test_batched_gradients():
    def jacobian(model):
        return torch.autograd.functional.jacobian(lambda x: model(x)[:3], rows()[0], vectorize=True)

    before, after = before_and_after()
    assert_same_results([jacobian(after)], [jacobian(before)])


def test_functional_call_runs_the_kernels_on_the_given_weights(backend):
    def results(model):
        weights = {name: (each * 2).detach().requires_grad_() for name, each in named}
        y = torch.func.functional_call(model, weights, rows())
        return y, *torch.autograd.grad(y, list(weights.values()), rows(3))

    before, after = before_and_after(backend)
    named = list(before.named_parameters())
    with record() as seen:
        assert_same_results(results(after.to("meta")), results(before))
    assert norm_launches(seen) == (NORMS, NORMS)


# Unusual input.


def torchs():
    return randomised(nn.RMSNorm(HIDDEN, 1e-5))


def jagged_step(model, kind):
    values = normal(7, 2, HIDDEN).requires_grad_()
    offsets = torch.tensor([0, 2, 2, 7], device="cuda")
    lengths = torch.tensor([1, 0, 4], device="cuda") if kind == "with holes" else None
    x = torch.nested.nested_tensor_from_jagged(values, offsets, lengths)
    x = x.transpose(1, 2) if kind == "transposed" else x
    y = model(x)
    assert y.shape == x.shape
    dy = normal(*y.values().shape, seed=3)
    return y.values(), *torch.autograd.grad(y.values(), [values, *model.parameters()], dy)


@pytest.mark.parametrize("kind", ["packed", "with holes", "transposed"])
def test_jagged_input_runs_on_the_kernels(backend, kind):
    def dense(x):
        if kind == "packed":
            return before(x)
        # torch's own operators refuse some of these, so it is their values that are compared.
        values = before(x.values())
        ragged = 2 if kind == "transposed" else 1
        return torch.nested.nested_tensor_from_jagged(values, x.offsets(), x.lengths(), ragged)

    before, after = before_and_after(backend, torchs)
    dense.parameters = before.parameters
    with record() as seen:
        assert_same_results(jagged_step(after, kind), jagged_step(dense, kind))
    assert norm_launches(seen) == (1, 1)


@pytest.mark.parametrize("named", [None, "cuda"])
def test_jagged_input_compiled(named):
    before, after = before_and_after(named, torchs)
    with record() as seen:
        assert_same_results(jagged_step(compiled(after), "packed"), jagged_step(before, "packed"))
    assert norm_launches(seen) == ((1, 1) if named else (0, 0))


class PaddingRMSNorm(LlamaRMSNorm):
    """torch has no mean of a nested tensor of the older, strided layout."""

    def forward(self, hidden_states):
        if hidden_states.is_nested:
            return torch.nested.as_nested_tensor([*map(super().forward, hidden_states.unbind())])
        return super().forward(hidden_states)


UNUSUAL = {
    "strided nested": (
        lambda: randomised(PaddingRMSNorm(HIDDEN)),
        lambda norm: norm(torch.nested.nested_tensor([rows(), rows(1)[:2]])).unbind(),
    ),
    "one column": (Model, lambda model: [model.llamas(rows()[:, :1])]),
    "integers": (Model, lambda model: [model.llamas((9 * rows()).long())]),
}


@pytest.mark.parametrize(("make", "run"), UNUSUAL.values(), ids=UNUSUAL)
def test_input_that_only_the_original_takes(make, run):
    before, after = before_and_after(make=make)
    with warns_once("do not take such input"):
        assert_same_results(run(after), run(before))
    with pytest.raises(RuntimeError, match="backend is 'cuda', which cannot run"):
        run(before_and_after("cuda", make)[1])


def test_such_input_in_a_checkpoint():
    def results(model):
        x = rows().requires_grad_()
        y = checkpoint(model.mambas, x, rows(1)[0], use_reentrant=False)
        return y, *torch.autograd.grad(y, [x, model.mambas.weight], rows(3))

    before, after = before_and_after()
    assert_same_results(results(after), results(before))


def test_input_that_neither_takes_gets_our_error():
    with pytest.raises(ValueError, match=r"weight has shape \(128,\); expected the last"):
        before_and_after()[1](rows()[:, :5])


def split_along_the_hidden_axis(_rank, world_size):
    mesh = init_device_mesh("cuda", (world_size,))

    def sharded_step(model, placement, wrap=lambda model: model):
        model = copy.deepcopy(model)
        for norm in model.children():
            norm.weight = nn.Parameter(distribute_tensor(norm.weight.data, mesh, [placement]))
        x = distribute_tensor(rows(), mesh, [Shard(1)]).requires_grad_()
        y = wrap(model)(x).full_tensor()
        weights = [weight for _, weight in sorted(model.named_parameters())]
        gradients = torch.autograd.grad(y, [x, *weights], rows(3))
        return y, *[each.full_tensor() for each in gradients]

    before, after = before_and_after()
    expected = step(before)  # whole, since torch 2.11's own norm has no backward for such shards
    for placement in (Replicate(), Shard(0)):
        with warns_once("shard a normalised dimension"):
            assert_same_results(sharded_step(after, placement), expected)
    # The compiler gets our torch operators for these two, and the others' own code.
    after.torchs.backend = after.mambas.backend = "torch"
    assert_same_results(sharded_step(after, placement, compiled), expected)
    with pytest.raises(RuntimeError, match="backend is 'cuda', which cannot run"):
        sharded_step(before_and_after("cuda")[1], placement)


def test_a_dtensor_split_along_the_hidden_axis():
    run_ranks(split_along_the_hidden_axis, 2)
