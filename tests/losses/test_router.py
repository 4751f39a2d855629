import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pytriton_ops import router_losses, sequence_ids_from_cu_seqlens
from pytriton_ops.runtime import backends
from tests.losses import reference
from tests.losses.reference import A, B, assert_close, random_integers, random_logits, tokens
from tests.support.accuracy import assert_same_bits

SCORE_FUNCTIONS = ["softmax", "sigmoid", "sqrtsoftplus"]


def compare_with_float64(logits, topk, backend, **options):
    # The coefficient keeps float16 gradients out of the subnormal range, as a loss scale would.
    options = {"aux_coeff": 4096.0, "z_coeff": 64.0, **options}
    expected = reference.router(logits, topk, **options)
    result = router_losses(logits, topk, backend=backend, **options)
    assert (result.aux.dtype, result.z.dtype) == (torch.float32, torch.float32)
    assert torch.equal(result.tokens_per_expert.cpu(), expected.counts)
    assert_close(result.aux, expected.aux)
    assert_close(result.z, expected.z)
    # The gradients are compared apart as well, or the larger could hide the smaller.
    assert_close(torch.autograd.grad(result.aux, logits, retain_graph=True)[0], expected.aux_grad)
    (grad,) = torch.autograd.grad(3 * result.aux - 0.5 * result.z, logits)
    assert grad.dtype == logits.dtype
    assert_close(grad, 3 * expected.aux_grad - 0.5 * expected.z_grad)


def test_values_worked_by_hand(any_backend):
    logits = tokens(A, A, A, B)
    aux, z, counts = router_losses(logits, 1, aux_coeff=1, z_coeff=1, backend=any_backend)
    assert counts.tolist() == [3, 1]
    assert_close(aux, reference.AAAB_AUX)
    assert_close(z, reference.AAAB_Z)
    assert_close(torch.autograd.grad(aux, logits, retain_graph=True)[0], reference.AAAB_AUX_GRAD)
    assert_close(torch.autograd.grad(z, logits)[0], reference.AAAB_Z_GRAD)


@pytest.mark.parametrize(
    ("rows", "experts", "topk", "dtype", "score_function"),
    [
        (700, 3, 2, torch.float16, "sigmoid"),
        (333, 8, 2, torch.float32, "softmax"),
        (130, 60, 4, torch.bfloat16, "sqrtsoftplus"),
        (100, 256, 8, torch.bfloat16, "softmax"),
        (37, 384, 8, torch.float32, "sigmoid"),
        (21, 1023, 3, torch.float16, "softmax"),
        (19, 1024, 32, torch.float32, "sqrtsoftplus"),
    ],
)
def test_matches_float64(any_backend, rows, experts, topk, dtype, score_function):
    logits = random_logits(rows, experts, dtype=dtype)
    valid = random_integers(4, rows) > 0
    logits.detach()[~valid] = math.nan
    compare_with_float64(logits, topk, any_backend, score_function=score_function, valid=valid)


@pytest.mark.parametrize("score_function", ["softmax", "sigmoid"])
def test_more_experts_than_the_kernels_take_fall_back(score_function):
    backends._best_on_gpu.cache_clear()  # it warns once
    with pytest.warns(UserWarning, match="2304 experts; its kernels take at most 1024"):
        compare_with_float64(random_logits(9, 2304), 36, None, score_function=score_function)


def test_a_block_takes_several_rounds_of_tokens(backend):
    sms = torch.cuda.get_device_properties(0).multi_processor_count
    logits = random_logits(2 * 16 * sms + 77, 256, dtype=torch.bfloat16)
    compare_with_float64(logits, 2, backend)


@pytest.mark.parametrize(
    ("experts", "dtype", "score_function", "id_dtype"),
    [
        (8, torch.float32, "softmax", torch.int64),
        (60, torch.bfloat16, "sqrtsoftplus", torch.int32),
        (384, torch.float16, "sigmoid", torch.int64),
    ],
)
def test_sequences_in_any_order(any_backend, experts, dtype, score_function, id_dtype):
    logits, valid = random_logits(150, experts, dtype=dtype), random_integers(4, 150) > 0
    ids = 2 * random_integers(4, 150, seed=1)  # so the odd sequences are empty
    logits.detach()[~valid] = math.nan
    ids = ids.masked_fill(~valid, -1).to(id_dtype)
    options = {"valid": valid, "sequence_ids": ids, "num_sequences": 8}
    compare_with_float64(logits, 2, any_backend, score_function=score_function, **options)


@pytest.mark.parametrize("order", ["packed", "interleaved"])
def test_sequences_change_within_a_blocks_range(backend, order):
    rows = 2 * 16 * torch.cuda.get_device_properties(0).multi_processor_count * 2 + 77
    token, valid = torch.arange(rows, device="cuda"), random_integers(4, rows) > 0
    ids = (token // 27 if order == "packed" else token) % 5
    options = {"valid": valid, "sequence_ids": ids.masked_fill(~valid, -1), "num_sequences": 5}
    compare_with_float64(random_logits(rows, 256, dtype=torch.bfloat16), 2, backend, **options)


def test_more_sequences_than_a_block_has_threads(any_backend):
    options = {"sequence_ids": random_integers(600, 900), "num_sequences": 600}
    compare_with_float64(random_logits(900, 8), 2, any_backend, **options)


def test_a_sequence_by_batch_tensor(any_backend):
    ids = torch.arange(3, device="cuda").expand(20, 3)
    compare_with_float64(random_logits(20, 3, 8), 2, any_backend, sequence_ids=ids, num_sequences=3)


def test_packed_documents_weigh_alike_whatever_their_length(any_backend):
    ids = sequence_ids_from_cu_seqlens(torch.tensor([0, 3, 3, 4], device="cuda"), 4)
    result = router_losses(
        tokens(A, A, A, B), 1, aux_coeff=1, sequence_ids=ids, num_sequences=3, backend=any_backend
    )
    assert result.tokens_per_expert.tolist() == [[3, 0], [0, 0], [0, 1]]
    assert_close(result.aux, 1.5)


@pytest.mark.parametrize("score_function", SCORE_FUNCTIONS)
def test_scores_sum_to_one_however_small_the_logits(any_backend, score_function):
    logits = (random_logits(40, 8).detach() - 300).requires_grad_()
    compare_with_float64(logits, 2, any_backend, score_function=score_function, z_coeff=0.0)


def test_top_k_tells_apart_logits_whose_scores_are_equal(any_backend):
    logits = torch.arange(30.0, 38.0, device="cuda")[None]  # every sigmoid rounds to 1
    result = router_losses(logits, 2, aux_coeff=1, score_function="sigmoid", backend=any_backend)
    assert result.tokens_per_expert.tolist() == [0] * 6 + [1, 1]


@pytest.mark.parametrize("score_function", SCORE_FUNCTIONS)
def test_an_expert_switched_off_with_minus_infinity(any_backend, score_function):
    logits = random_logits(40, 8)
    logits.detach()[:, 3] = -math.inf
    options = {"aux_coeff": 1.0, "z_coeff": 1e-3, "score_function": score_function}
    expected = reference.router(logits.clamp(min=-600), 2, **options)
    result = router_losses(logits, 2, backend=any_backend, **options)
    (result.aux + result.z).backward()
    assert_close(result.aux, expected.aux)
    assert_close(logits.grad, expected.aux_grad + expected.z_grad)


@pytest.mark.parametrize(
    ("experts", "dtype"), [(3, torch.float16), (8, torch.float32), (256, torch.bfloat16)]
)
def test_ties_go_to_the_lower_index(any_backend, experts, dtype):
    values = torch.tensor([-math.inf, -1.0, -0.0, 0.0, 2.0**-14, 1.0], dtype=dtype)

    @settings(max_examples=15, deadline=None, derandomize=True, database=None)
    @given(st.integers(1, experts), st.integers(1, len(values)), st.integers(0, 99))
    def check(topk, distinct, seed):
        logits = values[random_integers(distinct, 5, experts, seed=seed, device="cpu")]
        result = router_losses(logits.cuda(), topk, aux_coeff=1, backend=any_backend)
        assert torch.equal(result.tokens_per_expert.cpu(), reference.counts_of(logits, topk))

    check()


@pytest.mark.parametrize(("experts", "topk"), [(8, 2), (60, 4), (256, 8)])
@pytest.mark.parametrize("by_sequence", [False, True])
def test_fp32_logits_that_differ_only_in_their_last_bits(backend, experts, topk, by_sequence):
    """The kernels first rank by keys that lack those bits. One token in five has such a pair."""
    logits = random_logits(80, experts, device="cpu").detach()
    ranked = logits.argsort(1, descending=True)
    for token in range(0, 80, 5):
        lower, higher = ranked[token, topk - 1 : topk + 1].sort().values
        logits[token, lower] = logits[token, ranked[token, topk]]
        logits[token, higher] = logits[token, lower].nextafter(torch.tensor(math.inf))
    ids = torch.zeros(80, dtype=torch.int64, device="cuda")
    options = {"sequence_ids": ids, "num_sequences": 1} if by_sequence else {}
    result = router_losses(logits.cuda(), topk, aux_coeff=1, backend=backend, **options)
    assert torch.equal(result.tokens_per_expert.cpu().flatten(), reference.counts_of(logits, topk))


def test_a_balanced_router_has_loss_one_and_no_gradient(any_backend):
    logits = tokens([0.5, 0.5], [0.5, 0.5])
    aux = router_losses(logits, 2, aux_coeff=1, backend=any_backend).aux
    aux.backward()
    assert_close(aux, 1.0)
    assert not logits.grad.any()


@pytest.mark.parametrize("by_sequence", [False, True])
@pytest.mark.parametrize("rows", [0, 5])
def test_no_valid_tokens(any_backend, rows, by_sequence):
    logits = torch.full((rows, 8), math.nan, device="cuda", requires_grad=True)
    valid = torch.zeros(rows, dtype=torch.bool, device="cuda")
    options = {"sequence_ids": valid.long(), "num_sequences": 2} if by_sequence else {}
    aux, z, counts = router_losses(
        logits, 2, aux_coeff=1, z_coeff=1, valid=valid, backend=any_backend, **options
    )
    (aux + z).backward()
    assert (aux.item(), z.item(), counts.sum().item()) == (0, 0, 0)
    assert torch.equal(logits.grad, torch.zeros_like(logits))


def test_a_nan_in_a_valid_token_shows(any_backend):
    logits = tokens(A, [math.nan, 0.0])
    result = router_losses(logits, 1, aux_coeff=1, z_coeff=1, backend=any_backend)
    result.aux.backward()
    assert result.aux.isnan() and result.z.isnan() and logits.grad[1].isnan().all()


NOT_FINITE = {  # a token, and its top two experts
    "all -inf": ([-math.inf] * 8, [0, 1]),
    "+inf": ([0, 1, 2, math.inf, 5, 4, 3, 2], [3, 4]),
    "negative NaN": ([0, 1, 2, -math.nan, 5, 4, 3, 2], [3, 4]),
    "NaNs tie with +inf": ([0, math.inf, 2, -math.nan, 5, math.nan, 3, 2], [1, 3]),
}


@pytest.mark.parametrize(
    ("score_function", "dtype", "by_sequence"),
    [
        ("softmax", torch.float32, False),
        ("sigmoid", torch.bfloat16, False),
        ("sqrtsoftplus", torch.float16, False),
        ("sigmoid", torch.float32, True),
    ],
)
@pytest.mark.parametrize("case", NOT_FINITE)
def test_a_token_with_no_finite_maximum(any_backend, case, score_function, dtype, by_sequence):
    token, top = NOT_FINITE[case]
    logits = torch.tensor([token, list(range(8))], dtype=dtype)
    # A cast may drop a NaN's sign.
    logits[0] = logits[0].copysign(torch.tensor([math.copysign(1, x) for x in token], dtype=dtype))
    logits = logits.cuda().requires_grad_()
    options = {"score_function": score_function}
    if by_sequence:
        options.update(sequence_ids=torch.zeros(2, dtype=torch.int64).cuda(), num_sequences=1)
    aux, z, counts = router_losses(
        logits, 2, aux_coeff=1, z_coeff=1, backend=any_backend, **options
    )
    assert counts.flatten().nonzero().flatten().tolist() == [*top, 6, 7]

    (z_grad,) = torch.autograd.grad(z, logits, retain_graph=True)
    assert z.isnan() and z_grad[0].isnan().all() and z_grad[1].isfinite().all()
    (aux_grad,) = torch.autograd.grad(aux, logits)
    if (case, score_function) == ("+inf", "sigmoid"):  # which is 1
        expected = reference.router(logits.clamp(max=600), 2, aux_coeff=1, z_coeff=1, **options)
        assert_close(aux, expected.aux)
        assert_close(aux_grad, expected.aux_grad)
    else:
        assert aux.isnan() and aux_grad[0].isnan().all() and aux_grad[1].isfinite().all()


@pytest.mark.parametrize("bad_id", [-1, 8, 2**32, -(2**62)])
def test_an_id_out_of_range_gives_nan_and_touches_no_other_memory(any_backend, bad_id):
    logits, ids = random_logits(6, 8), torch.tensor([0, 1, bad_id, 1, 0, 0], device="cuda")
    options = {"sequence_ids": ids, "num_sequences": 8, "backend": any_backend}
    options["valid"] = torch.ones_like(ids, dtype=torch.bool)
    aux, z, counts = router_losses(logits, 2, aux_coeff=1, z_coeff=1, **options)
    aux.backward()
    assert aux.isnan() and z.isnan() and logits.grad.isnan().all()
    assert counts.sum() == 2 * 5
    with pytest.raises(IndexError, match=rf"sequence_ids\[2\] is {bad_id}; .* less than 8"):
        router_losses(logits, 2, aux_coeff=1, check=True, **options)


@pytest.mark.parametrize("layout", ["offset", "padded rows", "transposed"])
def test_memory_layout_changes_no_bit(any_backend, layout):
    dense = random_logits(33, 8)
    storage = torch.full((1000,), math.nan, device="cuda")
    strides = {"offset": (8, 1), "padded rows": (11, 1), "transposed": (1, 33)}[layout]
    other = storage.as_strided((33, 8), strides, 1).copy_(dense.detach()).requires_grad_()
    valid = (random_integers(4, 66) > 0)[::2]
    outcomes = []
    for logits, mask in (dense, valid.contiguous()), (other, valid):
        aux, z, _ = router_losses(
            logits, 2, aux_coeff=1, z_coeff=1, valid=mask, backend=any_backend
        )
        outcomes.append([aux, z, *torch.autograd.grad(aux + z, logits)])
    for first, second in zip(*outcomes, strict=True):
        assert_same_bits(first, second)


@pytest.mark.parametrize("score_function", SCORE_FUNCTIONS)
def test_float64_passes_gradcheck(score_function):
    def losses(logits):
        options = {"sequence_ids": torch.tensor([0, 1, 0, 0, 1]), "num_sequences": 2}
        return router_losses(
            logits, 2, aux_coeff=1, z_coeff=1, score_function=score_function, **options
        )[:2]

    assert torch.autograd.gradcheck(losses, random_logits(5, 4, dtype=torch.float64, device="cpu"))


def test_autocast_changes_nothing(any_backend):
    logits = random_logits(100, 256, dtype=torch.bfloat16)
    plain = router_losses(logits, 8, aux_coeff=1, z_coeff=1, backend=any_backend)
    with torch.autocast("cuda", torch.float16):
        cast = router_losses(logits, 8, aux_coeff=1, z_coeff=1, backend=any_backend)
    for first, second in zip(plain, cast, strict=True):
        assert_same_bits(first, second)


@pytest.mark.parametrize(("experts", "dtype"), [(8, torch.int64), (260, torch.int32)])
def test_an_integer_in_valid_counts_its_token_that_many_times(any_backend, experts, dtype):
    logits, repeats = random_logits(70, experts), random_integers(4, 70).to(dtype)
    options = {"aux_coeff": 0.5, "z_coeff": 0.25}
    aux, z, counts = router_losses(logits, 3, valid=repeats, **options, backend=any_backend)
    sources = torch.arange(70).repeat_interleave(repeats.cpu())
    expected = reference.router(logits.cpu()[sources], 3, **options)
    assert torch.equal(counts.cpu(), expected.counts)
    for found, value, rows in (
        (aux, expected.aux, expected.aux_grad),
        (z, expected.z, expected.z_grad),
    ):
        assert_close(found, value)
        (grad,) = torch.autograd.grad(found, logits, retain_graph=True)
        assert_close(grad, rows.new_zeros(70, experts).index_add(0, sources, rows))
