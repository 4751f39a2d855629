"""Checkpoints, the meta device, and the flag that Megatron reads on the weight."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)

from pytriton_ops import GatedRMSNorm, RMSNorm, replace_rmsnorm
from tests.nn.running import HIDDEN, randomised, run_and_check
from tests.norm.inputs import BF16, FP32, normal
from tests.support.accuracy import assert_same_bits


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=not isinstance(value, nn.Module))


def loaded(norm, assign):
    norm.load_state_dict({"weight": torch.ones(4)}, assign=assign)
    return norm


def with_new_weight(norm):
    norm.weight = nn.Parameter(torch.ones(4))
    return norm


CHANGES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda norm: pickle.loads(pickle.dumps(norm)),
    "torch.save": through_a_file,
    "cast": lambda norm: norm.to(BF16),
    "cpu": lambda norm: norm.cpu(),
    "meta": lambda norm: norm.to("meta"),
    "to_empty": lambda norm: nn.Sequential(norm).to("meta").to_empty(device="cuda")[0],
    "load": lambda norm: loaded(norm, assign=False),
    "assign": lambda norm: loaded(norm, assign=True),
    "setattr": with_new_weight,
}


@pytest.fixture(params=[None, "swap", "overwrite"])
def conversion_mode(request):
    """The ways in which torch can be told to convert parameters."""
    torch.__future__.set_swap_module_params_on_conversion(request.param == "swap")
    torch.__future__.set_overwrite_module_params_on_conversion(request.param == "overwrite")
    yield
    torch.__future__.set_swap_module_params_on_conversion(False)
    torch.__future__.set_overwrite_module_params_on_conversion(False)


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_sequence_parallel_survives(change, conversion_mode):
    for flag in (True, False):
        assert change(RMSNorm(4, sequence_parallel=flag)).weight.sequence_parallel is flag
        set_by_hand = RMSNorm(4, sequence_parallel=not flag)
        set_by_hand.weight.sequence_parallel = flag
        assert change(set_by_hand).weight.sequence_parallel is flag
    assert not hasattr(change(RMSNorm(4)).weight, "sequence_parallel")


def test_sequence_parallel_survives_a_whole_life():
    norm = RMSNorm(4, sequence_parallel=True, device="meta")
    assert norm.weight.sequence_parallel
    norm.to_empty(device="cuda").reset_parameters()
    norm = copy.deepcopy(norm.to(BF16))
    assert norm.weight.sequence_parallel and norm.weight.tolist() == [1] * 4


@pytest.mark.parametrize("zero_centered", [False, True])
def test_reset_parameters(zero_centered):
    norm = RMSNorm(4, 1e-5, True, BF16, zero_centered, device="meta")
    norm.reset_parameters()
    weight = norm.weight
    assert isinstance(weight, nn.Parameter) and weight.is_cuda and weight.dtype == BF16
    assert weight.sequence_parallel and weight.tolist() == [1 - zero_centered] * 4
    randomised(norm).reset_parameters()
    assert norm.weight is weight and weight.tolist() == [1 - zero_centered] * 4


def test_the_first_real_forward_makes_a_meta_weight():
    with torch.device("meta"):
        norm = RMSNorm(HIDDEN, sequence_parallel=True)
    x = normal(6, HIDDEN)
    assert norm(x.to("meta")).is_meta and norm.weight.is_meta
    with torch.inference_mode():
        norm(x)
    assert norm.weight.sequence_parallel and norm.weight.tolist() == [1] * HIDDEN
    run_and_check(norm, x, FP32)


def test_a_frozen_meta_weight_stays_frozen():
    norm = RMSNorm(4, device="meta").requires_grad_(False)
    norm(torch.ones(4))
    assert norm.weight.device.type == "cpu" and not norm.weight.requires_grad


def test_a_real_weight_that_went_to_meta_is_not_invented():
    reset, assigned, emptied = (RMSNorm(4, device="meta") for _ in range(3))
    reset.reset_parameters()
    for norm in (RMSNorm(4), reset, loaded(assigned, assign=True), emptied.to_empty(device="cpu")):
        with pytest.raises(ValueError, match="weight is on meta"):
            norm.to("meta")(torch.ones(4))


def test_writes_extra_state_as_te_does():
    state = through_a_file(nn.Sequential(RMSNorm(4)).state_dict())
    assert list(state) == ["0.weight", "0._extra_state"]
    extra = state["0._extra_state"]
    assert (extra.shape, extra.dtype, extra.device.type) == ((0,), torch.uint8, "cpu")


@pytest.mark.parametrize("extra_state", [False, True])
@pytest.mark.parametrize(
    "extra", [{}, {"0._extra_state": None}, {"0._extra_state": torch.empty(0, dtype=torch.uint8)}]
)
def test_strict_loading_with_or_without_extra_state(extra_state, extra):
    model, state = (
        nn.Sequential(RMSNorm(4, extra_state=extra_state)),
        {"0.weight": normal(4), **extra},
    )
    model.load_state_dict(state, strict=True)
    assert_same_bits(model[0].weight, state["0.weight"])
    assert list(state) == ["0.weight", *extra]


def test_strict_loading_is_still_strict():
    result = RMSNorm(4).load_state_dict({"bias": torch.ones(4)}, strict=False)
    assert (result.missing_keys, result.unexpected_keys) == (["weight"], ["bias"])


def test_saving_for_torch_and_hugging_face():
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    ours = randomised(RMSNorm(4, extra_state=False))
    for theirs in (nn.RMSNorm(4), llama.LlamaRMSNorm(4)):
        theirs.load_state_dict(through_a_file(ours.state_dict()), strict=True)
        back = RMSNorm(4)
        back.load_state_dict(theirs.state_dict(), strict=True)
        assert_same_bits(back.weight, ours.weight)


def replaced():
    norm = nn.RMSNorm(4, device="cuda")
    replace_rmsnorm(norm)
    return norm


@pytest.mark.parametrize(
    ("make", "strict"),
    [(lambda: RMSNorm(4), True), (replaced, True), (lambda: RMSNorm(4, extra_state=False), False)],
    ids=["default", "replaced", "no extra state"],
)
def test_distributed_checkpoint_of_a_wrapped_model(make, strict):
    source, target = randomised(make()), make()
    state = get_model_state_dict(torch.compile(nn.Sequential(source), backend="eager"))
    wrapped = torch.compile(nn.Sequential(target), backend="eager")
    set_model_state_dict(wrapped, state, options=StateDictOptions(strict=strict))
    assert_same_bits(target.weight, source.weight)


@pytest.mark.parametrize("first", ["forward", "compiled forward", "reset_parameters"])
@pytest.mark.parametrize("kind", [RMSNorm, GatedRMSNorm])
def test_an_optimizer_that_was_given_a_meta_weight_trains_it(kind, first):
    norm, x = kind(8, 0.0, device="meta"), torch.ones(4, 8, device="cuda")
    optimizer = torch.optim.SGD(norm.parameters(), lr=0.5)
    inputs, factor = ((x,), 1) if kind is RMSNorm else ((x, 100 * x), 100)
    norm(*[each.to("meta") for each in inputs])
    if first == "reset_parameters":
        norm.reset_parameters()
    run = torch.compile(norm, backend="aot_eager") if first == "compiled forward" else norm
    (run(*inputs).sum() / factor).backward()
    optimizer.step()
    assert norm.weight.tolist() == pytest.approx([1 - 2] * 8, rel=2.0**-20)


def test_a_zero_centred_norm_in_a_transformers_model(tmp_path):
    transformers = pytest.importorskip("transformers")

    class Model(transformers.PreTrainedModel):
        config_class = transformers.PretrainedConfig

        def __init__(self, config):
            super().__init__(config)
            for name in config.norms:
                self.add_module(name, RMSNorm(8, 0.0, zero_centered_gamma=True, extra_state=False))
            self.post_init()

    def results(model):
        return [
            norm(torch.ones(8, device=norm.weight.device))[0].item() for norm in model.children()
        ]

    model = Model(transformers.PretrainedConfig(norms=["stored"]))
    assert results(model) == [1]
    nn.init.ones_(model.stored.weight)
    model.save_pretrained(tmp_path)
    assert results(Model.from_pretrained(tmp_path, norms=["stored", "missing"])) == [2, 1]
