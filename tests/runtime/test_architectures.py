"""GPUs that are newer than the compilers."""

import dataclasses
import subprocess
import warnings
from pathlib import Path

import pytest
import torch
import triton

from pytriton_ops import rms_norm
from pytriton_ops.operations.table import OPERATIONS
from pytriton_ops.runtime.architectures import nearest_known, triton_target
from pytriton_ops.runtime.launch import compile_variant
from pytriton_ops.self_check.report import report
from tests.losses import steps
from tests.losses.test_machine_code import kernels_of
from tests.norm import compiled
from tests.support.device import record
from tests.support.processes import run_in_process


@pytest.mark.parametrize(
    ("arch", "expected"), [(86, 86), (88, 86), (101, 100), (107, 103), (110, None), (130, None)]
)
def test_the_nearest_known_architecture(arch, expected):
    assert nearest_known(arch, (80, 86, 89, 100, 103, 120)) == expected


@pytest.mark.parametrize(
    ("arch", "expected"), [(88, 87), (90, 90), (103, 103), (107, 90), (110, 90), (130, None)]
)
def test_what_triton_is_asked_for(arch, expected):
    assert triton_target(arch) == expected


def test_tritons_portable_ptx_assembles_for_a_later_gpu(monkeypatch, tmp_path):
    """The assembler, like the driver, refuses an instruction that only sm_90a has."""
    monkeypatch.setitem(compiled.DEVICES, 107, dataclasses.replace(compiled.DEVICES[100], arch=107))
    binaries = kernels_of(lambda: steps.step("triton", steps.make_inputs()), 107)
    norm_steps = compiled.steps("triton", 107, 4096, torch.bfloat16)
    binaries += [compile_variant(step.kernel, 107) for step in norm_steps]
    assert len({binary.name for binary in binaries}) >= 18
    # Inductor points Triton at torch's newer assembler, whose PTX version may then be in the cache.
    torchs = Path(torch.__file__).parent / "bin/ptxas"
    ptxas = torchs if torchs.exists() else triton.knobs.nvidia.ptxas.path
    for binary in binaries:
        (tmp_path / "kernel.ptx").write_bytes(binary.cubin)
        subprocess.run([ptxas, "-O0", "--gpu-name=sm_100", "kernel.ptx"], cwd=tmp_path, check=True)


def kernels_of_checked_operations():
    chosen = OPERATIONS["rms_norm"], OPERATIONS["router_losses"]
    with record() as activity, warnings.catch_warnings():
        warnings.filterwarnings("error", "pytriton_ops")
        assert report(chosen)
        rms_norm(torch.ones(4, device="cuda"))
    return activity.kernel_names


@pytest.mark.simulator
def test_a_known_major_version_keeps_the_kernels_of_both_backends():
    norm = ["rms_norm_forward", "rms_norm_backward", "rms_norm_finish"]
    router = ["router_tally", "router_finish", "router_backward"]
    names = run_in_process(kernels_of_checked_operations, profile="sm_109")
    assert names == [*norm, *norm, *router, *router, "rms_norm_forward"]


def check_that_torch_operators_run():
    x = torch.full((4,), 2.0, device="cuda")
    with record() as activity, pytest.warns(UserWarning, match="'torch' backend.*NVRTC.*sm_190"):
        assert rms_norm(x, eps=0).tolist() == [1] * 4
    assert activity.kernel_names == []
    for backend in ("cuda", "triton"):
        with pytest.raises(RuntimeError, match=f"backend is '{backend}', which cannot.*sm_190"):
            rms_norm(x, backend=backend)


@pytest.mark.simulator
def test_an_unknown_major_version_gets_plain_operators_and_a_warning():
    run_in_process(check_that_torch_operators_run, profile="sm_190")
