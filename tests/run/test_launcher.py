"""The launcher leaves a script its own world. tests/system/te_training trains through it."""

import contextlib
import io
import os
import subprocess
import sys
from pathlib import Path

import pytest

from pytriton_ops.run import launcher
from pytriton_ops.run.parts import PARTS, Part
from tests.support.processes import run_in_process

DESCRIBES_ITSELF = """
import atexit, pickle, sys
import sibling

class Own: pass

def describe():
    main = sys.modules["__main__"]
    print(sys.argv, sys.path, __name__, __file__, __spec__, __package__, vars(main) is globals())
    print(pickle.dumps(Own()), {"megatron", "transformer_engine"} & set(sys.modules))

atexit.register(describe)
sys.exit(7)
"""


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return str(path)


def _launch(arguments, rank, parts):
    os.environ["RANK"] = rank
    if parts:
        launcher.PARTS = parts
    with (
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(io.StringIO()) as err,
    ):
        try:
            code = launcher.main(arguments)
        except SystemExit as error:
            code = error.code
        except Exception as error:
            code = repr(error)
    return code, out.getvalue(), err.getvalue()


def launch(*arguments, rank="0", parts=None):
    return run_in_process(_launch, arguments, rank, parts)


def _mark(options):
    sys.modules["library"].marks.append(options.backend)
    return sys.modules["library"].marks


MARKING = tuple(Part(name, "library", f"the {name} thing", _mark) for name in ("first", "second"))


@pytest.fixture
def script(tmp_path):
    """It finds its library only through its own change to the path, and first only looks."""
    write(tmp_path / "vendored/library/__init__.py", "import os; marks = [os.environ['SETTING']]")
    write(tmp_path / "vendored/library/part.py", "from library import marks; seen = list(marks)")
    return write(
        tmp_path / "train.py",
        f"""
import importlib.util, os, sys
sys.path.append({str(tmp_path / "vendored")!r})
os.environ["SETTING"] = "set"
assert importlib.util.find_spec("library")
from library.part import seen
print(seen, type(sys.modules["library"].__loader__).__name__)
""",
    )


def test_the_script_sees_what_it_sees_under_python(tmp_path):
    write(tmp_path / "code/sibling.py")
    write(tmp_path / "code/train.py", DESCRIBES_ITSELF)
    command = ["code/train.py", "--", "--no-te", "-m", "--backend", "a b", "-h"]
    environment = {**os.environ, "PYTHONPATH": str(Path(launcher.__file__).parents[2])}
    plain, launched = (
        subprocess.run(
            [sys.executable, *prefix, *command],
            cwd=tmp_path,
            env=environment,
            capture_output=True,
            text=True,
        )
        for prefix in ([], ["-m", "pytriton_ops.run"])
    )
    assert (launched.returncode, launched.stdout) == (plain.returncode, plain.stdout)
    assert launched.returncode == 7 and "__main__" in launched.stdout
    assert launched.stderr.count("the script did not import") == len(PARTS)


def test_parts_go_in_when_the_script_imports_their_package(script):
    code, out, err = launch("--backend", "triton", script, parts=MARKING)
    assert (code, out) == (None, "['set', 'triton', 'triton'] SourceFileLoader\n")
    assert err.splitlines()[:4] == [
        "pytriton_ops: taking over the first thing",
        "pytriton_ops: taking over the second thing",
        "pytriton_ops: the first thing",
        "  ['set', 'triton', 'triton']",
    ]


def test_a_flag_turns_one_part_off(script):
    _, out, err = launch("--no-first", script, parts=MARKING)
    assert out.startswith("['set', None]")
    assert "second" in err and "first" not in err


def test_only_rank_0_prints(script):
    _, out, err = launch(script, rank="1", parts=MARKING)
    assert out.startswith("['set', None, None]") and not err


def test_a_script_that_raises_still_gets_its_report(tmp_path):
    code, _, err = launch(write(tmp_path / "train.py", "raise KeyError('own')"))
    assert code == "KeyError('own')" and "Transformer Engine" in err


def test_a_module_runs_as_main():
    code, out, _ = launch("-m", "calendar", "2026", "12")
    assert code is None and "December 2026" in out


def test_an_unknown_te_stops_the_run_even_if_the_script_guards_its_import(tmp_path):
    write(
        tmp_path / "transformer_engine/__init__.py", "from . import pytorch\n__version__ = '2.2.0'"
    )
    write(tmp_path / "transformer_engine/pytorch.py")
    guarded = "try:\n  import transformer_engine\nexcept ImportError:\n  pass\nprint('trained')"
    script = write(tmp_path / "train.py", guarded)
    code, out, _ = launch(script)
    assert "version 2.2.0" in code and "--no-te" in code and not out
    assert launch("--no-te", script)[:2] == (None, "trained\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "no SCRIPT"),
        (["absent.py"], "'absent.py', which is no file"),
        (["--no-t"], "--no-t"),
        (["--no-megatron", "--cross-entropy", "linear"], "expected only one"),
    ],
)
def test_bad_arguments(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        launcher.main(arguments)
    assert message in capsys.readouterr().err
