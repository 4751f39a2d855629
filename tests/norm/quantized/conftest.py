import pytest

from tests.norm.quantized.running import HAS_FP8, SCALINGS


@pytest.fixture(autouse=True)
def _needs_fp8():
    if not HAS_FP8:
        pytest.skip("needs a GPU with FP8 conversions: sm_89 or later")


@pytest.fixture(params=SCALINGS)
def scaling(request):
    return request.param
