"""What a user meets first: the wheel, its hook, the import and `python -m pytriton_ops`."""

import contextlib
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from pytriton_ops import _C
from tests.run.toy_trainers import STOCK, patched, write, write_trainers

ROOT = Path(__file__).parents[2]
PIP = [sys.executable, "-m", "pip"]
OFFLINE = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation"]
UNOPTIMISED = {"CFLAGS": "-O0 -g0", "CXXFLAGS": "-O0 -g0"}  # which builds much faster
HOOK = ["_pytriton_ops_startup.py", "pytriton_ops.pth"]

TRAINS = "import megatron.core; print(megatron.core.state(), flush=True)"
STARTS_WORKERS = f"""
import multiprocessing, subprocess, sys

def train():
    {TRAINS}

if __name__ == "__main__":
    train()
    worker = multiprocessing.get_context("spawn").Process(target=train)
    worker.start()
    worker.join()
    subprocess.run([sys.executable, "-c", {TRAINS!r}])
    subprocess.run([sys.executable, "-c", "pass"])
"""


def copy_source(to):
    ignored = shutil.ignore_patterns(".*", "build", "*.so", "*.egg-info", "__pycache__")
    return shutil.copytree(ROOT, to, ignore=ignored)


class Environment:
    """A new venv that borrows this one's packages, through a .pth file that is read after ours."""

    def __init__(self, folder):
        venv.create(folder / "venv")
        self.folder, self.python = write_trainers(folder / "job"), folder / "venv/bin/python"
        (self.site,) = folder.glob("venv/lib/python*/site-packages")
        borrowed = [each for each in sys.path if each.endswith(("site-packages", "dist-packages"))]
        write(self.site / "zz_borrowed.pth", "\n".join(borrowed))

    def run(self, *arguments, setting=None):
        variables = {**os.environ, **UNOPTIMISED, "PYTRITON_OPS_INSTALL": setting}
        variables.update(PYTHONPATH=None, RANK=None)
        done = subprocess.run(
            [self.python, *arguments],
            cwd=self.folder,
            env={name: value for name, value in variables.items() if value is not None},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout, done.stderr

    def assert_the_hook_goes_with_an_uninstall(self):
        assert all((self.site / name).exists() for name in HOOK)
        self.run("-m", "pip", "uninstall", "--yes", "pytriton_ops")
        assert not list(self.site.rglob("*pytriton_ops*"))
        assert self.run("-c", TRAINS, setting="1") == (f"{STOCK}\n", "")


def build_wheel(source):
    """Offline. It lies beside the source."""
    command = [*PIP, "wheel", *OFFLINE, "-w", source.parent, source]
    subprocess.run(command, check=True, env={**os.environ, **UNOPTIMISED})
    return next(source.parent.glob("*.whl"))


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """setuptools finds the runtime compiled already, as in a second build."""
    source = copy_source(tmp_path_factory.mktemp("wheel") / "source")
    built = source / f"build/lib.{sysconfig.get_platform()}-{sys.implementation.cache_tag}"
    (built / "pytriton_ops").mkdir(parents=True)
    shutil.copy(_C.__file__, built / "pytriton_ops")
    return build_wheel(source)


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("installed"))
    environment.run("-m", "pip", "install", *OFFLINE, "--ignore-installed", "--no-compile", wheel)
    yield environment
    environment.assert_the_hook_goes_with_an_uninstall()


@pytest.mark.parametrize("setting", [None, "", "0", "1", "--bad"])
def test_starting_python_imports_only_the_hook_and_only_if_asked(installed, setting):
    names = "{'_pytriton_ops_startup', 'pytriton_ops', 'torch', 'wrapt'}"
    expected = ["_pytriton_ops_startup"] if setting in ("1", "--bad") else []
    found = installed.run(
        "-c", f"import sys; print([*{names} & {{*sys.modules}}])", setting=setting
    )
    assert found == (f"{expected}\n", "")


def test_the_launcher_patches_each_process_once_even_under_the_variable(installed):
    script = write(Path(installed.folder, "train.py"), STARTS_WORKERS)
    out, err = installed.run(
        "-m", "pytriton_ops.run", "--backend=triton", script, setting="--no-te"
    )
    assert out.splitlines() == [str(patched(backend="triton"))] * 3
    assert err.count("report of rank 0") == err.count("toy loss: 1 eager calls") == 3
    assert "warning" not in err


@pytest.mark.parametrize(
    ("setting", "first", "reason"),
    [("--bad", "pass", "is '--bad'; expected"), ("1", "sys.modules['wrapt'] = None", "wrapt")],
)
def test_a_hook_that_cannot_work_says_why_once(installed, setting, first, reason):
    out, err = installed.run("-c", f"import sys; {first}; {TRAINS}", setting=setting)
    assert out == f"{STOCK}\n"
    assert err.count("the stock code runs") == 1 and reason in err


@pytest.mark.long  # it builds the runtime again
def test_the_hook_works_from_an_editable_install(tmp_path):
    environment, source = Environment(tmp_path), copy_source(tmp_path / "source")
    environment.run("-m", "pip", "install", *OFFLINE, "--ignore-installed", "--editable", source)
    script = f"{TRAINS}; import pytriton_ops; print(pytriton_ops.__path__[0])"
    out, err = environment.run("-c", script, setting="1")
    assert out == f"{patched()}\n{source / 'pytriton_ops'}\n" and "report of rank 0" in err
    environment.assert_the_hook_goes_with_an_uninstall()


def test_installing_replaces_nothing_even_with_the_trainers_extras(wheel, tmp_path):
    """pip's own resolver decides, in an environment that has only these packages' records."""
    venv.create(tmp_path)
    (site,) = tmp_path.glob("lib/python*/site-packages")
    for stack in (
        {"torch": "2.11.0a0+eb65b36914.nv26.2", "pytorch_triton": "3.6.0+git9844da95"}
        | {"megatron_core": "0.16.0rc0+3714d81", "torchtitan": "0.5.0.dev1", "wrapt": "1.14.1"},
        {"torch": "2.9.1", "triton": "3.5.1"}
        | {"megatron_core": "0.22.0", "torchtitan": "0.2.0", "wrapt": "2.0.0"},
    ):
        shutil.rmtree(site)
        for name, version in stack.items():
            record = site / f"{name}-{version}.dist-info"
            record.mkdir(parents=True)
            text = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
            (record / "METADATA").write_text(text)
        dry_run = ["install", "--quiet", "--no-index", "--dry-run", "--report", "-"]
        dry_run.append(f"{wheel}[megatron,torchtitan]")
        plan = json.loads(subprocess.check_output([*PIP, "--python", tmp_path, *dry_run]))
        assert [each["metadata"]["name"] for each in plan["install"]] == ["pytriton_ops"]


@pytest.mark.parametrize(("version", "is_refused"), [("2.9.1", True), ("2.11.0a0+nv26.2", False)])
def test_the_import_checks_torchs_version(monkeypatch, version, is_refused):
    monkeypatch.setattr("torch.__version__", version)
    refusal = pytest.raises(ImportError, match=r"torch is version 2\.9\.1; .* needs 2\.11")
    with refusal if is_refused else contextlib.nullcontext():
        runpy.run_path(ROOT / "pytriton_ops/runtime/__init__.py")


def test_a_wheel_builds_offline_and_works_with_no_gpu(wheel, tmp_path):
    assert_is_whole_and_works(wheel, tmp_path)


@pytest.mark.long  # it builds the runtime again
def test_a_wheel_builds_from_nothing_but_the_source(tmp_path):
    assert_is_whole_and_works(build_wheel(copy_source(tmp_path / "source")), tmp_path)


def assert_is_whole_and_works(wheel, tmp_path):
    source, site = wheel.parent / "source", tmp_path / "site"
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)

    top = {path.name for path in site.iterdir() if path.suffix != ".dist-info"}
    assert top == {"pytriton_ops", *HOOK}
    for folder, installed in (
        ("kernels", "pytriton_ops/kernels"),
        ("pytriton_ops", "pytriton_ops"),
    ):
        for path in (source / folder).rglob("*.*"):
            assert (site / installed / path.relative_to(source / folder)).exists()

    script = (
        "import runpy, sys, pytriton_ops\n"
        f"assert pytriton_ops.__file__.startswith({str(site)!r})\n"
        "heavy = {'triton', 'torch._dynamo', 'transformers', 'megatron', 'torchtitan', 'gpusim'}\n"
        "assert not heavy & set(sys.modules), heavy & set(sys.modules)\n"
        "runpy.run_module('pytriton_ops', run_name='__main__')"
    )
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    report = subprocess.check_output([sys.executable, "-c", script], cwd=site, env=environment)
    assert re.search(rb"backend cuda +unavailable: .*need a CUDA device", report)
    assert re.search(rb"torch +ok", report) and report.endswith(b"All checks passed.\n")
