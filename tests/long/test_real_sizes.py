"""Real models' sizes with every FP8 recipe, and on GPUs with less shared memory."""

import pytest

from tests.norm.quantized.running import HAS_FP8, SCALINGS
from tests.support.processes import run_in_process
from tests.system.sizes import full_shapes
from tests.system.sizes.fp8 import check_fp8
from tests.system.sizes.models import PROJECTED_WIDTHS


@pytest.mark.skipif(not HAS_FP8, reason="needs a GPU with FP8 conversions: sm_89 or later")
@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("width", PROJECTED_WIDTHS)
def test_every_fp8_recipe(backend, width, scaling):
    check_fp8(width, scaling, backend)


@pytest.mark.simulator
def test_full_shapes_in_little_shared_memory(backend):
    steps = [full_shapes.norms, full_shapes.gated_norm, full_shapes.router]
    found = run_in_process(full_shapes.failures, steps, backend, "l40s", timeout=1200)
    assert not found, "\n".join(found)
