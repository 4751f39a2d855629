"""A copy of a patched model runs its own weights, and keeps the patch."""

import copy
import pickle
import types

import pytest
import torch
from torch import nn

from pytriton_ops.integrations.transformers import patch
from tests.integrations.transformers.test_patching import NOISE, ROUTED, padding, step
from tests.nn.replace.test_hugging_face import assert_all_close, tiny, tokens
from tests.nn.running import norm_launches
from tests.support.device import record

COPIERS = {"deepcopy": copy.deepcopy, "pickle": lambda model: pickle.loads(pickle.dumps(model))}


def with_ligers_norms(model):
    liger = pytest.importorskip("liger_kernel.transformers.monkey_patch")
    liger._patch_rms_norm_module(model.model.norm, eps=model.config.rms_norm_eps)


def with_bound_forwards(model):
    """As Accelerate leaves them when it removes its hooks."""
    for module in model, model.model.norm:
        module.forward = types.MethodType(type(module).forward, module)


def halve_weights(model):
    with torch.no_grad():
        for weight in model.parameters():
            weight /= 2
    return model


@pytest.mark.parametrize("prepare", [None, with_ligers_norms, with_bound_forwards])
@pytest.mark.parametrize("copier", COPIERS)
def test_a_copy_and_its_copy(copier, prepare):
    model = tiny("qwen3_moe", **ROUTED)
    expected, _ = step(halve_weights(copy.deepcopy(model)))
    if prepare:
        prepare(model)
    report = patch(model)
    twin = halve_weights(COPIERS[copier](COPIERS[copier](model)))
    report.undo()
    found, launches = step(twin)
    assert launches
    assert_all_close(found, expected, NOISE)


@pytest.fixture
def copies_in_place_of_nccl(monkeypatch):
    """The simulator has no NCCL. The rest of `nn.DataParallel` runs as it is."""
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")

    def broadcast(tensors, devices):
        return [[each.detach().to(device) for each in tensors] for device in devices]

    def add(of_devices, device):
        return tuple(sum(x.to(device) for x in each) for each in zip(*of_devices, strict=True))

    monkeypatch.setattr(nn.parallel.comm, "broadcast_coalesced", broadcast)
    monkeypatch.setattr(nn.parallel.comm, "reduce_add_coalesced", add)


def step_of_two_replicas(model):
    inputs = {"input_ids": tokens(), "labels": tokens(), "attention_mask": padding()}
    # At its first call transformers hooks the routers, which two replicas would race to do twice.
    with torch.no_grad():
        model(**inputs, use_cache=False)
    with record() as seen:
        output = nn.DataParallel(model, [0, 1])(**inputs, use_cache=False)
        output.loss.mean().backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters()}
    return {"loss": output.loss, "aux": output.aux_loss, **gradients}, seen


@pytest.mark.parametrize("prepare", [None, with_ligers_norms, with_bound_forwards])
@pytest.mark.filterwarnings("ignore:Was asked to gather along dimension 0")
def test_under_data_parallel(prepare, copies_in_place_of_nccl):
    model = tiny("qwen3_moe", **ROUTED)
    expected, _ = step_of_two_replicas(copy.deepcopy(model))
    if prepare:
        prepare(model)
    patch(model)
    found, seen = step_of_two_replicas(copy.deepcopy(model))
    assert seen.kernel_names.count("router_tally") == 2 and norm_launches(seen) == (18, 18)
    assert_all_close(found, expected, NOISE)
