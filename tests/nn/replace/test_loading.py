"""The swap holds however transformers loads a model, and whatever else has patched it."""

import copy
import importlib.util
import types

import pytest
import torch
from torch import nn

from pytriton_ops import replace_rmsnorm
from tests.nn.replace.test_hugging_face import (
    WIDTH,
    assert_all_close,
    results,
    tiny,
    tokens,
    transformers,
)
from tests.nn.running import norm_launches, randomised
from tests.norm.inputs import BF16, FP32, normal
from tests.support.device import record

NORMS = 9
# Without Hugging Face's package, the name finds this repository's folder, which has no file.
HAS_HUB = getattr(importlib.util.find_spec("kernels"), "origin", None) is not None
HUB_NORMS = NORMS if HAS_HUB else 0
NOISE = 256 * torch.finfo(FP32).eps


def assert_ours_run(model, expected, norms=NORMS):
    model.zero_grad()
    with record() as seen:
        found = results(model, tokens())
    assert norm_launches(seen) == (norms, norms)
    assert_all_close(found, expected, NOISE)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """A Qwen3's folder, and its results."""
    model, folder = tiny("qwen3"), tmp_path_factory.mktemp("qwen3")
    model.save_pretrained(folder)
    return folder, results(model, tokens())


@pytest.fixture
def hub_calls(monkeypatch):
    """Stands a local layer in for the Hub's norm, and lists its calls. The Hub has no others."""
    calls = []
    if not HAS_HUB:
        return calls
    kernels = importlib.import_module("kernels")

    class LigerRMSNorm(nn.Module):
        def forward(self, hidden_states):
            calls.append(self)
            return nn.functional.rms_norm(
                hidden_states, self.weight.shape, self.weight, self.variance_epsilon
            )

    def load(repository):
        if repository.layer_name != "LigerRMSNorm":
            raise FileNotFoundError(repository.layer_name)
        return LigerRMSNorm

    monkeypatch.setattr(kernels.LayerRepository, "load", load)
    layers = importlib.import_module(kernels.LayerRepository.__module__)
    monkeypatch.setattr(layers, "_CACHED_LAYER", {})
    return calls


OFFLOADED = {
    "model.embed_tokens": 0,
    "model.rotary_emb": 0,
    "model.layers.0": 0,
    "model.layers.1": "cpu",
    "model.norm": 0,
    "lm_head": 0,
}


def load(folder, device_map=None):
    if device_map:
        pytest.importorskip("accelerate")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, device_map=device_map)
    return model if device_map else model.cuda()


@pytest.mark.parametrize("hub_is_cached", [False, True])
@pytest.mark.parametrize("device_map", [None, "cuda"])
def test_default_loading_and_changes_of_mode(stored, hub_calls, device_map, hub_is_cached):
    folder, expected = stored
    if hub_is_cached and not HAS_HUB:
        pytest.skip("needs Hugging Face's kernels package")
    if hub_is_cached:
        load(folder).train()(tokens())
        assert len(hub_calls) == HUB_NORMS
    model = load(folder, device_map)
    report = replace_rmsnorm(model)
    assert (len(report.replaced), report.left) == (NORMS, {})
    hub_calls.clear()
    for training in (False, True, False):
        assert_ours_run(model.train(training), expected)
    assert not hub_calls

    report.undo()
    with record() as seen:
        model.train()(tokens())
    assert len(hub_calls) == HUB_NORMS and norm_launches(seen) == (0, 0)


def test_a_device_map_that_offloads_keeps_accelerates_hooks(stored, hub_calls):
    folder, expected = stored
    model = load(folder, OFFLOADED)
    assert model.model.layers[1].input_layernorm.weight.is_meta
    report = replace_rmsnorm(model)
    for training in (False, True):
        with torch.no_grad(), record() as seen:
            logits = model.train(training)(tokens()).logits
        assert norm_launches(seen) == (NORMS, 0) and not hub_calls
        assert_all_close({"logits": logits}, {"logits": expected["logits"]}, NOISE)
    report.undo()
    model(tokens())
    assert len(hub_calls) == HUB_NORMS


@pytest.mark.parametrize("way", ["instance", "class"])
def test_after_liger(stored, way, monkeypatch):
    liger = pytest.importorskip("liger_kernel.transformers")
    modeling = importlib.import_module("transformers.models.qwen3.modeling_qwen3")
    monkeypatch.setattr(modeling, "Qwen3RMSNorm", modeling.Qwen3RMSNorm)  # Liger overwrites it
    only_norms = {"rope": False, "swiglu": False, "fused_linear_cross_entropy": False}
    model = tiny("qwen3")
    state = model.state_dict()
    liger.apply_liger_kernel_to_qwen3(model=model if way == "instance" else None, **only_norms)
    if way == "class":
        model = tiny("qwen3")
        model.load_state_dict(state)
    assert "Liger" in repr(model.model.norm)

    report = replace_rmsnorm(model)
    assert len(report.replaced) == NORMS and "eps=1e-06" in repr(model.model.norm)
    assert_ours_run(model, stored[1])
    report.undo()
    with record() as seen:
        model.model.norm(normal(6, WIDTH))
    assert seen.kernel_names == ["_rms_norm_forward_kernel"]


@pytest.mark.parametrize("name", ["LigerRMSNorm", "LigerRMSNormForGemma"])
@pytest.mark.parametrize("weight_dtype", [BF16, FP32])
def test_ligers_rounding_and_dtype_stay(name, weight_dtype):
    kind = getattr(pytest.importorskip("liger_kernel.transformers.rms_norm"), name)
    original = randomised(kind(WIDTH).cuda()).to(weight_dtype)
    norm, x = copy.deepcopy(original), normal(128, WIDTH, dtype=BF16)
    assert replace_rmsnorm(norm).replaced
    y, expected = norm(x), original(x)
    assert y.dtype == expected.dtype and (y != expected).float().mean() < 0.01


def test_a_mode_of_ligers_that_is_no_convention_is_left():
    kind = pytest.importorskip("liger_kernel.transformers.rms_norm").LigerRMSNorm
    with pytest.warns(UserWarning, match="casting mode 'none'"):
        replace_rmsnorm(kind(WIDTH, casting_mode="none"))


def test_weights_that_are_empty_between_calls_as_under_zero_3(stored):
    def gather(norm, *_):
        norm.weight.data = norm.weight.ds_tensor

    def release(norm, *_):
        norm.weight.data = norm.weight.new_empty(0)

    model = tiny("qwen3")
    norms = [each for each in model.modules() if "Norm" in type(each).__name__]
    for norm in norms:
        norm.weight.ds_shape, norm.weight.ds_tensor = norm.weight.shape, norm.weight.data
        release(norm)
        norm.register_forward_pre_hook(gather)
        norm.register_forward_hook(release)
        norm.register_full_backward_pre_hook(gather)
    assert len(replace_rmsnorm(model).replaced) == NORMS
    assert all(norm.weight.shape == (0,) for norm in norms)
    assert_ours_run(model, stored[1])


def test_a_forward_that_the_user_has_bound_is_left():
    model = tiny("qwen3")
    model.model.norm.forward = types.MethodType(lambda self, x: x, model.model.norm)
    assert "patched" in replace_rmsnorm(model).left["model.norm"]


def test_a_model_for_multi_token_prediction_builds_after_the_swap():
    from transformers.modeling_layers import MtpModel

    model = tiny("deepseek_v3", num_mtp_layers=1)
    keys = list(MtpModel(model, 1).state_dict())
    replace_rmsnorm(model)
    mtp = MtpModel(model, 1).cuda()
    assert list(mtp.state_dict()) == keys
    with record() as seen:
        mtp.layers[0].enorm(normal(6, WIDTH))
    assert norm_launches(seen) == (1, 0) and mtp.layers[0].enorm.eps == model.config.rms_norm_eps
