"""Runs the patch's tests in a process of their own, since TE must stay out of this one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.oracles import te_stand_in

ROOT = Path(__file__).parents[2]


def test_the_patch_over_the_stand_in_for_the_binding():
    if reason := te_stand_in.unavailable_reason():
        pytest.skip(reason)
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "tests/system/te_modules/test_patch.py"],
        cwd=ROOT,
        env={**os.environ, "TESTS_TE_STAND_IN": "1"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr  # it is 5 if the file was skipped
