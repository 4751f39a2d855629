"""torch's own operators on the simulated device."""

import copy

import pytest
import torch
import torch.nn.functional as F

import gpusim
from tests.gpusim.kernels import floats
from tests.support import device

pytestmark = pytest.mark.simulator


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x % 3,
        lambda x: (x.int() * 2.5, 1 / x, 2**x, x.long() // 2, x.int() & 1),
        lambda x: x.T.sin(),
        lambda x: x.ldexp(x.int()),
        lambda x: x[1:, ::2].mul_(2),
        lambda x: torch.add(x, 1, out=x.new_empty(0)),
        lambda x: x.sort(descending=True),
        lambda x: (x[x > 5], x[[0, 2]], x.unique(), x.nonzero()),
        lambda x: x.index_put_((x > 5,), torch.tensor(0.0)),
        lambda x: (torch.cat([x, x]), torch.eye(3, device=x.device), x.cumsum(0), x.tril()),
        lambda x: torch._foreach_add([x, x[0]], 1),
        lambda x: F.scaled_dot_product_attention(*[x[None, None] / 8] * 3, is_causal=True),
        lambda x: F.conv1d(x[None], x[None, :, :2]),
        lambda x: x.half().softmax(1, dtype=torch.float32),
        lambda x: x.bfloat16() @ x.bfloat16().T,
    ],
)
def test_an_operator_gives_the_cpus_result(function):
    x = torch.arange(12.0).view(3, 4)
    found = function(x.cuda())
    assert all(part.is_cuda for part in (found if isinstance(found, tuple | list) else [found]))
    torch.testing.assert_close(found, function(x), check_device=False, check_stride=True)


def test_a_model_trains_as_on_the_cpu():
    torch.manual_seed(0)
    layers = [
        torch.nn.Embedding(9, 8),
        torch.nn.RMSNorm(8),
        torch.nn.Linear(8, 9),
        torch.nn.LayerNorm(9),
    ]
    on_cpu = torch.nn.Sequential(*layers)
    on_gpu = copy.deepcopy(on_cpu).cuda()
    for model in (on_cpu, on_gpu):
        tokens = torch.arange(9, device=model[0].weight.device)
        F.cross_entropy(model(tokens), tokens.flip(0)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        torch.optim.SGD(model.parameters(), lr=1).step()
    torch.testing.assert_close(on_gpu.state_dict(), on_cpu.state_dict(), check_device=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_depthwise_convolution_and_its_gradients(dtype):
    def results(device, dtype):
        generator = torch.Generator().manual_seed(0)
        leaves = [
            torch.randint(-3, 4, shape, generator=generator).to(device, dtype).requires_grad_()
            for shape in ((2, 3, 7), (6, 1, 4), (6,))
        ]
        y = F.conv1d(*leaves, padding=3, dilation=2, groups=3)
        return [each.double() for each in (y, *torch.autograd.grad(y.sum(), leaves))]

    with gpusim.record() as record:
        found = results("cuda", dtype)
    assert "aten::_conv_depthwise2d" in record.torch_ops
    # Small whole numbers, so that every sum is exact.
    expected = results("cpu", torch.float64)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_device=False)


def test_a_histogram_of_integers():
    counts = torch.histc(torch.tensor([0, 2, 2, 3], device="cuda"), 4, 0, 3)
    assert (counts.dtype, counts.tolist()) == (torch.int64, [1, 0, 2, 1])


def test_devices_do_not_mix():
    for other in ("cpu", "cuda:1"):
        with pytest.raises(RuntimeError, match="same device"):
            floats(4) + floats(4, other)
    assert (floats(4).to("cuda:1") + torch.tensor(1.0)).device == torch.device("cuda:1")


def test_an_operator_with_no_cpu_kernel_is_named():
    with pytest.raises(NotImplementedError, match="aten::_fused_dropout has no CPU kernel"):
        torch._fused_dropout(floats(4), 0.5)


def test_random_numbers_follow_the_cuda_generator():
    def draw(**options):
        return torch.rand(16, device="cuda", **options)

    torch.manual_seed(1)
    cpu_state, first, state, second = (
        torch.get_rng_state(),
        draw(),
        torch.cuda.get_rng_state(),
        draw(),
    )
    assert not torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), cpu_state)
    torch.cuda.set_rng_state(state)
    assert torch.equal(draw(), second)
    assert torch.equal(draw(generator=torch.Generator("cuda").manual_seed(1)), first)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.cpu(),
        lambda x: x[0].item(),
        lambda x: x.tolist(),
        lambda x: torch.tensor([1.0], device="cuda"),
        lambda x: x[x > 1],
        lambda x: x[[1, 2]],
        lambda x: x.nonzero(),
        lambda x: x.long().bincount(),
        lambda x: torch.equal(x, x),
        lambda x: torch.cuda.synchronize(),
    ],
)
def test_a_synchronisation_is_caught(function):
    x = floats(4)
    with pytest.raises(AssertionError, match="1 synchronisations"), device.no_synchronisation():
        function(x)


def test_other_work_does_not_synchronise():
    x = floats(4)
    with device.no_synchronisation():
        x[x.long()].sum().to("cpu", non_blocking=True)
        x[x > 1] = 0
        x[:2] = 1
        x.copy_(torch.ones(4).pin_memory(), non_blocking=True)


def test_only_device_work_is_recorded():
    x = floats(4)
    with gpusim.record() as record:
        torch.empty_like(x).view(2, 2).T.contiguous()
        x[:0].sin()
        x.sum()
    assert record.torch_ops == ["aten::copy_", "aten::sum"]
    assert record.allocated_bytes == 16 + 16 + 4
