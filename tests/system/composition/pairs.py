"""Which features meet which entries, and running those that need CUDA graphs."""

import traceback
from collections import Counter
from zlib import crc32

import pytest

from tests.support.processes import run_in_process
from tests.system.composition.entries import ENTRIES
from tests.system.composition.features import FEATURES, run


def every_pair():
    return [
        (feature_name, entry_name)
        for feature_name, feature in FEATURES.items()
        for entry_name, entry in ENTRIES.items()
        if feature.applies(entry)
    ]


def sampled_pairs():
    """Each feature takes the entries that were taken least. A lone one must train on kernels."""
    taken, pairs = Counter(), []
    for name, feature in FEATURES.items():
        entries = [entry for entry in ENTRIES if feature.applies(ENTRIES[entry])]
        if feature.samples == 1:
            entries = [e for e in entries if ENTRIES[e].has_kernels and ENTRIES[e].trained]
        entries.sort(key=lambda entry: (taken[entry], crc32(f"{name} {entry}".encode())))
        chosen = entries[: feature.samples]
        taken.update(chosen)
        pairs += [(name, entry) for entry in chosen]
    return pairs


def having(pairs, *, needs_graphs):
    return [pair for pair in pairs if FEATURES[pair[0]].needs_graphs == needs_graphs]


def check(feature, entry, backend):
    run(FEATURES[feature], ENTRIES[entry], backend)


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
