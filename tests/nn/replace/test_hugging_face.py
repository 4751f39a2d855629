"""Hugging Face models with their norms replaced, against the unmodified ones."""

import copy
import importlib

import pytest
import torch

from pytriton_ops import RMSNorm, replace_rmsnorm
from tests.nn.running import HIDDEN, norm_launches, randomised
from tests.norm.inputs import BF16, FP32, normal
from tests.support.accuracy import assert_same_bits, relative_rms_error
from tests.support.device import record

transformers = pytest.importorskip("transformers")

WIDTH = 32  # of every norm, so that few kernels are compiled
DENSE = {
    "vocab_size": 64,
    "hidden_size": WIDTH,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
# Every expert is chosen, so that a difference in the last bit cannot change the routing.
MOE = {"moe_intermediate_size": 16, "num_experts_per_tok": 2, "experts_implementation": "eager"}
LATENT = {
    "q_lora_rank": WIDTH,
    "kv_lora_rank": WIDTH,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 8,
    "n_routed_experts": 2,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}
FAMILIES = {  # the settings, and the number of norms
    "llama": ({}, 5),
    "qwen3": ({"head_dim": WIDTH}, 9),
    "qwen3_moe": ({"head_dim": WIDTH, "num_experts": 2, **MOE}, 9),
    "gemma3_text": ({"head_dim": WIDTH}, 13),
    "olmo2": ({}, 9),
    "deepseek_v3": ({**MOE, **LATENT}, 9),
}


def tiny(family, dtype=FP32, **settings):
    torch.manual_seed(0)
    settings = {**DENSE, **FAMILIES.get(family, [{}])[0], **settings}
    config = transformers.AutoConfig.for_model(family, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            # Norm weights of exactly 1 would hide the order of rounding.
            weight.add_(torch.randn_like(weight) * (0.3 if "norm" in name else 0.1))
    return model.cuda()


def tokens():
    return torch.randint(3, 64, (2, 12), generator=torch.Generator().manual_seed(0)).cuda()


def results(model, text, autocast=False):
    with torch.autocast("cuda", BF16, enabled=autocast):
        output = model(input_ids=text, labels=text, use_cache=False)
    output.loss.backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters()}
    return {"loss": output.loss, "logits": output.logits, **gradients}


def replaced_results(model, text, backend, norms, autocast=False):
    model = copy.deepcopy(model)
    report = replace_rmsnorm(model, backend=backend)
    assert (len(report.replaced), report.left) == (norms, {})
    with record() as seen:
        found = results(model, text, autocast)
    assert norm_launches(seen) == (norms, norms)
    return found


def assert_all_close(found, expected, limit):
    assert found.keys() == expected.keys()
    for name, value in found.items():
        assert value.dtype == expected[name].dtype
        assert relative_rms_error(value, expected[name]) < limit, name


@pytest.mark.parametrize("family", FAMILIES)
def test_loss_and_every_gradient_in_float32(family):
    model = tiny(family)
    expected = results(copy.deepcopy(model), tokens())
    for backend in ("cuda", "triton"):
        found = replaced_results(model, tokens(), backend, FAMILIES[family][1])
        assert_all_close(found, expected, 256 * torch.finfo(FP32).eps)


@pytest.mark.parametrize(
    ("family", "autocast"), [*[(family, False) for family in FAMILIES], ("qwen3", True)]
)
def test_loss_and_every_gradient_in_bfloat16(family, autocast):
    """The replaced model differs from the unmodified one by no more than bf16's own noise."""
    model = tiny(family, FP32 if autocast else BF16)
    expected = results(copy.deepcopy(model), tokens(), autocast)
    for backend in ("cuda", "triton"):
        found = replaced_results(model, tokens(), backend, FAMILIES[family][1], autocast)
        assert_all_close(found, expected, 8 * torch.finfo(BF16).eps)


@pytest.mark.parametrize("name", ["Llama", "Gemma3", "Gemma4", "Olmo2"])
@pytest.mark.parametrize(("x_dtype", "weight_dtype"), [(BF16, BF16), (BF16, FP32)])
def test_dtype_and_order_of_rounding_stay(backend, name, x_dtype, weight_dtype):
    original = randomised(norm_class(name, "RMSNorm")(HIDDEN).cuda()).to(weight_dtype)
    norm, x = copy.deepcopy(original), normal(64, HIDDEN, dtype=x_dtype)
    replace_rmsnorm(norm, backend=backend)
    assert norm.zero_centered_gamma == (name == "Gemma3")
    with record() as seen:
        y, expected = norm(x), original(x)
    assert norm_launches(seen) == (1, 0) and y.dtype == expected.dtype
    # Another order changes a quarter of the elements. Another sum tips about 1 rounding in 2^15.
    assert (y != expected).float().mean() < 0.001


def norm_class(name, suffix, folder=None):
    folder = folder or name.lower()
    return getattr(
        importlib.import_module(f"transformers.models.{folder}.modeling_{folder}"), name + suffix
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_save_pretrained_and_back(family, tmp_path):
    model = tiny(family, BF16)
    state = copy.deepcopy(model.state_dict())
    replace_rmsnorm(model)
    model.save_pretrained(tmp_path)
    loaded, notes = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, dtype=BF16, output_loading_info=True
    )
    assert not any(notes.values())
    assert not any(isinstance(module, RMSNorm) for module in loaded.modules())
    assert list(loaded.state_dict()) == list(model.state_dict()) == list(state)
    for name, value in loaded.state_dict().items():
        # Some releases make DeepSeek's routing bias in bf16, and load it in fp32.
        is_bias = name.endswith("e_score_correction_bias")
        assert_same_bits(value, state[name].to(value.dtype) if is_bias else state[name])
    model.load_state_dict(loaded.state_dict(), strict=True)


@pytest.mark.parametrize(("family", "initial"), [("llama", 1), ("gemma3_text", 0)])
def test_the_models_own_initialisation_still_finds_its_norms(family, initial):
    model = tiny(family)
    replace_rmsnorm(model)
    model._init_weights(model.model.norm)
    assert model.model.norm.weight.tolist() == [initial] * WIDTH


@pytest.mark.long
def test_smollm2s_real_weights():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=FP32).cuda()
    except OSError as error:
        pytest.skip(f"needs {name}: {error}")
    sentence = "The capital of France is Paris, and the capital of Italy is Rome."
    text = tokenizer(sentence, return_tensors="pt").input_ids.cuda()
    expected = results(copy.deepcopy(model), text)
    assert expected["loss"] < 3  # untrained, it would be ln(49152), or 10.8
    for backend in ("cuda", "triton"):
        found = replaced_results(model, text, backend, norms=61)
        # 15 times as many layers as the tiny models have, so 4 times their noise.
        assert_all_close(found, expected, 1024 * torch.finfo(FP32).eps)
