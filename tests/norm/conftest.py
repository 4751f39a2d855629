from dataclasses import replace

import pytest

from pytriton_ops.norm import rules
from pytriton_ops.runtime.operator import forget_prepared_calls
from tests.norm.inputs import ALWAYS_PERSISTENT


@pytest.fixture
def change_rules(monkeypatch):
    def change(**changes):
        monkeypatch.setattr(rules, "RULES", replace(rules.RULES, **changes))
        forget_prepared_calls()

    yield change
    forget_prepared_calls()


@pytest.fixture
def always_persistent(change_rules):
    """Sends even a few rows to the persistent backward, so that wide rows are cheap to test."""
    change_rules(
        one_launch_rows=ALWAYS_PERSISTENT.one_launch_rows,
        one_launch_rows_in_l2=ALWAYS_PERSISTENT.one_launch_rows_in_l2,
    )
