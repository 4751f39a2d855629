"""The script for a GPU machine, from its build to its summary."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.simulator
def test_a_rehearsal_takes_every_step(tmp_path):
    command = [sys.executable, ROOT / "scripts" / "gpu_check.py", "--rehearse", "--out", tmp_path]
    command += ["--minutes", "30", "--pytest-args", "tests/runtime/test_backends.py"]
    command += ["--bench-args", "--provider cuda triton te"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

    passed = re.findall(r"^\| (.*?) \| passed \|", (tmp_path / "summary.md").read_text(), re.M)
    assert {"build", "cuda kernels", "main shapes", "tests", "benchmark", "sweep"} < set(passed)
    written = {path.name for path in tmp_path.iterdir()}
    assert written == {"summary.md", "log.txt", "sweep.json", "results.json", "main-shapes"}
