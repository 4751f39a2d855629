"""Which features meet which entries, and running those that need CUDA graphs."""

import traceback

import pytest

from tests.support.processes import run_in_process
from tests.system.composition.features import FEATURES, run
from tests.system.composition.table import TABLE


def pairs(*, needs_graphs, with_long):
    return [
        (feature_name, entry_name)
        for feature_name, feature in FEATURES.items()
        for entry_name, entry in TABLE.items()
        if feature.needs_graphs == needs_graphs
        and (with_long or not feature.is_long)
        and feature.applies(entry)
    ]


def check(feature, entry, backend):
    run(FEATURES[feature], TABLE[entry], backend)


def check_in_one_process(chosen, backend, subtests):
    failures = run_in_process(_failures, chosen, backend, caching_allocator=True, timeout=1200)
    for (feature, entry), failure in zip(chosen, failures, strict=True):
        with subtests.test(f"{feature}-{entry}"):
            assert failure is None, failure


def _failures(chosen, backend):
    def failure(feature, entry):
        try:
            check(feature, entry, backend)
        except (Exception, pytest.fail.Exception):
            return traceback.format_exc()

    return [failure(*pair) for pair in chosen]
