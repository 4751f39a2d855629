"""What every integration shares: counting, the check, and putting parts in and out."""

import copy
import inspect
import sys
from functools import partial, wraps
from types import ModuleType

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.testing import CompileCounter
from torch.utils.checkpoint import checkpoint

from pytriton_ops import rms_norm
from pytriton_ops.integrations.part import NO_KERNEL, Part
from pytriton_ops.integrations.patch import Patch, Unsupported, uninstall
from tests.support.processes import run_in_process, run_ranks


def ones(device="cuda"):
    return torch.ones(4, 8, device=device, requires_grad=True)


def norms(scale, generator):
    x = torch.randn(4, 8, generator=generator).cuda().requires_grad_()
    torch.rand(1), torch.rand(1, device="cuda")  # as a stock function might
    ours, stock = rms_norm(x, None, 0.5), scale * torch.nn.functional.rms_norm(x, [8], None, 0.5)
    gradients = tuple(torch.autograd.grad(y, x, x.detach().cos())[0] for y in (ours, stock))
    return {"y": (ours, stock), "the gradient": gradients}


def checked_norm(part, x, scale=1.0):
    return part.run(rms_norm, x) if part.is_trusted(partial(norms, scale)) else x


def test_calls_are_counted_by_what_was_launched():
    part = Part("the norm")
    assert "never ran on our kernels" in str(part)
    for device in ("cuda", "cuda", "cpu"):
        checked_norm(copy.deepcopy(part), ones(device))
    with pytest.warns(UserWarning, match="leaves the norm to the stock code: a bias") as caught:
        part.step_aside("a bias"), part.step_aside("a bias")
    assert len(caught) == 1 and part.fell_back
    assert (part.on_kernels, part.off_kernels) == (2, {NO_KERNEL: 1, "a bias": 2})
    assert part.check == "passed"


@pytest.mark.parametrize(("scale", "found"), [(1.001, "y is off by 0.001"), (None, "TypeError")])
def test_a_part_that_differs_or_raises_steps_aside(scale, found):
    part, x = Part("the norm"), ones()
    with pytest.warns(UserWarning, match=found):
        assert checked_norm(part, x, scale) is x
    assert checked_norm(part, x) is x
    assert found in part.check and part.off_kernels == {"its check failed": 2}


def test_the_check_has_two_off_switches(monkeypatch):
    by_argument, by_variable, x = Part("a", checks_itself=False), Part("b"), ones()
    assert checked_norm(by_argument, x, 2.0) is not x
    monkeypatch.setenv("PYTRITON_OPS_SELF_CHECK", "0")
    assert checked_norm(by_variable, x, 2.0) is not x
    assert by_argument.check == by_variable.check == "not checked: it is switched off"


@pytest.mark.parametrize("way", ["inference", "autocast", "reentrant", "non-reentrant"])
def test_the_callers_modes_and_random_streams_stay_apart_from_the_check(way):
    part = Part("the norm")
    before = torch.get_rng_state(), torch.cuda.get_rng_state()
    if way.endswith("reentrant"):
        y = checkpoint(checked_norm, part, ones(), use_reentrant=way == "reentrant")
        y.sum().backward()
    else:
        with torch.inference_mode() if way == "inference" else torch.autocast("cuda"):
            checked_norm(part, ones())
    assert part.check == "passed"
    assert all(map(torch.equal, before, (torch.get_rng_state(), torch.cuda.get_rng_state())))


def test_a_first_call_in_a_backward_is_checked_later():
    part, x = Part("the norm"), ones()
    x.register_hook(lambda gradient: checked_norm(part, gradient))
    x.sum().backward()
    assert part.check == "not checked: every call so far was in a backward pass"
    checked_norm(part, x)
    assert (part.check, part.on_kernels) == ("passed", 2)


def test_compiling_is_reported_and_counting_costs_it_nothing():
    torch.compiler.reset()
    part, counter = Part("the norm"), CompileCounter()

    def block(x):
        part.step_aside("a bias", warns=False)
        return checked_norm(part, x)

    compiled = torch.compile(block, backend=counter, fullgraph=True)
    compiled(ones())
    assert part.in_graphs == {"compiled"} and part.check.endswith("being traced")
    assert "compiled without: a bias" in str(part)
    block(ones()), compiled(ones())
    assert (counter.frame_count, part.on_kernels) == (1, 1)


def first_called_in_a_capture():
    part, x = Part("the norm"), ones().detach()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        checked_norm(part, x)
    return part.in_graphs, part.on_kernels, part.check


def test_a_capture_is_reported_and_holds_no_check():
    found = run_in_process(first_called_in_a_capture, caching_allocator=True)
    assert found == ({"captured"}, 0, "not checked: every call so far was being captured")


def failing_on_rank_1(rank, _world_size):
    part = Part("the norm")
    with pytest.warns(UserWarning):
        return part.is_trusted(partial(norms, 1.0 + rank), [None, dist.group.WORLD]), part.check


def test_the_ranks_of_a_group_agree():
    assert run_ranks(failing_on_rank_1, 2) == [
        (False, "failed: another rank's failed"),
        (False, "failed: y is off by 0.5 of its size"),
    ]


@pytest.fixture
def library(monkeypatch):
    """It defines a function, which its user imports by name."""

    def loss(x, scale=1):
        return x * scale

    home, user = ModuleType("home"), ModuleType("user")
    for module in home, user:
        module.loss = loss
        monkeypatch.setitem(sys.modules, module.__name__, module)
    yield home, user
    uninstall("home")


def adding(amount):
    def add_parts(patch):
        with patch.part("the loss") as part:
            patch.replace(part, sys.modules["home"], "loss", lambda stock, x: stock(x) + amount)

    return Patch(add_parts, "home")


def test_a_function_is_replaced_everywhere_and_keeps_its_signature(library):
    stock = library[0].loss
    with adding(10).apply():
        kept = library[1].loss
        assert [module.loss(1) for module in library] == [11, 11]
        assert inspect.signature(kept) == inspect.signature(stock)
        with pytest.raises(RuntimeError, match="home is already patched; expected undo"):
            adding(20).apply()
    assert [module.loss for module in library] == [stock, stock] and kept(1) == 1


def test_a_scripts_patch_takes_over_from_the_installed_one_and_returns_to_it(library):
    home, _ = library
    adding(10).install()
    adding(20).install()
    assert home.loss(1) == 21
    with adding(30).apply():
        assert home.loss(1) == 31
        installed = adding(40).install()
        assert home.loss(1) == 31
    assert home.loss(1) == 41
    installed.undo()
    assert home.loss(1) == 1


def test_a_part_that_cannot_go_in_stops_no_other(library):
    home, _ = library

    def add_parts(patch):
        with patch.part("the first") as part:
            patch.replace(part, home, "loss", lambda stock, x: 0)
            raise Unsupported("this release has no scale")
        with patch.part("the second") as part:
            patch.replace(part, home, "absent", lambda stock: 0)
        with patch.part("the third") as part:
            patch.replace(part, home, "loss", lambda stock, x: stock(x) + 1)

    with pytest.warns(UserWarning), Patch(add_parts, "home").apply() as patched:
        assert home.loss(1) == 2
    assert "the first: left to the stock code, since this release has no scale" in repr(patched)
    assert "AttributeError" in patched.report.parts["the second"].why_absent


def test_a_displaced_part_says_so_and_a_wrapped_one_does_not(library):
    home, _ = library
    with adding(10).apply() as patched:
        part = patched.report.parts["the loss"]
        home.loss = wraps(ours := home.loss)(lambda x: ours(x))
        assert part.displaced_by is None
        home.loss = ones
        assert f"displaced by {__name__}.ones" in repr(patched.report)
    assert home.loss is ones
