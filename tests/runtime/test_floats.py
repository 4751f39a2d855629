"""Every operation's floats may change from one compiled step to the next."""

import math

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import pytriton_ops as ops
from pytriton_ops.runtime import launch
from pytriton_ops.runtime.device import describe_device
from pytriton_ops.runtime.operator import forget_prepared_calls
from tests.norm.compiled import assert_waits_before_it_touches_memory, resources
from tests.support.accuracy import assert_same_bits, relative_rms_error
from tests.support.device import record
from tests.support.long import long_except

TOKENS, WIDTH = 12, 16


def every_float(x, labels, value, backend):
    """One result for each float of each operation."""
    on = {"backend": backend}
    targets = ops.mtp_targets(labels[None], None, 3, **on)
    router = {"aux_coeff": value, "z_coeff": value, **on}
    by_sequence = {"sequence_ids": labels % 2, "num_sequences": 2}
    floored = ops.quantized_rms_norm(x / 1000, scaling="current", amax_epsilon=value * 9, **on)
    return {
        "norm": ops.rms_norm(x, None, value, **on),
        "gated": ops.gated_rms_norm(x, x, None, value, **on),
        "FP8 eps": ops.quantized_rms_norm(x, None, value, scaling="current", **on).rstd,
        "FP8 floor": floored.scale_inv * floored.rstd,
        "smoothing": ops.cross_entropy(x, labels, label_smoothing=value, **on),
        "cap": ops.cross_entropy(x, labels, logit_scale=value, softcap=9 * value, **on),
        "z loss": ops.linear_cross_entropy(x, x, labels, z_coeff=value, **on),
        "router": torch.stack(ops.router_losses(x, 2, **router)[:2]),
        "sequences": torch.stack(ops.router_losses(x, 2, **router, **by_sequence)[:2]),
        "balance": ops.fused_moe_aux_loss(
            x.abs(), labels.new_ones(WIDTH), 7, WIDTH, 3, value, **on
        ),
        "MTP": ops.mtp_loss(x.T[:3, None].abs(), targets, value, **on).loss,
    }


def step(function, value, backend):
    x = torch.randn(TOKENS, WIDTH, generator=torch.Generator().manual_seed(0)).cuda()
    results = function(x.requires_grad_(), torch.arange(TOKENS).cuda(), value, backend)
    for name, result in list(results.items()):
        if result.requires_grad:  # compiled, they all do
            (grad,) = torch.autograd.grad(result.sin().sum(), x, retain_graph=True)
            results[f"the gradient of {name}"] = grad
    return results


@pytest.fixture
def reading_floats(monkeypatch):
    """The kernels that are launched with a float on the device."""
    variants, load = set(), launch.load

    def recording(variant, device_index):
        if any(value for name, value in variant.constants if name.endswith("_on_device")):
            variants.add(variant)
        return load(variant, device_index)

    monkeypatch.setattr(launch, "load", recording)
    forget_prepared_calls()
    return variants


@pytest.mark.parametrize("any_backend", long_except(["cuda", "triton", "torch"], "cuda", "triton"))
def test_one_more_graph_gives_the_eager_results_for_every_value(any_backend, reading_floats):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(every_float, fullgraph=True, backend=counter)
    for value in 0.1, 0.2, 0.3, 0.7:
        with record() as seen:
            found = step(compiled, value, any_backend)
        assert ("mtp_backward" in seen.kernel_names) == (any_backend != "torch")
        for name, expected in step(every_float, value, any_backend).items():
            if any_backend == "torch":  # whose arithmetic on a float is in double precision
                assert relative_rms_error(found[name], expected) < 4 * 2.0**-24, name
            else:  # the compiler adds zeros to a gradient, which drops the sign of a -0
                assert_same_bits(found[name] + 0, expected + 0)
    assert counter.frame_count == 2

    x = torch.ones(TOKENS, WIDTH, device="cuda", requires_grad=True)
    results = compiled(x, torch.arange(TOKENS).cuda(), math.inf, any_backend)
    assert [name for name, each in results.items() if not each.isnan().any()] == []

    assert len({each.name for each in reading_floats}) == (0 if any_backend == "torch" else 12)
    for variant in reading_floats:
        binary = launch.compile_variant(variant, describe_device(0).arch)
        assert resources(binary)["STACK"] == 0, variant.name
        if dict(variant.constants)["wait"]:
            assert_waits_before_it_touches_memory(binary)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_an_eager_call_refuses_a_float_that_is_not_finite(bad):
    x, labels = torch.ones(TOKENS, WIDTH), torch.arange(TOKENS)
    targets = ops.mtp_targets(labels[None], None, 1)
    for name, call in {
        "aux_coeff": lambda: ops.router_losses(x, 2, aux_coeff=bad),
        "z_coeff": lambda: ops.router_losses(x, 2, aux_coeff=1.0, z_coeff=bad),
        "coeff": lambda: ops.fused_moe_aux_loss(x, x[0], TOKENS, WIDTH, 2, bad),
        "factor": lambda: ops.mtp_loss(x.T[:1, None], targets, bad),
    }.items():
        with pytest.raises(ValueError, match=f"^{name} is {bad}; expected a finite number$"):
            call()


@pytest.mark.parametrize(
    ("made_as", "message"),
    [
        ({"size": (), "device": "cpu"}, "eps is on cpu; expected cuda:0"),
        ({"size": (2,), "device": "cuda"}, r"eps has shape \(2,\); expected \(\)"),
        ({"size": (), "device": "cuda", "dtype": torch.int64}, "eps has dtype torch.int64"),
    ],
)
def test_an_operator_refuses_a_tensor_that_no_kernel_can_read_a_float_from(made_as, message):
    x, eps = torch.ones(TOKENS, WIDTH, device="cuda"), torch.ones(**made_as)
    with record() as seen, pytest.raises((TypeError, ValueError), match=message):
        torch.ops.pytriton_ops.rms_norm_forward(x, None, None, None, 0.0, eps_tensor=eps)
    assert seen.kernel_names == []
