import pytest
import torch
from megatron.core.packed_seq_params import PackedSeqParams

from pytriton_ops.integrations.megatron import patch
from tests.integrations.megatron.heads import run_heads
from tests.integrations.megatron.support import HIDDEN, VOCAB, tiny_config
from tests.support.accuracy import FP32_NOISE, relative_rms_error
from tests.support.device import record

pytestmark = pytest.mark.usefixtures("one_rank")


def batch(rows=2):
    generator = torch.Generator().manual_seed(1)
    labels = torch.randint(VOCAB, (rows, 16), generator=generator)
    return labels.cuda(), (torch.rand(rows, 16, generator=generator) > 0.25).float().cuda()


def pack(boundaries, padded=None):
    boundaries, padded = (
        None if values is None else torch.tensor(values, dtype=torch.int32, device="cuda")
        for values in (boundaries, padded)
    )
    return PackedSeqParams("thd", boundaries, boundaries, padded, padded)


def plain():
    return *batch(), {}


def weights():
    labels, mask = batch()
    return labels, mask * (labels % 4 + 1) / 4, {}


def weights_and_an_input_mask():
    return *weights()[:2], input_mask()[2]


def weights_that_sum_to_less_than_one():
    labels, mask = batch()
    return labels, mask / 128, {}


def labels_of_minus_100():
    labels, mask = batch()
    return labels.where(labels % 3 > 0, -100), mask, {}


def boolean_mask():
    return batch()[0], batch()[1].bool(), {}


def no_mask():
    return batch()[0], None, {}


def no_labels():
    tokens, mask = batch()
    return None, mask, {"input_ids": tokens}


def input_mask():
    return *batch(), {"mtp_input_mask": batch()[0] % 5 != 0}


def no_labels_and_an_input_mask():
    return None, batch()[1], no_labels()[2] | input_mask()[2]


def pack_that_ends_early():
    return *batch(1), {"packed_seq_params": pack([0, 5, 11])}


def padded_pack():
    labels, mask = batch(1)
    mask[:, 5:8] = mask[:, 14:] = 0
    return labels, mask, {"packed_seq_params": pack([0, 5, 11], [0, 8, 16])}


def hybrid_model_arguments():
    main = torch.ones(16, 2, HIDDEN, device="cuda", requires_grad=True)
    return *batch(), {"main_hidden_states": main, "scale_logits_fn": lambda logits: logits / 3}


def evaluation():
    return *batch(), {"is_training": False}


def assert_same_as_megatron(ours, theirs):
    assert ours.logged == pytest.approx(theirs.logged, rel=FP32_NOISE)
    assert relative_rms_error(ours.states_grad, theirs.states_grad) < FP32_NOISE
    if theirs.weight_grad is None:
        assert ours.weight_grad is None
    else:
        assert relative_rms_error(ours.weight_grad, theirs.weight_grad) < FP32_NOISE


def compare(inputs, backend=None, **fields):
    config = tiny_config(mtp_num_layers=2, **fields)
    labels, mask, arguments = inputs()
    with patch(backend=backend, self_check=False), record() as activity:
        ours = run_heads(config, labels, mask, **arguments)
    assert_same_as_megatron(ours, run_heads(config, labels, mask, **arguments))
    return activity.kernel_names


@pytest.mark.parametrize("per_token", [False, True])
@pytest.mark.parametrize(
    "inputs",
    [
        plain,
        weights,
        weights_and_an_input_mask,
        boolean_mask,
        no_mask,
        no_labels,
        input_mask,
        no_labels_and_an_input_mask,
        pack_that_ends_early,
        padded_pack,
        weights_that_sum_to_less_than_one,
        labels_of_minus_100,
        hybrid_model_arguments,
        evaluation,
    ],
)
def test_gradients_and_logs_are_megatrons(inputs, per_token):
    assert any("mtp" in name for name in compare(inputs, calculate_per_token_loss=per_token))


@pytest.mark.parametrize(
    "fields",
    [
        {"mtp_detach_heads": True},
        {"mtp_ce_loss_weight": 0.3, "mtp_loss_scaling_factor": 0.7},
        {"mtp_normalize_loss_by_main_tokens": True, "calculate_per_token_loss": True},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_options_of_the_config(fields, backend):
    assert any("mtp" in name for name in compare(plain, backend, **fields))


def padded_pack_without_a_mask():
    labels, _, arguments = padded_pack()
    return labels, None, arguments


def padding_that_is_not_masked():
    return *batch(1), {"packed_seq_params": pack([0, 4, 8], [0, 8, 14])}


def unmasked_padding_and_no_labels():
    tokens, mask, arguments = padding_that_is_not_masked()
    return None, mask, {"input_ids": tokens, **arguments}


@pytest.mark.parametrize("layout", ["zigzag", "contiguous"])
@pytest.mark.parametrize("per_token", [False, True])
@pytest.mark.parametrize(
    "inputs",
    [padded_pack_without_a_mask, padding_that_is_not_masked, unmasked_padding_and_no_labels],
)
def test_padding_counts_as_in_megatron(inputs, per_token, layout):
    assert "mtp_sum" in compare(
        inputs, calculate_per_token_loss=per_token, attention_cp_layout=layout
    )


def test_says_when_it_leaves_the_loss_to_megatron():
    with pytest.warns(UserWarning, match="not fused with mtp_kl_loss_weight"):
        assert not any("mtp_sum" in name for name in compare(plain, mtp_kl_loss_weight=0.5))


def test_a_mask_of_zeros_gives_zeros():
    labels, mask = batch()
    with patch():
        result = run_heads(tiny_config(mtp_num_layers=2), labels, mask * 0)
    assert not result.states_grad.any()
    assert result.logged["mtp_1 loss"] == 0


@pytest.mark.parametrize("per_token", [False, True])
def test_an_early_backward_ends_each_depth_before_the_next_begins(per_token):
    launched = compare(weights, mtp_loss_early_backward=True, calculate_per_token_loss=per_token)
    assert launched[2:] == ["mtp_sum", "mtp_finish", "mtp_backward"] * 2


def test_a_bad_weight_can_be_named():
    labels, mask = batch()
    mask[0, 3] = -1
    with patch(check=True), pytest.raises(ValueError, match=r"loss_mask\[0, 3\] is -1"):
        run_heads(tiny_config(mtp_num_layers=2), labels, mask)


def test_megatrons_own_loss_can_be_kept():
    with patch(mtp_loss=False), record() as activity:
        run_heads(tiny_config(mtp_num_layers=2), *batch())
    assert not activity.kernel_names
