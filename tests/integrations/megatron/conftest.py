"""These tests run Megatron in the test's own process, as the only rank."""

from importlib.util import find_spec

import pytest


class _SkippedModule(pytest.Module):
    def collect(self):
        pytest.skip("needs megatron-core")


def pytest_pycollect_makemodule(module_path, parent):
    return None if find_spec("megatron") else _SkippedModule.from_parent(parent, path=module_path)


@pytest.fixture(scope="module")
def _process_group():
    from tests.integrations.megatron.support import only_rank

    with only_rank():
        yield


@pytest.fixture
def one_rank(_process_group):
    from tests.integrations.megatron.support import reset_globals

    yield
    reset_globals()
