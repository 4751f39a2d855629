import pytest

from pytriton_ops.norm import rules
from pytriton_ops.runtime.operator import forget_prepared_calls
from tests.norm.inputs import ALWAYS_PERSISTENT


@pytest.fixture
def always_persistent(monkeypatch):
    """Sends even a few rows to the persistent backward, so that wide rows are cheap to test."""
    monkeypatch.setattr(rules, "RULES", ALWAYS_PERSISTENT)
    forget_prepared_calls()
    yield
    forget_prepared_calls()
