"""The Trainer's runs of tests/integrations/transformers, on the Triton kernels."""

import pytest

from tests.integrations.transformers.test_trainer import MODELS, check_training


@pytest.mark.parametrize("family", MODELS)
def test_the_loss_and_every_gradient(family, tmp_path):
    check_training(family, "triton", tmp_path)
