"""Every operation can be launched, forward and backward, for 131,072 tokens of every model."""

import pytest

from tests.support.processes import run_in_process
from tests.system.sizes.full_shapes import STEPS, failures


@pytest.mark.simulator
def test_full_shapes(backend):
    # Gemma's logits and their gradient take 128 GiB.
    found = run_in_process(failures, list(STEPS), backend, "h200", timeout=1200)
    assert not found, "\n".join(found)
