import gc
import itertools
import math
import weakref
from collections import OrderedDict, namedtuple

import pytest
import torch
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

from pytriton_ops import LossScale, attach_loss, keep_in_graph, router_losses
from tests.losses.reference import A, B, assert_close, tokens

Pair = namedtuple("Pair", ["first", "second"])


def leaf(*values):
    return torch.tensor(values, device="cuda", requires_grad=True)


@pytest.fixture(params=["eager", "compiled"])
def maybe_compile(request):
    torch.compiler.reset()
    if request.param == "eager":
        return lambda function: function
    return lambda function: torch.compile(function, fullgraph=True, backend="aot_eager")


def test_the_output_keeps_its_structure_and_memory_but_holds_no_view():
    x, ids = leaf(1.0, 2.0), torch.arange(4, device="cuda")
    output = OrderedDict(none=None, text=[(x * 2)[1:], ids[1:]], pair=Pair({"x": x}, "label"))
    attached = attach_loss(output, x.sum())
    (before, structure), (after, new_structure) = map(pytree.tree_flatten, (output, attached))
    assert new_structure == structure
    for old, new in zip(before, after, strict=True):
        if isinstance(old, torch.Tensor):
            assert new.data_ptr() == old.data_ptr() and torch.equal(new, old)
            assert new._base is None and new.requires_grad == old.requires_grad
        else:
            assert new is old


def test_a_pipeline_may_free_the_output_before_its_backward(maybe_compile):
    x, w = leaf(1.0, 2.0), leaf(3.0)
    output = maybe_compile(lambda: attach_loss((x * 2).view(2, 1), w.square().sum(), 0.5))()
    assert output._base is None
    output.data = torch.empty(1, device="cuda")
    # As Megatron does, to get round the check of the gradient's shape.
    grad = torch.ones(2, 1, device="cuda")
    torch.autograd.Variable._execution_engine.run_backward(
        (output,), (grad,), False, False, (), allow_unreachable=True, accumulate_grad=True
    )
    assert (x.grad.tolist(), w.grad.tolist()) == ([2, 2], [3])


def two_towers(x, y, w):
    """The loss hangs off the second tower, as a router's does off its own module."""
    hidden = y.square()
    loss = (hidden * w).sum()
    return attach_loss({"none": None, "x": x.square(), "y": hidden.square()}, loss, 10.0)


USES = [list(keys) for size in (1, 2) for keys in itertools.permutations("xy", size)]


@pytest.mark.parametrize("separately", [False, True])
@pytest.mark.parametrize("keys", USES, ids="".join)
def test_the_scale_is_sent_once_whichever_outputs_are_used(keys, separately):
    x, y, w = leaf(3.0), leaf(2.0), leaf(5.0)
    output = two_towers(x, y, w)
    for group in [[key] for key in keys] if separately else [keys]:
        sum(output[key] for key in group).backward()
    assert w.grad.item() == 10 * 4
    assert y.grad.item() == 10 * 5 * 4 + 32 * ("y" in keys)
    assert x.grad.item() == 6 if "x" in keys else x.grad is None


@pytest.mark.parametrize("keys", USES, ids="".join)
def test_a_loss_with_a_graph_of_its_own_and_separate_backward_calls(keys):
    x, w = leaf(3.0), leaf(5.0)
    output = attach_loss({"x": x.square(), "y": x.pow(3)}, w.square().sum())
    for key in keys:
        output[key].backward()
    assert w.grad.item() == 10


def test_one_backward_call_visits_each_parameter_once():
    x, y, w = leaf(3.0), leaf(2.0), leaf(5.0)
    visits = []
    for parameter in x, y, w:  # DDP refuses a second visit
        parameter.register_post_accumulate_grad_hook(visits.append)
    output = two_towers(x, y, w)
    (output["x"] + output["y"]).backward()
    assert len(visits) == 3


def test_backward_calls_on_a_retained_graph_send_it_once(maybe_compile):
    x, y, w = leaf(3.0), leaf(2.0), leaf(5.0)
    # A compiled graph may not be retained if its backward reuses the saved buffers.
    with torch._functorch.config.patch(donated_buffer=False):
        function = maybe_compile(two_towers)
        for forwards in 1, 2:
            output = function(x, y, w)
            output["x"].backward(retain_graph=True)
            output["y"].backward()
            assert w.grad.item() == forwards * 10 * 4


def test_autograd_grad_works_or_says_why_not():
    x, y, w = leaf(3.0), leaf(2.0), leaf(5.0)
    assert torch.autograd.grad(two_towers(x, y, w)["y"], w)[0].item() == 40
    with pytest.raises(RuntimeError, match="shares no graph"):
        torch.autograd.grad(two_towers(x, y, w)["x"], x)
    assert w.grad is None


@pytest.mark.parametrize("probed", ["another weight", "the router"])
def test_a_probe_includes_the_loss_and_does_not_use_it_up(maybe_compile, probed):
    x, w = leaf(3.0), leaf(5.0)
    with torch._functorch.config.patch(donated_buffer=False):
        loss = maybe_compile(lambda: attach_loss(x.square(), w.square(), 2.0))().sum()
        target, expected = (x, 6) if probed == "another weight" else (w, 20)
        for _ in range(2):
            assert torch.autograd.grad(loss, target, retain_graph=True)[0].item() == expected
        loss.backward(retain_graph=True)
        assert torch.autograd.grad(loss, target)[0].item() == expected
    assert (x.grad.item(), w.grad.item()) == (6, 20)


def test_a_probe_through_two_outputs_includes_the_loss_once():
    x, w = leaf(3.0), leaf(5.0)
    first, second = attach_loss((x.square(), x.pow(3)), w, 2.0)
    assert torch.autograd.grad(first + second, w)[0].item() == 2


def test_a_probe_does_not_use_up_a_kept_parameters_zeros(maybe_compile):
    x, unused = leaf(3.0), leaf(math.inf)
    output = maybe_compile(lambda: keep_in_graph(x * 2, unused))()
    torch.autograd.grad(output, x, retain_graph=True)
    output.backward()
    assert unused.grad.item() == 0


@pytest.mark.filterwarnings("ignore:Using backward")  # torch's own, which it gives once a process
def test_differentiating_a_gradient_does_not_send_the_scale_again():
    x = leaf(3.0)
    (grad,) = torch.autograd.grad(attach_loss(x * 1, x.pow(3)).square(), x, create_graph=True)
    assert grad.item() == 6 + 27
    with pytest.raises(RuntimeError, match="attach_loss has no second derivative"):
        grad.backward()

    attach_loss(x * 1, x.pow(3)).square().backward(create_graph=True)
    assert torch.autograd.grad(x.grad, x)[0].item() == 2 + 18


def test_the_same_loss_attached_twice_is_sent_twice(maybe_compile):
    x = leaf(3.0)

    def twice(hidden, loss):
        return attach_loss(hidden, loss) + attach_loss(hidden, loss)

    maybe_compile(twice)(x * 2, x.square()).backward()
    assert x.grad.item() == 2 * (2 + 6)


def test_an_output_that_is_dropped_frees_its_graph_without_the_collector():
    gc.disable()
    try:
        x, y, w = leaf(3.0), leaf(2.0), leaf(5.0)
        alive = weakref.ref(w)
        output = two_towers(x, y, w)
        del output, w
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("kind", ["tensor", "LossScale"])
def test_the_scale_is_read_at_backward_time(maybe_compile, kind):
    x, w, holder = leaf(1.0), leaf(1.0, 1.0), LossScale("moe", "cuda")
    scale = holder if kind == "LossScale" else holder.value
    output = maybe_compile(lambda: attach_loss(x * 2, w, scale))()
    holder.update(7.0)
    output.backward()
    holder.update(9.0)  # the gradient must not be the scale's own memory
    assert w.grad.tolist() == [7, 7]


def test_a_frozen_output_still_carries_the_loss(maybe_compile):
    x, w = torch.ones(1, device="cuda"), leaf(3.0)
    maybe_compile(lambda: attach_loss(x * 2, w.bfloat16().square(), 2.0))().backward()
    assert w.grad.item() == 12


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_checkpointing(reentrant):
    x = leaf(3.0)
    checkpoint(
        lambda x: attach_loss(x * 2, x.square(), 10.0), x, use_reentrant=reentrant
    ).backward()
    assert x.grad.item() == 2 + 10 * 6


@pytest.mark.parametrize("output", [None, {}, (), {"ids": torch.arange(2), "mask": None}], ids=str)
def test_an_output_that_cannot_carry_a_gradient_is_refused(output):
    with pytest.raises(ValueError, match="nothing in output can carry a gradient"):
        attach_loss(output, leaf(1.0))
    with pytest.raises(ValueError, match="nothing in output can carry a gradient"):
        keep_in_graph(output, leaf(1.0))


def test_a_loss_scale_that_changes_between_steps(any_backend):
    scale = LossScale("moe", "cuda")
    address = scale.value.data_ptr()
    for grad_scale, expected in (1024, 12), (torch.tensor([512.0], device="cuda"), 6):
        for _ in range(4):
            logits = tokens(A, A, A, B)
            aux = router_losses(logits, 1, aux_coeff=1, backend=any_backend).aux
            output = attach_loss(logits * 0, aux, scale)
            scale.update(grad_scale, num_microbatches=4)
            output.sum().backward()
            assert_close(logits.grad, [[expected, -expected]] * 4)
    assert scale.value.data_ptr() == address


@pytest.mark.parametrize(
    ("kind", "per_token", "expected"),
    [("moe", False, 32), ("mtp", False, 16), ("moe", True, 64), ("mtp", True, 64)],
)
def test_scale_formulas(kind, per_token, expected):
    scale = LossScale(kind, "cuda")
    scale.update(64, num_microbatches=4, cp_size=2, per_token=per_token)
    assert scale.value.item() == expected


def test_kept_tensors_get_exact_zeros_though_they_hold_infinity(maybe_compile):
    x, unused, source = leaf(3.0), leaf(math.inf, math.nan), leaf(math.inf)
    frozen = torch.ones(1, device="cuda")

    def stage():
        return keep_in_graph({"ids": frozen.long(), "x": x * 2}, [unused, source + 1, frozen])

    output = maybe_compile(stage)()
    output["x"].backward()
    assert (output["x"].item(), x.grad.item()) == (6, 2)
    assert (unused.grad.tolist(), source.grad.tolist(), frozen.grad) == ([0, 0], [0], None)


def test_keeping_a_parameter_that_is_in_use_changes_nothing():
    layer = torch.nn.Linear(1, 1, device="cuda")
    keep_in_graph(layer(leaf(3.0)), layer.parameters()).backward()
    assert (layer.weight.grad.item(), layer.bias.grad.item()) == (3, 1)


@pytest.mark.parametrize("keys", USES, ids="".join)
def test_any_output_keeps_a_parameter(keys):
    x, unused = leaf(3.0), leaf(math.inf)
    output = keep_in_graph({"x": x.square(), "y": x.pow(3)}, unused)
    for key in keys:
        output[key].backward()
    assert unused.grad.item() == 0
