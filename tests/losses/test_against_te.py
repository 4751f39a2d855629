import pytest
import torch

import gpusim
from peers import te_library, te_losses
from pytriton_ops import fused_moe_aux_loss
from tests.losses.reference import assert_close, random_integers, random_logits


@pytest.mark.skipif(
    gpusim.is_active(), reason="needs a real GPU: TE's router kernels ship without PTX"
)
def test_fused_moe_aux_loss(backend):
    if reason := te_library.unavailable_reason():
        pytest.skip(reason)
    for rows, experts, runs in (2048, 32, 1), (7168, 256, 2), (14234, 1024, 1):
        probs = random_logits(rows, runs * experts).detach().softmax(-1).requires_grad_()
        arguments = probs, random_integers(1000, runs * experts).int(), rows, experts, 4, 0.01
        ours = fused_moe_aux_loss(*arguments, backend=backend)
        ours.backward()
        theirs, constants = te_losses.moe_aux_loss_forward(*arguments)
        assert ours.dtype == theirs.dtype
        assert_close(ours, theirs)
        ones = torch.ones_like(theirs)
        assert_close(
            probs.grad, te_losses.moe_aux_loss_backward(constants, arguments[1], rows, ones)
        )
