"""Every loss against float64, forward and backward, with one dimension at its real size."""

import pytest
import torch

from pytriton_ops import mtp_loss, mtp_targets
from tests.losses import reference, test_balance, test_router
from tests.losses.cross_entropy import reference as entropy
from tests.losses.reference import assert_close, random_integers, random_logits
from tests.support.accuracy import wide
from tests.support.device import record
from tests.system.sizes.models import HIDDEN_SIZES, TOKENS, distinct

BF16 = torch.bfloat16
ENTROPY_KERNELS = {f"cross_entropy_{name}" for name in ("scan", "finish", "backward")}


@pytest.mark.parametrize("router", distinct("router"), ids=str)
def test_router_losses(backend, router):
    logits = random_logits(70, router.experts, dtype=BF16)
    with record() as seen:
        test_router.compare_with_float64(
            logits, router.topk, backend, score_function=router.score_function
        )
    assert set(seen.kernel_names) == {"router_tally", "router_finish", "router_backward"}


@pytest.mark.parametrize(
    "router", [each for each in distinct("router") if each.score_function == "sigmoid"], ids=str
)
def test_router_losses_for_each_sequence(backend, router):
    """DeepSeek-V3 and the models made after it balance their experts in this way."""
    logits = random_logits(70, router.experts, dtype=BF16)
    sequences = {"sequence_ids": random_integers(3, 70).sort().values, "num_sequences": 3}
    with record() as seen:
        test_router.compare_with_float64(
            logits, router.topk, backend, score_function=router.score_function, **sequences
        )
    assert {"sequence_count", "sequence_weigh", "router_backward"} < set(seen.kernel_names)


@pytest.mark.parametrize("experts", sorted({router.experts for router in distinct("router")}))
def test_fused_moe_aux_loss(backend, experts):
    with record() as seen:
        test_balance.compare_with_float64(*test_balance.inputs(70, experts), 70, experts, backend)
    assert seen.kernel_names == ["balance_sum", "balance_finish", "balance_backward"]


@pytest.mark.parametrize("depth", distinct("mtp_depth"))
def test_mtp_over_a_full_sequence(backend, depth):
    labels = random_integers(max(distinct("vocabulary")), 1, TOKENS)
    mask, boundaries = random_integers(4, 1, TOKENS, seed=1) > 0, [0, 70_001, TOKENS]
    losses = random_logits(depth, 1, TOKENS).detach().abs().requires_grad_()
    with record() as seen:
        cu_seqlens = torch.tensor(boundaries, dtype=torch.int32, device="cuda")
        targets = mtp_targets(labels, mask, depth, cu_seqlens=cu_seqlens, backend=backend)
        loss = mtp_loss(losses, targets, 0.3, backend=backend).loss
        loss.backward()
    assert seen.kernel_names == [f"mtp_{n}" for n in ("pack", "shift", "sum", "finish", "backward")]

    true_labels, true_mask = reference.targets(labels, mask, depth, boundaries)
    assert torch.equal(targets.labels.cpu(), true_labels)
    assert torch.equal(targets.mask.cpu(), true_mask)
    shares = 0.3 / depth * true_mask.double() / true_mask.sum((1, 2), keepdim=True)
    assert_close(loss, (wide(losses) * shares).sum())
    assert_close(losses.grad, shares)


@pytest.mark.parametrize("vocabulary", distinct("vocabulary"))
def test_cross_entropy(backend, vocabulary):
    arguments = entropy.inputs(4, vocabulary, dtype=BF16)
    with record() as seen:
        found = entropy.step(*arguments, backend=backend)
    assert set(seen.kernel_names) == ENTROPY_KERNELS
    entropy.assert_right(found, *arguments)


def check_linear(arguments, backend):
    for budget in 0, None:
        with record() as seen:
            found = entropy.linear_step(*arguments, max_kept_bytes=budget, backend=backend)
        assert set(seen.kernel_names) == ENTROPY_KERNELS
        entropy.assert_linear_right(found, *arguments)


@pytest.mark.parametrize("vocabulary", distinct("vocabulary"))
def test_linear_cross_entropy_at_each_vocabulary(backend, vocabulary):
    check_linear(entropy.linear_inputs((4,), 8, vocabulary, BF16), backend)


@pytest.mark.parametrize("width", HIDDEN_SIZES)
def test_linear_cross_entropy_at_each_width(backend, width):
    """Only 32 of a token's features are not zero, so that bf16 holds every logit."""
    hidden, weight, labels, loss_grad = entropy.linear_inputs((4,), 32, 40, BF16)
    spread = hidden.new_zeros(4, width)
    spread[:, width // 32 - 1 :: width // 32] = hidden
    weight = weight.repeat_interleave(width // 32, 1)
    check_linear((spread, weight, labels, loss_grad), backend)
