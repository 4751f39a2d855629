"""An option that is added as the architecture page says leaves what was stored whole."""

import importlib.util
import re
import shutil
import sys
from pathlib import Path

from tests.support.processes import run_in_process


def open_everything_with(folder):
    sys.path.insert(0, folder)
    import torch

    from tests.released import test_format_1 as stored

    assert stored.ops.__file__.startswith(folder)
    for name in "rms_norm_forward", "gated_rms_norm_backward_into", "quantized_rms_norm":
        assert "bool new_flag=False) ->" in str(
            getattr(torch.ops.pytriton_ops, name).default._schema
        )
    for line in stored.lines_of("operators.txt"):
        stored.test_an_operator_only_gains_arguments_at_the_end_with_defaults(line)
    for path in stored.STORED.glob("*/program*.pt2"):
        stored.test_an_exported_program(path, "cpu")
    for path in stored.STORED.glob("*/model_torch.pt"):
        stored.test_a_pickled_model(path, "cpu")
    replaced = stored.load_model(stored.LATEST / "model_torch.pt")[-1]
    assert replaced.new_flag is False and replaced._original_can_run()


def test_stored_programs_and_modules_open(tmp_path):
    package = Path(importlib.util.find_spec("pytriton_ops").origin).parent
    problem = shutil.copytree(package, tmp_path / "pytriton_ops") / "norm" / "problem.py"
    end_of_options = r"(?s)(class Options\(.*?\n)(?=\n\nclass )"
    source, count = re.subn(end_of_options, r"\1    new_flag: bool = False\n", problem.read_text())
    assert count == 1
    problem.write_text(source)
    run_in_process(open_everything_with, str(tmp_path))
