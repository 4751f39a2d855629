import pytest
import torch

import pytriton_ops as ops
from tests.support.device import record


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, device="cuda")


def longs(*shape):
    return zeros(*shape, dtype=torch.int64)


def router(**changed):
    return ops.router_losses, {"logits": zeros(4, 8), "topk": 2, "aux_coeff": 1.0, **changed}


def balance(**changed):
    given = {"probs": zeros(4, 8), "tokens_per_expert": longs(8), "total_num_tokens": 4}
    return ops.fused_moe_aux_loss, {**given, "num_experts": 8, "topk": 2, "coeff": 1, **changed}


def targets(**changed):
    return ops.mtp_targets, {"labels": longs(2, 4), "loss_mask": zeros(2, 4), "depth": 2, **changed}


def mtp(**changed):
    given = ops.MtpTargets(longs(2, 2, 4), longs(2, 2, 4).bool(), longs(2), longs())
    return ops.mtp_loss, {"token_losses": zeros(2, 2, 4), "targets": given, **changed}


def attach(**changed):
    return ops.attach_loss, {"output": zeros(2), "loss": zeros(), **changed}


REFUSALS = {
    "logits has dtype torch.int64": lambda: router(logits=longs(4, 8)),
    "logits is of type list": lambda: router(logits=[1.0]),
    r"logits has shape \(4, 0\)": lambda: router(logits=zeros(4, 0)),
    "logits has 1025 experts; its kernels take at most 1024": lambda: router(
        logits=zeros(1, 1025), backend="cuda"
    ),
    "topk is 9; expected 1 to 8": lambda: router(topk=9),
    "topk is of type float": lambda: router(topk=2.0),
    "aux_coeff is of type Tensor": lambda: router(aux_coeff=zeros()),
    "score_function is 'relu'; expected 'softmax' or": lambda: router(score_function="relu"),
    "valid has dtype torch.float32; expected torch.bool": lambda: router(valid=zeros(4)),
    r"valid has shape \(5,\); expected \(4,\)": lambda: router(valid=zeros(5).bool()),
    "valid has dtype torch.int64; expected torch.bool$": lambda: router(
        valid=longs(4), sequence_ids=longs(4), num_sequences=1
    ),
    "valid is on cpu; expected cuda:0": lambda: router(valid=torch.ones(4).bool()),
    "only one of sequence_ids and num_sequences": lambda: router(sequence_ids=longs(4)),
    "num_sequences is 0": lambda: router(sequence_ids=longs(4), num_sequences=0),
    "running_counts has dtype torch.float32": lambda: router(running_counts=zeros(8)),
    "running_counts has stride 2": lambda: router(running_counts=longs(16)[::2]),
    "running_counts and sequence_ids are both given": lambda: router(
        running_counts=longs(8), sequence_ids=longs(4), num_sequences=1
    ),
    "group is of type int": lambda: router(group=-100),
    "backend is 'tpu'": lambda: router(backend="tpu"),
    "cannot run this call: .* not float64": lambda: router(
        logits=zeros(4, 8).double(), backend="cuda"
    ),
    r"probs has shape \(4, 8\); .* num_experts = 3": lambda: balance(num_experts=3),
    r"tokens_per_expert has shape \(7,\)": lambda: balance(tokens_per_expert=longs(7)),
    "total_num_tokens is -1": lambda: balance(total_num_tokens=-1),
    r"total_num_tokens has shape \(2,\)": lambda: balance(total_num_tokens=longs(2)),
    r"labels has shape \(4,\)": lambda: targets(labels=longs(4)),
    r"loss_mask has shape \(4, 2\)": lambda: targets(loss_mask=zeros(4, 2)),
    r"loss_mask\[0, 0\] is 0.5": lambda: targets(
        loss_mask=zeros(2, 4) + 0.5, weighted=False, check=True
    ),
    "depth is 0": lambda: targets(depth=0),
    "cp_layout is 'striped'": lambda: targets(cp_layout="striped"),
    r"cu_seqlens has shape \(1,\)": lambda: targets(cu_seqlens=longs(1)),
    "targets is of type tuple": lambda: mtp(targets=()),
    r"token_losses has shape \(2, 4, 2\)": lambda: mtp(token_losses=zeros(2, 4, 2)),
    "token_losses holds 1 tensors; expected 2": lambda: mtp(token_losses=[zeros(2, 4)]),
    r"token_losses\[1\] has dtype": lambda: mtp(token_losses=[zeros(2, 4), zeros(2, 4).half()]),
    "loss is of type float": lambda: attach(loss=0.0),
    r"scale has shape \(2,\)": lambda: attach(scale=zeros(2)),
    r"tensors\[0\] is of type NoneType": lambda: (
        ops.keep_in_graph,
        {"output": zeros(1), "tensors": [None]},
    ),
    "kind is 'z'": lambda: (ops.LossScale, {"kind": "z", "device": "cuda"}),
    "num_microbatches is 0": lambda: (ops.LossScale("moe", "cuda").update, {"num_microbatches": 0}),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_bad_input_is_refused_before_any_launch(message):
    function, arguments = REFUSALS[message]()
    with record() as work, pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        function(**arguments)
    assert not work.launches


def test_check_indices_names_the_first_offender():
    labels = torch.tensor([[0, -100, 9], [10, 3, 11]], device="cuda")
    message = r"labels\[1, 0\] is 10 \(the first of 2 such values\); .* less than 10"
    with pytest.raises(IndexError, match=message):
        ops.check_indices(labels, 10, name="labels", ignore_index=-100)
    with pytest.raises(IndexError, match=r"indices\[0, 1\] is -100; expected at least 0"):
        ops.check_indices(labels, 12)
    ops.check_indices(labels, 12, valid=labels >= 0)
    ops.check_indices(torch.tensor([255], dtype=torch.uint8), 256)
