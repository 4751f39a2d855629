"""`patch(cross_entropy=...)` gives Megatron's losses, gradients and metrics.

tests/system/layouts has the parallel layouts.
"""

import pytest
import torch
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.models.gpt import GPTModel
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.tensor_parallel import vocab_parallel_cross_entropy
from megatron.core.transformer.multi_token_prediction import MTPLossLoggingHelper

from pytriton_ops import cross_entropy
from pytriton_ops.integrations.megatron import patch
from tests.integrations.megatron.heads import Log
from tests.integrations.megatron.support import VOCAB, tiny_config, tiny_gpt, token_losses
from tests.losses.cross_entropy.reference import inputs, step
from tests.support.accuracy import FP32_NOISE, relative_rms_error
from tests.support.device import record

pytestmark = pytest.mark.usefixtures("one_rank")

FORMS = ["logits", "linear"]
THROUGH_A_MODEL = 8 * FP32_NOISE  # a gradient passes through about a hundred operators


def train(model, **options):
    """The losses and every gradient, what is logged, and the widths that the output layer gave."""
    model.zero_grad()
    widths, log = [], Log()
    hook = model.output_layer.register_forward_hook(
        lambda _layer, _input, output: widths.append(output[0].shape[-1])
    )
    with patch(**options), record() as activity:
        losses = token_losses(model)
        losses.backward(torch.linspace(0, 1, losses.numel(), device="cuda").view_as(losses))
    hook.remove()
    MTPLossLoggingHelper.track_mtp_metrics(1.0, 0, log)
    MTPLossLoggingHelper.reset_metrics_tracker()
    tensors = {"losses": losses} | {name: p.grad for name, p in model.named_parameters()}
    return tensors, log, widths, activity.kernel_names.count("cross_entropy_backward")


def compare(model, form, **options):
    """Returns how many of the heads made whole logits, and how many used our kernels."""
    expected, expected_log, *_ = train(model, mtp_loss=False)
    found, log, widths, launches = train(model, cross_entropy=form, **options)
    for name, tensor in expected.items():
        assert relative_rms_error(found[name], tensor) < THROUGH_A_MODEL, name
    assert log == pytest.approx(expected_log, rel=THROUGH_A_MODEL)
    assert any("acceptance" in name and value > 0 for name, value in log.items())
    assert len(widths) == 3  # the layer's hooks have run
    return widths.count(VOCAB), launches


def gpt(**fields):
    return tiny_gpt(tiny_config(mtp_num_layers=2, **fields))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"mtp_loss_early_backward": True},
        {"mtp_detach_heads": True},
        {"use_mup": True, "mup_output_mult": 0.3},
    ],
    ids=lambda fields: next(iter(fields), "plain"),
)
def test_the_main_loss_and_every_depth(form, fields):
    assert compare(gpt(**fields), form) == (3 if form == "logits" else 0, 3)


def test_the_backend_is_the_one_asked_for():
    assert compare(gpt(), "linear", backend="torch") == (0, 0)


def test_megatrons_mtp_loss_uses_the_logits_form():
    assert compare(gpt(), "linear", mtp_loss=False) == (2, 3)


def test_an_output_layer_that_needs_its_logits_keeps_them():
    model = gpt()
    model.output_layer.bias = torch.nn.Parameter(torch.zeros(VOCAB, device="cuda"))
    with pytest.warns(UserWarning, match="stay whole, because of the output layer's bias"):
        assert compare(model, "linear") == (3, 3)


def test_megatrons_loss_runs_where_it_promises_more():
    model = gpt()
    model.config.cross_entropy_mxfp8_grad = True
    with pytest.warns(UserWarning, match="cross_entropy_mxfp8_grad"):
        assert compare(model, "linear") == (3, 0)


def test_logits_and_other_output_processors_are_left_alone():
    model, tokens = tiny_gpt(tiny_config()), torch.ones(1, 4, dtype=torch.int64, device="cuda")
    with patch(cross_entropy="linear"):
        assert model(tokens, tokens, None).shape == (1, 4, VOCAB)
        assert model(tokens, tokens, None, None, tokens, output_processor=lambda **_: 7) == 7


def test_a_label_out_of_range_can_be_named():
    model, tokens = tiny_gpt(tiny_config()), torch.ones(1, 4, dtype=torch.int64, device="cuda")
    with patch(cross_entropy="linear", check=True), pytest.raises(IndexError, match="is 32"):
        model(tokens, tokens, None, labels=tokens * VOCAB)


def test_undo_restores_the_methods():
    def methods():
        return (
            LanguageModule.compute_language_model_loss,
            GPTModel._postprocess,
            HybridModel.forward,
        )

    before = methods()
    with patch(cross_entropy="linear"):
        assert not set(methods()) & set(before)
    assert methods() == before
    with pytest.raises(ValueError, match="cross_entropy is 'fused'; expected 'logits' or"):
        patch(cross_entropy="fused")


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_the_function_is_megatrons_with_its_smoothing_converted(backend, smoothing):
    logits, labels, loss_grad = inputs(5, 2, 301)
    arguments = logits, labels.clamp(min=0), loss_grad
    theirs = step(*arguments, lambda x, y: vocab_parallel_cross_entropy(x.clone(), y, smoothing))
    ours = step(*arguments, cross_entropy, label_smoothing=smoothing * 301 / 300, backend=backend)
    assert max(map(relative_rms_error, ours, theirs)) < FP32_NOISE
