from functools import partial
from unittest import mock

import pytest
import torch
from megatron.core import tensor_parallel
from megatron.core.distributed.fsdp.mcore_adapter_v1 import FullyShardedDataParallelV1
from megatron.core.transformer.moe.router import TopKRouter
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from pytriton_ops.integrations.megatron import FusedLossRouter
from tests.integrations.megatron.routers import (
    AUX,
    AUX_GRAD,
    BATCH,
    Z_GRAD,
    Z,
    backward_through,
    logged,
    logits_of,
    router_of,
    trainer_of,
)
from tests.losses.reference import A, B
from tests.support.accuracy import FP32_NOISE, relative_rms_error
from tests.support.device import no_synchronisation, record

pytestmark = pytest.mark.usefixtures("one_rank")

FOUR_EXPERTS = {"num_moe_experts": 4, "moe_router_topk": 2, "moe_z_loss_coeff": 0.05}
ALL_KINDS = {
    "moe_router_load_balancing_type": ["aux_loss", "seq_aux_loss", "global_aux_loss"],
    "moe_aux_loss_coeff": [0.7, 0.4, 0.9],
}
GLOBAL = {"moe_router_load_balancing_type": "global_aux_loss"}
SETTINGS = {
    "all": ALL_KINDS,
    "aux, no z": {"moe_z_loss_coeff": None},
    "z alone": {"moe_aux_loss_coeff": 0.0},
    "sequence": {"moe_router_load_balancing_type": "seq_aux_loss"},
    "global": GLOBAL,
    "global, no z": {**GLOBAL, "moe_z_loss_coeff": None},
    "sigmoid": {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True},
    "sqrtsoftplus": {"moe_router_score_function": "sqrtsoftplus"},
    "repeated MTP layer": {
        **ALL_KINDS,
        "is_mtp_layer": True,
        "mtp_num_layers": 2,
        "mtp_use_repeated_layer": True,
    },
    "hash": {"moe_num_hash_layers": 1, "hash_moe_vocab_size": 16},
}


def random_logits(seed):
    logits = torch.randn(8, 2, 4, generator=torch.Generator().manual_seed(seed))
    return logits.cuda().requires_grad_()


def equal_padding():
    """Three tokens of each sequence: Megatron's sequence loss is right only for equal lengths."""
    padding = torch.zeros(8, 2, dtype=torch.bool)
    padding[:3, 0] = padding[5:, 1] = True
    return padding.cuda()


def two_microbatches(router, padding):
    results = []
    for seed in range(2):
        logits = random_logits(seed)
        input_ids = torch.arange(16, device="cuda").view(2, 8)
        probs, routing_map = router.routing(logits, padding, input_ids)
        backward_through(probs)
        results.append((probs.detach(), routing_map, logits.grad))
    return results, logged()


@pytest.mark.parametrize("per_token", [False, True])
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("setting", SETTINGS)
def test_routes_logs_and_differentiates_as_megatron(setting, padded, per_token):
    fields = FOUR_EXPERTS | SETTINGS[setting] | {"calculate_per_token_loss": per_token}
    padding = equal_padding() if padded else None
    with record() as activity:
        router = router_of(checks=padded and per_token, **fields)
        ours, our_log = two_microbatches(router, padding)
    theirs, their_log = two_microbatches(router_of(TopKRouter, **fields), padding)

    assert any("router" in name for name in activity.kernel_names)
    assert router.part.on_kernels == 2
    assert our_log and our_log == pytest.approx(their_log, rel=FP32_NOISE)
    for (*routing, grad), (*their_routing, their_grad) in zip(ours, theirs, strict=True):
        assert all(map(torch.equal, routing, their_routing))
        # Megatron subtracts nearly equal terms, which leaves it 4 bits short.
        assert relative_rms_error(grad, their_grad) < 16 * FP32_NOISE


@pytest.mark.parametrize("per_token", [False, True])
def test_known_batch_through_the_schedule(backend, per_token):
    router = router_of(backend=backend, moe_z_loss_coeff=1.0, calculate_per_token_loss=per_token)
    assert_close(trainer_of(router)(), AUX_GRAD + Z_GRAD)
    assert logged() == pytest.approx({"load_balancing_loss": AUX, "z_loss": Z})


def test_follows_a_loss_scale_that_changes():
    scale = torch.tensor(1024.0, device="cuda")
    step = trainer_of(router_of(grad_scale_func=lambda loss: loss * scale))
    assert_close(step(microbatches=4) / 4, 12 * AUX_GRAD.sign())
    scale.fill_(512)
    assert_close(step(microbatches=4) / 4, 6 * AUX_GRAD.sign())


def test_global_loss_over_microbatches_of_different_sizes():
    router = router_of(**GLOBAL)
    for size in (6, 2):
        router.routing(logits_of([A] * size))
        assert logged() == pytest.approx({"global_load_balancing_loss": 1.5})


def test_running_counts_are_reset_by_the_step():
    router = router_of(**GLOBAL)
    assert_close(trainer_of(router)(microbatches=2), AUX_GRAD)
    assert router.global_tokens_per_expert.tolist() == [0, 0]


def test_counts_stay_exact_in_a_bf16_model():
    router = router_of(num_moe_experts=4, **GLOBAL).bfloat16()
    counts = [257, 256, 256, 255]
    router.routing(torch.eye(4).repeat_interleave(torch.tensor(counts), 0)[:, None].cuda())
    assert router.global_tokens_per_expert.tolist() == counts


CHECKPOINTS = {
    "none": lambda function, logits: function(logits),
    "reentrant": partial(checkpoint, use_reentrant=True),
    "non-reentrant": partial(checkpoint, use_reentrant=False, early_stop=False),
    "Megatron's": lambda function, logits: tensor_parallel.checkpoint(function, False, logits),
}


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_logs_and_counts_once_under_recompute(kind):
    router = router_of(
        moe_router_load_balancing_type=["aux_loss", "global_aux_loss"],
        moe_aux_loss_coeff=[0.5, 0.5],
    )
    logits = logits_of(BATCH)
    backward_through(CHECKPOINTS[kind](lambda logits: router.routing(logits)[0] * 1, logits))
    router.eval().routing(logits)

    assert logged() == pytest.approx(
        {"load_balancing_loss": AUX, "global_load_balancing_loss": AUX}
    )
    assert router.global_tokens_per_expert.tolist() == [3, 1] and router.ga_steps == 1
    assert_close(logits.grad[:, 0].cpu(), AUX_GRAD)


def test_microbatches_are_counted_until_megatron_resets_them():
    router = router_of(**GLOBAL).bfloat16()
    for _ in range(3):
        router.routing(logits_of(BATCH))
    assert router.ga_steps == 3
    router.ga_steps.fill_(256)
    router.routing(logits_of(BATCH))
    assert router.ga_steps.item() == 257  # which bf16 cannot hold
    router.reset_global_aux_loss_tracker()
    assert router.ga_steps == 0


def test_each_sequence_is_a_mean_over_its_own_tokens():
    router = router_of(moe_router_load_balancing_type="seq_aux_loss")
    logits = torch.tensor([[A, B], [A, A], [A, A]], device="cuda")
    router.routing(logits, torch.tensor([[False, False], [False, True], [False, True]]).cuda())
    assert logged() == pytest.approx({"seq_load_balancing_loss": 1.5})


def test_a_batch_of_padding_gives_zeros():
    router = router_of(**FOUR_EXPERTS, **ALL_KINDS)
    logits = random_logits(0)
    backward_through(router.routing(logits, torch.ones(8, 2, dtype=torch.bool).cuda())[0])
    assert list(logged().values()) == [0.0] * 4
    assert not logits.grad.any()


def test_does_not_synchronise():
    router = router_of(**FOUR_EXPERTS, **ALL_KINDS, calculate_per_token_loss=True)
    logits, padding = random_logits(0), equal_padding()
    backward_through(router.routing(logits, padding)[0])  # Megatron uploads its first scale
    # Megatron's own code sums the token count over this one rank, and gloo, unlike NCCL, waits.
    with mock.patch.object(torch.distributed, "all_reduce"), no_synchronisation():
        backward_through(router.routing(logits, padding)[0])


@pytest.mark.simulator
def test_its_losses_add_the_launches_that_the_docs_give():
    def launches(kind, **fields):
        router, logits = router_of(kind, **FOUR_EXPERTS | fields), random_logits(0)
        backward_through(router.routing(logits)[0])
        with record() as activity:
            backward_through(router.routing(logits)[0])
        return len(activity.launches) + len(activity.torch_ops)

    routing = launches(TopKRouter, moe_aux_loss_coeff=0.0, moe_z_loss_coeff=None)
    assert (launches(FusedLossRouter) - routing, launches(TopKRouter) - routing) == (14, 47)


def test_megatron_fsdp_takes_the_weight_as_replicated():
    detect = FullyShardedDataParallelV1._detect_parallelism_type
    for kind in (TopKRouter, FusedLossRouter):
        assert detect(FullyShardedDataParallelV1, "weight", router_of(kind)) == "replicated"


def test_refuses_an_unknown_backend():
    with pytest.raises(ValueError, match="backend is 'hip'"):
        router_of(backend="hip")
