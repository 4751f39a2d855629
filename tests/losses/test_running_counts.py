import pytest
import torch
from torch.utils.checkpoint import checkpoint

from pytriton_ops import router_losses
from tests.losses import reference
from tests.losses.reference import A, B, assert_close, random_logits, tokens

RECOMPUTE = {
    "none": lambda function, x: function(x),
    "reentrant": lambda function, x: checkpoint(function, x, use_reentrant=True),
    "non-reentrant": lambda function, x: checkpoint(function, x, use_reentrant=False),
}


class Router(torch.nn.Module):
    def __init__(self, experts, topk, backend):
        super().__init__()
        self.register_buffer("counts", torch.zeros(experts, dtype=torch.int64, device="cuda"))
        self.topk, self.backend = topk, backend

    def forward(self, logits):
        return router_losses(
            logits, self.topk, aux_coeff=1.0, running_counts=self.counts, backend=self.backend
        ).aux


def test_microbatches_of_different_sizes(any_backend):
    router = Router(2, 1, any_backend)
    assert_close(router(tokens(*[A] * 6)), 1.5)
    assert_close(router(tokens(A, A)), 1.5)
    assert router.counts.tolist() == [8, 0]


def test_counts_stay_exact_in_a_bfloat16_module(any_backend):
    router = Router(4, 1, any_backend).bfloat16()
    logits = torch.eye(4).repeat_interleave(torch.tensor([257, 256, 256, 255]), dim=0)
    router(logits.bfloat16().cuda())
    assert router.counts.tolist() == [257, 256, 256, 255]


@pytest.mark.parametrize("recompute", RECOMPUTE)
def test_a_recomputed_forward_counts_once_and_an_evaluation_never(any_backend, recompute):
    router, logits = Router(2, 1, any_backend), tokens(A, A, A, B)
    aux = RECOMPUTE[recompute](router, logits)
    aux.backward()
    with torch.no_grad():
        router(tokens(B, B))
    assert router.counts.tolist() == [3, 1]
    assert_close(aux, reference.AAAB_AUX)
    assert_close(logits.grad, reference.AAAB_AUX_GRAD)


@pytest.mark.parametrize("recompute", RECOMPUTE)
def test_each_gradient_uses_the_counts_of_its_own_time_in_a_pipeline(any_backend, recompute):
    router = Router(60, 4, any_backend)
    microbatches = [random_logits(rows, 60, seed=rows) for rows in (30, 7, 18)]
    losses = [RECOMPUTE[recompute](router, logits) for logits in microbatches]

    earlier = 0
    for logits, loss in zip(microbatches, losses, strict=True):
        loss.backward()
        expected = reference.router(logits, 4, aux_coeff=1.0, earlier_counts=earlier)
        assert_close(logits.grad, expected.aux_grad)
        if recompute != "reentrant":  # whose first passes all run before anything is counted
            assert_close(loss, expected.aux)
        earlier = earlier + expected.counts
    assert torch.equal(router.counts.cpu(), earlier)


def offloaded(function, x):
    with torch.autograd.graph.save_on_cpu():
        return function(x)


@pytest.mark.parametrize("inner", ["reentrant", "non-reentrant", "offloaded"])
@pytest.mark.parametrize("outer", ["reentrant", "non-reentrant"])
def test_nested_recomputes_count_once(outer, inner):
    router, nest = Router(8, 2, "cuda"), {**RECOMPUTE, "offloaded": offloaded}[inner]

    def block(x):  # what follows the router makes the outer recompute run all of it
        return (nest(router, x * 2) + x.sum() * 0).exp().log()

    earlier = 0
    for seed in range(2):
        logits = random_logits(12, 8, seed=seed)
        RECOMPUTE[outer](block, logits).backward()
        expected = reference.router(logits * 2, 2, aux_coeff=1.0, earlier_counts=earlier)
        assert_close(logits.grad / 2, expected.aux_grad)
        earlier = earlier + expected.counts
    assert torch.equal(router.counts.cpu(), earlier) and earlier.sum() == 48


@pytest.mark.parametrize("compiled", ["inside", "outside"])
@pytest.mark.parametrize("recompute", RECOMPUTE)
def test_compiled_and_recomputed(recompute, compiled):
    torch.compiler.reset()
    router = Router(60, 4, "cuda")
    options = {"fullgraph": True, "backend": "aot_eager", "dynamic": False}
    inner = torch.compile(router, **options) if compiled == "inside" else router

    def step(logits):
        return RECOMPUTE[recompute](inner, logits)

    step = torch.compile(step, **options) if compiled == "outside" else step
    earlier = 0
    for seed in range(2):
        logits = random_logits(30, 60, seed=seed)
        step(logits).backward()
        expected = reference.router(logits, 4, aux_coeff=1.0, earlier_counts=earlier)
        assert_close(logits.grad, expected.aux_grad)
        earlier = earlier + expected.counts
    assert torch.equal(router.counts.cpu(), earlier)
