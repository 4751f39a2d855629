"""Leaving some of a test's cases to `make test-long`."""

import pytest


def long_except(cases, *quick):
    """The cases for `parametrize`. `make test` runs only the quick ones."""
    assert all(case in cases for case in quick)
    return [
        case
        if case in quick
        else pytest.param(*(case if isinstance(case, tuple) else [case]), marks=pytest.mark.long)
        for case in cases
    ]
