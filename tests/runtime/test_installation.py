"""What a user meets first: the wheel, the import and `python -m pytriton_ops`."""

import contextlib
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PIP = [sys.executable, "-m", "pip"]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built offline, from a copy of the source that lies beside it."""
    folder = tmp_path_factory.mktemp("wheel")
    ignored = shutil.ignore_patterns(".*", "build", "*.so", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, folder / "source", ignore=ignored)
    offline = ["--no-index", "--no-deps", "--no-build-isolation"]
    command = [*PIP, "wheel", "--quiet", *offline, "-w", folder, folder / "source"]
    unoptimised = {"CFLAGS": "-O0 -g0", "CXXFLAGS": "-O0 -g0"}  # which builds much faster
    subprocess.run(command, check=True, env={**os.environ, **unoptimised})
    return next(folder.glob("*.whl"))


def test_installing_replaces_neither_torch_nor_triton(wheel, tmp_path):
    """pip's own resolver decides, in an environment that has only these packages' records."""
    venv.create(tmp_path)
    (site,) = tmp_path.glob("lib/python*/site-packages")
    for installed in (
        {"torch": "2.11.0a0+eb65b36914.nv26.2", "pytorch_triton": "3.6.0+git9844da95"},
        {"torch": "2.9.1", "triton": "3.5.1"},
    ):
        shutil.rmtree(site)
        for name, version in installed.items():
            record = site / f"{name}-{version}.dist-info"
            record.mkdir(parents=True)
            text = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
            (record / "METADATA").write_text(text)
        dry_run = ["install", "--quiet", "--no-index", "--dry-run", "--report", "-", wheel]
        plan = json.loads(subprocess.check_output([*PIP, "--python", tmp_path, *dry_run]))
        assert [each["metadata"]["name"] for each in plan["install"]] == ["pytriton_ops"]


@pytest.mark.parametrize(("version", "is_refused"), [("2.9.1", True), ("2.11.0a0+nv26.2", False)])
def test_the_import_checks_torchs_version(monkeypatch, version, is_refused):
    monkeypatch.setattr("torch.__version__", version)
    refusal = pytest.raises(ImportError, match=r"torch is version 2\.9\.1; .* needs 2\.11")
    with refusal if is_refused else contextlib.nullcontext():
        runpy.run_path(ROOT / "pytriton_ops/runtime/__init__.py")


def test_a_wheel_builds_offline_and_works_with_no_gpu(wheel, tmp_path):
    source, site = wheel.parent / "source", tmp_path / "site"
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)

    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["pytriton_ops"]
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
