"""`cross_entropy` against float64, for every size, layout and kind of value."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pytriton_ops import cross_entropy
from tests.losses.cross_entropy.reference import OPTIONS, assert_right, draw, inputs, step
from tests.support.accuracy import assert_same_bits
from tests.support.device import record

KERNELS = ["cross_entropy_scan", "cross_entropy_finish", "cross_entropy_backward"]
EVERYTHING = {**OPTIONS, "return_argmax": True}


def check(backend, *arguments, return_argmax=False, **options):
    with record() as seen:
        found = step(*arguments, backend=backend, return_argmax=return_argmax, **options)
    assert seen.kernel_names == ([] if backend == "torch" else KERNELS)
    assert_right(found, *arguments, **options)
    return seen


def test_a_worked_example(any_backend):
    logits, labels = torch.tensor([[0.1, 0.2, 0.3, 0.4]]).log().cuda(), torch.tensor([3]).cuda()
    loss, grad = step(logits, labels, torch.ones(1).cuda(), backend=any_backend)
    assert loss.item() == pytest.approx(-math.log(0.4), rel=1e-6)
    assert grad[0].tolist() == pytest.approx([0.1, 0.2, 0.3, -0.6], rel=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_rows_of_several_parts_that_start_at_every_alignment(any_backend, dtype):
    check(any_backend, *inputs(9, 50257, dtype=dtype), **EVERYTHING)


@pytest.mark.parametrize("words", [2, 7, 8, 9, 513, 4096, 4097, 32768, 32769, 32776])
def test_the_sizes_at_which_the_tiling_changes(any_backend, words):
    check(any_backend, *inputs(4, words, dtype=torch.bfloat16))


def test_one_word(any_backend):
    logits, labels, loss_grad = inputs(4, 1)
    assert not any(each.any() for each in step(logits, labels, loss_grad, backend=any_backend))
    check(any_backend, logits, labels, loss_grad, z_coeff=0.5)


@given(
    shape=st.lists(st.integers(1, 4), max_size=3),
    words=st.integers(2, 1500),
    smoothing=st.sampled_from([0.05, 1.0]),
    z_coeff=st.sampled_from([0.0, 0.3]),
    seed=st.integers(0, 99),
)
def test_any_shape_and_coefficients(any_backend, shape, words, smoothing, z_coeff, seed):
    options = {"label_smoothing": smoothing, "z_coeff": z_coeff, "return_argmax": True}
    check(any_backend, *inputs(*shape, words, seed=seed), **options)


VIEWS = {
    "transposed": lambda x: x[..., :200].transpose(0, 2),
    "all but the last token": lambda x: x[:, :, :-1],
    "an odd slice of the words": lambda x: x[..., 3:200],
    "one row for all": lambda x: x[:1, :1, :1].expand(2, 3, 2, -1),
}


@pytest.mark.parametrize("view", VIEWS)
def test_strided_rows_labels_and_gradients_are_not_copied(backend, view):
    logits = VIEWS[view](draw(2, 3, 4, 208, dtype=torch.bfloat16))
    _, labels, _ = inputs(*logits.shape[-2::-1], logits.shape[-1])
    loss_grad = torch.full((), 0.5, device="cuda").expand(logits.shape[:-1])
    assert check(backend, logits, labels.permute(2, 1, 0), loss_grad).torch_ops == []


def test_what_the_kernels_cannot_address_is_copied(backend):
    for logits in draw(40, 6).T, draw(2, 2, 2, 2, 40).permute(3, 2, 1, 0, 4):
        check(backend, logits, *inputs(*logits.shape)[1:], **EVERYTHING)


def test_int32_labels_and_an_ignore_index_that_is_a_word(any_backend):
    logits, labels, loss_grad = inputs(6, 40)
    check(any_backend, logits, labels.clamp(min=5).int(), loss_grad, ignore_index=5, **EVERYTHING)


def test_no_rows(any_backend):
    with record() as seen:
        found = step(*inputs(2, 0, 40), backend=any_backend, **EVERYTHING)
    assert [each.shape for each in found] == [(2, 0), (2, 0), (2, 0, 40)] and not seen.launches


def test_rows_past_32_bit_offsets(backend, much_memory):
    logits, labels, loss_grad = inputs(3, 40, dtype=torch.bfloat16)
    apart = logits.new_empty_strided((3, 40), (2**30 + 8, 1)).copy_(logits)
    check(backend, apart, labels, loss_grad)


@pytest.mark.parametrize("offset", [-3e4, 3e4])
def test_large_logits_lose_no_accuracy(any_backend, offset):
    logits, labels, loss_grad = inputs(4, 300)
    check(any_backend, logits + offset, labels, loss_grad)


@pytest.mark.parametrize("low", [-math.inf, torch.finfo(torch.float32).min])
def test_masked_logits(any_backend, low):
    logits, _, loss_grad = inputs(3, 40001)
    logits[0, :39000], logits[1, 5:], logits[2, ::2] = low, low, low  # whole parts of a row, too
    labels = torch.tensor([39999, 2, 1], device="cuda")
    check(any_backend, logits, labels, loss_grad, return_argmax=True, z_coeff=0.01)


def test_rows_that_have_no_loss_are_alike_in_every_backend(any_backend):
    logits, loss_grad = torch.zeros(5, 300, device="cuda"), torch.ones(5, device="cuda")
    logits[0], logits[1, 7], logits[2, 299], logits[3, 0] = -math.inf, math.inf, math.nan, -math.inf
    labels = torch.zeros(5, dtype=torch.int64, device="cuda")
    losses, argmax, grad = step(logits, labels, loss_grad, backend=any_backend, return_argmax=True)
    assert losses[:3].isnan().all() and grad[:3].isnan().all()
    assert losses[3] == math.inf and grad[3, 0] == -1 and grad[3:].isfinite().all()
    assert argmax.tolist() == [-1, -1, -1, 1, 0]


@pytest.mark.parametrize("return_argmax", [False, True])
def test_an_ignored_row_gives_zeros_whatever_it_holds(any_backend, return_argmax):
    logits, labels, loss_grad = inputs(3, 301)
    options = {**OPTIONS, "backend": any_backend, "return_argmax": return_argmax}
    clean = step(logits, labels, loss_grad, **options)
    logits[1], loss_grad[1] = math.nan, math.inf
    losses, *_, grad = step(logits, labels, loss_grad, **options)
    assert losses[1] == 0 and not grad[1].any()
    assert_same_bits(losses, clean[0])
    assert_same_bits(grad, clean[-1])


def test_a_masked_token_gets_zeros_whatever_it_holds(any_backend):
    logits, labels, loss_grad = inputs(4, 301)
    logits[0], labels[2], loss_grad[::2] = math.nan, 999, 0
    _, grad = step(logits, labels, loss_grad, backend=any_backend)
    assert not grad[:3].any() and grad[3].all() and grad.isfinite().all()


@pytest.mark.parametrize("label", [-1, 38, 40, 2**32 + 1, -(2**63)])
def test_a_label_out_of_range_gives_nan(any_backend, label):
    logits, labels, loss_grad = inputs(4, 40)
    labels[2:] = torch.tensor([label, 37])
    losses, grad = step(logits, labels, loss_grad, vocab_size=38, backend=any_backend)
    assert losses.isnan().tolist() == [False, False, True, False]
    assert grad[2, :38].isnan().all() and grad[[0, 1, 3]].isfinite().all()
    with pytest.raises(IndexError, match=rf"labels\[2\] is {label}; expected .* less than 38"):
        cross_entropy(logits, labels, vocab_size=38, check=True, backend=any_backend)


@pytest.mark.parametrize(("words", "width"), [(50257, 50304), (5, 70000)])
def test_padding_is_left_out_whatever_it_holds(any_backend, words, width):
    logits, labels, loss_grad = inputs(4, words, dtype=torch.bfloat16)
    padded = torch.nn.functional.pad(logits, (0, width - words), value=math.nan)
    *found, grad = step(
        padded, labels, loss_grad, vocab_size=words, backend=any_backend, **EVERYTHING
    )
    assert_right([*found, grad[:, :words]], logits, labels, loss_grad, **OPTIONS)
    assert not grad[:, words:].any()


def test_the_first_of_equal_logits_is_the_argmax(any_backend):
    words, firsts = 70001, [0, 3, 9, 2055, 8191, 32770, 69990, 69999, 70000]
    column = torch.arange(words, device="cuda")
    logits = torch.stack([column >= first for first in firsts]).bfloat16()
    labels = torch.full((len(firsts),), -100, device="cuda")
    _, argmax = cross_entropy(logits, labels, backend=any_backend, **EVERYTHING)
    assert argmax.tolist() == firsts


def test_a_loss_scale_is_applied_before_the_one_rounding(any_backend):
    """Unscaled, nearly all of this gradient would underflow in fp16."""
    logits, labels, loss_grad = inputs(4, 50257, dtype=torch.float16)
    check(any_backend, logits, labels, loss_grad.sign() * 2.0**15, **EVERYTHING)


def test_the_inputs_stay_as_they_were_for_a_second_backward(any_backend):
    logits, labels, loss_grad = inputs(4, 301)
    before = logits.clone()
    losses = cross_entropy(logits.requires_grad_(), labels, backend=any_backend)
    grads = [torch.autograd.grad(losses, logits, loss_grad, retain_graph=True)[0] for _ in "12"]
    assert_same_bits(*grads)
    assert_same_bits(logits, before)


def test_a_row_does_not_depend_on_the_others(backend):
    arguments = inputs(70, 4104, dtype=torch.bfloat16)
    whole = step(*arguments, backend=backend)
    alone = step(*(each[67:68] for each in arguments), backend=backend)
    for among, own in zip(whole, alone, strict=True):
        assert_same_bits(among[67:68], own)
