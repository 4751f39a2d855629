"""Each part compares itself with Megatron's code once. tests/stacks/megatron has more ranks."""

import copy
import pickle
from functools import partial
from unittest import mock

import pytest
import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.models.gpt import GPTModel
from megatron.core.ops.norm.torch_norm import WrappedTorchNorm
from megatron.core.tensor_parallel import get_cuda_rng_tracker
from megatron.core.transformer import multi_token_prediction
from megatron.core.transformer.moe import router as router_module
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.transformer.multi_token_prediction import MTPLossAutoScaler, MTPLossLoggingHelper
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from pytriton_ops.integrations.megatron import FusedLossRouter, MegatronRMSNorm, patch
from tests.integrations.megatron import routers
from tests.integrations.megatron.heads import run_heads
from tests.integrations.megatron.support import (
    HIDDEN,
    MOE_AND_MTP,
    forked,
    moe_metrics,
    tiny_config,
    tiny_gpt,
    token_losses,
)

pytestmark = pytest.mark.usefixtures("one_rank")

fails_its_check = partial(pytest.warns, UserWarning, match="its check failed: .* is off by")


def test_an_evaluation_checks_every_part_and_changes_nothing():
    config = tiny_config(
        **MOE_AND_MTP,
        moe_router_load_balancing_type="global_aux_loss",
        moe_aux_loss_coeff=0.1,
        moe_z_loss_coeff=0.1,
        moe_router_score_function="sigmoid",
        moe_router_enable_expert_bias=True,
    )
    gpt = tiny_gpt(config, {})
    gpt.output_layer.gradient_accumulation_fusion = True
    model = DistributedDataParallel(config, DistributedDataParallelConfig(), gpt).eval()
    scale = MTPLossAutoScaler.main_loss_backward_scale

    def state():
        streams = torch.get_rng_state(), torch.cuda.get_rng_state()
        own = get_cuda_rng_tracker().get_states().values()
        gradients = (parameter.main_grad for parameter in gpt.parameters())
        return [each.clone() for each in (*streams, *own, *gradients, *gpt.buffers())]

    before, parts = state(), {each.part for each in gpt.modules() if hasattr(each, "part")}
    for form in ("logits", "linear"):
        with patch(cross_entropy=form) as patched, torch.no_grad():
            token_losses(model)
        parts |= {part for part in patched.report.parts.values() if part.on_kernels}

    assert {part.check for part in parts} == {"passed"} and len({p.name for p in parts}) == 5
    assert all(map(torch.equal, before, state()))
    assert not moe_metrics() and not MTPLossLoggingHelper.tracker
    assert MoEAuxLossAutoScaler.main_loss_backward_scale is None
    assert MTPLossAutoScaler.main_loss_backward_scale is scale and scale == 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoints_first_pass_checks_the_router(reentrant):
    router, logits = routers.router_of(checks=True), routers.logits_of(routers.BATCH)
    probs = checkpoint(lambda x: router.routing(x)[0] * 1, logits, use_reentrant=reentrant)
    assert router.part.check == "passed"
    routers.backward_through(probs)
    assert routers.logged() == pytest.approx({"load_balancing_loss": routers.AUX})
    assert_close(logits.grad[:, 0].cpu(), routers.AUX_GRAD)


def routers_gradient(router):
    logits = routers.logits_of(routers.BATCH)
    routers.backward_through(router.routing(logits)[0])
    return logits.grad[:, 0].cpu()


def test_a_forks_arithmetic_is_kept():
    router = routers.router_of(checks=True, moe_z_loss_coeff=1.0)
    fork = forked(router_module, "z_loss_func", "square(logsum)", "square(2 * logsum)")
    with fork, fails_its_check():
        assert_close(routers_gradient(router), routers.AUX_GRAD + 4 * routers.Z_GRAD)
    assert not router.part.on_kernels


def test_a_forks_policy_is_followed_on_our_kernels():
    router = routers.router_of(checks=True, calculate_per_token_loss=True)
    with forked(
        TopKRouter, "_apply_aux_loss", "scale_num_tokens=total_num_tokens", "scale_num_tokens=3"
    ):
        assert_close(routers_gradient(router), 3 * routers.AUX_GRAD)
    assert (router.part.check, router.part.on_kernels) == ("passed", 1)


def test_a_users_own_balance_loss_gets_its_scores():
    router, seen = routers.router_of(), []
    stock = router._apply_aux_loss
    router._apply_aux_loss = lambda *given, **more: seen.append(given[1]) or stock(*given, **more)
    with pytest.warns(UserWarning, match="_apply_aux_loss is missing, or is not Megatron's"):
        assert_close(routers_gradient(router), routers.AUX_GRAD)
    assert_close(seen[0].sum(-1).cpu(), torch.ones(4))


def test_a_replay_that_replaces_routing_gets_the_fused_losses_and_no_call_of_the_checks():
    replayed = []

    def routing(self, logits, *_, **__):
        logits = self.apply_z_loss(logits.view(-1, 2))
        if self.routing_type == "sinkhorn":
            probs, chosen = self.sinkhorn_load_balancing(logits)
        else:
            replayed.append(logits)
            probs, chosen = logits.softmax(-1), logits > 0
        if self.is_aux_loss_enabled():
            counted, scores = router_module.compute_routing_scores_for_aux_loss(
                logits, 1, "softmax"
            )
            probs = self._apply_aux_loss(probs, scores, counted)
        return probs, chosen

    router = routers.router_of(checks=True, moe_z_loss_coeff=1.0)
    with mock.patch.object(TopKRouter, "routing", routing):
        assert_close(routers_gradient(router), routers.AUX_GRAD + routers.Z_GRAD)
    assert (router.part.check, router.part.on_kernels, len(replayed)) == ("passed", 1, 1)


def test_a_forks_norm_is_kept():
    with forked(WrappedTorchNorm, "__new__", "eps=eps", "eps=1000 * eps"):
        ours, fork = tiny_gpt(tiny_config(), {}), tiny_gpt(tiny_config())
        with fails_its_check():
            token_losses(ours).sum().backward()
    token_losses(fork).sum().backward()
    assert_close([p.grad for p in ours.parameters()], [p.grad for p in fork.parameters()])


def test_a_forks_mtp_scale_is_kept():
    run = partial(run_heads, tiny_config(mtp_num_layers=2), torch.arange(16).cuda()[None], None)
    unforked = run()
    fork = forked(
        multi_token_prediction, "process_mtp_loss", "factor / config.mtp_num_layers", "factor"
    )
    with (
        fork as function,
        mock.patch(f"{GPTModel.__module__}.process_mtp_loss", function),
        patch(),
        fails_its_check(),
    ):
        assert_close(run().states_grad, 2 * unforked.states_grad)


@pytest.mark.parametrize(
    ("form", "fork", "still_runs"),
    [
        (
            "logits",
            (LanguageModule, "compute_language_model_loss", "(logits, l", "(logits / 2, l"),
            [],
        ),
        (
            "linear",
            (GPTModel, "_postprocess", "_logits(logits)", "_logits(logits / 2)"),
            ["the cross entropy"],
        ),
    ],
    ids=["logits", "linear"],
)
def test_a_forks_language_model_loss_is_kept(form, fork, still_runs):
    model = tiny_gpt(tiny_config(num_layers=1))
    with forked(*fork):
        expected = token_losses(model)
        with patch(cross_entropy=form) as patched, fails_its_check():
            assert_close(token_losses(model), expected)
    assert [name for name, part in patched.report.parts.items() if part.on_kernels] == still_runs


def test_megatrons_own_fusion_passes_though_it_rounds_to_bf16():
    model = tiny_gpt(tiny_config(num_layers=1, cross_entropy_loss_fusion=True))
    with patch(cross_entropy="logits") as patched:
        token_losses(model)
    assert patched.report.parts["the cross entropy"].check == "passed"


def test_names_are_megatrons_and_pickles_are_ours():
    assert (FusedLossRouter.__name__, MegatronRMSNorm.__name__) == ("TopKRouter", "RMSNorm")
    assert pickle.loads(pickle.dumps(FusedLossRouter)) is FusedLossRouter
    norm = MegatronRMSNorm(tiny_config(grad_scale_func=lambda x: x), HIDDEN)
    earlier = copy.deepcopy(norm)
    del earlier.part, earlier.stock  # as an earlier release stored it
    for each in (norm, earlier):
        opened = pickle.loads(pickle.dumps(each))
        opened(torch.ones(2, HIDDEN, device="cuda"))
        assert type(opened) is MegatronRMSNorm
        assert (opened.part.check, opened.part.on_kernels) == ("passed", 1)


def test_the_check_accepts_a_later_eps_and_a_builder_that_cannot_be_imported():
    def without_te(**_):
        raise ImportError

    norm = MegatronRMSNorm(tiny_config(), HIDDEN, replaces=without_te)
    x, norm.eps = torch.ones(2, HIDDEN, device="cuda"), 3.0
    assert_close(norm(x), x / 2)
    assert norm.part.check == "passed"


def test_a_compiled_router_has_its_losses():
    torch.compiler.reset()
    router = routers.router_of(checks=True, moe_z_loss_coeff=1.0)
    router.routing = torch.compile(router.routing, backend="eager")
    with torch.compiler.set_stance("default"):
        assert_close(routers_gradient(router), routers.AUX_GRAD + routers.Z_GRAD)
    assert (router.part.check, router.part.on_kernels) == ("passed", 1)


def test_compiled_norms_are_reported_and_break_no_graph():
    torch.compiler.reset()
    norm, x = MegatronRMSNorm(tiny_config(), HIDDEN), torch.ones(2, HIDDEN, device="cuda")
    with torch.compiler.set_stance("default"):
        assert_close(torch.compile(norm, backend="eager", fullgraph=True)(2 * x), x)
    assert norm.part.in_graphs == {"compiled"} and norm.part.check.endswith("being traced")
