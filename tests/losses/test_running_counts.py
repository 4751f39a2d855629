from functools import partial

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


def check_pipeline(step, router, order=(1, 2, 0), repeats=1):
    """Three forwards of `twice(router)`, and then their backwards."""
    microbatches = [random_logits(2, 12, 8, seed=seed) for seed in range(3)]
    losses = [step(logits) for logits in microbatches]
    for index in order:
        for _ in range(repeats):
            losses[index].backward(retain_graph=repeats > 1)

    earlier = 0
    for logits, loss in zip(microbatches, losses, strict=True):
        first = reference.router(logits[0], 2, aux_coeff=1.0, earlier_counts=earlier)
        earlier = earlier + first.counts
        second = reference.router(logits[1], 2, aux_coeff=1.0, earlier_counts=earlier)
        earlier = earlier + second.counts
        assert_close(loss, first.aux * second.aux)
        gradients = [first.aux_grad * second.aux, second.aux_grad * first.aux]
        assert_close(logits.grad, repeats * torch.stack(gradients))
    assert torch.equal(router.counts.cpu(), earlier)


def twice(router):
    """The product's gradient needs the recomputed values of both losses."""
    return lambda logits: router(logits[0]) * router(logits[1])


@pytest.mark.parametrize(("order", "repeats"), [((0, 1, 2), 1), ((2, 1, 0), 1), ((1, 2, 0), 2)])
@pytest.mark.parametrize("recompute", RECOMPUTE)
def test_several_forwards_and_any_order_of_backwards(any_backend, recompute, order, repeats):
    router = Router(8, 2, any_backend)
    check_pipeline(partial(RECOMPUTE[recompute], twice(router)), router, order, repeats)


@pytest.mark.parametrize("recompute", ["reentrant", "non-reentrant"])
def test_a_checkpointed_evaluation_adds_nothing(recompute):
    router = Router(2, 1, "cuda")
    with torch.no_grad():
        RECOMPUTE[recompute](router, tokens(A, B))
    assert router.counts.tolist() == [0, 0]


def test_a_call_that_only_the_recompute_makes_adds_once():
    """As Megatron's router, which computes no loss without gradients."""
    router, logits = Router(2, 1, "cuda"), tokens(A, A, A, B)
    loss = RECOMPUTE["reentrant"](
        lambda x: router(x) if torch.is_grad_enabled() else x.sum(), logits
    )
    for _ in range(2):
        loss.backward(retain_graph=True)
    assert router.counts.tolist() == [3, 1]
    assert_close(logits.grad / 2, reference.AAAB_AUX_GRAD)


def test_a_recompute_that_differs_from_its_first_pass_is_refused():
    router = Router(2, 1, "cuda")
    blocks = {
        "more calls": lambda x: router(x) + (router(x) if torch.is_grad_enabled() else 0),
        "under no_grad": lambda x: x.sum() + torch.no_grad()(router)(x),
    }
    for message, block in blocks.items():
        with pytest.raises(RuntimeError, match=f"running_counts .*{message}.*use_reentrant=False"):
            RECOMPUTE["reentrant"](block, tokens(A, B)).backward()


def offloaded(function, x):
    with torch.autograd.graph.save_on_cpu():
        return function(x)


@pytest.mark.parametrize("inner", ["reentrant", "non-reentrant", "offloaded"])
@pytest.mark.parametrize("outer", ["reentrant", "non-reentrant"])
def test_nested_recomputes_count_once(outer, inner):
    router, nest = Router(8, 2, "cuda"), {**RECOMPUTE, "offloaded": offloaded}[inner]
    check_pipeline(partial(RECOMPUTE[outer], twice(partial(nest, router))), router, repeats=2)


@pytest.mark.parametrize("compiled", ["inside", "outside"])
@pytest.mark.parametrize(
    ("recompute", "compiler"),
    [*[(each, "aot_eager") for each in RECOMPUTE], ("non-reentrant", "inductor")],
)
def test_compiled_and_recomputed(recompute, compiler, compiled):
    torch.compiler.reset()
    router = Router(8, 2, "cuda")
    options = {"fullgraph": True, "backend": compiler, "dynamic": False}
    block = twice(router)
    block = torch.compile(block, **options) if compiled == "inside" else block

    def step(logits):
        return RECOMPUTE[recompute](block, logits)

    check_pipeline(torch.compile(step, **options) if compiled == "outside" else step, router)


def test_a_compiler_that_saves_nothing_is_refused():
    torch.compiler.reset()
    router = torch.compile(Router(2, 1, "cuda"), fullgraph=True, backend="aot_eager")
    with torch._functorch.config.patch(activation_memory_budget=0):
        loss = router(tokens(A, B))
    with pytest.raises(RuntimeError, match=r"running_counts .* activation_memory_budget"):
        loss.backward()
