"""What the gated norm saves, which gradients it computes, and what it refuses."""

from functools import partial

import pytest
import torch

from pytriton_ops import gated_rms_norm
from tests.norm.gated.running import FORMS, leaves_of, reference
from tests.support.accuracy import assert_accurate
from tests.support.device import record


def test_only_the_inputs_and_rstd_are_saved(backend):
    form = FORMS["gate last"]
    leaves, saved = leaves_of(*form.inputs(9)[:3]), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        gated_rms_norm(*leaves, backend=backend, **form.options)
    *inputs, rstd = saved
    assert [tensor.data_ptr() for tensor in inputs] == [leaf.data_ptr() for leaf in leaves]
    assert rstd.shape == (9, form.groups)


@pytest.mark.parametrize(("form", "name"), [("gate first", "dgate"), ("gate last", "dx")])
def test_one_gradient_alone(any_backend, form, name):
    inputs, options = FORMS[form].inputs(9), FORMS[form].options
    leaves = leaves_of(*inputs[:3])
    y = gated_rms_norm(*leaves, backend=any_backend, **options)
    (found,) = torch.autograd.grad(y, leaves[name == "dgate"], inputs[3])
    assert_accurate(found, reference(*inputs, **options)[name])


@pytest.mark.parametrize("gate_first", [False, True])
@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
def test_first_and_second_derivatives_match_finite_differences(gate_first, activation):
    torch.manual_seed(0)
    leaves = leaves_of(*(torch.randn(shape).double() for shape in ((2, 6), (2, 6), (6,))))
    norm = partial(gated_rms_norm, activation=activation, gate_first=gate_first, group_size=3)
    assert torch.autograd.gradcheck(norm, leaves) and torch.autograd.gradgradcheck(norm, leaves)


@pytest.mark.parametrize("place", ["x", "gate", "weight"])
@pytest.mark.filterwarnings("ignore:pytriton_ops uses its 'torch' backend")
def test_one_input_in_float64_takes_plain_operators(place):
    *inputs, dy = FORMS["gate last"].inputs(9)
    options = FORMS["gate last"].options
    named = zip(("x", "gate", "weight"), inputs, strict=True)
    leaves = leaves_of(*[each.double() if name == place else each for name, each in named])
    with pytest.raises(ValueError, match="but not float64"):
        gated_rms_norm(*leaves, backend="cuda", **options)
    y = gated_rms_norm(*leaves, out_dtype=dy.dtype, **options)
    expected = reference(*inputs, dy, **options)
    assert_accurate(y, expected["y"])
    assert_accurate(torch.autograd.grad(y, leaves[1], dy)[0].to(dy.dtype), expected["dgate"])


def test_jagged_inputs():
    values, gates = torch.randn(2, 5, 8, generator=torch.Generator().manual_seed(0))
    offsets = torch.tensor([0, 2, 5])
    x, gate = (torch.nested.nested_tensor_from_jagged(each, offsets) for each in (values, gates))
    expected = gated_rms_norm(values, gates, group_size=4)
    assert torch.equal(gated_rms_norm(x, gate, group_size=4).values(), expected)
    with pytest.raises(ValueError, match="gate is no jagged tensor"):
        gated_rms_norm(x, gates)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"gate": 1.0}, TypeError, "gate is of type float; expected a tensor"),
        ({"gate": lambda x: x[:1]}, ValueError, r"gate has shape \(1, 8\); expected \(2, 8\)"),
        ({"gate": lambda x: x.cpu()}, ValueError, "gate is on cpu; expected cuda"),
        ({"gate": lambda x: x.long()}, TypeError, "gate has dtype torch.int64"),
        ({"activation": "gelu"}, ValueError, "activation is 'gelu'; expected 'silu' or 'sigmoid'"),
        ({"activation": "gelu", "gate": None}, ValueError, "activation is 'gelu'"),
        ({"gate_first": "yes"}, TypeError, "gate_first is 'yes'; expected True or False"),
        (
            {"group_size": 3},
            ValueError,
            "group_size is 3; expected a divisor of the hidden size, 8",
        ),
        ({"group_size": 0}, ValueError, "group_size is 0; expected at least 1"),
        ({"group_size": 2.0}, TypeError, "group_size is of type float; expected an int"),
        ({"group_size": True}, TypeError, "group_size is of type bool; expected an int"),
        ({"rounding": "twice"}, ValueError, "rounding is 'twice'; expected 'once' or"),
        ({"eps": -1.0}, ValueError, "eps is -1.0"),
    ],
)
def test_bad_input_is_refused_before_any_launch(changes, error, message):
    x = torch.ones(2, 8, device="cuda")
    arguments = {"gate": x} | {k: v(x) if callable(v) else v for k, v in changes.items()}
    with record() as seen, pytest.raises(error, match=message):
        gated_rms_norm(x, **arguments)
    assert seen.kernel_names == []
