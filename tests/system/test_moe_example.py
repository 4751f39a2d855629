from examples import moe_mtp
from tests.support.device import record


def test_the_tiny_model_learns_every_depth_and_balances_its_experts(backend):
    with record() as work:
        first, *_, last = moe_mtp.train(20, "cuda", backend)
    assert {"router_backward", "mtp_backward", "cross_entropy_backward"} <= set(work.kernel_names)
    assert last.main < first.main / 10
    assert max(last.mtp) < min(first.mtp) / 10
    assert first.balance > 2 and last.balance < 1.2
