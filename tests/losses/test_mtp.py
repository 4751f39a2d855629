import math
from itertools import accumulate

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pytriton_ops import cross_entropy, mtp_loss, mtp_targets, sequence_ids_from_cu_seqlens
from tests.losses import reference
from tests.losses.reference import assert_close, random_integers, random_logits
from tests.support.accuracy import wide
from tests.support.device import record


def batch(rows, length):
    return random_integers(10**9, rows, length) - 100, random_integers(4, rows, length, seed=1) > 0


def compare_targets(labels, mask, depth, boundaries, backend, boundary_dtype=torch.int32):
    cu_seqlens = boundaries and torch.tensor(boundaries, dtype=boundary_dtype, device="cuda")
    options = {"cu_seqlens": cu_seqlens, "weighted": False, "check": True, "backend": backend}
    targets = mtp_targets(labels, mask, depth, **options)
    expected_labels, expected_mask = reference.targets(labels, mask, depth, boundaries)
    assert (targets.labels.dtype, targets.mask.dtype) == (labels.dtype, torch.bool)
    assert torch.equal(targets.labels.cpu(), expected_labels)
    assert torch.equal(targets.mask.cpu(), expected_mask)
    assert targets.counts.tolist() == expected_mask.sum((1, 2)).tolist()
    assert targets.main_count.item() == mask.count_nonzero().item()


def test_targets_stay_within_their_documents(any_backend):
    @settings(max_examples=25, deadline=None, derandomize=True, database=None)
    @given(
        st.lists(st.integers(0, 40), min_size=1, max_size=12), st.integers(1, 3), st.integers(1, 5)
    )
    def check(lengths, rows, depth):
        boundaries = [0, *accumulate(lengths)]
        compare_targets(*batch(rows, boundaries[-1]), depth, boundaries, any_backend)

    check()


def test_more_documents_than_a_block_has_threads(any_backend):
    compare_targets(*batch(1, 900), 2, list(range(0, 901, 3)), any_backend, torch.int64)


@pytest.mark.parametrize(
    ("label_dtype", "mask_dtype"),
    [(torch.int64, torch.float32), (torch.int32, torch.int64), (torch.int64, torch.bfloat16)],
)
def test_targets_of_transposed_and_sliced_tensors(any_backend, label_dtype, mask_dtype):
    labels, mask = batch(300, 3)[0].to(label_dtype).T, batch(3, 301)[1].to(mask_dtype)[:, 1:]
    compare_targets(labels, mask, 2, None, any_backend)


@pytest.mark.parametrize(
    ("boundaries", "message"),
    [
        ([1, 4, 8], r"cu_seqlens\[0\] is 1; expected 0"),
        ([0, 5, 3, 8], r"cu_seqlens\[2\] is 3; expected at least 5"),
        ([0, -(2**31), 8], r"cu_seqlens\[1\] is -2147483648; expected at least 0"),
        ([0, 2**31 - 1, 8], r"cu_seqlens\[1\] is 2147483647; expected at most 8"),
        ([0, 4, 9], r"cu_seqlens\[2\] is 9; expected at most 8"),
        ([0, 4, 7], r"cu_seqlens\[2\] is 7; expected 8"),
    ],
)
def test_malformed_boundaries_give_nan_or_an_error(any_backend, boundaries, message):
    cu_seqlens = torch.tensor(boundaries, dtype=torch.int32, device="cuda")
    targets = mtp_targets(*batch(2, 8), 2, cu_seqlens=cu_seqlens, backend=any_backend)
    assert targets.counts.tolist() == [-1, -1]
    assert not targets.labels.any() and not targets.mask.any()  # safe to index with
    losses = random_logits(2, 2, 8)
    loss = mtp_loss(losses, targets, backend=any_backend).loss
    loss.backward()
    assert loss.isnan() and losses.grad.isnan().all()
    assert sequence_ids_from_cu_seqlens(cu_seqlens, 8).tolist() == [-1] * 8

    with pytest.raises(ValueError, match=message):
        mtp_targets(*batch(2, 8), 2, cu_seqlens=cu_seqlens, check=True, backend=any_backend)
    with pytest.raises(ValueError, match=message):
        sequence_ids_from_cu_seqlens(cu_seqlens, 8, check=True)


@pytest.mark.parametrize("per_token", [False, True])
@pytest.mark.parametrize(
    ("depth", "length", "dtype", "separate"),
    [
        (1, 5, torch.float16, True),
        (3, 1500, torch.float32, False),
        (3, 1500, torch.float32, True),
        (10, 9, torch.bfloat16, True),  # the last depths have no target
    ],
)
def test_loss_matches_float64(any_backend, depth, length, dtype, separate, per_token):
    targets = mtp_targets(*batch(2, length), depth, backend=any_backend)
    losses = random_logits(depth, 2, length, dtype=dtype).detach().abs()
    losses = losses.masked_fill(~targets.mask, math.nan).requires_grad_()
    # Copied last first, so that their addresses need not rise with the depth.
    given_losses = [t.clone() for t in losses.unbind()[::-1]][::-1] if separate else losses
    loss, per_depth = mtp_loss(given_losses, targets, 0.3, per_token=per_token, backend=any_backend)
    (5 * loss).backward()

    exact = wide(losses).requires_grad_()
    kept = [values[mask] for values, mask in zip(exact, targets.mask.cpu(), strict=True)]
    means = torch.stack([values.sum() / max(len(values), 1) for values in kept])
    expected = 0.3 * means.mean() * (targets.main_count.item() if per_token else 1)
    (5 * expected).backward()
    assert loss.dtype == torch.float32 and not per_depth.requires_grad
    assert_close(loss, expected)
    assert_close(per_depth, means)
    assert_close(losses.grad, exact.grad)
    assert not losses.grad[~targets.mask].any()


@pytest.mark.parametrize("shape", [(2, 6), (0, 6), (2, 0)])
def test_no_valid_tokens(any_backend, shape):
    labels, mask = batch(*shape)
    targets = mtp_targets(labels, torch.zeros_like(mask), 3, backend=any_backend)
    losses = torch.full((3, *shape), math.nan, device="cuda", requires_grad=True)
    loss, per_depth = mtp_loss(losses, targets, backend=any_backend)
    loss.backward()
    assert (loss.item(), per_depth.tolist(), targets.counts.tolist()) == (0, [0] * 3, [0] * 3)
    assert torch.equal(losses.grad, torch.zeros_like(losses))


@pytest.mark.parametrize("per_token", [False, True])
@pytest.mark.parametrize(("length", "dtype"), [(700, torch.float32), (3, torch.bfloat16)])
def test_a_mask_of_weights(any_backend, length, dtype, per_token):
    """In the short rows, the weights of the last depth add up to less than 1."""
    labels, is_valid = batch(2, length)
    weights = (random_logits(2, length).detach().sigmoid() / 2 * is_valid).to(dtype)
    targets = mtp_targets(labels, weights, 2, check=True, backend=any_backend)
    expected_labels, mask = reference.targets(labels, weights, 2, weighted=True)
    assert torch.equal(targets.labels.cpu(), expected_labels)
    assert torch.equal(targets.mask.cpu(), mask)
    assert_close(targets.counts, mask.double().sum((1, 2)))

    exact = random_logits(2, 2, length, device="cpu").detach().abs().double().requires_grad_()
    losses = exact.detach().float().masked_fill(mask == 0, math.nan).cuda().requires_grad_()
    loss, per_depth = mtp_loss(losses, targets, 0.3, per_token=per_token, backend=any_backend)
    means = (exact * mask).sum((1, 2)) / mask.double().sum((1, 2))
    expected = 0.3 * means.mean() * (wide(weights).sum() if per_token else 1)
    for total in loss, expected:
        total.backward()
    assert_close(loss, expected)
    assert_close(per_depth, means)
    assert_close(losses.grad, exact.grad)


@pytest.mark.parametrize(
    ("weights", "losses", "expected", "gradient"),
    [
        ([1, 1, 0.25], [1, 6, 0], 2.0, [0.8, 0.2, 0]),
        ([1, 1, 4], [1, 6, 0], 5.0, [0.2, 0.8, 0]),
        ([0.01] * 3, [1, 1, 1], 1.0, [0.5, 0.5, 0]),
        ([1e-30] * 3, [1, 3, 1], 2.0, [0.5, 0.5, 0]),
        ([0.5, 0, 0], [1, 1, 1], 0.0, [0, 0, 0]),
    ],
)
def test_numbers_in_a_mask_give_a_weighted_mean(any_backend, weights, losses, expected, gradient):
    weights = torch.tensor([weights], device="cuda")
    losses = torch.tensor([[losses]], dtype=torch.float32, device="cuda", requires_grad=True)
    targets = mtp_targets(batch(1, 3)[0], weights, 1, backend=any_backend)
    loss = mtp_loss(losses, targets, 1.0, backend=any_backend).loss
    loss.backward()
    assert_close(loss, expected)
    assert_close(losses.grad, [[gradient]])


def test_a_mask_read_as_flags_and_the_checks_of_its_values():
    labels, weights = batch(1, 4)[0], torch.tensor([[1, 0.5, 0, 2]], device="cuda")
    flags = mtp_targets(labels, weights, 1, weighted=False).mask
    assert flags.tolist() == [[[True, False, True, False]]]
    with pytest.raises(ValueError, match=r"loss_mask\[0, 1\] is 0.5 .* since weighted=False"):
        mtp_targets(labels, weights, 1, weighted=False, check=True)
    with pytest.raises(ValueError, match=r"loss_mask\[0, 2\] is -0.5; expected a finite weight"):
        mtp_targets(labels, weights - 0.5, 1, check=True)


@pytest.mark.parametrize("length", [8, 0])
def test_malformed_boundaries_with_weights_give_nan(any_backend, length):
    options = {"cu_seqlens": torch.tensor([0, 9], device="cuda"), "backend": any_backend}
    targets = mtp_targets(*batch(2, length), 2, weighted=True, **options)
    losses = random_logits(2, 2, length)
    loss = mtp_loss(losses, targets, backend=any_backend).loss
    loss.backward()
    assert targets.counts.isnan().all() and loss.isnan() and losses.grad.isnan().all()


def test_ignored_labels_do_not_count(any_backend):
    labels = torch.tensor([[-100, -100, -100, 1, 2]], device="cuda")

    def mask_for(loss_mask, **options):
        return mtp_targets(labels, loss_mask, 1, backend=any_backend, **options).mask.flatten()

    assert mask_for(None, ignore_index=None).tolist() == [1, 1, 1, 1, 0]
    assert mask_for(None).tolist() == [0, 0, 1, 1, 0]
    assert mtp_targets(labels, None, 1, backend=any_backend).counts.tolist() == [2]
    weights = torch.tensor([[1, 1, 1, 0.5, 0]], device="cuda")
    assert mask_for(weights, weighted=False).tolist() == [0, 0, 1, 0, 0]
    assert mask_for(weights).tolist() == [0, 0, 0.5, 0, 0]


def test_hugging_faces_unshifted_labels_as_the_docs_pass_them(backend):
    labels = torch.tensor([[-100, -100, 3, 1, 4, 1, 5, -100]], device="cuda")
    logits = random_logits(3, 1, 8, 6)  # of the main model, and of two depths
    shifted = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=-100)
    targets = mtp_targets(shifted, None, 2, backend=backend)
    losses = cross_entropy(logits[1:], targets.labels, backend=backend)
    per_depth = mtp_loss(losses, targets, backend=backend).per_depth
    expected = [
        torch.nn.functional.cross_entropy(
            wide(logits)[ahead - 1, 0, :-ahead], labels[0, ahead:].cpu()
        )
        for ahead in (2, 3)
    ]
    assert_close(per_depth, torch.stack(expected))


@pytest.mark.parametrize(("backend", "depth"), [("triton", 59), ("cuda", 4096)])
def test_more_depths_than_a_kernel_has_parameters(backend, depth):
    labels, mask = batch(1, 70)
    losses = random_logits(depth, 1, 70).detach().abs().requires_grad_()
    with record() as work:
        targets = mtp_targets(labels, mask, depth, backend=backend)
        loss, per_depth = mtp_loss(list(losses.unbind()), targets, 1.0, backend=backend)
        loss.backward()
    assert len(set(work.kernel_names)) == 5

    _, kept = reference.targets(labels, mask, depth)
    shares = kept / kept.sum((1, 2), keepdim=True).clamp(min=1).double()
    assert_close(per_depth, (wide(losses) * shares).sum((1, 2)))
    assert_close(loss, (wide(losses) * shares).sum() / depth)
    assert_close(losses.grad, shares / depth)
